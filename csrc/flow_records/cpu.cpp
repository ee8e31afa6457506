// Converts planar flow fields to records, on the calling thread.
#include <cmath>

#include "common/flow_record.h"

using namespace fastvar;

namespace {

void interleave_planes(const uint8_t* __restrict planes, int64_t pixel_count, uint8_t* __restrict record) {
  for (int64_t pixel = 0; pixel < pixel_count; ++pixel)
    record[2 * pixel] = planes[pixel], record[2 * pixel + 1] = planes[pixel_count + pixel];
}

// The median of one component on a grid of twice the speed map's stride.
float estimate_camera_motion(const uint8_t* plane, int64_t width, int64_t height, std::vector<float>& scratch) {
  scratch.clear();
  for (int64_t y = 0; y < height; y += 2 * kSpeedStride)
    for (int64_t x = 0; x < width; x += 2 * kSpeedStride) scratch.push_back(plane[y * width + x]);
  return compute_median(scratch);
}

// fields: contiguous uint8 [P, 2, H, W]. records: uint8 [P, record bytes].
void flow_build_records(Tensor fields, bool has_speed_map, Tensor records) {
  const int64_t height = fields.size[2], width = fields.size[3], pixel_count = width * height;
  std::vector<float> scratch;
  for (int64_t index = 0; index < fields.size[0]; ++index) {
    const uint8_t *plane_x = fields.as<uint8_t>() + 2 * index * pixel_count, *plane_y = plane_x + pixel_count;
    uint8_t* record = records.as<uint8_t>() + index * records.stride[0];
    interleave_planes(plane_x, pixel_count, record);
    if (!has_speed_map) continue;
    const float camera_x = estimate_camera_motion(plane_x, width, height, scratch);
    const float camera_y = estimate_camera_motion(plane_y, width, height, scratch);
    float* speed = reinterpret_cast<float*>(record + get_speed_map_offset(width, height));
    for (int64_t y = 0; y < height; y += kSpeedStride) {
      for (int64_t x = 0; x < width; x += kSpeedStride) {
        const float motion_x = plane_x[y * width + x] - camera_x, motion_y = plane_y[y * width + x] - camera_y;
        *speed++ = std::sqrt(motion_x * motion_x + motion_y * motion_y);
      }
    }
  }
}

}  // namespace

FASTVAR_KERNEL(flow_build_records);

// denseflow's preprocessing for TV-L1, in OpenCV's 8-bit fixed-point arithmetic: grayscale, then a bilinear resize.
#include <algorithm>
#include <cmath>
#include <vector>

#include "common/kernel.h"

using namespace fastvar;

namespace {

constexpr int kFixedPointOne = 2048;

struct Tap { int low, high, weight; };

Tap compute_tap(int index, int source_size, int target_size, bool is_horizontal) {
  const float position = (index + 0.5) * (double(source_size) / target_size) - 0.5;
  const int low = std::floor(position);
  // At the edges OpenCV zeroes the horizontal weight but not the vertical one, which changes the rounding.
  const bool is_clamped = is_horizontal && (low < 0 || low >= source_size - 1);
  return {std::max(low, 0), std::min(low + 1, source_size - 1),
          is_clamped ? 0 : int(std::lrint((position - low) * kFixedPointOne))};
}

void convert_to_gray(const uint8_t* __restrict rgb, int width, uint8_t* __restrict gray) {
  for (int x = 0; x < width; ++x)
    gray[x] = (9798 * rgb[3 * x] + 19235 * rgb[3 * x + 1] + 3735 * rgb[3 * x + 2] + 16384) >> 15;
}

// image: contiguous uint8 [H,W,C]. out: contiguous [h,w,C], or [h,w,1] to convert RGB to grayscale.
void tvl1_resize_frame(Tensor image, Tensor out) {
  const int width = image.size[1], channel_count = out.size[2], row_length = out.size[1] * channel_count;
  std::vector<Tap> taps;
  for (int x = 0; x < out.size[1]; ++x) {
    const Tap tap = compute_tap(x, width, out.size[1], true);
    for (int c = 0; c < channel_count; ++c)
      taps.push_back({tap.low * channel_count + c, tap.high * channel_count + c, tap.weight});
  }
  std::vector<uint8_t> gray(width);
  std::vector<int> cached_rows[2] = {std::vector<int>(row_length), std::vector<int>(row_length)};
  int cached_indices[2] = {-1, -1};
  auto get_resized_row = [&](int y) {  // adjacent rows differ in parity, so both taps stay cached
    int* __restrict resized = cached_rows[y % 2].data();
    if (std::exchange(cached_indices[y % 2], y) == y) return resized;
    const uint8_t* row = image.as<uint8_t>() + y * image.size[1] * image.size[2];
    if (channel_count != image.size[2]) convert_to_gray(row, width, gray.data()), row = gray.data();
    for (int x = 0; x < row_length; ++x)
      resized[x] = (row[taps[x].low] * (kFixedPointOne - taps[x].weight) + row[taps[x].high] * taps[x].weight) >> 4;
    return resized;
  };
  for (int64_t y = 0; y < out.size[0]; ++y) {
    const Tap tap = compute_tap(y, image.size[0], out.size[0], false);
    const int *low = get_resized_row(tap.low), *high = get_resized_row(tap.high);
    uint8_t* __restrict row = out.as<uint8_t>() + y * row_length;
    for (int x = 0; x < row_length; ++x)
      row[x] = (((kFixedPointOne - tap.weight) * low[x] >> 16) + (tap.weight * high[x] >> 16) + 2) >> 2;
  }
}

}  // namespace

FASTVAR_KERNEL(tvl1_resize_frame);

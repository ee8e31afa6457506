// The layout of a flow record, as fastvar/ops/flow/flow_records.py defines it: uint8 [height, width, 2], then
// optionally a float32 speed map [ceil(height / kSpeedStride), ceil(width / kSpeedStride)] at a multiple of
// kRecordAlignment bytes.
#pragma once

#include <algorithm>
#include <vector>

#include "common/kernel.h"

namespace fastvar {

constexpr int kSpeedStride = 4;
constexpr int kRecordAlignment = 16;

FASTVAR_INLINE int64_t get_speed_map_offset(int64_t width, int64_t height) {
  return ceil_div(2 * width * height, kRecordAlignment) * kRecordAlignment;
}

// Reorders `values`. For an even count, the median is the mean of the two middle values.
FASTVAR_INLINE float compute_median(std::vector<float>& values) {
  const auto middle = values.begin() + values.size() / 2;
  std::nth_element(values.begin(), middle, values.end());
  return values.size() % 2 ? *middle : (*std::max_element(values.begin(), middle) + *middle) / 2;
}

}  // namespace fastvar

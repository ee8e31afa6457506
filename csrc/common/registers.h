// A loop over channels, one SIMD register at a time. The channel count is a multiple of 8.
#pragma once

#include "common/simd.h"

namespace fastvar {

// Calls body(channel, lane_count). Masked accesses are slow, so `lane_count` is a constant: kLaneCount or 8.
template <class Body> FASTVAR_INLINE void for_each_vector(int64_t channel_count, Body body) {
  int64_t c = 0;
  for (; c + kLaneCount <= channel_count; c += kLaneCount) body(c, std::integral_constant<int, kLaneCount>{});
  if constexpr (kLaneCount > 8)
    if (c < channel_count) body(c, std::integral_constant<int, 8>{});
}

}  // namespace fastvar

// Elementwise functions and reductions for rows of floats.
#pragma once

#include "transformer/tile.h"

namespace fastvar {
namespace {

// Adding it rounds a float below 2²² to an integer, whose two's complement is then in the low bits.
constexpr float kRoundingBias = 0x1.8p23f;
// The smallest quantization step, so that its reciprocal is finite.
constexpr float kMinStep = 1e-30f;

FASTVAR_INLINE FloatVec get_maximum(FloatVec a, FloatVec b) { return a > b ? a : b; }
FASTVAR_INLINE FloatVec get_minimum(FloatVec a, FloatVec b) { return a < b ? a : b; }
FASTVAR_INLINE FloatVec get_magnitude(FloatVec values) { return (FloatVec)((IntVec)values & 0x7fffffff); }

template <int kDistance, size_t... I> FASTVAR_INLINE FloatVec swap_lanes(FloatVec values, std::index_sequence<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(values, values, (I ^ kDistance)...);
#else
  return __builtin_shuffle(values, IntVec{(I ^ kDistance)...});
#endif
}

// Exchanges lanes i and i ^ kDistance.
template <int kDistance> FASTVAR_INLINE FloatVec swap_lanes(FloatVec values) {
  return swap_lanes<kDistance>(values, std::make_index_sequence<kLaneCount>{});
}

template <int kDistance = kLaneCount / 2> FASTVAR_INLINE float reduce_sum(FloatVec values) {
  if constexpr (kDistance == 0) return values[0];
  else return reduce_sum<kDistance / 2>(values + swap_lanes<kDistance>(values));
}

template <int kDistance = kLaneCount / 2> FASTVAR_INLINE float reduce_maximum(FloatVec values) {
  if constexpr (kDistance == 0) return values[0];
  else return reduce_maximum<kDistance / 2>(get_maximum(values, swap_lanes<kDistance>(values)));
}

// Returns 2^x with a relative error below 4e-6, for x clamped to [-100, 100].
FASTVAR_INLINE FloatVec compute_exp2(FloatVec x) {
  x = get_minimum(broadcast(100), get_maximum(broadcast(-100), x));
  const FloatVec rounded = x + kRoundingBias, f = x - (rounded - kRoundingBias);
  const FloatVec power = (((0.00957010f * f + 0.05591786f) * f + 0.24024745f) * f + 0.69312181f) * f + 0.99999926f;
  return power * (FloatVec)(((WordVec)rounded + 127) << 23);
}

// Returns the words whose int16 halves are `low` and `high`, rounded.
FASTVAR_INLINE IntVec pack_pairs(FloatVec low, FloatVec high) {
  return (IntVec)(((WordVec)(low + kRoundingBias) & 0xffff) | (WordVec)(high + kRoundingBias) << 16);
}

// Converts `count` elements of `source` to floats, followed by zeros up to `padded_count`, a multiple of kLaneCount.
template <class T> FASTVAR_INLINE void copy_padded(const T* source, int64_t count, int64_t padded_count, float* out) {
  int64_t c = 0;
  for (; c + kLaneCount <= count; c += kLaneCount) store(out + c, load(source + c));
  if (c < count) store(out + c, load(source + c, count - c)), c += kLaneCount;
  for (; c < padded_count; c += kLaneCount) store(out + c, FloatVec{});
}

// Calls body(index, lane_count) for each vector of a row of `count` elements. Only the last can be partial.
template <class Body> FASTVAR_INLINE void for_each_row_vector(int64_t count, Body body) {
  int64_t c = 0;
  for (; c + kLaneCount <= count; c += kLaneCount) body(c, std::integral_constant<int, kLaneCount>{});
  if (c < count) body(c, static_cast<int>(count - c));
}

// Assigns consecutive arrays of the thread's workspace.
class WorkspaceAllocator {
 public:
  // Calls `allocate_arrays(allocator)` twice: to measure the arrays, then to assign them.
  template <class Body> static void assign_arrays(Body allocate_arrays) {
    WorkspaceAllocator sizes, arrays;
    allocate_arrays(sizes);
    arrays.address_ = reinterpret_cast<uintptr_t>(get_workspace(sizes.address_));
    allocate_arrays(arrays);
  }

  template <class T> T* allocate(int64_t count) {
    return reinterpret_cast<T*>(std::exchange(address_, address_ + round_up(count * sizeof(T), 64)));
  }

 private:
  uintptr_t address_ = 0;
};

}  // namespace
}  // namespace fastvar

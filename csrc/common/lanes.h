// The adjacent channels that one GPU thread or one SIMD register processes. Code that uses `Lanes` compiles for both.
// Channel counts are multiples of 8, and rows are aligned to 16 bytes.
#pragma once

#ifndef FASTVAR_GPU  // a CUDA source includes gpu.cuh first
#include "common/simd.h"
#endif

#ifdef __CUDACC__
#define FASTVAR_LANE_METHOD __device__ __forceinline__
#else
#define FASTVAR_LANE_METHOD FASTVAR_METHOD
#endif

namespace fastvar {
namespace {

#ifdef FASTVAR_GPU

struct Lanes {
  static constexpr int kWidth = 8;
  using Values = Pack<kWidth>;
  template <class T> using RawValues = AlignedArray<T, kWidth>;  // not widened, so pending loads use fewer registers

  int channel;

  template <class T>
  FASTVAR_LANE_METHOD RawValues<T> read_raw(const T* address) const { return load_raw<kWidth>(address); }
  template <class T> FASTVAR_LANE_METHOD Values to_values(RawValues<T> raw) const { return widen(raw); }
  template <class T> FASTVAR_LANE_METHOD Values read(const T* address) const { return load<kWidth>(address); }
  template <class T> FASTVAR_LANE_METHOD void write(T* address, Values values) const { store(address, values); }
};

#else

struct Lanes {
  static constexpr int kWidth = kLaneCount;
  using Values = FloatVec;
  template <class T> using RawValues = FloatVec;

  int channel;
  int remaining_count;  // channels from this one to the end of its tensor

  FASTVAR_METHOD int get_count() const { return kWidth <= 8 || remaining_count >= kWidth ? kWidth : 8; }
  template <class T> FASTVAR_METHOD Values read_raw(const T* address) const {
    // Row passes stride over several rows per channel group, a pattern that the hardware prefetcher does not detect.
    __builtin_prefetch(reinterpret_cast<const char*>(address) + 8192);
    return read(address);
  }
  FASTVAR_METHOD Values to_values(Values raw) const { return raw; }
  // A branch costs less than a mask that is known only at run time.
  template <class T> FASTVAR_METHOD Values read(const T* address) const {
    return get_count() == kWidth ? load(address) : load(address, 8);
  }
  template <class T> FASTVAR_METHOD void write(T* address, Values values) const {
    get_count() == kWidth ? store(address, values) : store(address, values, 8);
  }
};

#endif

using Values = Lanes::Values;

}  // namespace
}  // namespace fastvar

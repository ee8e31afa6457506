// Shared by all CUDA sources: kernel launch, and vectorized loads and stores. Include it first.
//
// A .cu file is compiled three ways. The C++ compiler builds its host code into the extension (launch.h). NVRTC
// compiles its device code at first use (fastvar/ops/core/cuda_compiler.py), with host code excluded by `#ifndef
// __CUDACC_RTC__`. Tests build both parts for the host (tests/cuda/emulation.h).
#pragma once

#define FASTVAR_GPU 1

#if !defined(__CUDACC_RTC__) && !defined(FASTVAR_EMULATED)
#include "common/launch.h"
#endif
#include "common/half.h"

namespace fastvar {

#ifdef __CUDACC__

template <class T> FASTVAR_INLINE T* get_dynamic_shared() {
  extern __shared__ __align__(16) unsigned char shared_bytes[];
  return reinterpret_cast<T*>(shared_bytes);
}

// Reads a value that other blocks update with atomics.
template <class T> FASTVAR_INLINE T load_volatile(const T* address) { return *static_cast<const volatile T*>(address); }

#endif

// N contiguous elements in their storage type, aligned to min(N * sizeof(T), 16) bytes.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) AlignedArray { T data[N]; };

template <int N> struct Pack {
  float data[N];
  FASTVAR_METHOD float& operator[](int lane) { return data[lane]; }
  FASTVAR_METHOD float operator[](int lane) const { return data[lane]; }
};

#define FASTVAR_MAP_LANES(expression) \
  Pack<N> result;                     \
  _Pragma("unroll") for (int i = 0; i < N; ++i) result[i] = (expression); \
  return result

#define FASTVAR_PACK_OPERATOR(op)                                                                                 \
  template <int N> FASTVAR_INLINE Pack<N> operator op(Pack<N> a, Pack<N> b) { FASTVAR_MAP_LANES(a[i] op b[i]); } \
  template <int N> FASTVAR_INLINE Pack<N> operator op(Pack<N> a, float b) { FASTVAR_MAP_LANES(a[i] op b); }      \
  template <int N> FASTVAR_INLINE Pack<N> operator op(float a, Pack<N> b) { FASTVAR_MAP_LANES(a op b[i]); }      \
  template <int N, class B> FASTVAR_INLINE void operator op##=(Pack<N>& a, B b) { a = a op b; }
FASTVAR_PACK_OPERATOR(+)
FASTVAR_PACK_OPERATOR(-)
FASTVAR_PACK_OPERATOR(*)
FASTVAR_PACK_OPERATOR(/)

// Returns `if_true` in the lanes where a > b, else `if_false`.
template <int N> FASTVAR_INLINE Pack<N> select_greater(Pack<N> a, Pack<N> b, Pack<N> if_true, Pack<N> if_false) {
  FASTVAR_MAP_LANES(a[i] > b[i] ? if_true[i] : if_false[i]);
}

template <class T, int N>
FASTVAR_INLINE Pack<N> widen(AlignedArray<T, N> raw) { FASTVAR_MAP_LANES(to_float(raw.data[i])); }

// Arrays are copied as 32-bit words, or the compiler would allocate a register for each 16-bit element.
template <int kBytes> struct WordType { using type = AlignedArray<uint32_t, kBytes / 4>; };
template <> struct WordType<2> { using type = uint16_t; };
template <> struct WordType<1> { using type = uint8_t; };

template <int N, class T> FASTVAR_INLINE AlignedArray<T, N> load_raw(const T* source) {
  const auto words = *reinterpret_cast<const typename WordType<sizeof(T) * N>::type*>(source);
  AlignedArray<T, N> raw;
  memcpy(&raw, &words, sizeof raw);
  return raw;
}

template <int N, class T> FASTVAR_INLINE void store_raw(T* destination, AlignedArray<T, N> raw) {
  typename WordType<sizeof(T) * N>::type words;
  memcpy(&words, &raw, sizeof raw);
  *reinterpret_cast<decltype(words)*>(destination) = words;
}

template <int N, class T> FASTVAR_INLINE Pack<N> load(const T* source) { return widen(load_raw<N>(source)); }

template <int N, class T> FASTVAR_INLINE void store(T* destination, Pack<N> values) {
  AlignedArray<T, N> raw;
#pragma unroll
  for (int i = 0; i < N; ++i) raw.data[i] = from_float<T>(values[i]);
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  // Packed conversions take half the instructions; the scalar conversions above are then dead code.
  if constexpr (sizeof(T) == 2 && N % 2 == 0) {
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      uint32_t pair;  // the first operand goes to the upper half
      if constexpr (std::is_same_v<T, bf16>)
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(values[i + 1]), "f"(values[i]));
      else
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(values[i + 1]), "f"(values[i]));
      memcpy(&raw.data[i], &pair, sizeof pair);
    }
  }
#endif
  store_raw(destination, raw);
}

FASTVAR_INLINE float warp_reduce_sum(float value) {
#pragma unroll
  for (int lane_mask = 16; lane_mask; lane_mask /= 2) value += __shfl_xor_sync(0xffffffffu, value, lane_mask);
  return value;
}

}  // namespace fastvar

// A SIMD register of floats for the CPU target being compiled, with loads and stores for each supported type.
// It has the operators and functions of the GPU's `Pack` (gpu.cuh), so a header of equations compiles for both.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "common/half.h"
#include "common/openmp.h"

namespace fastvar {

#if defined(__AVX512F__)
constexpr int kLaneCount = 16;
#elif defined(__AVX2__)
constexpr int kLaneCount = 8;
#else
constexpr int kLaneCount = 4;
#endif

typedef float FloatVec __attribute__((vector_size(4 * kLaneCount)));
typedef int32_t IntVec __attribute__((vector_size(4 * kLaneCount)));
typedef uint32_t WordVec __attribute__((vector_size(4 * kLaneCount)));
typedef uint16_t ShortVec __attribute__((vector_size(2 * kLaneCount)));

FASTVAR_INLINE FloatVec broadcast(float value) { return value - FloatVec{}; }

// Returns `if_true` in the lanes where a > b, else `if_false`.
FASTVAR_INLINE FloatVec select_greater(FloatVec a, FloatVec b, FloatVec if_true, FloatVec if_false) {
  return a > b ? if_true : if_false;
}

// Lane i of the result is element `indices[i] % (2 * kLaneCount)` of the concatenation of a and b.
FASTVAR_INLINE FloatVec shuffle_lanes(FloatVec a, FloatVec b, IntVec indices) {
#ifndef __clang__
  return __builtin_shuffle(a, b, indices);
#elif defined(__AVX512F__)
  return _mm512_permutex2var_ps(a, (__m512i)indices, b);
#elif defined(__AVX2__)
  const __m256i lanes = (__m256i)indices;
  return (indices & kLaneCount) != 0 ? _mm256_permutevar8x32_ps(b, lanes) : _mm256_permutevar8x32_ps(a, lanes);
#else
  FloatVec result;
  for (int lane = 0; lane < kLaneCount; ++lane)
    result[lane] = (indices[lane] & kLaneCount ? b : a)[indices[lane] & (kLaneCount - 1)];
  return result;
#endif
}

FASTVAR_INLINE float sum_lanes(FloatVec values) {
  float total = 0;
  for (int lane = 0; lane < kLaneCount; ++lane) total += values[lane];
  return total;
}

template <class T> struct StorageTraits { using Register = ShortVec; };
template <> struct StorageTraits<float> { using Register = FloatVec; };

FASTVAR_INLINE FloatVec widen(FloatVec values, float) { return values; }
FASTVAR_INLINE FloatVec narrow(FloatVec values, float) { return values; }

FASTVAR_INLINE FloatVec widen(ShortVec bits, bf16) {
#if defined(__AVX512F__)
  return (FloatVec)((WordVec)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)bits) << 16);
#elif defined(__AVX2__)
  return (FloatVec)((WordVec)_mm256_cvtepu16_epi32((__m128i)bits) << 16);
#else
  return (FloatVec)(__builtin_convertvector(bits, WordVec) << 16);
#endif
}

FASTVAR_INLINE ShortVec narrow(FloatVec values, bf16) {
#ifdef __AVX512BF16__
  return (ShortVec)_mm512_cvtneps_pbh(values);
#else
  WordVec bits = (WordVec)values;
  WordVec rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return __builtin_convertvector(values == values ? rounded : WordVec{} + 0x7fc0, ShortVec);
#endif
}

FASTVAR_INLINE FloatVec widen(ShortVec bits, fp16) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)bits);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)bits);
#else
  return FloatVec{to_float(fp16{bits[0]}), to_float(fp16{bits[1]}), to_float(fp16{bits[2]}), to_float(fp16{bits[3]})};
#endif
}

FASTVAR_INLINE ShortVec narrow(FloatVec values, fp16) {
#if defined(__AVX512F__)
  return (ShortVec)_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (ShortVec)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
#else
  ShortVec bits;
  for (int lane = 0; lane < kLaneCount; ++lane) bits[lane] = from_float<fp16>(values[lane]).bits;
  return bits;
#endif
}

template <class T> FASTVAR_INLINE FloatVec load(const T* source) {
  typename StorageTraits<T>::Register raw;
  std::memcpy(&raw, source, sizeof raw);
  return widen(raw, T{});
}

template <class T> FASTVAR_INLINE void store(T* destination, FloatVec values) {
  auto raw = narrow(values, T{});
  std::memcpy(destination, &raw, sizeof raw);
}

// Partial load and store of the first `count` ≤ kLaneCount elements. The other lanes load as zero.
template <class T> FASTVAR_INLINE FloatVec load(const T* source, int count) {
  using Register = typename StorageTraits<T>::Register;
#ifdef __AVX512F__
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps(mask, source);
  else return widen((Register)_mm256_maskz_loadu_epi16(mask, source), T{});
#else
  if (count == kLaneCount) return load(source);
  Register raw{};
  std::memcpy(&raw, source, count * sizeof(T));
  return widen(raw, T{});
#endif
}

template <class T> FASTVAR_INLINE void store(T* destination, FloatVec values, int count) {
  auto raw = narrow(values, T{});
#ifdef __AVX512F__
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(destination, mask, raw);
  else _mm256_mask_storeu_epi16(destination, mask, (__m256i)raw);
#else
  if (count == kLaneCount) std::memcpy(destination, &raw, sizeof raw);
  else std::memcpy(destination, &raw, count * sizeof(T));
#endif
}

}  // namespace fastvar

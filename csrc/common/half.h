// Scalar conversions to and from the 16-bit float types, rounded to nearest even.
#pragma once

#include "common/kernel.h"

namespace fastvar {

FASTVAR_INLINE float to_float(float value) { return value; }
FASTVAR_INLINE float round_to(float value, float) { return value; }

template <class To, class From> FASTVAR_INLINE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

FASTVAR_INLINE float to_float(bf16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

FASTVAR_INLINE bf16 round_to(float value, bf16) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  uint16_t bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return {bits};
#else
  const uint32_t bits = bit_cast<uint32_t>(value);
  return {static_cast<uint16_t>(value == value ? (bits + 0x7fff + ((bits >> 16) & 1)) >> 16 : 0x7fc0)};
#endif
}

#ifdef __CUDACC__

FASTVAR_INLINE float to_float(fp16 value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

FASTVAR_INLINE fp16 round_to(float value, fp16) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return {bits};
}

#else

// Software conversions, since GCC before 12 has no half type on x86.
FASTVAR_INLINE float to_float(fp16 value) {
  const uint32_t magnitude = (value.bits & 0x7fffu) << 13;
  const bool is_finite = (value.bits & 0x7c00) != 0x7c00;
  const float result = is_finite ? bit_cast<float>(magnitude) * 0x1p112f : bit_cast<float>(magnitude | 0x7f800000);
  return value.bits & 0x8000 ? -result : result;
}

FASTVAR_INLINE fp16 round_to(float value, fp16) {
  const float magnitude = std::fabs(value);
  const uint32_t bits = bit_cast<uint32_t>(magnitude);
  uint32_t result = (bits - (112u << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
  if (magnitude < 0x1p-14f) result = static_cast<uint32_t>(std::nearbyint(magnitude * 0x1p24f));
  if (!(magnitude < 65520.f)) result = value == value ? 0x7c00 : 0x7e00;
  return {static_cast<uint16_t>(result | (std::signbit(value) ? 0x8000 : 0))};
}

#endif

template <class T> FASTVAR_INLINE T from_float(float value) { return round_to(value, T{}); }

}  // namespace fastvar

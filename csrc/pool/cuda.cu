#include "common/gpu.cuh"

#include "pool/pool.h"

namespace fastvar {
namespace {

constexpr int kThreadCount = 256;

// Converts bytes through the mantissa of 2²³: conversion instructions have an eighth of the throughput of additions.
constexpr uint32_t kMagicBits = 0x4b000000;
constexpr float kMagic = 8388608.f;

FASTVAR_INLINE Values read_bytes(const uint8_t* address, Lanes) {
  const uint2 words = *reinterpret_cast<const uint2*>(address);
  Values values;
#pragma unroll
  for (int i = 0; i < Lanes::kWidth; ++i) {
    const uint32_t bits = kMagicBits | (((i < 4 ? words.x : words.y) >> 8 * (i % 4)) & 0xff);
    memcpy(&values[i], &bits, sizeof bits);
  }
  return values - kMagic;
}

FASTVAR_INLINE void write_bytes(uint8_t* address, Values values, Lanes) {
  uint2 words{0, 0};
  values += kMagic;
#pragma unroll
  for (int i = 0; i < Lanes::kWidth; ++i) {
    uint32_t bits;
    memcpy(&bits, &values[i], sizeof bits);
    (i < 4 ? words.x : words.y) |= (bits & 0xff) << 8 * (i % 4);
  }
  *reinterpret_cast<uint2*>(address) = words;
}

FASTVAR_INLINE Values select_equal(Values key, float expected, Values values) {
#pragma unroll
  for (int i = 0; i < Lanes::kWidth; ++i) values[i] = key[i] == expected ? values[i] : 0.f;
  return values;
}

template <class Functor>
__global__ void __launch_bounds__(kThreadCount, 2)
    pool_kernel(Functor functor, unsigned blocks_per_image, unsigned height, unsigned width,
                unsigned channel_group_count) {
  const unsigned item = blockIdx.x % blocks_per_image * kThreadCount + threadIdx.x, pixel = item / channel_group_count;
  if (pixel < height * width)
    functor(blockIdx.x / blocks_per_image, pixel / width, pixel % width,
            Lanes{int(item % channel_group_count) * Lanes::kWidth});
}

#ifndef __CUDACC_RTC__

template <class Functor>
void for_each_pixel(const Functor& functor, int image_count, int height, int width, int channel_count) {
  const int channel_group_count = channel_count / Lanes::kWidth;
  const int blocks_per_image = ceil_div(int64_t{height} * width * channel_group_count, kThreadCount);
  launch<pool_kernel<Functor>>(image_count * blocks_per_image, kThreadCount, 0, functor, blocks_per_image, height,
                               width, channel_group_count);
}

FASTVAR_POOL_KERNELS;

#endif

}  // namespace
}  // namespace fastvar

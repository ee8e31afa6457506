// A thread owns 16 bytes of channels, so it holds one bias vector and one sum while it loops over pixels.
#include "common/gpu.cuh"

#include "bias_relu/bias_relu.h"

namespace {

using namespace fastvar;
using namespace fastvar::bias_relu;

constexpr int kThreadCount = 256;
constexpr int kUnroll = 4;  // loads in flight per thread and tensor, as many as a pool window has

template <class T> constexpr int kVectorWidth = 16 / sizeof(T);

struct OutputShape { int64_t pixel_count; int width, channel_count; };

template <int N> FASTVAR_INLINE int get_first_channel() { return (blockIdx.y * blockDim.x + threadIdx.x) * N; }

// Calls body(pixel) in a grid-stride loop. Each call covers `pixels_per_call` pixels, blockDim.y apart.
template <class Body> FASTVAR_INLINE void for_each_pixel(const OutputShape& shape, int pixels_per_call, Body body) {
  const int64_t pixels_per_block = blockDim.y * pixels_per_call;
  for (int64_t pixel = blockIdx.x * pixels_per_block + threadIdx.y; pixel < shape.pixel_count;
       pixel += gridDim.x * pixels_per_block)
    body(pixel);
}

template <class T, bool kIsPooled>
__global__ void __launch_bounds__(kThreadCount)
    bias_relu_forward_kernel(const T* __restrict__ x, const float* __restrict__ bias, T* __restrict__ out,
                             uint8_t* __restrict__ indices, OutputShape shape) {
  constexpr int N = kVectorWidth<T>;
  const int c = get_first_channel<N>();
  if (c >= shape.channel_count) return;
  const Pack<N> shift = load<N>(bias + c);
  for_each_pixel(shape, kIsPooled ? 1 : kUnroll, [&](int64_t pixel) {
    if constexpr (kIsPooled) {
      const int64_t column = pixel % shape.width;
      Pack<N> corners[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        corners[i] = load<N>(x + get_corner_index(pixel, column, shape.width, i) * shape.channel_count + c);
      const auto maximum = max_pool_window(corners, shift);
      AlignedArray<uint8_t, N> bytes;
#pragma unroll
      for (int i = 0; i < N; ++i) bytes.data[i] = static_cast<int>(maximum.argmax[i]);
      store(out + pixel * shape.channel_count + c, maximum.value);
      store_raw(indices + pixel * shape.channel_count + c, bytes);
    } else {
      AlignedArray<T, N> raw[kUnroll];
#pragma unroll
      for (int i = 0; i < kUnroll; ++i)
        raw[i] = load_raw<N>(x + std::min(pixel + i * blockDim.y, shape.pixel_count - 1) * shape.channel_count + c);
#pragma unroll
      for (int i = 0; i < kUnroll; ++i)
        if (const int64_t index = pixel + i * blockDim.y; index < shape.pixel_count)
          store(out + index * shape.channel_count + c, relu(widen(raw[i]) + shift));
    }
  });
}

template <class T, bool kIsPooled>
__global__ void __launch_bounds__(kThreadCount, 2)
    bias_relu_backward_kernel(const T* __restrict__ gradient, const void* __restrict__ saved, T* __restrict__ dx,
                              float* __restrict__ partials, OutputShape shape) {
  constexpr int N = kVectorWidth<T>;
  using V = Pack<N>;
  const int c = get_first_channel<N>();
  V sum{};
  if (c < shape.channel_count)
    for_each_pixel(shape, kIsPooled ? 1 : kUnroll, [&](int64_t pixel) {
      if constexpr (kIsPooled) {
        const auto bytes = load_raw<N>(static_cast<const uint8_t*>(saved) + pixel * shape.channel_count + c);
        const int64_t column = pixel % shape.width;
        V remainder = load<N>(gradient + pixel * shape.channel_count + c), argmax;
#pragma unroll
        for (int i = 0; i < N; ++i) argmax[i] = bytes.data[i];
        sum += select_greater(V{} + kNoArgmax, argmax, remainder, V{});
#pragma unroll
        for (int i = 0; i < 4; ++i)
          store(dx + get_corner_index(pixel, column, shape.width, i) * shape.channel_count + c,
                extract_corner_gradient(remainder, argmax, i));
      } else {
        AlignedArray<T, N> dy[kUnroll], out[kUnroll];
#pragma unroll
        for (int i = 0; i < kUnroll; ++i) {
          const int64_t offset = std::min(pixel + i * blockDim.y, shape.pixel_count - 1) * shape.channel_count + c;
          dy[i] = load_raw<N>(gradient + offset);
          out[i] = load_raw<N>(static_cast<const T*>(saved) + offset);
        }
#pragma unroll
        for (int i = 0; i < kUnroll; ++i)
          if (const int64_t index = pixel + i * blockDim.y; index < shape.pixel_count) {
            const V masked = select_greater(widen(out[i]), V{}, widen(dy[i]), V{});
            store(dx + index * shape.channel_count + c, masked);
            sum += masked;
          }
      }
    });

  float* sums = get_dynamic_shared<float>() + threadIdx.x * N;
  store(sums + threadIdx.y * blockDim.x * N, sum);
  __syncthreads();
  if (threadIdx.y > 0 || c >= shape.channel_count) return;
  for (unsigned row = 1; row < blockDim.y; ++row) sum += load<N>(sums + row * blockDim.x * N);
  store(partials + int64_t{blockIdx.x} * shape.channel_count + c, sum);
}

#ifndef __CUDACC_RTC__

// threadIdx.x and blockIdx.y index the channels; threadIdx.y and blockIdx.x index the pixels.
struct LaunchConfig {
  OutputShape shape;
  dim3 grid, block;

  LaunchConfig(const Tensor& out, bool is_pooled, int64_t max_block_count)
      : shape{count_pixels(out), static_cast<int>(out.size[2]), static_cast<int>(out.size[3])} {
    const int vector_count =
        shape.channel_count / (out.dtype == DType::float32 ? kVectorWidth<float> : kVectorWidth<bf16>);
    const int channel_group_count = ceil_div(vector_count, kThreadCount);
    const int threads_x = ceil_div(vector_count, channel_group_count);
    block = dim3(threads_x, kThreadCount / threads_x);
    grid = dim3(std::min(max_block_count, ceil_div(shape.pixel_count, block.y * (is_pooled ? 1 : kUnroll))),
                channel_group_count);
  }
};

int64_t bias_relu_task_count(Tensor out) { return LaunchConfig(out, false, 12 * get_multiprocessor_count()).grid.x; }

// Calls `body(T{}, pooling)` with the element type of `x`, and `is_pooled` as a compile-time constant.
template <class Body> void dispatch_variant(const Tensor& x, bool is_pooled, Body body) {
  dispatch_float_type(x, [&](auto type) { is_pooled ? body(type, std::true_type{}) : body(type, std::false_type{}); });
}

void bias_relu_forward(Tensor x, Tensor bias, Tensor out, Tensor indices) {
  const LaunchConfig config(out, indices.data, INT32_MAX);
  dispatch_variant(x, indices.data, [&](auto type, auto pooling) {
    using T = decltype(type);
    launch<bias_relu_forward_kernel<T, decltype(pooling)::value>>(config.grid, config.block, 0, x.as<const T>(),
                                                                  bias.as<const float>(), out.as<T>(),
                                                                  indices.as<uint8_t>(), config.shape);
  });
}

void bias_relu_backward(Tensor gradient, Tensor saved, bool is_pooled, Tensor dx, Tensor partials) {
  const LaunchConfig config(gradient, is_pooled, partials.size[0]);
  dispatch_variant(gradient, is_pooled, [&](auto type, auto pooling) {
    using T = decltype(type);
    launch<bias_relu_backward_kernel<T, decltype(pooling)::value>>(
        config.grid, config.block, kThreadCount * kVectorWidth<T> * sizeof(float), gradient.as<const T>(),
        saved.as<const void>(), dx.as<T>(), partials.as<float>(), config.shape);
  });
}

FASTVAR_KERNEL(bias_relu_task_count);
FASTVAR_KERNEL(bias_relu_forward);
FASTVAR_KERNEL(bias_relu_backward);

#endif

}  // namespace

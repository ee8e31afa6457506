// 3×3 pools over feature maps [images, height, width, channels]; see fastvar/ops/pool.py.
// Each device defines `for_each_pixel`, which calls a functor for every pixel and channel group. Where the functor's
// `is_interior_pixel` is true, the loop may pass `is_interior` as a constant, which removes the bounds checks.
#pragma once

#include "common/lanes.h"

namespace fastvar {
namespace {

template <class T> struct FeatureMap {
  T* data;
  int image_count, channel_count, height, width, pixel_stride;

  FeatureMap(const Tensor& tensor)
      : data(tensor.as<T>()), image_count(tensor.size[0]), channel_count(tensor.size[3]), height(tensor.size[1]),
        width(tensor.size[2]), pixel_stride(tensor.stride[2]) {}
  FASTVAR_METHOD bool contains(int y, int x) const {
    return unsigned(y) < unsigned(height) && unsigned(x) < unsigned(width);
  }
  FASTVAR_METHOD bool contains_square(int y, int x, int side) const {
    return contains(y, x) && contains(y + side - 1, x + side - 1);
  }
  FASTVAR_METHOD T* get_address(int image, int y, int x, Lanes lanes) const {
    return data + ((int64_t{image} * height + y) * width + x) * pixel_stride + lanes.channel;
  }
  // Clamps (y, x) to the map. Loads are then unconditional, so all loads of a window can be in flight together.
  FASTVAR_METHOD T* get_clamped_address(int image, int y, int x, Lanes lanes, bool is_interior) const {
    if (is_interior) return get_address(image, y, x, lanes);
    return get_address(image, y < 0 ? 0 : y < height ? y : height - 1, x < 0 ? 0 : x < width ? x : width - 1, lanes);
  }
};

template <class Functor>
void for_each_pixel(const Functor& functor, int image_count, int height, int width, int channel_count);
FASTVAR_INLINE Values read_bytes(const uint8_t* address, Lanes lanes);
FASTVAR_INLINE void write_bytes(uint8_t* address, Values values, Lanes lanes);
// Returns `values` in the lanes where `key` equals `expected`, else zero.
FASTVAR_INLINE Values select_equal(Values key, float expected, Values values);

template <class T> struct AveragePool {
  FeatureMap<T> x, out;

  bool is_interior_pixel(int y, int column) const { return x.contains_square(y - 1, column - 1, 3); }

  FASTVAR_LANE_METHOD void operator()(int image, int y, int column, Lanes lanes, bool is_interior = false) const {
    Values sum{};
    FASTVAR_UNROLL
    for (int tap = 0; tap < 9; ++tap) {
      const int i = y + tap / 3 - 1, j = column + tap % 3 - 1;
      const Values value = lanes.read(x.get_clamped_address(image, i, j, lanes, is_interior));
      if (is_interior || x.contains(i, j)) sum += value;
    }
    lanes.write(out.get_address(image, y, column, lanes), sum * (1.f / 9));
  }
};

// Writes the first x with the largest x·scale in each window, and its tap index. `scale` may be null.
template <class T> struct MaxPool {
  FeatureMap<T> x, out;
  FeatureMap<uint8_t> indices;
  const float* scale;
  int stride, padding;

  bool is_interior_pixel(int y, int column) const {
    return x.contains_square(y * stride - padding, column * stride - padding, 3);
  }

  FASTVAR_LANE_METHOD void operator()(int image, int y, int column, Lanes lanes, bool is_interior = false) const {
    const Values one = Values{} + 1.f;
    const Values sign = scale ? select_greater(Values{}, lanes.read(scale + lanes.channel), 0.f - one, one) : one;
    const int top = y * stride - padding, left = column * stride - padding;
    Values maximum = Values{} - INFINITY, argmax = Values{} + float(is_interior ? 0 : 3 * (top < 0) + (left < 0));
    Values nan_term{};
    FASTVAR_UNROLL
    for (int tap = 0; tap < 9; ++tap) {
      const int i = top + tap / 3, j = left + tap % 3;
      const Values value = lanes.read(x.get_clamped_address(image, i, j, lanes, is_interior)) * sign;
      if (!is_interior && !x.contains(i, j)) continue;
      argmax = select_greater(value, maximum, Values{} + float(tap), argmax);
      maximum = select_greater(value, maximum, value, maximum);
      nan_term += value * 0.f;  // propagates NaN and infinity, which the comparisons would drop
    }
    lanes.write(out.get_address(image, y, column, lanes), maximum * sign + nan_term);
    write_bytes(indices.get_address(image, y, column, lanes), argmax, lanes);
  }
};

// Routes each gradient to its window's argmax, and adds slope·x + intercept unless `slope` is null.
// One call covers kStride × kStride input pixels, which lie in the same windows.
template <class T, int kStride> struct MaxPoolGradient {
  static constexpr int kWindowCount = kStride == 1 ? 3 : 2;
  FeatureMap<T> gradient, x, result;
  FeatureMap<uint8_t> indices;
  const float *slope, *intercept;
  int padding;

  bool is_interior_pixel(int y, int column) const {
    return gradient.contains_square(y - kWindowCount + 1, column - kWindowCount + 1, kWindowCount) &&
           result.contains_square(y * kStride - padding, column * kStride - padding, kStride);
  }

  FASTVAR_LANE_METHOD void operator()(int image, int y, int column, Lanes lanes, bool is_interior = false) const {
    Values sums[kStride * kStride] = {};
    FASTVAR_UNROLL
    for (int pixel = 0; pixel < kStride * kStride; ++pixel)
      if (slope) {
        const T* input = x.get_clamped_address(image, y * kStride + pixel / kStride - padding,
                                               column * kStride + pixel % kStride - padding, lanes, is_interior);
        sums[pixel] = lanes.read(input) * lanes.read(slope + lanes.channel) + lanes.read(intercept + lanes.channel);
      }
    FASTVAR_UNROLL
    for (int window = 0; window < kWindowCount * kWindowCount; ++window) {
      const int window_y = window / kWindowCount, window_x = window % kWindowCount;
      const Values g =
          lanes.read(gradient.get_clamped_address(image, y - window_y, column - window_x, lanes, is_interior));
      const Values argmax =
          read_bytes(indices.get_clamped_address(image, y - window_y, column - window_x, lanes, is_interior), lanes);
      if (!is_interior && !gradient.contains(y - window_y, column - window_x)) continue;
      FASTVAR_UNROLL
      for (int pixel = 0; pixel < kStride * kStride; ++pixel) {
        const int i = window_y * kStride + pixel / kStride, j = window_x * kStride + pixel % kStride;
        if (i < 3 && j < 3) sums[pixel] += select_equal(argmax, float(3 * i + j), g);
      }
    }
    FASTVAR_UNROLL
    for (int pixel = 0; pixel < kStride * kStride; ++pixel) {
      const int i = y * kStride + pixel / kStride - padding, j = column * kStride + pixel % kStride - padding;
      if (is_interior || result.contains(i, j)) lanes.write(result.get_address(image, i, j, lanes), sums[pixel]);
    }
  }
};

#ifndef __CUDACC_RTC__

void average_pool(Tensor x, Tensor out) {
  dispatch_float_type(x, [&](auto element) {
    for_each_pixel(AveragePool<decltype(element)>{x, out}, out.size[0], out.size[1], out.size[2], out.size[3]);
  });
}

void max_pool_forward(Tensor x, Tensor scale, int64_t stride, int64_t padding, Tensor out, Tensor indices) {
  dispatch_float_type(x, [&](auto element) {
    const MaxPool<decltype(element)> functor{x, out, indices, scale.as<float>(), int(stride), int(padding)};
    for_each_pixel(functor, out.size[0], out.size[1], out.size[2], out.size[3]);
  });
}

void max_pool_backward(Tensor gradient, Tensor indices, Tensor x, Tensor slope, Tensor intercept, int64_t stride,
                       int64_t padding, Tensor result) {
  const auto run_with_stride = [&](auto element, auto fixed_stride) {
    const MaxPoolGradient<decltype(element), decltype(fixed_stride)::value> functor{
        gradient, x, result, indices, slope.as<float>(), intercept.as<float>(), int(padding)};
    for_each_pixel(functor, result.size[0], ceil_div(result.size[1] + padding, stride),
                   ceil_div(result.size[2] + padding, stride), result.size[3]);
  };
  dispatch_float_type(gradient, [&](auto element) {
    if (stride == 1) run_with_stride(element, std::integral_constant<int, 1>{});
    else run_with_stride(element, std::integral_constant<int, 2>{});
  });
}

#endif

}  // namespace
}  // namespace fastvar

#define FASTVAR_POOL_KERNELS        \
  FASTVAR_KERNEL(average_pool);     \
  FASTVAR_KERNEL(max_pool_forward); \
  FASTVAR_KERNEL(max_pool_backward)

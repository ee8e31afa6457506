#include "common/registers.h"

#include "bias_relu/bias_relu.h"

namespace {

using namespace fastvar;
using namespace fastvar::bias_relu;

typedef uint8_t ByteVec __attribute__((vector_size(kLaneCount)));

constexpr int64_t kPixelsPerTask = 1024;

template <class Body> void for_each_pixel(const Tensor& out, Body body) {
  const int64_t pixel_count = count_pixels(out), width = out.size[2];
#pragma omp parallel for schedule(static)
  for (int64_t task = 0; task < ceil_div(pixel_count, kPixelsPerTask); ++task) {
    int64_t column = task * kPixelsPerTask % width;
    for (int64_t pixel = task * kPixelsPerTask; pixel < std::min(pixel_count, (task + 1) * kPixelsPerTask); ++pixel) {
      body(task, pixel, column);
      if (++column == width) column = 0;
    }
  }
}

int64_t bias_relu_task_count(Tensor out) { return ceil_div(count_pixels(out), kPixelsPerTask); }

// Pools if `indices` is not None, and writes each window's argmax to it.
void bias_relu_forward(Tensor x, Tensor bias, Tensor out, Tensor indices) {
  const int64_t width = out.size[2], channel_count = out.size[3];
  dispatch_float_type(x, [&](auto type) {
    using T = decltype(type);
    const T* source = x.as<T>();
    const float* shift = bias.as<float>();
    T* result = out.as<T>();
    uint8_t* index_data = indices.as<uint8_t>();
    if (!index_data)
      return for_each_pixel(out, [=](int64_t, int64_t pixel, int64_t) {
        for_each_vector(channel_count, [&](int64_t c, auto lane_count) {
          const int64_t offset = pixel * channel_count + c;
          store(result + offset, relu(load(source + offset, lane_count) + load(shift + c, lane_count)), lane_count);
        });
      });
    for_each_pixel(out, [=](int64_t, int64_t pixel, int64_t column) {
      for_each_vector(channel_count, [&](int64_t c, auto lane_count) {
        FloatVec corners[4];
        for (int i = 0; i < 4; ++i)
          corners[i] = load(source + get_corner_index(pixel, column, width, i) * channel_count + c, lane_count);
        const auto maximum = max_pool_window(corners, load(shift + c, lane_count));
        const ByteVec bytes = __builtin_convertvector(__builtin_convertvector(maximum.argmax, IntVec), ByteVec);
        store(result + pixel * channel_count + c, maximum.value, lane_count);
        std::memcpy(index_data + pixel * channel_count + c, &bytes, lane_count);
      });
    });
  });
}

// `saved` is the forward pass's `indices` if `is_pooled`, else its output. `partials` is [bias_relu_task_count, C]; its
// sum over tasks is the bias gradient.
void bias_relu_backward(Tensor gradient, Tensor saved, bool is_pooled, Tensor dx, Tensor partials) {
  const int64_t width = gradient.size[2], channel_count = gradient.size[3];
  float* sums = partials.as<float>();
  std::memset(sums, 0, partials.size[0] * channel_count * sizeof(float));
  dispatch_float_type(gradient, [&](auto type) {
    using T = decltype(type);
    const T *dy = gradient.as<T>(), *out = saved.as<T>();
    const uint8_t* index_data = saved.as<uint8_t>();
    T* result = dx.as<T>();
    if (!is_pooled)
      return for_each_pixel(gradient, [=](int64_t task, int64_t pixel, int64_t) {
        for_each_vector(channel_count, [&](int64_t c, auto lane_count) {
          const int64_t offset = pixel * channel_count + c;
          const FloatVec masked =
              select_greater(load(out + offset, lane_count), FloatVec{}, load(dy + offset, lane_count), FloatVec{});
          store(result + offset, masked, lane_count);
          store(sums + task * channel_count + c, load(sums + task * channel_count + c, lane_count) + masked,
                lane_count);
        });
      });
    for_each_pixel(gradient, [=](int64_t task, int64_t pixel, int64_t column) {
      for_each_vector(channel_count, [&](int64_t c, auto lane_count) {
        ByteVec bytes{};
        std::memcpy(&bytes, index_data + pixel * channel_count + c, lane_count);
        const FloatVec argmax = __builtin_convertvector(__builtin_convertvector(bytes, IntVec), FloatVec);
        FloatVec remainder = load(dy + pixel * channel_count + c, lane_count);
        const FloatVec masked = select_greater(broadcast(kNoArgmax), argmax, remainder, FloatVec{});
        store(sums + task * channel_count + c, load(sums + task * channel_count + c, lane_count) + masked, lane_count);
        for (int i = 0; i < 4; ++i)
          store(result + get_corner_index(pixel, column, width, i) * channel_count + c,
                extract_corner_gradient(remainder, argmax, i), lane_count);
      });
    });
  });
}

}  // namespace

FASTVAR_KERNEL(bias_relu_task_count);
FASTVAR_KERNEL(bias_relu_forward);
FASTVAR_KERNEL(bias_relu_backward);

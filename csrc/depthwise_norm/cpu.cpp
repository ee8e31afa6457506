// A 7×7 depthwise convolution fused with a layer norm over the channels, one cached strip of outputs at a time.
#include "common/lanes.h"

namespace {

using namespace fastvar;

constexpr int kKernelSize = 7, kPadding = kKernelSize / 2, kStripWidth = 8;

// Accumulates one kernel row into the strip that starts at `first_column`. Each pixel is loaded once for seven taps.
template <class T>
FASTVAR_INLINE void accumulate_row(const T* row, const float* taps, int64_t first_column, int64_t width,
                                   int64_t channel_count, FloatVec (&sums)[kStripWidth]) {
  FloatVec weights[kKernelSize];
  FASTVAR_UNROLL for (int tap = 0; tap < kKernelSize; ++tap) weights[tap] = load(taps + tap * channel_count);
  FASTVAR_UNROLL for (int index = 0; index < kStripWidth + kKernelSize - 1; ++index) {
    const int64_t column = first_column + index - kPadding;
    if (column < 0 || column >= width) continue;
    const FloatVec pixel = load(row + column * channel_count);
    FASTVAR_UNROLL for (int tap = 0; tap < kKernelSize; ++tap)
      if (index - tap >= 0 && index - tap < kStripWidth) sums[index - tap] += pixel * weights[tap];
  }
}

template <class T>
FASTVAR_INLINE void normalize_pixel(const float* pixel, const float* scale, const float* shift, float epsilon,
                                    int64_t channel_count, T* out) {
  FloatVec sum{}, square_sum{};
  for (int64_t c = 0; c < channel_count; c += kLaneCount) sum += load(pixel + c);
  const float mean = sum_lanes(sum) / channel_count;
  for (int64_t c = 0; c < channel_count; c += kLaneCount)
    square_sum += (load(pixel + c) - mean) * (load(pixel + c) - mean);
  const float inverse_std = 1 / std::sqrt(sum_lanes(square_sum) / channel_count + epsilon);
  for (int64_t c = 0; c < channel_count; c += kLaneCount)
    store(out + c, (load(pixel + c) - mean) * inverse_std * load(scale + c) + load(shift + c));
}

// x, out: contiguous [N,H,W,C], with C a multiple of 16. taps: float32 [7,7,C]. bias, scale, shift: float32 [C].
void depthwise_norm(Tensor x, Tensor taps, Tensor bias, Tensor scale, Tensor shift, double epsilon, Tensor out) {
  const int64_t height = x.size[1], width = x.size[2], channel_count = x.size[3], row_size = width * channel_count;
  const int64_t thread_count = omp_get_max_threads(), strip_size = kStripWidth * channel_count;
  float* const workspace = static_cast<float*>(get_workspace(thread_count * strip_size * sizeof(float)));
  dispatch_float_type(x, [&](auto type) {
    using T = decltype(type);
#pragma omp parallel for schedule(guided) num_threads(thread_count)
    for (int64_t row = 0; row < x.size[0] * height; ++row) {
      float* const strip = workspace + omp_get_thread_num() * strip_size;
      const int64_t y = row % height;
      const int64_t rows_above = std::min<int64_t>(y, kPadding), end_dy = std::min<int64_t>(height - y, kPadding + 1);
      for (int64_t first_column = 0; first_column < width; first_column += kStripWidth) {
        for (int64_t c = 0; c < channel_count; c += kLaneCount) {
          FloatVec sums[kStripWidth];
          FASTVAR_UNROLL for (int i = 0; i < kStripWidth; ++i) sums[i] = load(bias.as<float>() + c);
          for (int64_t dy = -rows_above; dy < end_dy; ++dy)
            accumulate_row(x.as<T>() + (row + dy) * row_size + c,
                           taps.as<float>() + (dy + kPadding) * kKernelSize * channel_count + c, first_column, width,
                           channel_count, sums);
          FASTVAR_UNROLL for (int i = 0; i < kStripWidth; ++i) store(strip + i * channel_count + c, sums[i]);
        }
        for (int64_t i = 0; i < std::min<int64_t>(kStripWidth, width - first_column); ++i)
          normalize_pixel(strip + i * channel_count, scale.as<float>(), shift.as<float>(), epsilon, channel_count,
                          out.as<T>() + row * row_size + (first_column + i) * channel_count);
      }
    }
  });
}

}  // namespace

FASTVAR_KERNEL(depthwise_norm);

// im2col: the source window of each output pixel, as one row of a matrix.
#pragma once

#include <array>

#include "gemm_conv/product.h"

namespace fastvar {
namespace {

// Along one axis, output i reads `tap_count` source pixels from `first + i·step`, and multiplies the j-th by kernel tap
// `first_tap + j·tap_step`. It is written at `first_output + i·output_step`.
struct Axis {
  int output_count, tap_count, first, step, first_tap, tap_step, first_output, output_step;

  static Axis make_forward(int output_count, int tap_count, int stride, int padding) {
    return {output_count, tap_count, -padding, stride, 0, 1, 0, 1};
  }

  // The inputs at one `phase` of the stride use the same taps, so their gradient is a convolution of stride 1.
  static Axis make_backward(int input_count, int tap_count, int stride, int padding, int phase) {
    const int lowest_tap = (phase + padding) % stride, phase_tap_count = ceil_div(tap_count - lowest_tap, stride);
    return {int(ceil_div(input_count - phase, stride)), phase_tap_count,
            (phase + padding) / stride - (phase_tap_count - 1), 1, lowest_tap + (phase_tap_count - 1) * stride, -stride,
            phase, stride};
  }
};
using Axes = std::array<Axis, 3>;

struct Geometry {
  int stride[3], padding[3];

  Axes get_forward_axes(const Tensor& weight, const Tensor& y) const {
    Axes axes;
    for (int i = 0; i < 3; ++i) axes[i] = Axis::make_forward(y.size[2 + i], weight.size[2 + i], stride[i], padding[i]);
    return axes;
  }

  int count_phases() const { return stride[0] * stride[1] * stride[2]; }

  Axes get_backward_axes(const Tensor& weight, const Tensor& dx, int phase) const {
    Axes axes;
    for (int i = 0; i < 3; phase /= stride[i++])
      axes[i] = Axis::make_backward(dx.size[2 + i], weight.size[2 + i], stride[i], padding[i], phase % stride[i]);
    return axes;
  }
};

template <class T>
class Windows {
 public:
  const Axes axes;
  const int64_t channel_count, window_count, depth;

  Windows(const Tensor& source, const Axes& axes)
      : axes(axes), channel_count(source.size[1]),
        window_count(source.size[0] * axes[0].output_count * axes[1].output_count * axes[2].output_count),
        depth(channel_count * axes[0].tap_count * axes[1].tap_count * axes[2].tap_count), source_(source),
        is_in_place_(channel_count % kLaneCount == 0 && is_one_pixel(0) && is_one_pixel(1) && is_one_pixel(2)) {}

  // Returns the vectors per row. One is padding, since copies write whole vectors.
  int64_t get_row_size() const { return is_in_place_ ? 0 : (ceil_div(depth * sizeof(T), sizeof(FloatVec)) + 1) | 1; }

  // Points `rows` at `row_count` windows, which are copied to `buffer` unless each is one pixel, and writes the
  // `offsets` of their outputs in y. Returns a prefetcher for the source of the next windows.
  FASTVAR_NOINLINE Prefetcher gather_rows(int64_t first_window, int row_count, FloatVec* buffer, const T** rows,
                                          const Tensor& y, int64_t* offsets, int64_t call_count) const {
    const auto [axis_t, axis_y, axis_x] = axes;
    int64_t column = first_window % axis_x.output_count, row = first_window / axis_x.output_count % axis_y.output_count;
    const int64_t plane = first_window / axis_x.output_count / axis_y.output_count;
    int64_t frame = plane % axis_t.output_count, clip = plane / axis_t.output_count;
    // Local copies, which stores cannot alias.
    const Tensor source = source_, target = y;
    const int64_t size = get_row_size(), run_length = axis_x.tap_count * channel_count;
    const int64_t *stride = source.stride, *y_stride = target.stride;
    const bool is_contiguous = axis_x.tap_count == 1 || stride[4] == channel_count, is_in_place = is_in_place_;
    const T *first_origin = nullptr, *origin = nullptr;
    for (int i = 0; i < row_count; ++i) {
      const int t = axis_t.first + frame * axis_t.step, top = axis_y.first + row * axis_y.step;
      const int left = axis_x.first + column * axis_x.step;
      origin = source.as<T>() + clip * stride[0] + t * stride[2] + top * stride[3] + left * stride[4];
      if (i == 0) first_origin = origin;
      const bool is_interior = (t | top | left) >= 0 && t + axis_t.tap_count <= source.size[2] &&
                               top + axis_y.tap_count <= source.size[3] && left + axis_x.tap_count <= source.size[4];
      T* destination = reinterpret_cast<T*>(buffer + i * size);
      rows[i] = is_in_place ? origin : destination;
      if (!is_interior || !is_contiguous) {
        copy_with_padding(destination, origin, t, top, left);
      } else if (!is_in_place) {
        for (int j = 0; j < axis_t.tap_count; ++j)
          for (int k = 0; k < axis_y.tap_count; ++k)
            destination = copy_values(destination, origin + j * stride[2] + k * stride[3], run_length);
      }
      offsets[i] = clip * y_stride[0] + (axis_t.first_output + frame * axis_t.output_step) * y_stride[2] +
                   (axis_y.first_output + row * axis_y.output_step) * y_stride[3] +
                   (axis_x.first_output + column * axis_x.output_step) * y_stride[4];
      if (++column < axis_x.output_count) continue;
      column = 0;
      if (++row < axis_y.output_count) continue;
      row = 0;
      if (++frame == axis_t.output_count) frame = 0, ++clip;
    }
    const T* const end_address =
        origin + (axis_t.tap_count - 1) * stride[2] + (axis_y.tap_count - 1) * stride[3] + axis_x.tap_count * stride[4];
    return {end_address, (origin - first_origin + channel_count) * int64_t{sizeof(T)}, call_count};
  }

 private:
  static constexpr int kWidth = sizeof(FloatVec) / sizeof(T);

  FASTVAR_METHOD bool is_in_bounds(int axis, int index) const { return uint64_t(index) < uint64_t(source_.size[axis]); }

  bool is_one_pixel(int i) const {
    const Axis& axis = axes[i];
    return axis.tap_count == 1 && is_in_bounds(2 + i, axis.first) &&
           is_in_bounds(2 + i, axis.first + (axis.output_count - 1) * axis.step);
  }

  // Both functions write whole vectors, zero-padded, so a row of odd depth ends on a whole word.
  FASTVAR_INLINE T* fill_zeros(T* destination, int64_t length) {
    for (int64_t index = 0; index < length; index += kWidth) {
      store(reinterpret_cast<float*>(destination + index), FloatVec{});
      asm("");  // or the loop becomes a call to memset, which costs more than these few stores
    }
    return destination + length;
  }
  FASTVAR_INLINE T* copy_values(T* destination, const T* source, int64_t length) {
    int64_t index = 0;
    for (; index + kWidth <= length; index += kWidth) {
      store(reinterpret_cast<float*>(destination + index), load(reinterpret_cast<const float*>(source + index)));
      asm("");
    }
    if (index == length) return destination + length;
#ifdef __AVX512F__
    _mm512_storeu_si512(destination + index,
                        _mm512_maskz_loadu_epi8((1ull << (length - index) * sizeof(T)) - 1, source + index));
#else
    fill_zeros(destination + index, 1), std::memcpy(destination + index, source + index, (length - index) * sizeof(T));
#endif
    return destination + length;
  }

  FASTVAR_NOINLINE void copy_with_padding(T* destination, const T* origin, int t, int top, int left) const {
    const int tap_count = axes[2].tap_count, first = std::clamp(-left, 0, tap_count);
    const int end = std::clamp<int>(source_.size[4] - left, first, tap_count), taps_t = axes[0].tap_count;
    const int taps_y = axes[1].tap_count;
    const int64_t width = channel_count, pixel_stride = source_.stride[4], row_stride = source_.stride[3];
    const int64_t frame_stride = source_.stride[2];
    const int pixels_per_copy = pixel_stride == width ? end - first : 1;
    for (int i = 0; i < taps_t; ++i)
      for (int j = 0; j < taps_y; ++j) {
        if (!is_in_bounds(2, t + i) || !is_in_bounds(3, top + j)) {
          destination = fill_zeros(destination, tap_count * width);
          continue;
        }
        destination = fill_zeros(destination, first * width);
        for (int k = first; k < end; k += pixels_per_copy)
          destination = copy_values(destination, origin + i * frame_stride + j * row_stride + k * pixel_stride,
                                    pixels_per_copy * width);
        destination = fill_zeros(destination, (tap_count - end) * width);
      }
    fill_zeros(destination, 1);
  }

  const Tensor source_;
  const bool is_in_place_;
};

}  // namespace
}  // namespace fastvar

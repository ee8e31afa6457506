// Shared by the CPU convolutions in gemm_conv and winograd. Feature maps are [B,C,T,H,W], with channel stride 1.
#pragma once

#include <vector>

#include "common/simd.h"

#define FASTVAR_LAMBDA __attribute__((always_inline))
#define FASTVAR_NOINLINE __attribute__((noinline))  // gives each stage its own register allocation

namespace fastvar {
namespace {

// Views a [B,C,H,W] tensor as [B,C,1,H,W].
Tensor view_as_clip(Tensor x) {
  if (x.ndim != 4) return x;
  for (int axis = 4; axis > 2; --axis) x.size[axis] = x.size[axis - 1], x.stride[axis] = x.stride[axis - 1];
  x.ndim = 5, x.size[2] = 1;
  return x;
}

FloatVec* get_vector_workspace(int64_t vector_count) {
  return static_cast<FloatVec*>(get_workspace(vector_count * sizeof(FloatVec)));
}

// Returns the even (`parity` 0) or odd (1) lanes of the concatenation of a and b.
FASTVAR_INLINE FloatVec deinterleave_lanes(FloatVec a, FloatVec b, int parity) {
  IntVec lanes;
  FASTVAR_UNROLL for (int lane = 0; lane < kLaneCount; ++lane) lanes[lane] = 2 * lane + parity;
  return shuffle_lanes(a, b, lanes);
}

FASTVAR_INLINE void transpose_lanes(FloatVec* rows) {
  FASTVAR_UNROLL for (int width = 1; width < kLaneCount; width *= 2) {
    FloatVec shuffled[kLaneCount];
    FASTVAR_UNROLL for (int i = 0; i < kLaneCount; ++i)
      shuffled[i] = deinterleave_lanes(rows[2 * i % kLaneCount], rows[2 * i % kLaneCount + 1], 2 * i / kLaneCount);
    FASTVAR_UNROLL for (int i = 0; i < kLaneCount; ++i) rows[i] = shuffled[i];
  }
}

enum Activation { kIdentity, kRelu, kGelu };

// x·Φ(x). The normal tail is Abramowitz and Stegun's 7.1.28, whose error is below 3e-7.
FASTVAR_INLINE FloatVec gelu(FloatVec x) {
  const FloatVec magnitude = select_greater(x, FloatVec{}, x, -x), z = magnitude * 0.70710678f;
  FloatVec power = broadcast(0.0000430638f);
  for (float coefficient : {0.0002765672f, 0.0001520143f, 0.0092705272f, 0.0422820123f, 0.0705230784f, 1.f})
    power = power * z + coefficient;
  for (int doubling = 0; doubling < 4; ++doubling) power *= power;
  return 0.5f * (x + magnitude - magnitude / power);
}

// y = activation(product·scale + shift + residual). scale, shift and residual may be null. residual has y's strides.
template <class T>
struct Epilogue {
  T* y;
  const T* residual;
  const float *scale, *shift;
  int64_t activation;

  Epilogue(const Tensor& y, const Tensor& residual, const Tensor& scale, const Tensor& shift, int64_t activation)
      : y(y.as<T>()),
        residual(residual.as<T>()),
        scale(scale.as<float>()),
        shift(shift.as<float>()),
        activation(activation) {}

  // Writes one vector of channels, and accumulates the sum and the sum of squares of the outputs.
  struct Writer {
    T* y;
    const T* residual;
    bool is_gelu;
    FloatVec scale, shift, lower_bound, sum, square_sum;

    FASTVAR_METHOD void operator()(int64_t pixel, FloatVec product) {
      FloatVec values = product * scale + shift;
      if (residual) values += load(residual + pixel);
      if (is_gelu) values = gelu(values);
      store(y + pixel, select_greater(lower_bound, values, lower_bound, values));  // this operand order propagates NaN
      sum += values, square_sum += values * values;
    }
    FASTVAR_METHOD void accumulate_sums(float* sums, int64_t channel_count) const {
      store(sums, load(sums) + sum), store(sums + channel_count, load(sums + channel_count) + square_sum);
    }
  };

  FASTVAR_METHOD Writer make_writer(int64_t channel) const {
    return {y + channel,
            residual ? residual + channel : nullptr,
            activation == kGelu,
            scale ? load(scale + channel) : broadcast(1),
            shift ? load(shift + channel) : FloatVec{},
            broadcast(activation == kRelu ? 0 : -INFINITY),
            FloatVec{},
            FloatVec{}};
  }
};

// The sums [2,K] of an output and of its squares. Partial sums are added in a fixed order, for any thread count.
class OutputSums {
 public:
  OutputSums(const Tensor& sums, int64_t part_count, int64_t channel_count)
      : result_(sums.as<float>()), size_(2 * channel_count), partial_(result_ ? part_count * size_ : 0) {}

  float* get_partial_sums(int64_t index) { return result_ ? &partial_[index * size_] : nullptr; }

  void write_totals() const {
    if (!result_) return;
    std::vector<double> total(size_);
    for (size_t first = 0; first < partial_.size(); first += size_)
      for (int64_t i = 0; i < size_; ++i) total[i] += partial_[first + i];
    std::copy(total.begin(), total.end(), result_);
  }

 private:
  float* result_;
  int64_t size_;
  std::vector<float> partial_;
};

// Partitions a weight gradient among threads: `length` pixels or tiles into parts, each with its own partial gradient,
// and `panel_count` column panels into shards. Calls body(first, end, first_panel, end_panel, gradient, workspace),
// where the workspace has `workspace_size` vectors.
template <class Body>
void partition_weight_gradient(const Tensor& dw, int64_t length, int64_t chunk_size, int64_t panel_count,
                               int64_t workspace_size, Body body) {
  constexpr int64_t kMaxPartialSums = 1 << 25, kSmallGradientSize = 1 << 19;
  const int64_t thread_count = omp_get_max_threads();
  const int64_t size = dw.size[0] * dw.size[1] * dw.size[2] * dw.size[3] * dw.size[4];
  // Splitting the columns repeats some packing; splitting the pixels costs a pass over each part's gradient.
  const int64_t max_part_count = size > kSmallGradientSize && length < 8 * chunk_size * thread_count
                                     ? ceil_div(thread_count, panel_count)
                                     : thread_count;
  const int64_t part_count =
      std::clamp<int64_t>(std::min(length / chunk_size, kMaxPartialSums / size), 1, max_part_count);
  const int64_t shard_count = std::min(panel_count, thread_count / part_count);
  FloatVec* const memory = get_vector_workspace(thread_count * workspace_size + (part_count - 1) * size / kLaneCount);
  float* const result = dw.as<float>();
  float* const partials = reinterpret_cast<float*>(memory + thread_count * workspace_size);
#pragma omp parallel num_threads(thread_count)
  {
#pragma omp for
    for (int64_t task = 0; task < part_count * shard_count; ++task) {
      const int64_t part = task / shard_count, shard = task % shard_count;
      body(part * length / part_count, (part + 1) * length / part_count, shard * panel_count / shard_count,
           (shard + 1) * panel_count / shard_count, part ? partials + (part - 1) * size : result,
           memory + omp_get_thread_num() * workspace_size);
    }
#pragma omp for nowait
    for (int64_t offset = 0; offset < (part_count > 1 ? size : 0); offset += kLaneCount) {
      FloatVec sum = load(result + offset);
      for (int64_t part = 1; part < part_count; ++part) sum += load(partials + (part - 1) * size + offset);
      store(result + offset, sum);
    }
  }
}

}  // namespace
}  // namespace fastvar

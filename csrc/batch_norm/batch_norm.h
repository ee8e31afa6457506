// Batch norm fused with ReLU and a residual, over up to four [rows, channels] matrices in one launch. The formulas are
// in fastvar/ops/batch_norm/kernels.py. Each device defines the loops declared below.
#pragma once

#include "common/lanes.h"

namespace fastvar {
namespace {

constexpr int kMaxTensorCount = 4;
enum Coefficient { kMean, kInverseStd, kScale, kShift };
enum Gradient { kWeight, kBias, kOffset, kSlope, kIntercept };

template <class T> struct Column {
  T* data;
  int stride;
  FASTVAR_METHOD explicit operator bool() const { return data; }
  FASTVAR_METHOD T* operator[](int64_t row) const { return data + row * stride; }
};

// A view of matrices or vectors concatenated along the channel axis. It may be empty.
template <class T> struct ConcatView {
  T* data[kMaxTensorCount] = {};
  int stride[kMaxTensorCount] = {};
  int start[kMaxTensorCount + 1] = {};

#ifndef __CUDACC_RTC__
  ConcatView(TensorList tensors) {
    if (tensors.count > kMaxTensorCount) throw std::invalid_argument("batch norm: expected at most 4 tensors");
    for (int i = 0; i < kMaxTensorCount; ++i) {
      const Tensor* tensor = i < tensors.count ? tensors.data + i : nullptr;
      start[i + 1] = start[i] + (tensor ? tensor->size[tensor->ndim - 1] : 0);
      if (tensor) data[i] = tensor->as<T>(), stride[i] = tensor->stride[0];
    }
  }
#endif
  FASTVAR_METHOD int channel_count() const { return start[kMaxTensorCount]; }
  FASTVAR_METHOD Column<T> get_column(int channel) const {
    Column<T> result{};
    for (int i = 0; i < kMaxTensorCount; ++i)
      if (channel >= start[i] && channel < start[i + 1]) result = {data[i] + (channel - start[i]), stride[i]};
    return result;
  }
  FASTVAR_METHOD T& operator[](int channel) const { return *get_column(channel).data; }
};

// A [rows, channels] float table, or [chunks, 2, channels] of partial sums.
struct Table {
  float* data;
  int channel_count, chunk_count, stride;
  Table(const Tensor& table)
      : data(table.as<float>()), channel_count(data ? table.size[table.ndim - 1] : 0),
        chunk_count(data ? table.size[0] : 0), stride(table.ndim == 2 ? table.stride[0] : channel_count) {}
  FASTVAR_METHOD float* get_address(int row, int channel) const { return data + int64_t{row} * stride + channel; }
};

struct Sums { Values first, second; };

// A pass has `get_tensors()`, and a `Worker` that reads and then processes one row of a group of channels. If
// Pass::kHasSums, the sums of each chunk of rows are written to `partials`.
template <class Pass> void run_row_pass(const Pass& pass, int64_t row_count, Table partials);
// Calls `functor(channel, first_sum, second_sum)` with the totals of `partials`.
template <class Functor> void for_each_channel(const Functor& functor, int channel_count, Table partials);
int64_t batch_norm_chunk_count(TensorList x);

// Sums are centered on the first row (the pivot), which avoids cancellation in the variance when the mean is large.
template <class T> struct MomentsPass {
  static constexpr bool kHasSums = true;
  static constexpr int kInputCount = 1;
  ConcatView<T> x;

  struct Worker {
    Lanes lanes;
    Column<T> x;
    Values pivot;
    FASTVAR_LANE_METHOD Worker(const MomentsPass& pass, Lanes lanes)
        : lanes(lanes), x(pass.x.get_column(lanes.channel)), pivot(lanes.read(x[0])) {}
    FASTVAR_LANE_METHOD auto read_row(int64_t row) const { return lanes.read_raw(x[row]); }
    FASTVAR_LANE_METHOD void process_row(int64_t, Lanes::RawValues<T> raw, Sums& sums) const {
      const Values centered = lanes.to_values(raw) - pivot;
      sums.first += centered;
      sums.second += centered * centered;
    }
  };
  const ConcatView<T>& get_tensors() const { return x; }
};

template <class T> struct CoefficientFunctor {
  ConcatView<T> pivot;  // empty if the sums are not centered
  ConcatView<float> weight, bias, offset, running_mean, running_variance;
  int64_t* counters[kMaxTensorCount];
  Table coefficients;
  double row_count;  // 0: use the running statistics
  float momentum, epsilon;

  FASTVAR_LANE_METHOD void operator()(int c, double sum, double square_sum) const {
    const float channel_offset = offset.channel_count() ? offset[c] : 0.f;
    float mean = running_mean[c] - channel_offset, variance = running_variance[c];
    if (row_count) {
      const double centered_mean = sum * (1.f / float(row_count));
      const double squared_deviations = square_sum - sum * centered_mean;
      mean = float(centered_mean) + (pivot.channel_count() ? to_float(pivot[c]) : 0.f);
      variance = squared_deviations < 0 ? 0.f : float(squared_deviations) / float(row_count);
      running_mean[c] += momentum * (mean + channel_offset - running_mean[c]);
      running_variance[c] += momentum * (variance * (float(row_count) / float(row_count - 1)) - running_variance[c]);
      for (int i = 0; i < kMaxTensorCount; ++i)
        if (c == 0 && counters[i]) ++*counters[i];
    }
    const float inverse_std = 1.f / sqrtf(variance + epsilon), scale = weight[c] * inverse_std;
    *coefficients.get_address(kMean, c) = mean;
    *coefficients.get_address(kInverseStd, c) = inverse_std;
    *coefficients.get_address(kScale, c) = scale;
    *coefficients.get_address(kShift, c) = bias[c] - mean * scale;
  }
};

template <class T> struct NormalizePass {
  static constexpr bool kHasSums = false;
  static constexpr int kInputCount = 2;
  ConcatView<T> x, residual, out;
  Table coefficients;
  bool has_relu;

  struct Row { Lanes::RawValues<T> x, residual; };
  struct Worker {
    Lanes lanes;
    Column<T> x, residual, out;
    Values scale, shift;
    bool has_relu;
    FASTVAR_LANE_METHOD Worker(const NormalizePass& pass, Lanes lanes)
        : lanes(lanes), x(pass.x.get_column(lanes.channel)), residual(pass.residual.get_column(lanes.channel)),
          out(pass.out.get_column(lanes.channel)),
          scale(lanes.read(pass.coefficients.get_address(kScale, lanes.channel))),
          shift(lanes.read(pass.coefficients.get_address(kShift, lanes.channel))), has_relu(pass.has_relu) {}
    FASTVAR_LANE_METHOD Row read_row(int64_t row) const {
      Row raw{lanes.read_raw(x[row]), {}};
      if (residual) raw.residual = lanes.read_raw(residual[row]);
      return raw;
    }
    FASTVAR_LANE_METHOD void process_row(int64_t row, Row raw, Sums&) const {
      Values y = lanes.to_values(raw.x) * scale + shift;
      if (residual) y += lanes.to_values(raw.residual);
      lanes.write(out[row], has_relu ? select_greater(Values{}, y, Values{}, y) : y);  // this order propagates NaN
    }
  };
  const ConcatView<T>& get_tensors() const { return x; }
};

// The first backward pass: applies the ReLU mask to the gradient and sums it. The mask comes from `out` if that is not
// empty, else from `x`. `masked` receives the masked gradient, and `scaled` its product with the scale.
template <class T> struct GradientSumsPass {
  static constexpr bool kHasSums = true;
  static constexpr int kInputCount = 3;
  ConcatView<T> gradient, x, out, masked, scaled;
  Table coefficients;
  bool has_relu;

  struct Row { Lanes::RawValues<T> gradient, x, out; };
  struct Worker {
    Lanes lanes;
    Column<T> gradient, x, out, masked, scaled;
    Values mean, scale, shift;
    bool has_relu;
    FASTVAR_LANE_METHOD Worker(const GradientSumsPass& pass, Lanes lanes)
        : lanes(lanes), gradient(pass.gradient.get_column(lanes.channel)), x(pass.x.get_column(lanes.channel)),
          out(pass.out.get_column(lanes.channel)), masked(pass.masked.get_column(lanes.channel)),
          scaled(pass.scaled.get_column(lanes.channel)),
          mean(lanes.read(pass.coefficients.get_address(kMean, lanes.channel))),
          scale(lanes.read(pass.coefficients.get_address(kScale, lanes.channel))),
          shift(lanes.read(pass.coefficients.get_address(kShift, lanes.channel))), has_relu(pass.has_relu) {}
    FASTVAR_LANE_METHOD Row read_row(int64_t row) const {
      Row raw{lanes.read_raw(gradient[row]), {}, {}};
      if (x) raw.x = lanes.read_raw(x[row]);
      if (out) raw.out = lanes.read_raw(out[row]);
      return raw;
    }
    FASTVAR_LANE_METHOD void process_row(int64_t row, Row raw, Sums& sums) const {
      const Values input = lanes.to_values(raw.x);
      Values g = lanes.to_values(raw.gradient);
      if (has_relu) g = select_greater(out ? lanes.to_values(raw.out) : input * scale + shift, Values{}, g, Values{});
      sums.first += g;
      sums.second += g * (input - mean);
      if (masked) lanes.write(masked[row], g);
      if (scaled) lanes.write(scaled[row], g * scale);
    }
  };
  const ConcatView<T>& get_tensors() const { return gradient; }
};

struct ParameterGradientFunctor {
  Table coefficients, gradients;
  float row_count;  // 0: the forward pass used the running statistics

  FASTVAR_LANE_METHOD void operator()(int c, double sum, double centered) const {
    const float inverse_std = *coefficients.get_address(kInverseStd, c), scale = *coefficients.get_address(kScale, c);
    const float weight = float(centered) * inverse_std, scale_per_row = row_count ? scale / row_count : 0.f;
    const float slope = -scale_per_row * weight * inverse_std;
    *gradients.get_address(kWeight, c) = weight;
    *gradients.get_address(kBias, c) = float(sum);
    *gradients.get_address(kOffset, c) = row_count ? 0.f : scale * float(sum);
    *gradients.get_address(kSlope, c) = slope;
    *gradients.get_address(kIntercept, c) = -scale_per_row * float(sum) - slope * *coefficients.get_address(kMean, c);
  }
};

template <class T> struct InputGradientPass {
  static constexpr bool kHasSums = false;
  static constexpr int kInputCount = 3;  // two inputs, but its constants use the registers of a third
  ConcatView<T> gradient, x, result;
  Table coefficients, gradients;
  bool has_relu;

  struct Row { Lanes::RawValues<T> gradient, x; };
  struct Worker {
    Lanes lanes;
    Column<T> gradient, x, result;
    Values scale, shift, slope, intercept;
    bool has_relu;
    FASTVAR_LANE_METHOD Worker(const InputGradientPass& pass, Lanes lanes)
        : lanes(lanes), gradient(pass.gradient.get_column(lanes.channel)), x(pass.x.get_column(lanes.channel)),
          result(pass.result.get_column(lanes.channel)),
          scale(lanes.read(pass.coefficients.get_address(kScale, lanes.channel))),
          shift(lanes.read(pass.coefficients.get_address(kShift, lanes.channel))),
          slope(lanes.read(pass.gradients.get_address(kSlope, lanes.channel))),
          intercept(lanes.read(pass.gradients.get_address(kIntercept, lanes.channel))), has_relu(pass.has_relu) {}
    FASTVAR_LANE_METHOD Row read_row(int64_t row) const {
      return {lanes.read_raw(gradient[row]), lanes.read_raw(x[row])};
    }
    FASTVAR_LANE_METHOD void process_row(int64_t row, Row raw, Sums&) const {
      const Values input = lanes.to_values(raw.x);
      Values g = lanes.to_values(raw.gradient);
      if (has_relu) g = select_greater(input * scale + shift, Values{}, g, Values{});
      lanes.write(result[row], g * scale + (input * slope + intercept));
    }
  };
  const ConcatView<T>& get_tensors() const { return x; }
};

#ifndef __CUDACC_RTC__

constexpr TensorList kEmptyList{nullptr, 0};
constexpr Tensor kNullTensor{};

// `partials` is scratch memory, or holds the sums if `has_sums`. If it is None, the running statistics are used.
void batch_norm_coefficients(TensorList x, TensorList weight, TensorList bias, TensorList offset, TensorList mean,
                             TensorList variance, TensorList counter, Tensor partials, bool has_sums, double momentum,
                             double epsilon, Tensor coefficients) {
  dispatch_float_type(x.data[0], [&](auto element) {
    using T = decltype(element);
    const int64_t row_count = partials.data ? x.data[0].size[0] : 0;
    if (row_count && !has_sums) run_row_pass(MomentsPass<T>{x}, row_count, partials);
    CoefficientFunctor<T> functor{has_sums ? kEmptyList : x, weight, bias, offset, mean, variance, {}, coefficients,
                                  double(row_count), float(momentum), float(epsilon)};
    for (int i = 0; i < counter.count; ++i) functor.counters[i] = counter.data[i].as<int64_t>();
    for_each_channel(functor, coefficients.size[1], partials);
  });
}

void batch_norm_forward(TensorList x, TensorList residual, Tensor coefficients, bool has_relu, TensorList out) {
  dispatch_float_type(x.data[0], [&](auto element) {
    run_row_pass(NormalizePass<decltype(element)>{x, residual, out, coefficients, has_relu}, x.data[0].size[0],
                 kNullTensor);
  });
}

void batch_norm_gradient_sums(TensorList gradient, TensorList x, TensorList out, Tensor coefficients, bool has_relu,
                              int64_t batch_row_count, Tensor partials, TensorList masked, TensorList scaled,
                              Tensor gradients) {
  dispatch_float_type(gradient.data[0], [&](auto element) {
    run_row_pass(GradientSumsPass<decltype(element)>{gradient, x, out, masked, scaled, coefficients, has_relu},
                 gradient.data[0].size[0], partials);
  });
  for_each_channel(ParameterGradientFunctor{coefficients, gradients, float(batch_row_count)}, coefficients.size[1],
                   partials);
}

void batch_norm_input_gradient(TensorList gradient, TensorList x, Tensor coefficients, Tensor gradients, bool has_relu,
                               TensorList result) {
  dispatch_float_type(x.data[0], [&](auto element) {
    run_row_pass(InputGradientPass<decltype(element)>{gradient, x, result, coefficients, gradients, has_relu},
                 x.data[0].size[0], kNullTensor);
  });
}

#endif

}  // namespace
}  // namespace fastvar

#define FASTVAR_BATCH_NORM_KERNELS          \
  FASTVAR_KERNEL(batch_norm_chunk_count);   \
  FASTVAR_KERNEL(batch_norm_coefficients);  \
  FASTVAR_KERNEL(batch_norm_forward);       \
  FASTVAR_KERNEL(batch_norm_gradient_sums); \
  FASTVAR_KERNEL(batch_norm_input_gradient)

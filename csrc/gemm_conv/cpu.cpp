// Convolutions of any kernel size, stride and padding as matrix products (GEMM), in float32 or bfloat16. Weights are
// float32 [K,C,...], contiguous in channels-last order. K is a multiple of 16, as is C for the input gradient.
#include "gemm_conv/forward.h"
#include "gemm_conv/weight_gradient.h"

using namespace fastvar;

namespace {

template <class Body> void dispatch_operand_type(const Tensor& x, Body body) {
  if (x.dtype == DType::bfloat16) return body(bf16{});
  if (x.dtype == DType::float32) return body(float{});
  throw std::invalid_argument("unsupported dtype: expected float32 or bfloat16");
}

// `geometry` holds six 32-bit integers: the strides, then the paddings.
void gemm_conv_convolve(Tensor x, Tensor weight, Tensor geometry, bool is_backward, Tensor scale, Tensor shift,
                        Tensor residual, int64_t activation, Tensor y, Tensor sums) {
  x = view_as_clip(x), weight = view_as_clip(weight), y = view_as_clip(y);
  const Geometry& parameters = *geometry.as<Geometry>();
  dispatch_operand_type(x, [&](auto type) {
    using T = decltype(type);
    for (int phase = 0; phase < (is_backward ? parameters.count_phases() : 1); ++phase) {
      const Axes axes =
          is_backward ? parameters.get_backward_axes(weight, y, phase) : parameters.get_forward_axes(weight, y);
      Convolution<T>(x, weight, axes, is_backward, y, {y, residual, scale, shift, activation}).run(sums);
    }
  });
}

void gemm_conv_weight_gradient(Tensor x, Tensor dy, Tensor geometry, Tensor dw) {
  x = view_as_clip(x), dy = view_as_clip(dy), dw = view_as_clip(dw);
  dispatch_operand_type(x, [&](auto type) {
    WeightGradient<decltype(type)>(x, dy, geometry.as<Geometry>()->get_forward_axes(dw, dy), dw).run();
  });
}

}  // namespace

FASTVAR_KERNEL(gemm_conv_convolve);
FASTVAR_KERNEL(gemm_conv_weight_gradient);

// 3×3 and 3×3×3 Winograd convolutions with stride 1 and padding 1. Tensors are [B,C,T,H,W] with channel stride 1 and C
// a multiple of 32. Weights are float32 [K,C,1 or 3,3,3], contiguous in channels-last order.
#include "winograd/forward.h"
#include "winograd/weight_gradient.h"

using namespace fastvar;

namespace {

// The arguments are those of gemm_conv_convolve; `geometry` is ignored.
void winograd_convolve(Tensor x, Tensor weight, Tensor, bool is_backward, Tensor scale, Tensor shift, Tensor residual,
                       int64_t activation, Tensor y, Tensor sums) {
  dispatch_float_type(x, [&](auto type) {
    using T = decltype(type);
    Convolution<T>(view_as_clip(x), view_as_clip(weight), is_backward, view_as_clip(y),
                   {y, residual, scale, shift, activation})
        .run(sums);
  });
}

void winograd_weight_gradient(Tensor x, Tensor dy, Tensor, Tensor dw) {
  dispatch_float_type(
      x, [&](auto type) { WeightGradient<decltype(type)>(view_as_clip(x), view_as_clip(dy), view_as_clip(dw)).run(); });
}

}  // namespace

FASTVAR_KERNEL(winograd_convolve);
FASTVAR_KERNEL(winograd_weight_gradient);

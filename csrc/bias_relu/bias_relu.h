// Bias, ReLU and an optional 2×2 max pool. V is a vector of adjacent channels.
// Tensors are contiguous [N,H,W,C], with C a multiple of 8, and with H and W even when pooling.
#pragma once

#include "common/kernel.h"

namespace fastvar::bias_relu {

// The pool saves its argmax as a byte: the corner, 0 to 3 in row-major order, or kNoArgmax if no value is positive.
constexpr float kNoArgmax = 4;

// Propagates NaN, as torch.relu does.
template <class V> FASTVAR_INLINE V relu(V x) { return select_greater(V{}, x, V{}, x); }

template <class V> struct PoolResult { V value, argmax; };

template <class V> FASTVAR_INLINE PoolResult<V> max_pool_window(const V* corners, V bias) {
  PoolResult<V> maximum{V{}, V{} + kNoArgmax};
  for (int corner = 0; corner < 4; ++corner) {
    const V value = relu(corners[corner] + bias);
    maximum.argmax = select_greater(value, maximum.value, V{} + static_cast<float>(corner), maximum.argmax);
    maximum.value = select_greater(value, maximum.value, value, select_greater(value, V{} - 1.f, maximum.value, value));
  }
  return maximum;
}

// Returns the lanes of `remainder` whose argmax is `corner`, and zeroes them there. Call it in corner order.
template <class V> FASTVAR_INLINE V extract_corner_gradient(V& remainder, V argmax, int corner) {
  const V limit = V{} + (corner + 0.5f), corner_gradient = select_greater(argmax, limit, V{}, remainder);
  remainder = select_greater(argmax, limit, remainder, V{});
  return corner_gradient;
}

// Returns the input pixel index of one corner of the window of output pixel `pixel`. `width` is the output width.
static FASTVAR_METHOD int64_t get_corner_index(int64_t pixel, int64_t column, int64_t width, int corner) {
  return 4 * pixel - 2 * column + corner / 2 * 2 * width + corner % 2;
}

static inline int64_t count_pixels(const Tensor& x) { return x.size[0] * x.size[1] * x.size[2]; }

}  // namespace fastvar::bias_relu

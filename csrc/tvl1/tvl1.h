// The equations of TV-L1, for one pixel on the GPU and one SIMD register of pixels on the CPU.
// fastvar/ops/tvl1/reference.py is the reference. The including file defines `clamp_symmetric`, `approximate_sqrt` and
// `approximate_reciprocal`.
#pragma once

#include "common/kernel.h"

namespace fastvar::tvl1 {

constexpr float kTheta = 0.3f;
constexpr float kDataStep = 0.15f * kTheta;  // λθ
constexpr float kDualStep = 0.25f / kTheta;  // τ/θ
constexpr float kLevelRatio = 1.25f;
constexpr int kMinSide = 16;
constexpr int kMaxLevels = 16;
constexpr float kRegularizer = 1e-20f;  // keeps reciprocals finite where the image or the flow is constant

struct LevelSize { int width, height; };

struct Plan {
  int level_count, warp_count, max_iterations;
  float epsilon;
  LevelSize sizes[kMaxLevels];  // finest first

  FASTVAR_METHOD float get_threshold(int index) const {
    return epsilon * epsilon * sizes[index].width * sizes[index].height;
  }
};

static Plan make_plan(const Tensor& frames, int scale_count, int warp_count, int max_iterations, float epsilon) {
  Plan plan{1, warp_count, max_iterations, epsilon, {{int(frames.size[2]), int(frames.size[1])}}};
  for (; plan.level_count < scale_count && plan.level_count < kMaxLevels; ++plan.level_count) {
    const LevelSize finer = plan.sizes[plan.level_count - 1];
    const LevelSize next{(8 * finer.width + 5) / 10, (8 * finer.height + 5) / 10};
    if (next.width < kMinSide || next.height < kMinSide) break;
    plan.sizes[plan.level_count] = next;
  }
  return plan;
}

// The stopping rule of OpenCV's CUDA solver: a squared `change` delays the next convergence test by about
// change / threshold iterations. That count is known in advance, so those iterations can be fused.
FASTVAR_INLINE int count_iterations_to_test(float change, float threshold, int remaining_count) {
  const float half_count = floorf(0.5f * change / threshold);
  return half_count < 0.5f * (remaining_count - 2) ? 2 + 2 * int(half_count) : remaining_count;
}

// The two source indices of a bilinear resize along one axis, and the weight of `high`.
struct Tap { int low, high; float weight; };

FASTVAR_INLINE Tap compute_tap(int index, float ratio, int size) {
  const float position = index * ratio;
  const int low = int(position) < size - 1 ? int(position) : size - 1;
  return {low, low + 1 < size ? low + 1 : low, position - low};
}

FASTVAR_INLINE float interpolate(float low, float high, float weight) { return low + weight * (high - low); }

// Cubic weights (a = −0.5) of the samples at −1, 0, 1 and 2, for a position t in [0, 1).
template <class V> FASTVAR_INLINE void compute_cubic_weights(V t, V (&weights)[4]) {
  weights[0] = ((1.f - 0.5f * t) * t - 0.5f) * t;
  weights[1] = (1.5f * t - 2.5f) * t * t + 1.f;
  weights[2] = ((2.f - 1.5f * t) * t + 0.5f) * t;
  weights[3] = (0.5f * t - 0.5f) * t * t;
}

// The brightness difference, linearized at the flow of a warp: ρ(u, v) = c + gx·u + gy·v.
template <class V> struct Residual { V gx, gy, c; };

template <class V> FASTVAR_INLINE Residual<V> linearize_residual(V first, V warped, V gx, V gy, V u, V v) {
  return {gx, gy, (warped - first) - gx * u - gy * v};
}

template <class V> FASTVAR_INLINE V compute_squared_gradient(const Residual<V>& r) {
  return r.gx * r.gx + (r.gy * r.gy + kRegularizer);
}

// The three cases of the thresholding step reduce to one clamp. `inverse` is 1 / compute_squared_gradient(r).
template <class V> FASTVAR_INLINE void update_flow(const Residual<V>& r, V inverse, V div_u, V div_v, V& u, V& v) {
  const V step = clamp_symmetric((r.c + r.gx * u + r.gy * v) * inverse, kDataStep);
  u = (u + kTheta * div_u) - step * r.gx;
  v = (v + kTheta * div_v) - step * r.gy;
}

// The dual variables of both flow components, or the forward differences that update them.
template <class V> struct Dual { V ux, uy, vx, vy; };

template <class V> FASTVAR_INLINE void update_dual(Dual<V>& p, const Dual<V>& delta) {
  const V u_norm = 1.f + kDualStep * approximate_sqrt(delta.ux * delta.ux + (delta.uy * delta.uy + kRegularizer));
  const V v_norm = 1.f + kDualStep * approximate_sqrt(delta.vx * delta.vx + (delta.vy * delta.vy + kRegularizer));
  const V inverse_product = approximate_reciprocal(u_norm * v_norm);  // one division for both norms
  const V u_scale = inverse_product * v_norm, v_scale = inverse_product * u_norm;
  p = {(p.ux + kDualStep * delta.ux) * u_scale, (p.uy + kDualStep * delta.uy) * u_scale,
       (p.vx + kDualStep * delta.vx) * v_scale, (p.vy + kDualStep * delta.vy) * v_scale};
}

}  // namespace fastvar::tvl1

// Winograd's minimal filtering: F(4, 3) along height and width, and F(2, 3) along time.
//
// A 4×4 output tile is Aᵀ[(G w Gᵀ) ⊙ (Bᵀ x B)]A: 36 products instead of 144. The weight gradient is a transpose of the
// same trilinear form, Gᵀ[(A dy Aᵀ) ⊙ (Bᵀ x B)]G.
#pragma once

#include "common/convolution.h"

namespace fastvar {
namespace {

constexpr int kTileSize = 4, kPatchSize = 6, kPositionCount = kPatchSize * kPatchSize;

// The interpolation points are 0, ±a, ±1/a and ∞. They amplify rounding errors far less than the usual 0, ±1, ±2 and ∞.
constexpr float kA = 2.f / 3, kB = 1.5f, kA2 = kA * kA, kB2 = kB * kB;
constexpr float kNormA = 1 / (2 * kA2 * (kA2 - kB2)), kNormB = 1 / (2 * kB2 * (kB2 - kA2));

struct InputTransform {  // Bᵀ
  static constexpr int kInputSize = kPatchSize, kOutputSize = kPatchSize;
  FASTVAR_INLINE void apply(const FloatVec* x, FloatVec* out) {
    const FloatVec even_a = x[4] - kB2 * x[2], odd_a = x[3] - kB2 * x[1];
    const FloatVec even_b = x[4] - kA2 * x[2], odd_b = x[3] - kA2 * x[1];
    out[0] = x[0] - kA2 * x[2] + even_a;
    out[1] = even_a + kA * odd_a, out[2] = even_a - kA * odd_a;
    out[3] = even_b + kB * odd_b, out[4] = even_b - kB * odd_b;
    out[5] = x[1] + x[5] - (kA2 + kB2) * x[3];
  }
};

struct WeightTransform {  // G
  static constexpr int kInputSize = 3, kOutputSize = kPatchSize;
  FASTVAR_INLINE void apply(const FloatVec* w, FloatVec* out) {
    const FloatVec even_a = kNormA * (w[0] + kA2 * w[2]), even_b = kNormB * (w[0] + kB2 * w[2]);
    out[0] = w[0];
    out[1] = even_a + kNormA * kA * w[1], out[2] = even_a - kNormA * kA * w[1];
    out[3] = even_b + kNormB * kB * w[1], out[4] = even_b - kNormB * kB * w[1];
    out[5] = w[2];
  }
};

struct WeightGradientTransform {  // Gᵀ
  static constexpr int kInputSize = kPatchSize, kOutputSize = 3;
  FASTVAR_INLINE void apply(const FloatVec* m, FloatVec* w) {
    const FloatVec even_a = m[1] + m[2], even_b = m[3] + m[4];
    w[0] = m[0] + kNormA * even_a + kNormB * even_b;
    w[1] = kNormA * kA * (m[1] - m[2]) + kNormB * kB * (m[3] - m[4]);
    w[2] = m[5] + kNormA * kA2 * even_a + kNormB * kB2 * even_b;
  }
};

struct OutputGradientTransform {  // A
  static constexpr int kInputSize = kTileSize, kOutputSize = kPatchSize;
  FASTVAR_INLINE void apply(const FloatVec* y, FloatVec* out) {
    const FloatVec even_a = y[0] + kA2 * y[2], odd_a = y[1] + kA2 * y[3];
    const FloatVec even_b = y[0] + kB2 * y[2], odd_b = y[1] + kB2 * y[3];
    out[0] = y[0];
    out[1] = even_a + kA * odd_a, out[2] = even_a - kA * odd_a;
    out[3] = even_b + kB * odd_b, out[4] = even_b - kB * odd_b;
    out[5] = y[3];
  }
};

struct OutputTransform {  // Aᵀ
  static constexpr int kInputSize = kPatchSize, kOutputSize = kTileSize;
  FASTVAR_INLINE void apply(const FloatVec* m, FloatVec* y) {
    const FloatVec even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    y[0] = m[0] + even_a + even_b;
    y[1] = kA * odd_a + kB * odd_b;
    y[2] = kA2 * even_a + kB2 * even_b;
    y[3] = m[5] + kA * kA2 * odd_a + kB * kB2 * odd_b;
  }
};

// Applies a transform along both axes of the values `read(row, column)`, and calls `write(row, column, result)`.
template <class Transform, class Read, class Write>
FASTVAR_INLINE void apply_transform_2d(Read read, Write write) {
  FloatVec intermediate[Transform::kInputSize][Transform::kOutputSize], line[Transform::kInputSize],
      result[Transform::kOutputSize];
  FASTVAR_UNROLL for (int i = 0; i < Transform::kInputSize; ++i) {
    FASTVAR_UNROLL for (int j = 0; j < Transform::kInputSize; ++j) line[j] = read(i, j);
    Transform::apply(line, intermediate[i]);
  }
  FASTVAR_UNROLL for (int j = 0; j < Transform::kOutputSize; ++j) {
    FASTVAR_UNROLL for (int i = 0; i < Transform::kInputSize; ++i) line[i] = intermediate[i][j];
    Transform::apply(line, result);
    FASTVAR_UNROLL for (int i = 0; i < Transform::kOutputSize; ++i) write(i, j, result[i]);
  }
}

// Lane i of the result is the sum of the lanes of rows[i]. The rows are overwritten.
FASTVAR_INLINE FloatVec reduce_rows(FloatVec* rows) {
  FASTVAR_UNROLL for (int i = 0; i < kLaneCount - 1; ++i) {
    const FloatVec a = rows[2 * i % kLaneCount], b = rows[2 * i % kLaneCount + 1];
    rows[i] = deinterleave_lanes(a, b, 0) + deinterleave_lanes(a, b, 1);
  }
  return rows[kLaneCount - 2];
}

// A linear combination of up to two frames, indexed relative to a tile's first output frame.
struct Blend {
  int frame[2];
  float factor[2];
};

// Two output frames take four 2D convolutions instead of six. Each phase convolves a linear combination of input frames
// with one of the kernel's temporal slices, and accumulates the result into the output frames.
struct Phase {
  Blend input;
  float slices[3];
  Blend output;
};

constexpr Phase kSpatialPhase = {{{0, 0}, {1, 0}}, {1, 0, 0}, {{0, 0}, {1, 0}}};
constexpr Phase kTemporalPhases[] = {
    {{{-1, 1}, {1, -1}}, {1, 0, 0}, {{0, 0}, {1, 0}}},
    {{{0, 1}, {1, 1}}, {.5f, .5f, .5f}, {{0, 1}, {1, 1}}},
    {{{0, 1}, {-1, 1}}, {.5f, -.5f, .5f}, {{0, 1}, {1, -1}}},
    {{{0, 2}, {1, -1}}, {0, 0, 1}, {{1, 1}, {-1, 0}}},
};

}  // namespace
}  // namespace fastvar

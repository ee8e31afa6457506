#include <memory>

#include "common/simd.h"
#include "lstm/lstm.h"

namespace {

using namespace fastvar;
using namespace fastvar::lstm;

struct SingleThreadTeam {
  static constexpr int rank = 0, size = 1, group = 0, group_count = 1, lane = 0, lane_count = 1;

  static float reduce_sum(float value) { return value; }
  static void synchronize() {}

  static void multiply_gates(const float* matrices, const float* vectors, int vector_stride, float* out, int H) {
    for (int j = 0; j < H; j += kLaneCount) {
      const int lane_count = std::min(kLaneCount, H - j);
      FloatVec sums[kGateCount] = {};
      for (int k = 0; k < H; ++k)
        for (int g = 0; g < kGateCount; ++g)
          sums[g] += load(matrices + (g * H + k) * H + j, lane_count) * vectors[g * vector_stride + k];
      for (int g = 0; g < kGateCount; ++g) store(out + g * H + j, sums[g], lane_count);
    }
  }
};

template <class Body> void for_each_sequence(const SequenceBatch& batch, Body body) {
#pragma omp parallel for schedule(static)
  for (int64_t sequence = 0; sequence < batch.sequence_count; ++sequence) {
    const std::unique_ptr<float[]> scratch(new float[batch.get_scratch_size()]);
    body(sequence, scratch.get());
  }
}

void lstm_forward(Tensor projected, Tensor recurrent, Tensor gain, Tensor shift, Tensor hidden, Tensor saved) {
  const SequenceBatch batch(recurrent, gain, shift, saved);
  for_each_sequence(batch, [&](int64_t sequence, float* scratch) {
    run_forward(SingleThreadTeam{}, batch, sequence, projected.as<float>(), hidden.as<float>(), scratch);
  });
}

void lstm_backward(Tensor d_hidden, Tensor recurrent, Tensor gain, Tensor shift, Tensor saved, Tensor d_projected,
                   Tensor d_affine) {
  const SequenceBatch batch(recurrent, gain, shift, saved);
  for_each_sequence(batch, [&](int64_t sequence, float* scratch) {
    run_backward(SingleThreadTeam{}, batch, sequence, d_hidden.as<float>(), d_projected.as<float>(),
                 d_affine.as<float>(), scratch);
  });
}

}  // namespace

FASTVAR_KERNEL(lstm_forward);
FASTVAR_KERNEL(lstm_backward);

// One sequence of a layer-norm LSTM in float32, computed by a team: a thread on the CPU, a block on the GPU.
//
// A team has `size` threads, indexed by `rank`, and `synchronize()`. It is split into `group_count` groups of
// `lane_count` lanes, over which `reduce_sum` adds. For each of the four gates g, `multiply_gates` sets
// out[g][j] = Σₖ matrices[g][k][j] · vectors[g · vector_stride + k].
#pragma once

#include "common/kernel.h"

namespace fastvar::lstm {

enum Norm { kInput, kForget, kCandidate, kOutput, kCell, kNormCount };
constexpr int kGateCount = 4;
constexpr float kEpsilon = 1e-5f;

// Contiguous tensors for L networks of H units, each with B sequences of T steps.
struct SequenceBatch {
  int64_t sequence_count, batch_size;
  int step_count, hidden_size;
  const float *recurrent, *gain, *shift;  // [L,4,H,H], [L,5,H], [L,5,H]
  float* saved;                           // [L,B,T,6H+5]: five normalized vectors, the cell state, five inverse stds

  SequenceBatch(const Tensor& recurrent, const Tensor& gain, const Tensor& shift, const Tensor& saved)
      : sequence_count(saved.size[0] * saved.size[1]), batch_size(saved.size[1]), step_count(saved.size[2]),
        hidden_size(gain.size[2]), recurrent(recurrent.as<float>()), gain(gain.as<float>()), shift(shift.as<float>()),
        saved(saved.as<float>()) {}

  FASTVAR_METHOD int get_record_size() const { return (kNormCount + 1) * hidden_size + kNormCount; }
  FASTVAR_METHOD int get_scratch_size() const { return (kGateCount + kNormCount + 1) * hidden_size; }
};

FASTVAR_INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// Normalizes the H `values` in place, and writes `saved_values` and `inverse_std` for the backward pass.
template <class Team>
FASTVAR_INLINE void normalize_vector(Team team, float* values, int H, float* saved_values, float* inverse_std) {
  float total = 0, square_sum = 0;
  for (int j = team.lane; j < H; j += team.lane_count) total += values[j];
  const float mean = team.reduce_sum(total) / H;
  for (int j = team.lane; j < H; j += team.lane_count) square_sum += (values[j] - mean) * (values[j] - mean);
  const float scale = 1 / sqrtf(team.reduce_sum(square_sum) / H + kEpsilon);
  for (int j = team.lane; j < H; j += team.lane_count) saved_values[j] = values[j] = (values[j] - mean) * scale;
  if (team.lane == 0) *inverse_std = scale;
}

// Replaces `gradient`, that of the norm's output, by the gradient of its input.
template <class Team>
FASTVAR_INLINE void backpropagate_norm(Team team, float* gradient, int H, const float* normalized, float inverse_std) {
  float total = 0, projection = 0;
  for (int j = team.lane; j < H; j += team.lane_count) total += gradient[j], projection += gradient[j] * normalized[j];
  total = team.reduce_sum(total) / H, projection = team.reduce_sum(projection) / H;
  for (int j = team.lane; j < H; j += team.lane_count)
    gradient[j] = (gradient[j] - total - normalized[j] * projection) * inverse_std;
}

// projected: [L,B,T,4H]. hidden: [L,B,T,H]. Each gate's recurrent matrix is transposed.
template <class Team>
FASTVAR_INLINE void run_forward(Team team, const SequenceBatch& batch, int64_t sequence, const float* projected,
                                float* hidden, float* scratch) {
  const int H = batch.hidden_size;
  const int64_t network = sequence / batch.batch_size;
  const float *gain = batch.gain + network * kNormCount * H, *shift = batch.shift + network * kNormCount * H;
  float *values = scratch, *h = values + kNormCount * H, *cell = h + H;
  const auto apply_affine = [&](int norm, int j) {
    return gain[norm * H + j] * values[norm * H + j] + shift[norm * H + j];
  };
  for (int j = team.rank; j < H; j += team.size) h[j] = cell[j] = 0;
  for (int64_t step = sequence * batch.step_count; step < (sequence + 1) * batch.step_count; ++step) {
    float *record = batch.saved + step * batch.get_record_size(), *inverse_stds = record + (kNormCount + 1) * H;
    team.synchronize();
    team.multiply_gates(batch.recurrent + network * kGateCount * H * H, h, 0, values, H);
    for (int j = team.rank; j < kGateCount * H; j += team.size) values[j] += projected[step * kGateCount * H + j];
    team.synchronize();
    for (int g = team.group; g < kGateCount; g += team.group_count)
      normalize_vector(team, values + g * H, H, record + g * H, inverse_stds + g);
    team.synchronize();
    for (int j = team.rank; j < H; j += team.size) {
      cell[j] = sigmoid(apply_affine(kForget, j)) * cell[j] +
                sigmoid(apply_affine(kInput, j)) * tanhf(apply_affine(kCandidate, j));
      record[kNormCount * H + j] = values[kCell * H + j] = cell[j];
    }
    team.synchronize();
    if (team.group == 0) normalize_vector(team, values + kCell * H, H, record + kCell * H, inverse_stds + kCell);
    team.synchronize();
    for (int j = team.rank; j < H; j += team.size)
      hidden[step * H + j] = h[j] = sigmoid(apply_affine(kOutput, j)) * tanhf(apply_affine(kCell, j));
  }
}

// `d_affine` [L,B,T,5,H] receives each norm's output gradient, which Python reduces to those of gain and shift.
template <class Team>
FASTVAR_INLINE void run_backward(Team team, const SequenceBatch& batch, int64_t sequence, const float* d_hidden,
                                 float* d_projected, float* d_affine, float* scratch) {
  const int H = batch.hidden_size;
  const int64_t network = sequence / batch.batch_size, first_step = sequence * batch.step_count;
  const float *gain = batch.gain + network * kNormCount * H, *shift = batch.shift + network * kNormCount * H;
  float *d_values = scratch, *d_recurrent = d_values + kNormCount * H, *d_cell = d_recurrent + kGateCount * H;
  for (int j = team.rank; j < (kGateCount + 1) * H; j += team.size) d_recurrent[j] = 0;
  for (int64_t step = first_step + batch.step_count - 1; step >= first_step; --step) {
    const float *record = batch.saved + step * batch.get_record_size(), *inverse_stds = record + (kNormCount + 1) * H;
    const auto apply_affine = [&](int norm, int j) {
      return gain[norm * H + j] * record[norm * H + j] + shift[norm * H + j];
    };
    const auto store_gradient = [&](int norm, int j, float gradient) {
      d_affine[(step * kNormCount + norm) * H + j] = gradient;
      d_values[norm * H + j] = gradient * gain[norm * H + j];
    };
    team.synchronize();
    for (int j = team.rank; j < H; j += team.size) {
      float d_h = d_hidden[step * H + j];
      for (int g = 0; g < kGateCount; ++g) d_h += d_recurrent[g * H + j];
      const float output = sigmoid(apply_affine(kOutput, j)), cell_tanh = tanhf(apply_affine(kCell, j));
      store_gradient(kOutput, j, d_h * cell_tanh * output * (1 - output));
      store_gradient(kCell, j, d_h * output * (1 - cell_tanh * cell_tanh));
    }
    team.synchronize();
    if (team.group == 0) backpropagate_norm(team, d_values + kCell * H, H, record + kCell * H, inverse_stds[kCell]);
    team.synchronize();
    for (int j = team.rank; j < H; j += team.size) {
      const float d_c = d_cell[j] + d_values[kCell * H + j];
      const float input = sigmoid(apply_affine(kInput, j)), forget = sigmoid(apply_affine(kForget, j));
      const float candidate = tanhf(apply_affine(kCandidate, j));
      const float previous_cell = step > first_step ? record[kNormCount * H + j - batch.get_record_size()] : 0;
      store_gradient(kInput, j, d_c * candidate * input * (1 - input));
      store_gradient(kForget, j, d_c * previous_cell * forget * (1 - forget));
      store_gradient(kCandidate, j, d_c * input * (1 - candidate * candidate));
      d_cell[j] = d_c * forget;
    }
    team.synchronize();
    for (int g = team.group; g < kGateCount; g += team.group_count)
      backpropagate_norm(team, d_values + g * H, H, record + g * H, inverse_stds[g]);
    team.synchronize();
    for (int j = team.rank; j < kGateCount * H; j += team.size) d_projected[step * kGateCount * H + j] = d_values[j];
    team.multiply_gates(batch.recurrent + network * kGateCount * H * H, d_values, H, d_recurrent, H);
  }
}

}  // namespace fastvar::lstm

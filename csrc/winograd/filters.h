// Transforms channels-last float32 weights [K,C,T,3,3] and packs them into panels.
#pragma once

#include <vector>

#include "winograd/product.h"

namespace fastvar {
namespace {

// Holds the weights rounded to T, as autocast would round them, in packing order:
// [output vector][input vector][tap][input][output]. For the input gradient (`is_backward`), the taps are reversed and
// K and C are swapped.
template <class T>
class Filters {
  using Format = OperandFormat<T>;

 public:
  const int64_t input_count, output_count;

  Filters(const Tensor& weight, bool is_backward)
      : input_count(weight.size[is_backward ? 0 : 1]), output_count(weight.size[is_backward ? 1 : 0]), weight_(weight),
        slice_count_(weight.size[2]), is_backward_(is_backward), square_sums_(output_count / kLaneCount * input_count),
        gains_(input_count, 1) {}

  int64_t get_size() const { return input_count * output_count * 9 * slice_count_ * sizeof(T) / sizeof(FloatVec); }

  // Must be called by every thread of the OpenMP team.
  void reorder_weights(FloatVec* memory) {
#pragma omp for
    for (int64_t filter = 0; filter < weight_.size[0]; filter += kLaneCount)
      reorder_filters(filter, reinterpret_cast<T*>(memory));
#pragma omp single
    {
      reordered_ = reinterpret_cast<T*>(memory);
      if (Format::kValuesPerWord > 1) compute_gains();
    }
  }

  // Input channels share a quantization scale, so a large channel with small weights would cost the others precision.
  // Each input is therefore multiplied by the L2 norm of its weights, and its weights are divided by that norm.
  FloatVec get_gains(int64_t input) const { return load(&gains_[input]); }

  // Transforms twice, for the norms and then for the words: storing the intermediate results would exceed L2.
  FASTVAR_NOINLINE void pack_panel(const Phase& phase, int64_t first_input, int depth, int64_t first_output,
                                   FloatVec* memory, FloatVec* blended) const {
    const Panel<Format> panel(memory, depth);
    const auto for_each_position = [&](int input, auto write) FASTVAR_LAMBDA {
      apply_transform_2d<WeightTransform>(
          [&](int i, int j) FASTVAR_LAMBDA { return blended[9 * input + 3 * i + j]; },
          [&](int i, int j, FloatVec values) FASTVAR_LAMBDA { write(i * kPatchSize + j, values); });
    };
    for (int half = 0; half < 2; ++half) {
      FloatVec square_sums[kPositionCount] = {}, inverse_scales[kPositionCount];
      for (int input = 0; input < depth; ++input) {
        blend_slices(phase, first_input + input, first_output + half * kLaneCount, blended + 9 * input);
        if constexpr (Format::kValuesPerWord > 1)
          for_each_position(input,
                            [&](int index, FloatVec values) FASTVAR_LAMBDA { square_sums[index] += values * values; });
      }
      for (int position = 0; position < kPositionCount; ++position)
        inverse_scales[position] =
            1 / (panel.get_scales(position)[half] = Format::compute_scale(square_sums[position]));
      for (int step = 0; step < panel.step_count; ++step) {
        // A word of the left operand pairs channel c with channel c + kLaneCount.
        const int input = step / kLaneCount * kLaneCount * Format::kValuesPerWord + step % kLaneCount;
        FloatVec first[kPositionCount];
        if constexpr (Format::kValuesPerWord > 1)
          for_each_position(input, [&](int position, FloatVec values) FASTVAR_LAMBDA { first[position] = values; });
        for_each_position(
            input + (Format::kValuesPerWord - 1) * kLaneCount, [&](int position, FloatVec values) FASTVAR_LAMBDA {
              const FloatVec pair[2] = {Format::kValuesPerWord > 1 ? first[position] : values, values};
              panel.get_words(position)[2 * step + half] = Format::pack(pair, 1, inverse_scales[position]);
            });
      }
    }
  }

 private:
  static constexpr int kBlockSize = kLaneCount * kLaneCount;

  int64_t get_block_offset(int64_t output, int64_t input) const {
    return (output / kLaneCount * (input_count / kLaneCount) + input / kLaneCount) * 9 * slice_count_ * kBlockSize;
  }

  FASTVAR_METHOD void blend_slices(const Phase& phase, int64_t input, int64_t output, FloatVec* blended) const {
    const T* const source = reordered_ + get_block_offset(output, input) + input % kLaneCount * kLaneCount;
    FloatVec taps[9] = {};
    for (int slice = 0; slice < slice_count_; ++slice) {
      if (phase.slices[slice] == 0) continue;
      const float factor = phase.slices[slice] / gains_[input];
      FASTVAR_UNROLL for (int tap = 0; tap < 9; ++tap) {
        const T* values = source + (9 * slice + tap) * kBlockSize;
        __builtin_prefetch(values + 9 * slice_count_ * kBlockSize, 0, 2);
        taps[tap] += factor * load(values);
      }
    }
    FASTVAR_UNROLL for (int tap = 0; tap < 9; ++tap) blended[tap] = taps[tap];
  }

  void reorder_filters(int64_t filter, T* reordered) {
    const int64_t channel_count = weight_.size[1], tap_count = 9 * slice_count_;
    for (int tap = 0; tap < tap_count; ++tap)
      for (int64_t channel = 0; channel < channel_count; channel += kLaneCount) {
        const int64_t output = is_backward_ ? channel : filter, input = is_backward_ ? filter : channel;
        const float* source = weight_.as<float>() + (filter * tap_count + tap) * channel_count + channel;
        T* const block =
            reordered + get_block_offset(output, input) + (is_backward_ ? tap_count - 1 - tap : tap) * kBlockSize;
        FloatVec rows[kLaneCount], square_sums{};
        FASTVAR_UNROLL for (int i = 0; i < kLaneCount; ++i) rows[i] = load(source + i * tap_count * channel_count);
        if (is_backward_) {
          FASTVAR_UNROLL for (int i = 0; i < kLaneCount; ++i) store(block + i * kLaneCount, rows[i]);
          transpose_lanes(rows);
        }
        FASTVAR_UNROLL for (int i = 0; i < kLaneCount; ++i) square_sums += rows[i] * rows[i];
        if (!is_backward_) {
          transpose_lanes(rows);
          FASTVAR_UNROLL for (int i = 0; i < kLaneCount; ++i) store(block + i * kLaneCount, rows[i]);
        }
        float* const sum = &square_sums_[output / kLaneCount * input_count + input];
        store(sum, load(sum) + square_sums);
      }
  }

  void compute_gains() {
    // A prefix sum over the output vectors; its last row is the total for each input.
    for (size_t index = input_count; index < square_sums_.size(); ++index)
      square_sums_[index] += square_sums_[index - input_count];
    for (int64_t input = 0; input < input_count; ++input)
      gains_[input] = std::sqrt(square_sums_.end()[input - input_count] + 1e-36f);
  }

  const Tensor& weight_;
  const int slice_count_;
  const bool is_backward_;
  std::vector<float> square_sums_, gains_;
  const T* reordered_ = nullptr;
};

}  // namespace
}  // namespace fastvar

// Quantizes weights and activations to 8 bits, such that int16 accumulators are exact.
//
// The reduction axis is divided into blocks of 128 values. Word j of a block holds values j, j + 32, j + 64 and j + 96,
// so each int16 accumulator of `ByteProduct` sums one half of the block. The steps are chosen so that the L2 norms of
// the two operands' halves have a product below 2¹⁵, which bounds that sum by the Cauchy-Schwarz inequality.
#pragma once

#include "transformer/rows.h"

namespace fastvar {
namespace {

constexpr int kBlockSize = 128, kBlockWords = kBlockSize / 4;
// Rounding adds at most 0.5·√64 to the norm of half a block.
constexpr float kMaxActivationNorm = 176, kMaxWeightNorm = 178, kRoundingNorm = 4;
static_assert((kMaxActivationNorm + kRoundingNorm) * (kMaxWeightNorm + kRoundingNorm) <= 32767);
constexpr int kZeroPoint = 128;  // of the activations

// Activations above this multiple of their row's mean magnitude stay in float32, since they would set the block's step.
constexpr float kOutlierRatio = 10;
constexpr int kMaxOutlierCount = 8;

struct Outliers {
  int count;
  int32_t indices[kMaxOutlierCount];
  float values[kMaxOutlierCount];
};

// Weights are stored as [panel][block][1 + kBlockWords][kPanelWidth] words. A block's first row of words is the initial
// value of its accumulators, which cancels the zero point.
constexpr int kPanelBlockWords = (1 + kBlockWords) * kPanelWidth;

// One block of kTileRows rows of activations.
struct alignas(32) ActivationBlock {
  int32_t words[kTileRows][kBlockWords];
  float steps[kTileRows];
};

// Returns the smallest step for `block` that respects `max_norm` and the range of int8, or NaN if it has a NaN.
// For weights it also limits the sum of each pair to 128, so that vpmaddubsw does not saturate.
template <bool kIsWeight> FASTVAR_INLINE float compute_step(const float* block, float max_norm) {
  FloatVec squares[2] = {}, peak{};
  FASTVAR_UNROLL for (int j = 0; j < kBlockWords; j += kLaneCount) {
    FASTVAR_UNROLL for (int half = 0; half < 2; ++half) {
      const FloatVec a = load(block + 2 * half * kBlockWords + j), b = load(block + (2 * half + 1) * kBlockWords + j);
      squares[half] += a * a + b * b;
      peak = get_maximum(peak, get_maximum(get_magnitude(a), get_magnitude(b)));
      if (kIsWeight) peak = get_maximum(peak, get_magnitude(a + b));
    }
  }
  const float low = reduce_sum(squares[0]), high = reduce_sum(squares[1]);
  // The second term covers values whose squares underflow.
  const float norm = std::sqrt(std::max(low, high)) + 1e-18f + 0 * (low + high);
  return std::max(norm * (1 / max_norm), reduce_maximum(peak) * (1.f / 127));
}

// Returns the words from `block + j`, with `zero_point` added to each byte.
FASTVAR_INLINE IntVec pack_bytes(const float* block, int j, float inverse_step, int zero_point) {
  WordVec words{};
  FASTVAR_UNROLL for (int byte = 0; byte < 4; ++byte) {
    const FloatVec rounded = load(block + byte * kBlockWords + j) * inverse_step + (kRoundingBias + zero_point);
    words |= ((WordVec)rounded & 255) << 8 * byte;
  }
  return (IntVec)words;
}

// Returns byte `byte` of each word, as a signed value.
FASTVAR_INLINE FloatVec unpack_byte(IntVec words, int byte) {
  return to_floats((IntVec)((WordVec)words << (24 - 8 * byte)) >> 24);
}

FASTVAR_INLINE void quantize_block(const float* block, int row, ActivationBlock& out) {
  const float step = out.steps[row] = compute_step<false>(block, kMaxActivationNorm);
  FASTVAR_UNROLL for (int j = 0; j < kBlockWords; j += kLaneCount)
    store_words(out.words[row] + j, pack_bytes(block, j, 1 / step, kZeroPoint));
}

// Writes one output channel, `row` [block_count·kBlockSize], to `column` of its panel. Returns its step.
FASTVAR_INLINE float quantize_weight_row(const float* row, int64_t block_count, int32_t* column) {
  float step = 0;
  for (int64_t b = 0; b < block_count; ++b) {
    const float block_step = compute_step<true>(row + b * kBlockSize, kMaxWeightNorm);
    if (block_step > step || block_step != block_step) step = block_step;
  }
  for (int64_t b = 0; b < block_count; ++b, column += kPanelBlockWords) {
    FloatVec sums[2] = {};
    FASTVAR_UNROLL for (int j = 0; j < kBlockWords; j += kLaneCount) {
      const IntVec words = pack_bytes(row + b * kBlockSize, j, 1 / step, 0);
      FASTVAR_UNROLL for (int byte = 0; byte < 4; ++byte) sums[byte / 2] += unpack_byte(words, byte);
      FASTVAR_UNROLL for (int lane = 0; lane < kLaneCount; ++lane) column[(1 + j + lane) * kPanelWidth] = words[lane];
    }
    *column = ByteProduct::create_accumulator(-kZeroPoint * reduce_sum(sums[0]), -kZeroPoint * reduce_sum(sums[1]));
  }
  return step;
}

// Moves the outliers of `row` [padded_width] to `outliers`, and leaves zeros. Of too many, it takes the largest.
FASTVAR_INLINE void extract_outliers(float* row, int64_t width, int64_t padded_width, Outliers& outliers) {
  FloatVec total{};
  for (int64_t c = 0; c < padded_width; c += kLaneCount) total += get_magnitude(load(row + c));
  const float threshold = kOutlierRatio * reduce_sum(total) / width;
  outliers.count = 0;
  for (int64_t first = 0; first < padded_width; first += kBlockWords) {
    FloatVec peak{};
    FASTVAR_UNROLL for (int j = 0; j < kBlockWords; j += kLaneCount)
      peak = get_maximum(peak, get_magnitude(load(row + first + j)));
    if (!(reduce_maximum(peak) > threshold)) continue;
    for (int64_t c = first; c < first + kBlockWords; ++c) {
      if (!(std::abs(row[c]) > threshold)) continue;
      int slot = outliers.count;
      if (slot == kMaxOutlierCount) {
        const auto is_smaller = [](float a, float b) { return std::abs(a) < std::abs(b); };
        slot = std::min_element(outliers.values, outliers.values + slot, is_smaller) - outliers.values;
        if (!is_smaller(outliers.values[slot], row[c])) continue;
      } else {
        ++outliers.count;
      }
      outliers.indices[slot] = c, outliers.values[slot] = row[c];
    }
  }
  for (int slot = 0; slot < outliers.count; ++slot) row[outliers.indices[slot]] = 0;
}

}  // namespace
}  // namespace fastvar

// Softmax attention for one head of one sequence, with int16 operands and a float32 softmax.
//
// A word of a query or key holds channels j and j + half the padded width. A word of the probabilities or values holds
// tokens j and j + half the padded token count.
#pragma once

#include "transformer/rows.h"

namespace fastvar {
namespace {

// Their product, with the rounding of 65,536 probabilities, is below 2³¹.
constexpr float kMaxValue = 2047, kMaxProbabilitySum = 1e6f;

// One thread's buffers.
struct Attention {
  int64_t token_count, head_width, channel_words, token_words, key_count, value_width;
  int32_t *keys, *values, *queries, *probabilities;
  float *key_steps, *value_steps, *scores, *rows;

  Attention(WorkspaceAllocator& allocator, int64_t token_count, int64_t head_width)
      : token_count(token_count), head_width(head_width), channel_words(round_up(head_width, 32) / 2),
        token_words(round_up(token_count, 32) / 2), key_count(round_up(2 * token_words, kPanelWidth)),
        value_width(round_up(2 * channel_words, kPanelWidth)),
        keys(allocator.allocate<int32_t>(key_count * channel_words)),      // [panel][channel word][kPanelWidth]
        values(allocator.allocate<int32_t>(value_width * token_words)),    // [panel][token word][kPanelWidth]
        queries(allocator.allocate<int32_t>(kTileRows * channel_words)),
        probabilities(allocator.allocate<int32_t>(kTileRows * token_words)),
        key_steps(allocator.allocate<float>(key_count)), value_steps(allocator.allocate<float>(value_width)),
        scores(allocator.allocate<float>(kTileRows * key_count)),
        rows(allocator.allocate<float>(kTileRows * value_width)) {}

  // Writes a query or key as `channel_words` words, rotated unless `cos` is null. Returns its step.
  FASTVAR_METHOD float quantize_token(const float* x, const float* cos, const float* sin, int64_t token,
                                      int32_t* words) const {
    copy_padded(x, head_width, value_width, rows);
    FloatVec signs, square_sum{};
    for (int lane = 0; lane < kLaneCount; ++lane) signs[lane] = lane % 2 ? 1 : -1;
    for_each_row_vector(head_width, [&](int64_t c, auto count) {
      FloatVec channels = load(rows + c);
      if (const int64_t offset = token * head_width + c; cos) {
        channels = channels * load(cos + offset, count) + swap_lanes<1>(channels) * signs * load(sin + offset, count);
        store(rows + c, channels);
      }
      square_sum += channels * channels;
    });
    const float step = (std::sqrt(reduce_sum(square_sum)) + 1e-17f) * (1.f / 32000), inverse_step = 1 / step;
    for (int64_t j = 0; j < channel_words; j += kLaneCount)
      store_words(words + j, pack_pairs(load(rows + j) * inverse_step, load(rows + channel_words + j) * inverse_step));
    return step;
  }

  void pack_keys(const float* x, int64_t stride, const float* cos, const float* sin) const {
    for (int64_t token = 0; token < key_count; ++token) {
      if (token < token_count) key_steps[token] = quantize_token(x + token * stride, cos, sin, token, queries);
      else key_steps[token] = 0;
      int32_t* const column = keys + token / kPanelWidth * channel_words * kPanelWidth + token % kPanelWidth;
      for (int64_t j = 0; j < channel_words; ++j) column[j * kPanelWidth] = queries[j];
    }
  }

  // Each channel has its own step.
  void pack_values(const float* x, int64_t stride) const {
    float *const inverse_steps = rows, *const low = rows + value_width, *const high = low + value_width;
    std::fill_n(value_steps, value_width, kMinStep);
    for (int64_t token = 0; token < token_count; ++token)
      for_each_row_vector(head_width, [&](int64_t c, auto count) {
        const FloatVec step = get_magnitude(load(x + token * stride + c, count)) * (1 / kMaxValue);
        store(value_steps + c, get_maximum(step, load(value_steps + c)) + 0 * step);  // the last term keeps a NaN
      });
    for (int64_t c = 0; c < value_width; c += kLaneCount) store(inverse_steps + c, 1 / load(value_steps + c));
    for (int64_t j = 0; j < token_words; ++j) {
      for (const auto& [token, row] : {std::pair{j, low}, std::pair{j + token_words, high}})
        copy_padded(x + std::min(token, token_count - 1) * stride, token < token_count ? head_width : 0, value_width,
                    row);
      for (int64_t c = 0; c < value_width; c += kLaneCount) {
        const FloatVec inverse_step = load(inverse_steps + c);
        store_words(values + (c / kPanelWidth * token_words + j) * kPanelWidth + c % kPanelWidth,
                    pack_pairs(load(low + c) * inverse_step, load(high + c) * inverse_step));
      }
    }
  }

  // Writes `out` [kTileRows, column_count] = left [kTileRows, word_count] · panels, times `steps` [column_count].
  __attribute__((noinline)) static void multiply_panels(const int32_t* left, const int32_t* panels, int64_t word_count,
                                                        const float* steps, int64_t column_count, float* out) {
    for (int64_t column = 0; column < column_count; column += kPanelWidth) {
      Tile sums;
      FASTVAR_UNROLL for (int r = 0; r < kTileRows; ++r)
        FASTVAR_UNROLL for (int v = 0; v < kTileVectors; ++v) sums[r][v] = IntVec{};
      accumulate_tile<PairProduct>(left, word_count, panels + column * word_count, word_count, sums);
      FASTVAR_UNROLL for (int r = 0; r < kTileRows; ++r)
        FASTVAR_UNROLL for (int v = 0; v < kTileVectors; ++v) {
          const int64_t c = column + v * kLaneCount;
          store(out + r * column_count + c, to_floats(sums[r][v]) * load(steps + c));
        }
    }
  }

  // Writes the base-2 softmax of `row` times `scale` to `words`. Returns their step.
  FASTVAR_METHOD float quantize_softmax(float* row, float scale, int32_t* words) const {
    const int64_t padded_count = 2 * token_words;
    std::fill(row + token_count, row + padded_count, -INFINITY);
    FloatVec low_peak = load(row), high_peak = low_peak, sum{};
    for (int64_t j = 0; j < token_words; j += kLaneCount) {
      low_peak = get_maximum(low_peak, load(row + j));
      high_peak = get_maximum(high_peak, load(row + token_words + j));
    }
    const float peak = reduce_maximum(get_maximum(low_peak, high_peak));
    for (int64_t j = 0; j < padded_count; j += kLaneCount) {
      const FloatVec power = compute_exp2((load(row + j) - peak) * scale);
      store(row + j, power);
      sum += power;
    }
    const float total = reduce_sum(sum), factor = std::min(32767.f, kMaxProbabilitySum / total);
    for (int64_t j = 0; j < token_words; j += kLaneCount)
      store_words(words + j, pack_pairs(load(row + j) * factor, load(row + token_words + j) * factor));
    return 1 / (factor * total);
  }

  // `query` points into [token_count, 3·width], and `out` into [token_count, width].
  void attend(const float* query, int64_t width, const float* cos, const float* sin, float* out) const {
    const int64_t stride = 3 * width;
    pack_keys(query + width, stride, cos, sin);
    pack_values(query + 2 * width, stride);
    const float scale = static_cast<float>(M_LOG2E) / std::sqrt(static_cast<float>(head_width));
    for (int64_t first = 0; first < token_count; first += kTileRows) {
      float steps[kTileRows];
      for (int r = 0; r < kTileRows; ++r) {
        const int64_t token = std::min(first + r, token_count - 1);
        steps[r] = quantize_token(query + token * stride, cos, sin, token, queries + r * channel_words);
      }
      multiply_panels(queries, keys, channel_words, key_steps, key_count, scores);
      for (int r = 0; r < kTileRows; ++r)
        steps[r] = quantize_softmax(scores + r * key_count, steps[r] * scale, probabilities + r * token_words);
      multiply_panels(probabilities, values, token_words, value_steps, value_width, rows);
      for (int r = 0; r < std::min<int64_t>(kTileRows, token_count - first); ++r)
        for_each_row_vector(head_width, [&](int64_t c, auto count) {
          store(out + (first + r) * width + c, load(rows + r * value_width + c) * steps[r], count);
        });
    }
  }
};

}  // namespace
}  // namespace fastvar

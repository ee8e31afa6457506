// A linear layer with int8 operands. Its functions run inside a parallel region, whose threads share their loops.
#pragma once

#include "transformer/quantize.h"

namespace fastvar {
namespace {

// A task computes at most kTaskTiles row tiles of kBlockSize outputs, which stay in the L2 cache.
constexpr int kTaskTiles = 24, kTaskSize = kTaskTiles * kTileRows * kBlockSize, kTaskPanels = kBlockSize / kPanelWidth;
// The number of blocks of a panel that stay in the L1 cache.
constexpr int kChunkBlocks = kLaneCount == 16 ? 3 : 8;

// From the list [words [N/128, K/128, 33·128], steps [N], bias [out_width]], where N and K are padded.
struct Weights {
  const int32_t* words;
  const float *steps, *bias;
  int64_t block_count, width;

  explicit Weights(TensorList list)
      : words(list.data[0].as<int32_t>()), steps(list.data[1].as<float>()), bias(list.data[2].as<float>()),
        block_count(list.data[0].size[1]), width(list.data[2].size[0]) {}

  const int32_t* get_block(int64_t panel, int64_t block) const {
    return words + (panel * block_count + block) * kPanelBlockWords;
  }
};

struct Activations {
  int64_t row_count, block_count;
  ActivationBlock* blocks;  // [row tile][block]
  Outliers* outliers;       // [row], or null

  Activations() = default;
  Activations(WorkspaceAllocator& allocator, int64_t row_count, int64_t width, bool has_outliers)
      : row_count(row_count), block_count(ceil_div(width, kBlockSize)),
        blocks(allocator.allocate<ActivationBlock>(ceil_div(row_count, kTileRows) * block_count)),
        outliers(has_outliers ? allocator.allocate<Outliers>(row_count) : nullptr) {}

  // The last row also fills the rest of its tile.
  FASTVAR_METHOD void set_block(int64_t row, int64_t block, const float* values) const {
    const int end = row + 1 == row_count ? kTileRows : row % kTileRows + 1;
    for (int r = row % kTileRows; r < end; ++r)
      quantize_block(values, r, blocks[row / kTileRows * block_count + block]);
  }
};

struct LayerNorm {
  const float *scale, *shift;
  float epsilon;

  FASTVAR_METHOD void normalize_row(float* row, int64_t width) const {
    FloatVec sum{}, square_sum{};
    for_each_row_vector(width, [&](int64_t c, auto count) { sum += load(row + c, count); });
    const float mean = reduce_sum(sum) / width;
    for_each_row_vector(width, [&](int64_t c, auto count) { store(row + c, load(row + c, count) - mean, count); });
    for (int64_t c = 0; c < width; c += kLaneCount) square_sum += load(row + c) * load(row + c);
    const float inverse_std = 1 / std::sqrt(reduce_sum(square_sum) / width + epsilon);
    for_each_row_vector(width, [&](int64_t c, auto count) {
      store(row + c, load(row + c) * inverse_std * load(scale + c, count) + load(shift + c, count));
    });
  }
};

// Quantizes `x` [row_count, width], after `norm` unless it is null. `buffer` holds one padded row.
void quantize_rows(const float* x, int64_t width, const LayerNorm* norm, float* buffer, const Activations& out) {
  const int64_t padded_width = out.block_count * kBlockSize;
#pragma omp for schedule(dynamic, 4 * kTileRows)
  for (int64_t row = 0; row < out.row_count; ++row) {
    copy_padded(x + row * width, width, padded_width, buffer);
    if (norm) norm->normalize_row(buffer, width);
    extract_outliers(buffer, width, padded_width, out.outliers[row]);
    for (int64_t block = 0; block < out.block_count; ++block) out.set_block(row, block, buffer + block * kBlockSize);
  }
}

// Adds the product of `block_count` blocks to `out` [kTileRows, kBlockSize], and prefetches from `next_panel`.
__attribute__((noinline)) void multiply_blocks(const ActivationBlock* blocks, const int32_t* panel, int64_t block_count,
                                               const int32_t* next_panel, float* out) {
  for (int64_t b = 0; b < block_count; ++b, panel += kPanelBlockWords, next_panel += kPanelBlockWords) {
    FASTVAR_UNROLL for (int i = 0; i < 2 * kPanelWidth; i += 16) __builtin_prefetch(next_panel + i, 0, 2);
    asm volatile("" ::: "memory");  // keeps `out` in memory, where GCC would also copy it to the stack
    Tile sums;
    FASTVAR_UNROLL for (int r = 0; r < kTileRows; ++r)
      FASTVAR_UNROLL for (int v = 0; v < kTileVectors; ++v) sums[r][v] = load_words(panel + v * kLaneCount);
    accumulate_tile<ByteProduct>(blocks[b].words[0], kBlockWords, panel + kPanelWidth, kBlockWords, sums);
    FASTVAR_UNROLL for (int r = 0; r < kTileRows; ++r) {
      const float step = blocks[b].steps[r];
      FASTVAR_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        float* const total = out + r * kBlockSize + v * kLaneCount;
        store(total, load(total) + to_floats(ByteProduct::get_total(sums[r][v])) * step);
      }
    }
  }
}

FASTVAR_INLINE void add_outliers(const Outliers& outliers, const Weights& weights, int64_t first_panel, float* out) {
  for (int slot = 0; slot < outliers.count; ++slot) {
    const uint32_t index = outliers.indices[slot], byte = index % kBlockSize / kBlockWords;
    const float value = outliers.values[slot];
    const int32_t* words = weights.get_block(first_panel, index / kBlockSize) + (1 + index % kBlockWords) * kPanelWidth;
    for (int c = 0; c < kBlockSize; c += kPanelWidth, words += weights.block_count * kPanelBlockWords)
      FASTVAR_UNROLL for (int v = 0; v < kPanelWidth; v += kLaneCount)
        store(out + c + v, load(out + c + v) + unpack_byte(load_words(words + v), byte) * value);
  }
}

// Calls epilogue(row, first_column, values, count) for each kBlockSize outputs of x·weightsᵀ + bias. The values
// after the first `count` are zero. `buffer` holds kTaskSize floats.
template <class Epilogue>
void multiply(const Activations& x, const Weights& weights, float* buffer, Epilogue epilogue) {
  const int64_t tile_count = ceil_div(x.row_count, kTileRows), group_count = ceil_div(weights.width, kBlockSize);
  const int64_t range_count = ceil_div(tile_count, kTaskTiles), block_count = x.block_count;
#pragma omp for schedule(dynamic)
  for (int64_t task = 0; task < range_count * group_count; ++task) {
    const int64_t range = task / group_count, first_column = task % group_count * kBlockSize;
    const int64_t first_tile = range * tile_count / range_count, end_tile = (range + 1) * tile_count / range_count;
    const int64_t first_panel = first_column / kPanelWidth, first_row = first_tile * kTileRows;
    std::memset(buffer, 0, (end_tile - first_tile) * kTileRows * kBlockSize * sizeof(float));
    for (int64_t block = 0; block < block_count; block += kChunkBlocks) {
      const int64_t chunk_size = std::min<int64_t>(kChunkBlocks, block_count - block);
      for (int p = 0; p < kTaskPanels; ++p) {
        const int32_t* next = p + 1 < kTaskPanels                ? weights.get_block(first_panel + p + 1, block)
                              : block + chunk_size < block_count ? weights.get_block(first_panel, block + chunk_size)
                                                                 : weights.get_block(first_panel + kTaskPanels, 0);
        for (int64_t t = 0; t < end_tile - first_tile; ++t)  // each tile prefetches two of the 33 rows of words
          multiply_blocks(x.blocks + (first_tile + t) * block_count + block, weights.get_block(first_panel + p, block),
                          chunk_size, next + std::min<int64_t>(2 * t, kBlockWords - 1) * kPanelWidth,
                          buffer + t * kTileRows * kBlockSize + p * kPanelWidth);
      }
    }
    const int64_t count = std::min<int64_t>(kBlockSize, weights.width - first_column);
    float bias[kBlockSize];
    copy_padded(weights.bias + first_column, count, kBlockSize, bias);
    for (int64_t row = first_row; row < std::min(end_tile * kTileRows, x.row_count); ++row) {
      float* const values = buffer + (row - first_row) * kBlockSize;
      if (x.outliers) add_outliers(x.outliers[row], weights, first_panel, values);
      const float* const steps = weights.steps + first_column;
      for (int c = 0; c < kBlockSize; c += kLaneCount)
        store(values + c, load(values + c) * load(steps + c) + load(bias + c));
      epilogue(row, first_column, values, count);
    }
  }
}

// Writes x·weightsᵀ + bias + residual to `out` [row_count, weights.width]. `residual` may be null.
void apply_linear(const Activations& x, const Weights& weights, const float* residual, float* buffer, float* out) {
  multiply(x, weights, buffer, [=](int64_t row, int64_t first_column, const float* values, int64_t count) {
    const int64_t offset = row * weights.width + first_column;
    for_each_row_vector(count, [&](int64_t c, auto lane_count) {
      const FloatVec addend = residual ? load(residual + offset + c, lane_count) : FloatVec{};
      store(out + offset + c, load(values + c) + addend, lane_count);
    });
  });
}

}  // namespace
}  // namespace fastvar

// The forward convolution, or one phase of the input gradient: windows × weights, one block of outputs at a time.
#pragma once

#include "gemm_conv/windows.h"

namespace fastvar {
namespace {

template <class T>
class Convolution {
  static constexpr int kBlockSize = 96, kMaxSingleBlockSize = 216;  // in output pixels
  static constexpr int64_t kMaxSpanCount = 256;

 public:
  // For the input gradient (`is_backward`), K and C are swapped.
  Convolution(const Tensor& x, const Tensor& weight, const Axes& axes, bool is_backward, const Tensor& y,
              Epilogue<T> epilogue)
      : windows_(x, axes), weight_(weight), y_(y), epilogue_(epilogue), is_backward_(is_backward),
        output_count_(y.size[1]), panel_count_(ceil_div(output_count_, kPanelWidth)),
        step_count_(ceil_div(windows_.depth, kValuesPerWord<T>)),
        chunk_count_(std::max<int64_t>(1, ceil_div(step_count_, kChunkSteps))),
        chunk_size_(ceil_div(ceil_div(step_count_, chunk_count_), kLaneCount) * kLaneCount),
        block_size_(windows_.window_count <= kMaxSingleBlockSize
                        ? ceil_div(windows_.window_count, kTileRows) * kTileRows
                        : kBlockSize) {}

  void run(const Tensor& sums) {
    if (windows_.window_count == 0) return;
    const int64_t thread_count = omp_get_max_threads(), block_count = ceil_div(windows_.window_count, block_size_);
    const int64_t span_count = std::min(block_count, kMaxSpanCount);
    const int64_t shard_count =
        std::min(panel_count_, ceil_div(block_count == 1 ? thread_count : 2 * thread_count, block_count));
    // With several blocks, the weights are packed once and shared. A single block packs each chunk just before use.
    const int64_t packed_count = block_count > 1 ? panel_count_ * chunk_count_ : 0;
    const int64_t packed_size = chunk_size_ * kPanelVectors;
    const int64_t workspace_size = packed_size + block_size_ * (kPanelVectors + windows_.get_row_size());
    FloatVec* const memory = get_vector_workspace(packed_count * packed_size + thread_count * workspace_size);
    packed_ = packed_count ? memory : nullptr;
    OutputSums totals(sums, span_count, output_count_);
#pragma omp parallel num_threads(thread_count)
    {
      FloatVec* const workspace = memory + packed_count * packed_size + omp_get_thread_num() * workspace_size;
#pragma omp for
      for (int64_t i = 0; i < packed_count; ++i)
        pack_weights(i / chunk_count_, i % chunk_count_, memory + i * packed_size);
#pragma omp for schedule(guided) nowait
      for (int64_t task = 0; task < span_count * shard_count; ++task) {
        const int64_t span = task / shard_count, shard = task % shard_count;
        for (int64_t block = span * block_count / span_count; block < (span + 1) * block_count / span_count; ++block)
          compute_block(block * block_size_, shard * panel_count_ / shard_count,
                        (shard + 1) * panel_count_ / shard_count, totals.get_partial_sums(span), workspace);
      }
    }
    totals.write_totals();
  }

 private:
  int count_steps(int64_t chunk) const {
    return std::clamp<int64_t>(step_count_ - chunk * chunk_size_, 0, chunk_size_);
  }
  int count_vectors(int64_t panel) const {
    return std::min<int64_t>(kPanelVectors, output_count_ / kLaneCount - panel * kPanelVectors);
  }

  void pack_weights(int64_t panel, int64_t chunk, FloatVec* words) const {
    is_backward_ ? pack_channels(panel, chunk, words) : pack_filters(panel, chunk, words);
  }

  // Transposes each contiguous filter into a column of the panel.
  FASTVAR_NOINLINE void pack_filters(int64_t panel, int64_t chunk, FloatVec* words) const {
    const int64_t depth = windows_.depth, vector_count = count_vectors(panel);
    for (int vector = 0; vector < vector_count; ++vector)
      for (int step = 0; step < count_steps(chunk); step += kLaneCount) {
        const int64_t first = (chunk * chunk_size_ + step) * kValuesPerWord<T>;
        const float* filter = weight_.as<float>() + (panel * kPanelWidth + vector * kLaneCount) * depth + first;
        FloatVec rows[kLaneCount];
        for (int i = 0; i < kLaneCount; ++i, filter += depth)
          FASTVAR_UNROLL for (int index = 0; index < kValuesPerWord<T> * kLaneCount; index += kLaneCount) {
            __builtin_prefetch(filter + index + chunk_size_ * kValuesPerWord<T>, 0, 2);
            const int lane_count = std::clamp<int64_t>(depth - first - index, 0, kLaneCount);
            store(reinterpret_cast<T*>(rows + i) + index,
                  lane_count == kLaneCount ? load(filter + index) : load(filter + index, lane_count));
          }
        transpose_lanes(rows);
        FASTVAR_UNROLL for (int i = 0; i < kLaneCount; ++i) words[(step + i) * vector_count + vector] = rows[i];
      }
  }

  // Copies the contiguous channels of each filter tap into a row of the panel.
  FASTVAR_NOINLINE void pack_channels(int64_t panel, int64_t chunk, FloatVec* words) const {
    const int64_t *size = weight_.size, filter_size = size[1] * size[2] * size[3] * size[4];
    const int vector_count = count_vectors(panel);
    const float* source = nullptr;
    for (int step = 0; step < count_steps(chunk); ++step, source += kValuesPerWord<T> * filter_size) {
      if (step % (kLaneCount / kValuesPerWord<T>) == 0) {  // a tap can end only at these steps
        const int64_t index = (chunk * chunk_size_ + step) * kValuesPerWord<T>;
        source = weight_.as<float>() + index % size[0] * filter_size + get_kernel_tap(index / size[0]) * size[1] +
                 panel * kPanelWidth;
      }
      for (int vector = 0; vector < vector_count; ++vector)
        *words++ = pack_words<T>([&](int i) FASTVAR_LAMBDA {
          __builtin_prefetch(source + (i + 16) * filter_size + vector * kLaneCount, 0, 2);
          return widen(narrow(load(source + i * filter_size + vector * kLaneCount), T{}), T{});
        });
    }
  }

  int64_t get_kernel_tap(int64_t window_tap) const {
    int64_t tap = 0;
    for (int64_t i = 2, stride = 1; i >= 0; window_tap /= windows_.axes[i].tap_count, stride *= weight_.size[2 + i--]) {
      const Axis& axis = windows_.axes[i];
      tap += (axis.first_tap + window_tap % axis.tap_count * axis.tap_step) * stride;
    }
    return tap;
  }

  struct Block {
    int row_count;
    const T* rows[kMaxSingleBlockSize];
    int64_t offsets[kMaxSingleBlockSize];
    FloatVec* accumulators;  // partial products of the previous chunks
    float* sums;
    Prefetcher prefetcher;
  };

  void compute_block(int64_t first, int64_t first_panel, int64_t end_panel, float* sums, FloatVec* workspace) const {
    Block block;
    block.row_count = std::min(block_size_, windows_.window_count - first);
    block.accumulators = workspace + chunk_size_ * kPanelVectors, block.sums = sums;
    const int64_t call_count = (end_panel - first_panel) * chunk_count_ * ceil_div(block.row_count, kTileRows);
    block.prefetcher = windows_.gather_rows(first, block.row_count, block.accumulators + block_size_ * kPanelVectors,
                                            block.rows, y_, block.offsets, call_count);
    std::fill(block.rows + block.row_count, block.rows + block_size_, block.rows[0]);
    for (int64_t panel = first_panel; panel < end_panel; ++panel)
      for (int64_t chunk = 0; chunk < chunk_count_; ++chunk) {
        FloatVec* const words =
            packed_ ? packed_ + (panel * chunk_count_ + chunk) * chunk_size_ * kPanelVectors : workspace;
        if (!packed_) pack_weights(panel, chunk, words);
        dispatch_vector_count(output_count_ - panel * kPanelWidth, [&](auto vector_count) {
          multiply_chunk<decltype(vector_count)::value>(block, panel, chunk, words);
        });
      }
  }

  template <int kVectorCount>
  FASTVAR_NOINLINE void multiply_chunk(Block& block, int64_t panel, int64_t chunk, const FloatVec* words) const {
    const int step_count = count_steps(chunk), row_count = block.row_count;
    const bool is_last = chunk == chunk_count_ - 1, should_prefetch = packed_ && panel_count_ * chunk_count_ > 4;
    Prefetcher weight_prefetcher(words + chunk_size_ * kPanelVectors,
                                 should_prefetch * chunk_size_ * kPanelVectors * sizeof(FloatVec),
                                 ceil_div(row_count, kTileRows));
    for (int first = 0; first < row_count; first += kTileRows) {
      FloatVec products[kTileRows][kVectorCount], *const accumulators = block.accumulators + first * kVectorCount;
      FASTVAR_UNROLL for (int row = 0; row < kTileRows; ++row)
        FASTVAR_UNROLL for (int i = 0; i < kVectorCount; ++i)
          products[row][i] = chunk ? accumulators[row * kVectorCount + i] : FloatVec{};
      weight_prefetcher.prefetch_next(), block.prefetcher.prefetch_next();
      for (int row = first; is_last && row < std::min(first + kTileRows, row_count); ++row)
        for (int index = 0; index < kVectorCount * kLaneCount; index += 64 / sizeof(T)) {
          const int64_t offset = block.offsets[row] + panel * kPanelWidth + index;
          __builtin_prefetch(epilogue_.y + offset, 1);
          if (epilogue_.residual) __builtin_prefetch(epilogue_.residual + offset);
        }
      multiply_tile<T, 4>(block.rows + first, 4 * chunk * chunk_size_, words, step_count, products);
      FASTVAR_UNROLL for (int row = 0; row < kTileRows; ++row)
        FASTVAR_UNROLL for (int i = 0; i < kVectorCount; ++i) accumulators[row * kVectorCount + i] = products[row][i];
    }
    for (int i = 0; is_last && i < kVectorCount; ++i) {
      const int64_t channel = panel * kPanelWidth + i * kLaneCount;
      auto write = epilogue_.make_writer(channel);
      for (int row = 0; row < row_count; ++row) write(block.offsets[row], block.accumulators[row * kVectorCount + i]);
      if (block.sums) write.accumulate_sums(block.sums + channel, output_count_);
    }
  }

  const Windows<T> windows_;
  const Tensor &weight_, &y_;
  const Epilogue<T> epilogue_;
  const bool is_backward_;
  const int64_t output_count_, panel_count_, step_count_, chunk_count_, chunk_size_, block_size_;
  FloatVec* packed_ = nullptr;
};

}  // namespace
}  // namespace fastvar

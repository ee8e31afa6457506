// The forward convolution and the input gradient. A task processes a block of tiles from input to output, so that their
// transforms stay in cache.
#pragma once

#include "winograd/filters.h"
#include "winograd/tiles.h"

namespace fastvar {
namespace {

template <class T>
class Convolution {
  using Format = OperandFormat<T>;
  using Writer = typename Epilogue<T>::Writer;
  static constexpr int kBlockSize = 48, kMaxSingleBlockSize = 128;  // in tiles

 public:
  Convolution(const Tensor& x, const Tensor& weight, bool is_backward, const Tensor& y, Epilogue<T> epilogue)
      : x_(x), y_(y), epilogue_(epilogue), tiling_(x, weight.size[2]), filters_(weight, is_backward),
        segment_count_(ceil_div(filters_.input_count, kMaxDepth)),
        depth_(ceil_div(filters_.input_count / kPanelWidth, segment_count_) * kPanelWidth),
        panel_count_(filters_.output_count / kPanelWidth), panel_size_(Panel<Format>::get_size(depth_)),
        block_count_(tiling_.tile_count <= kMaxSingleBlockSize ? 1 : ceil_div(tiling_.tile_count, kBlockSize)),
        block_size_(block_count_ == 1 ? ceil_div(tiling_.tile_count, kTileRows) * kTileRows : kBlockSize),
        row_size_(depth_ / Format::kValuesPerWord / kLaneCount),
        rows_size_((block_size_ * row_size_ + ceil_div(block_size_, kLaneCount)) | 1) {}

  // `sums` [2,K], unless None, receives the sums of the output and of its squares.
  void run(const Tensor& sums) {
    const int64_t thread_count = omp_get_max_threads();
    const int64_t shard_count =
        std::min(panel_count_, ceil_div(block_count_ == 1 ? thread_count : 2 * thread_count, block_count_));
    OutputSums totals(sums, block_count_, filters_.output_count);
    // With several blocks, the panels are packed once and shared. A single block packs each panel just before use.
    const int64_t packed_count = block_count_ > 1 ? tiling_.phase_count * panel_count_ * segment_count_ : 0;
    const int64_t thread_size = get_workspace_size(ceil_div(panel_count_, shard_count));
    FloatVec* const memory =
        get_vector_workspace(packed_count * panel_size_ + thread_count * thread_size + filters_.get_size());
    packed_ = packed_count ? memory : nullptr;
#pragma omp parallel num_threads(thread_count)
    {
      const Workspace workspace =
          partition_workspace(memory + packed_count * panel_size_ + omp_get_thread_num() * thread_size);
      filters_.reorder_weights(memory + packed_count * panel_size_ + thread_count * thread_size);
#pragma omp for schedule(dynamic)
      for (int64_t i = 0; i < packed_count; ++i)
        pack_panel(i / segment_count_ / panel_count_, i / segment_count_ % panel_count_, i % segment_count_,
                   packed_ + i * panel_size_, workspace);
#pragma omp for schedule(dynamic) nowait
      for (int64_t task = 0; task < block_count_ * shard_count; ++task) {
        const int64_t block = task / shard_count, shard = task % shard_count;
        compute_block(block * block_size_, shard * panel_count_ / shard_count, (shard + 1) * panel_count_ / shard_count,
                      totals.get_partial_sums(block), workspace);
      }
    }
    totals.write_totals();
  }

 private:
  struct Workspace {
    FloatVec *staging, *panel, *rows, *products, *frame_sums;
  };

  int64_t get_frame_sums_size() const {
    return tiling_.phase_count > 1 ? block_size_ * 2 * 2 * kTileSize * kTileSize : 0;
  }
  int64_t get_workspace_size(int64_t panel_count) const {
    return PanelWriter<Format>::kStagingSize + panel_size_ + kPositionCount * segment_count_ * rows_size_ +
           block_size_ * kProductRowSize + panel_count * get_frame_sums_size();
  }
  Workspace partition_workspace(FloatVec* staging) const {
    FloatVec *panel = staging + PanelWriter<Format>::kStagingSize, *rows = panel + panel_size_;
    FloatVec* products = rows + kPositionCount * segment_count_ * rows_size_;
    return {staging, panel, rows, products, products + block_size_ * kProductRowSize};
  }

  // The input channels are split into segments, each with its own quantization scales.
  int get_depth(int64_t segment) const { return std::min(depth_, filters_.input_count - segment * depth_); }

  void pack_panel(int phase, int64_t panel, int64_t segment, FloatVec* memory, const Workspace& workspace) const {
    filters_.pack_panel(tiling_.phases[phase], segment * depth_, get_depth(segment), panel * kPanelWidth, memory,
                        workspace.staging);
  }

  void compute_block(int64_t first_tile, int64_t first_panel, int64_t end_panel, float* sums,
                     const Workspace& workspace) const {
    const int tile_count = std::min(block_size_, tiling_.tile_count - first_tile);
    Tile tiles[kMaxSingleBlockSize];
    for (int i = 0; i < tile_count; ++i) tiles[i] = tiling_[first_tile + i];
    for (int phase = 0; phase < tiling_.phase_count; ++phase) {
      pack_rows(tiles, tile_count, tiling_.phases[phase].input, workspace);
      for (int64_t panel = first_panel; panel < end_panel; ++panel) {
        for (int64_t segment = 0; segment < segment_count_; ++segment) {
          FloatVec* memory = packed_
                                 ? packed_ + ((phase * panel_count_ + panel) * segment_count_ + segment) * panel_size_
                                 : workspace.panel;
          if (!packed_) pack_panel(phase, panel, segment, memory, workspace);
          multiply_segment(tile_count, segment, {memory, get_depth(segment)}, workspace);
        }
        FloatVec* frame_sums = workspace.frame_sums + (panel - first_panel) * get_frame_sums_size();
        write_output(tiles, tile_count, phase, panel * kPanelWidth, workspace.products, frame_sums, sums);
      }
    }
  }

  // For each segment and position: a row of words per tile, then the rows' scales.
  FloatVec* get_rows(int64_t segment, int position, const Workspace& workspace) const {
    return workspace.rows + (segment * kPositionCount + position) * rows_size_;
  }

  FASTVAR_NOINLINE void pack_rows(const Tile* tiles, int tile_count, const Blend& blend,
                                  const Workspace& workspace) const {
    Patch<T, InputTransform> patches[2];
    patches[0].set_addresses(x_, tiles[0], blend, zeros_.data());
    for (int row = 0; row < tile_count; ++row) {
      auto &patch = patches[row % 2], &next = patches[1 - row % 2];
      next.set_addresses(x_, tiles[std::min(row + 1, tile_count - 1)], blend, zeros_.data());
      for (int64_t segment = 0; segment < segment_count_; ++segment) {
        const int vector_count = get_depth(segment) / kLaneCount;
        for (int vector = 0; vector < vector_count; ++vector) {
          const int64_t channel = segment * depth_ + vector * kLaneCount;
          if (channel * sizeof(T) % 64 == 0) next.prefetch(channel);
          FloatVec* const staged = workspace.staging + vector * kPositionCount;
          patch.apply_transform(channel, filters_.get_gains(channel),
                                [=](int position, FloatVec values) FASTVAR_LAMBDA { staged[position] = values; });
        }
        pack_row(workspace.staging, vector_count, get_rows(segment, 0, workspace), row);
      }
    }
    // Zeroes the rows that pad the last group of kTileRows: their products are ignored, but subnormals would be slow.
    for (int64_t plane = 0; tile_count % kTileRows && plane < segment_count_ * kPositionCount; ++plane) {
      FloatVec* rows = workspace.rows + plane * rows_size_;
      std::fill(rows + tile_count * row_size_, rows + block_size_ * row_size_, FloatVec{});
      std::fill_n(reinterpret_cast<float*>(rows + block_size_ * row_size_) + tile_count, block_size_ - tile_count, 0.f);
    }
  }

  FASTVAR_METHOD void pack_row(const FloatVec* staged, int vector_count, FloatVec* rows, int row) const {
    const int64_t rows_size = rows_size_, row_size = row_size_, scales_offset = block_size_ * row_size;
    // kLaneCount positions at a time, so that one transpose reduces all of their sums of squares.
    FASTVAR_UNROLL for (int first = 0; first < kPositionCount; first += kLaneCount) {
      const int lane_count = std::min(kLaneCount, kPositionCount - first);
      FloatVec square_sums[kLaneCount] = {}, total{};
      if constexpr (Format::kValuesPerWord > 1) {
        for (int vector = 0; vector < vector_count; ++vector)
          FASTVAR_UNROLL for (int i = 0; i < lane_count; ++i) {
            const FloatVec values = staged[vector * kPositionCount + first + i];
            square_sums[i] += values * values;
          }
        total = reduce_rows(square_sums);
      }
      const FloatVec scales = Format::compute_scale(total), inverse_scales = 1 / scales;
      for (int i = 0; i < lane_count; ++i) {
        FloatVec* const plane = rows + (first + i) * rows_size;
        const FloatVec inverse_scale = broadcast(inverse_scales[i]);
        reinterpret_cast<float*>(plane + scales_offset)[row] = scales[i];
        for (int word = 0; word < vector_count / Format::kValuesPerWord; ++word) {
          __builtin_prefetch(&plane[(row + 1) * row_size + word], 1);
          plane[row * row_size + word] = Format::pack(
              staged + word * Format::kValuesPerWord * kPositionCount + first + i, kPositionCount, inverse_scale);
        }
      }
    }
  }

  FASTVAR_NOINLINE void multiply_segment(int tile_count, int64_t segment, Panel<Format> panel,
                                         const Workspace& workspace) const {
    const int64_t length = row_size_ * kLaneCount;
    for (int position = 0; position < kPositionCount; ++position) {
      const float* words = reinterpret_cast<float*>(get_rows(segment, position, workspace));
      const RowOperand rows{words, words + block_size_ * length, words + kTileRows * length, length, 1};
      multiply_panel(rows, tile_count, panel, position, segment > 0, workspace.products);
    }
  }

  // An output frame is the sum of three consecutive phases, which are accumulated in `frame_sums`.
  FASTVAR_NOINLINE void write_output(const Tile* tiles, int tile_count, int phase, int64_t output,
                                     const FloatVec* products, FloatVec* frame_sums, float* sums) const {
    const Blend blend = tiling_.phases[phase].output;
    Writer writers[2] = {epilogue_.make_writer(output), epilogue_.make_writer(output + kLaneCount)};
    for (int row = 0; row < tile_count; ++row) {
      FloatVec tile[kTileSize * kTileSize][2];
      for (int half = 0; half < 2; ++half)
        apply_transform_2d<OutputTransform>(
            [&](int i, int j) FASTVAR_LAMBDA {
              return products[row * kProductRowSize + 2 * (i * kPatchSize + j) + half];
            },
            [&](int i, int j, FloatVec values) FASTVAR_LAMBDA { tile[i * kTileSize + j][half] = values; });
      if (tiling_.phase_count == 1) {
        store_tile(tiles[row], 0, tile[0], writers);
        continue;
      }
      for (int part = 0; part < 2 && blend.factor[part] != 0; ++part) {
        const int frame = blend.frame[part];
        FloatVec* const sum = frame_sums + (2 * row + frame) * 2 * kTileSize * kTileSize;
        for (int i = 0; i < 2 * kTileSize * kTileSize; ++i)
          sum[i] = blend.factor[part] * tile[i / 2][i % 2] + (phase == frame ? FloatVec{} : sum[i]);
        if (phase != frame + 2) continue;
        store_tile(tiles[row], frame, sum, writers);
      }
    }
    for (int half = 0; sums && half < 2; ++half)
      writers[half].accumulate_sums(sums + output + half * kLaneCount, filters_.output_count);
  }

  FASTVAR_METHOD void store_tile(Tile tile, int frame, const FloatVec* values, Writer* writers) const {
    if (tile.frame + frame >= y_.size[2]) return;
    const int64_t row_stride = y_.stride[3], column_stride = y_.stride[4];
    const int64_t height = y_.size[3] - tile.row, width = y_.size[4] - tile.column;
    const int64_t origin = tile.clip * y_.stride[0] + (tile.frame + frame) * y_.stride[2] + tile.row * row_stride +
                           tile.column * column_stride;
    FASTVAR_UNROLL for (int i = 0; i < kTileSize; ++i)
      FASTVAR_UNROLL for (int j = 0; j < kTileSize; ++j) {
        if (i >= height || j >= width) break;
        const int64_t pixel = origin + i * row_stride + j * column_stride;
        const int64_t prefetch_offset = pixel + 2 * kTileSize * column_stride;
        __builtin_prefetch(writers[0].y + prefetch_offset, 1);
        if (writers[0].residual) __builtin_prefetch(writers[0].residual + prefetch_offset);
        FASTVAR_UNROLL for (int half = 0; half < 2; ++half)
          writers[half](pixel, values[2 * (i * kTileSize + j) + half]);
      }
  }

  const Tensor &x_, &y_;
  const Epilogue<T> epilogue_;
  const Tiling tiling_;
  Filters<T> filters_;
  // Sizes are in vectors. `rows_size_` is odd, so that positions map to different cache sets.
  const int64_t segment_count_, depth_, panel_count_, panel_size_, block_count_, block_size_, row_size_, rows_size_;
  FloatVec* packed_ = nullptr;
  mutable std::vector<T> zeros_ = std::vector<T>(filters_.input_count);
};

}  // namespace
}  // namespace fastvar

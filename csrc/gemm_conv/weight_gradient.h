// The weight gradient: dyᵀ × windows. Dot products run over pixels, a chunk at a time.
#pragma once

#include "gemm_conv/windows.h"

namespace fastvar {
namespace {

template <class T>
class WeightGradient {
  static constexpr int kChunkSize = kChunkSteps * kValuesPerWord<T>;

 public:
  WeightGradient(const Tensor& x, const Tensor& dy, const Axes& axes, const Tensor& dw)
      : windows_(x, axes), dy_(dy), dw_(dw), output_count_(dy.size[1]), depth_(windows_.depth) {}

  void run() const {
    const int64_t workspace_size =
        kChunkSteps * kPanelVectors + output_count_ / kLaneCount * kGroupStride + kChunkSize * windows_.get_row_size();
    partition_weight_gradient(dw_, windows_.window_count, kChunkSize, ceil_div(depth_, kPanelWidth), workspace_size,
                              [this](auto... task) { accumulate_part(task...); });
  }

 private:
  // Vectors per kLaneCount filters. It is odd, to avoid cache set conflicts.
  static constexpr int kGroupStride = kChunkSteps + 1;

  void accumulate_part(int64_t first_pixel, int64_t end_pixel, int64_t first_panel, int64_t end_panel, float* dw,
                       FloatVec* columns) const {
    FloatVec* const gradients = columns + kChunkSteps * kPanelVectors;
    FloatVec* const buffer = gradients + output_count_ / kLaneCount * kGroupStride;
    std::vector<const T*> filters(output_count_ + kTileRows);
    for (int64_t i = 0; i < output_count_ + kTileRows; ++i) {
      const int64_t filter = std::min(i, output_count_ - 1);
      filters[i] = reinterpret_cast<const T*>(gradients + filter / kLaneCount * kGroupStride) +
                   filter % kLaneCount * kValuesPerWord<T>;
    }
    const int64_t pixel_count = end_pixel - first_pixel, chunk_count = ceil_div(pixel_count, kChunkSize);
    const int64_t call_count = (end_panel - first_panel) * ceil_div(output_count_, kTileRows);
    for (int64_t chunk = 0; chunk < chunk_count; ++chunk) {
      const int64_t first = first_pixel + chunk * pixel_count / chunk_count;
      const int row_count = first_pixel + (chunk + 1) * pixel_count / chunk_count - first;
      const int step_count = ceil_div(row_count, kValuesPerWord<T>);
      const T *rows[kChunkSize], *dy_rows[kChunkSize];
      int64_t offsets[kChunkSize];
      Prefetcher prefetchers[2] = {windows_.gather_rows(first, row_count, buffer, rows, dy_, offsets, call_count)};
      for (int i = 0; i < row_count; ++i) dy_rows[i] = dy_.as<T>() + offsets[i];
      prefetchers[1] = {dy_rows[row_count - 1], (offsets[row_count - 1] - offsets[0]) * int64_t{sizeof(T)}, call_count};
      pack_rows(dy_rows, row_count, 0, output_count_ / kLaneCount, gradients, 1, kGroupStride);
      for (int64_t column = first_panel * kPanelWidth; column < std::min(depth_, end_panel * kPanelWidth);
           column += kPanelWidth)
        dispatch_vector_count(depth_ - column, [&](auto vector_count) {
          pack_rows(rows, row_count, column, vector_count, columns, vector_count, 1);
          add_products<decltype(vector_count)::value>(filters.data(), columns, step_count, chunk > 0, dw + column,
                                                      depth_ - column, prefetchers);
        });
    }
  }

  FASTVAR_NOINLINE static void pack_rows(const T* const* rows, int row_count, int64_t column, int vector_count,
                                         FloatVec* words, int step_stride, int vector_stride) {
    for (int row = 0; row < row_count; row += kValuesPerWord<T>, words += step_stride) {
      const bool has_pair = row + 1 < row_count;
      const T* const pair[2] = {rows[row] + column, rows[row + has_pair] + column};
      for (int vector = 0; vector < vector_count; ++vector)
        words[vector * vector_stride] = pack_words<T>([&](int i) FASTVAR_LAMBDA {
          return i == 0 || has_pair ? load(pair[i] + vector * kLaneCount) : FloatVec{};
        });
    }
  }

  template <int kVectorCount>
  FASTVAR_NOINLINE void add_products(const T* const* filters, const FloatVec* columns, int step_count, bool accumulate,
                                     float* dw, int64_t width, Prefetcher* prefetchers) const {
    const int64_t depth = depth_;
    const int tail_count = std::min<int64_t>(kLaneCount, width - (kVectorCount - 1) * kLaneCount);
    for (int64_t first = 0; first < output_count_; first += kTileRows, dw += kTileRows * depth) {
      FloatVec products[kTileRows][kVectorCount] = {};
      prefetchers[0].prefetch_next(), prefetchers[1].prefetch_next();
      for (int row = kTileRows; row < 2 * kTileRows; ++row)
        FASTVAR_UNROLL for (int i = 0; i < kVectorCount; ++i) __builtin_prefetch(dw + row * depth + i * kLaneCount, 1);
      multiply_tile<T, sizeof(FloatVec)>(filters + first, 0, columns, step_count, products);
      FASTVAR_UNROLL for (int row = 0; row < kTileRows; ++row) {
        if (first + row >= output_count_) break;
        FASTVAR_UNROLL for (int i = 0; i < kVectorCount; ++i) {
          float* const sum = dw + row * depth + i * kLaneCount;
          if (i < kVectorCount - 1 || tail_count == kLaneCount)
            store(sum, accumulate ? load(sum) + products[row][i] : products[row][i]);
          else store(sum, accumulate ? load(sum, tail_count) + products[row][i] : products[row][i], tail_count);
        }
      }
    }
  }

  const Windows<T> windows_;
  const Tensor &dy_, &dw_;
  const int64_t output_count_, depth_;
};

}  // namespace
}  // namespace fastvar

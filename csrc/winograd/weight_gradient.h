// The weight gradient: dot products run over tiles, in chunks of kMaxDepth.
#pragma once

#include <vector>

#include "winograd/product.h"
#include "winograd/tiles.h"

namespace fastvar {
namespace {

template <class T>
class WeightGradient {
  using Format = OperandFormat<T>;

 public:
  WeightGradient(const Tensor& x, const Tensor& dy, const Tensor& dw)
      : x_(x), dy_(dy), dw_(dw), tiling_(x, dw.size[2]), channel_count_(x.size[1]), output_count_(dy.size[1]),
        slice_count_(dw.size[2]), panel_size_(Panel<Format>::get_size(kMaxDepth)) {}

  void run() const {
    const int64_t workspace_size = PanelWriter<Format>::kStagingSize + kPanelWidth * kProductRowSize +
                                   (1 + output_count_ / kPanelWidth) * panel_size_;
    partition_weight_gradient(dw_, tiling_.tile_count, kMaxDepth, channel_count_ / kPanelWidth, workspace_size,
                              [this](auto... task) { accumulate_part(task...); });
  }

 private:
  void accumulate_part(int64_t first_tile, int64_t end_tile, int64_t first_panel, int64_t end_panel, float* dw,
                       FloatVec* staging) const {
    FloatVec* products = staging + PanelWriter<Format>::kStagingSize;
    FloatVec* columns = products + kPanelWidth * kProductRowSize;
    FloatVec* rows = columns + panel_size_;
    const int64_t tile_count = end_tile - first_tile, chunk_count = ceil_div(tile_count, kMaxDepth);
    Patch<T, InputTransform> inputs[kMaxDepth];
    Patch<T, OutputGradientTransform> gradients[kMaxDepth];
    std::vector<T> zeros(std::max(channel_count_, output_count_));
    bool is_initialized[3] = {};  // for each temporal slice of dw
    for (int64_t chunk = 0; chunk < chunk_count; ++chunk) {
      const int64_t first = first_tile + chunk * tile_count / chunk_count;
      const int depth = first_tile + (chunk + 1) * tile_count / chunk_count - first;
      for (const Phase* phase = tiling_.phases; phase < tiling_.phases + tiling_.phase_count; ++phase) {
        for (int i = 0; i < depth; ++i) {
          const Tile tile = tiling_[first + i];
          inputs[i].set_addresses(x_, tile, phase->input, zeros.data());
          gradients[i].set_addresses(dy_, tile, phase->output, zeros.data());
        }
        const int64_t size = Panel<Format>::get_size(depth);
        for (int64_t output = 0; output < output_count_; output += kPanelWidth)
          pack_panel(gradients, depth, output, rows + output / kPanelWidth * size, staging);
        for (int64_t channel = first_panel * kPanelWidth; channel < end_panel * kPanelWidth; channel += kPanelWidth) {
          pack_panel(inputs, depth, channel, columns, staging);
          for (int64_t output = 0; output < output_count_; output += kPanelWidth) {
            float* const origin = dw + output * 9 * slice_count_ * channel_count_ + channel;
            multiply_panels({rows + output / kPanelWidth * size, depth}, {columns, depth}, products, *phase, origin);
            add_gradient(products, *phase, is_initialized, origin);
          }
        }
        for (int slice = 0; slice < 3; ++slice) is_initialized[slice] |= phase->slices[slice] != 0;
      }
    }
  }

  template <class Transform>
  FASTVAR_NOINLINE static void pack_panel(const Patch<T, Transform>* patches, int depth, int64_t channel,
                                          FloatVec* memory, FloatVec* staging) {
    for (int half = 0; half < 2; ++half, channel += kLaneCount) {
      PanelWriter<Format> writer({memory, depth}, half, staging);
      for (int i = 0; i < depth; ++i) {
        if (i + 2 < depth) patches[i + 2].prefetch(channel);
        patches[i].apply_transform(channel, broadcast(1), [&](int position, FloatVec values) FASTVAR_LAMBDA {
          writer.write(i, position, values);
        });
      }
      writer.quantize_columns(depth);
    }
  }

  FASTVAR_NOINLINE void multiply_panels(Panel<Format> left, Panel<Format> right, FloatVec* products, const Phase& phase,
                                        const float* dw) const {
    for (int position = 0; position < kPositionCount; ++position) {
      // The destination in dw is strided, so one filter's elements are prefetched with each product.
      for (int slice = 0; slice < slice_count_ && position < kPanelWidth; ++slice)
        for (int index = 0; index < 9 * 2 && phase.slices[slice] != 0; ++index)
          __builtin_prefetch(
              dw + ((position * slice_count_ + slice) * 9 + index / 2) * channel_count_ + index % 2 * kLaneCount, 1, 2);
      const auto as_floats = [](const FloatVec* data) { return reinterpret_cast<const float*>(data); };
      const RowOperand rows{as_floats(left.get_words(position)), as_floats(left.get_scales(position)),
                            as_floats(left.get_scales(position + 1)), 1, kPanelWidth};
      multiply_panel(rows, kPanelWidth, right, position, false, products);
    }
  }

  FASTVAR_NOINLINE void add_gradient(const FloatVec* products, const Phase& phase, const bool* is_initialized,
                                     float* dw) const {
    const int64_t channel_count = channel_count_;
    for (int index = 0; index < 2 * kPanelWidth; ++index) {
      FloatVec taps[9];
      apply_transform_2d<WeightGradientTransform>(
          [&](int i, int j) FASTVAR_LAMBDA {
            return products[index / 2 * kProductRowSize + 2 * (i * kPatchSize + j) + index % 2];
          },
          [&](int i, int j, FloatVec values) FASTVAR_LAMBDA { taps[3 * i + j] = values; });
      for (int slice = 0; slice < slice_count_; ++slice) {
        const float factor = phase.slices[slice];
        if (factor == 0) continue;
        float* const first = dw + (index / 2 * slice_count_ + slice) * 9 * channel_count + index % 2 * kLaneCount;
        FASTVAR_UNROLL for (int tap = 0; tap < 9; ++tap) {
          float* const sum = first + tap * channel_count;
          store(sum, factor * taps[tap] + (is_initialized[slice] ? load(sum) : FloatVec{}));
        }
      }
    }
  }

  const Tensor &x_, &dy_, &dw_;
  const Tiling tiling_;
  const int64_t channel_count_, output_count_, slice_count_, panel_size_;
};

}  // namespace
}  // namespace fastvar

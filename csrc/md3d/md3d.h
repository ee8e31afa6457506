// MD3DCNN on a patch of 2×2 pixels, one frame at a time. V is a vector of adjacent channels.
//
// Branch 0 filters along time; branches 1 and 2 filter in space (3×3), then along time. SD3DCNN is branch 0 alone.
// Rows and columns are relative to the 4×4 neighborhood, so the patch is at 1 and 2.
// Tensors are contiguous [B,T,H,W,C] with C a multiple of 8, and the weights `k` are [taps,C].
#pragma once

#include "common/lanes.h"

namespace fastvar::md3d {

static constexpr FASTVAR_METHOD int count_taps(int branch_count) { return 12 * branch_count - 9; }
static constexpr FASTVAR_METHOD int get_temporal_offset(int branch) { return 12 * branch; }
static constexpr FASTVAR_METHOD int get_spatial_offset(int branch) { return 12 * branch - 9; }

#ifndef __CUDACC_RTC__
// Calls `body(T{}, branch_count)` with the element type of `x`, and the branch count as a compile-time constant.
template <class Body> static void dispatch_variant(const Tensor& x, const Tensor& weights, Body body) {
  dispatch_float_type(x, [&](auto type) {
    if (weights.size[0] == count_taps(3)) body(type, std::integral_constant<int, 3>{});
    else body(type, std::integral_constant<int, 1>{});
  });
}
#endif

// The partial sums of a temporal filter's next two outputs.
template <class V> struct PartialSums { V first[4], second[4]; };

template <class V> struct BackwardState {
  V previous[4], current[4];  // x at frames t − 1 and t
  PartialSums<V> gradient;    // of x, at the same frames
};

// Reads input frame f through x(row, column), and writes output step f − 1 through emit(branch, pixel, value).
template <int kBranchCount, class V, class Input, class Emit>
FASTVAR_INLINE void run_forward_step(const V* k, PartialSums<V>* partial_sums, Input x, Emit emit) {
  V filtered[kBranchCount][4];
  FASTVAR_UNROLL for (int row = 0; row < 4; ++row) {
    FASTVAR_UNROLL for (int column = 0; column < 4; ++column) {
      const V value = x(row, column);
      FASTVAR_UNROLL for (int pixel = 0; pixel < 4; ++pixel) {
        const int p = row - pixel / 2, q = column - pixel % 2;
        if (p < 0 || p > 2 || q < 0 || q > 2) continue;
        if (p == 1 && q == 1) filtered[0][pixel] = value;
        FASTVAR_UNROLL for (int branch = 1; branch < kBranchCount; ++branch) {
          const V term = k[get_spatial_offset(branch) + 3 * p + q] * value;
          filtered[branch][pixel] = p + q == 0 ? term : filtered[branch][pixel] + term;
        }
      }
    }
  }
  FASTVAR_UNROLL for (int branch = 0; branch < kBranchCount; ++branch) {
    const V k_previous = k[get_temporal_offset(branch)], k_current = k[get_temporal_offset(branch) + 1];
    const V k_next = k[get_temporal_offset(branch) + 2];
    FASTVAR_UNROLL for (int pixel = 0; pixel < 4; ++pixel) {
      const V value = filtered[branch][pixel];
      emit(branch, pixel, partial_sums[branch].first[pixel] + k_next * value);
      partial_sums[branch].first[pixel] = partial_sums[branch].second[pixel] + k_current * value;
      partial_sums[branch].second[pixel] = k_previous * value;
    }
  }
}

// Reads the gradient of step t through g(branch, row, column), and frame t + 1 through x(pixel). Accumulates the weight
// gradient `dk`, and writes the gradient of frame t − 1 through emit(pixel, value).
//
// The spatial and temporal filters commute, so the spatial taps' gradient is the product of g's neighborhood and the
// temporally filtered patch. x therefore needs no halo.
template <int kBranchCount, class V, class Gradient, class Input, class Emit>
FASTVAR_INLINE void run_backward_step(const V* k, V* dk, BackwardState<V>& state, Gradient g, Input x, Emit emit) {
  V frames[3][4], dx[3][4];
  FASTVAR_UNROLL for (int pixel = 0; pixel < 4; ++pixel) {
    frames[0][pixel] = state.previous[pixel];
    frames[1][pixel] = state.previous[pixel] = state.current[pixel];
    frames[2][pixel] = state.current[pixel] = x(pixel);
    dx[0][pixel] = state.gradient.first[pixel];
    dx[1][pixel] = state.gradient.second[pixel];
  }
  FASTVAR_UNROLL for (int branch = 0; branch < kBranchCount; ++branch) {
    const int temporal = get_temporal_offset(branch);
    V d_filtered[4];  // g, backpropagated through the spatial filter
    if (branch == 0) {
      FASTVAR_UNROLL for (int pixel = 0; pixel < 4; ++pixel) d_filtered[pixel] = g(0, 1 + pixel / 2, 1 + pixel % 2);
    } else {
      V filtered[4], neighbors[16];
      FASTVAR_UNROLL for (int i = 0; i < 16; ++i) neighbors[i] = g(branch, i / 4, i % 4);
      FASTVAR_UNROLL for (int pixel = 0; pixel < 4; ++pixel)
        filtered[pixel] =
            k[temporal] * frames[0][pixel] + k[temporal + 1] * frames[1][pixel] + k[temporal + 2] * frames[2][pixel];
      FASTVAR_UNROLL for (int tap = 0; tap < 9; ++tap) {
        const V weight = k[get_spatial_offset(branch) + tap];
        V sum = dk[get_spatial_offset(branch) + tap];
        FASTVAR_UNROLL for (int pixel = 0; pixel < 4; ++pixel) {
          const V value = neighbors[4 * (pixel / 2 + 2 - tap / 3) + pixel % 2 + 2 - tap % 3];
          d_filtered[pixel] = tap == 0 ? weight * value : d_filtered[pixel] + weight * value;
          sum += value * filtered[pixel];
        }
        dk[get_spatial_offset(branch) + tap] = sum;
      }
    }
    FASTVAR_UNROLL for (int tap = 0; tap < 3; ++tap) {
      const V weight = k[temporal + tap];
      V sum = dk[temporal + tap];
      FASTVAR_UNROLL for (int pixel = 0; pixel < 4; ++pixel) {
        dx[tap][pixel] =
            branch == 0 && tap == 2 ? weight * d_filtered[pixel] : dx[tap][pixel] + weight * d_filtered[pixel];
        sum += d_filtered[pixel] * frames[tap][pixel];
      }
      dk[temporal + tap] = sum;
    }
  }
  FASTVAR_UNROLL for (int pixel = 0; pixel < 4; ++pixel) {
    emit(pixel, dx[0][pixel]);
    state.gradient.first[pixel] = dx[1][pixel];
    state.gradient.second[pixel] = dx[2][pixel];
  }
}

}  // namespace fastvar::md3d

// The tiling of a channels-last clip [B,C,T,H,W], and the input patch of each tile.
#pragma once

#include "winograd/transforms.h"

namespace fastvar {
namespace {

struct Tile {
  int clip, frame, row, column;
};

struct Tiling {
  const Phase* phases;
  int phase_count, frames_per_tile;
  int64_t tiles_t, tiles_y, tiles_x, tile_count;

  Tiling(const Tensor& x, int64_t temporal_tap_count)
      : phases(temporal_tap_count == 3 ? kTemporalPhases : &kSpatialPhase),
        phase_count(temporal_tap_count == 3 ? 4 : 1), frames_per_tile(temporal_tap_count == 3 ? 2 : 1),
        tiles_t(ceil_div(x.size[2], frames_per_tile)), tiles_y(ceil_div(x.size[3], kTileSize)),
        tiles_x(ceil_div(x.size[4], kTileSize)), tile_count(x.size[0] * tiles_t * tiles_y * tiles_x) {}

  Tile operator[](int64_t index) const {
    const int64_t tile_row = index / tiles_x, plane = tile_row / tiles_y;
    return {int(plane / tiles_t), int(plane % tiles_t * frames_per_tile), int(tile_row % tiles_y * kTileSize),
            int(index % tiles_x * kTileSize)};
  }
};

// The addresses of kSide×kSide pixels of one frame. Out-of-bounds pixels point at `fallback`, so loads need no branch.
template <class T, int kSide>
struct Window {
  T* pixels[kSide][kSide];
  bool is_empty;

  void set_addresses(const Tensor& x, Tile tile, int frame, T* fallback) {
    const int halo = (kSide - kTileSize) / 2, t = tile.frame + frame, top = tile.row - halo, left = tile.column - halo;
    const int64_t row_stride = x.stride[3], column_stride = x.stride[4];
    is_empty = t < 0 || t >= x.size[2];
    const uint64_t height = is_empty ? 0 : x.size[3], width = x.size[4];
    const int64_t origin = tile.clip * x.stride[0] + t * x.stride[2] + top * row_stride + left * column_stride;
    T* const data = x.as<T>();
    FASTVAR_UNROLL for (int i = 0; i < kSide; ++i)
      FASTVAR_UNROLL for (int j = 0; j < kSide; ++j) {
        const bool is_valid = (uint64_t(top + i) < height) & (uint64_t(left + j) < width);
        pixels[i][j] = is_valid ? data + (origin + i * row_stride + j * column_stride) : fallback;
      }
  }

  // Prefetches only the pixels that the tiles above and to the left have not read.
  FASTVAR_METHOD void prefetch(int64_t channel) const {
    FASTVAR_UNROLL for (int i = kSide - kTileSize; i < kSide; ++i)
      FASTVAR_UNROLL for (int j = kSide - kTileSize; j < kSide; ++j) __builtin_prefetch(pixels[i][j] + channel);
  }
};

// The linear combination of windows that one phase transforms.
template <class T, class Transform>
struct Patch {
  float factors[2];
  Window<T, Transform::kInputSize> windows[2];

  void set_addresses(const Tensor& x, Tile tile, const Blend& blend, T* zeros) {
    for (int part = 0; part < 2; ++part)
      if ((factors[part] = blend.factor[part]) != 0) windows[part].set_addresses(x, tile, blend.frame[part], zeros);
  }

  FASTVAR_METHOD void prefetch(int64_t channel) const {
    windows[0].prefetch(channel);
    if (factors[1] != 0) windows[1].prefetch(channel);
  }

  // Calls `write(position, values)` for a vector of channels, each multiplied by its `gain`.
  template <class Write>
  FASTVAR_METHOD void apply_transform(int64_t channel, FloatVec gain, Write write) const {
    const FloatVec gains[2] = {gain * factors[0], gain * factors[1]};
    const auto read = [&](int part, int i, int j)
                          FASTVAR_LAMBDA { return load(windows[part].pixels[i][j] + channel) * gains[part]; };
    const auto write_position = [&](int i, int j, FloatVec values) FASTVAR_LAMBDA {
      write(i * kPatchSize + j, values);
    };
    if (factors[1] == 0)
      apply_transform_2d<Transform>([&](int i, int j) FASTVAR_LAMBDA { return read(0, i, j); }, write_position);
    else
      apply_transform_2d<Transform>([&](int i, int j) FASTVAR_LAMBDA { return read(0, i, j) + read(1, i, j); },
                                    write_position);
  }
};

}  // namespace
}  // namespace fastvar

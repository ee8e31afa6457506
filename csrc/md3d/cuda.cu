// A block processes tiles of 4×8 pixels and 128 bytes of channels over all frames. Each warp has one 2×2 patch and each
// lane four bytes of it, with the weights, their gradients and the temporal state in registers. Occupancy is therefore
// low, so memory latency is hidden by prefetching frames into shared memory.
#include "common/gpu.cuh"
#include "md3d/md3d.h"

namespace fastvar::md3d {
namespace {

constexpr int kTileHeight = 4, kTileWidth = 8, kTilePixels = kTileHeight * kTileWidth;
constexpr int kHaloWidth = kTileWidth + 2, kHaloPixels = (kTileHeight + 2) * kHaloWidth;
constexpr int kPixelBytes = 128, kChunkBytes = 16, kChunksPerPixel = kPixelBytes / kChunkBytes;
constexpr int kThreadCount = kTilePixels * kChunksPerPixel, kWarpCount = kThreadCount / 32;
constexpr int kForwardStages = 8;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr int kBackwardStages = 2;  // Turing has 64 KB of shared memory
#else
constexpr int kBackwardStages = 4;
#endif

template <class T> constexpr int kLaneChannels = 4 / sizeof(T);
template <class T> constexpr int kBlockChannels = kPixelBytes / sizeof(T);

// A backward stage holds the pixels of x and of branch 0's gradient, then each other branch's with their halo.
constexpr FASTVAR_METHOD int get_branch_slot(int branch) { return 2 * kTilePixels + (branch - 1) * kHaloPixels; }

// An address is a frame pointer plus a 32-bit offset, which is negative if out of bounds. Offsets are in bytes, which
// saves address instructions.
struct Layout {
  int frame_count, pixel_bytes, frame_bytes;

  explicit Layout(const Tensor& tensor)
      : frame_count(tensor.size[1]), pixel_bytes(tensor.size[4] * (tensor.dtype == DType::float32 ? 4 : 2)),
        frame_bytes(tensor.size[2] * tensor.size[3] * pixel_bytes) {}

  FASTVAR_METHOD int64_t get_frame_offset(int clip, int frame) const {
    return (int64_t{clip} * frame_count + frame) * frame_bytes;
  }
};

struct Geometry {
  Layout input, output;
  int height, width, channel_count, tiles_x, tiles_y, tile_count;

  Geometry(const Tensor& x, const Tensor& out)
      : input(x), output(out), height(x.size[2]), width(x.size[3]), channel_count(x.size[4]),
        tiles_x(ceil_div(width, kTileWidth)), tiles_y(ceil_div(height, kTileHeight)),
        tile_count(x.size[0] * tiles_x * tiles_y) {}
};

struct Tile {
  const Geometry& shape;
  int clip, top, left;

  FASTVAR_METHOD Tile(const Geometry& shape, unsigned index)
      : shape(shape), clip(index / shape.tiles_x / shape.tiles_y),
        top(index / shape.tiles_x % shape.tiles_y * kTileHeight), left(index % shape.tiles_x * kTileWidth) {}

  FASTVAR_LANE_METHOD int get_offset(const Layout& layout, int row, int column, int byte) const {
    row += top, column += left, byte += blockIdx.y * kPixelBytes;
    const bool is_valid = row >= 0 && row < shape.height && column >= 0 && column < shape.width;
    if (!is_valid || byte >= shape.input.pixel_bytes) return -kChunkBytes;
    return (row * shape.width + column) * layout.pixel_bytes + byte;
  }

  // The offsets of the chunks that this thread copies: one of the tile, or two of the tile with its halo.
  FASTVAR_LANE_METHOD int get_chunk_offset(const Layout& layout) const {
    const int slot = threadIdx.x / kChunksPerPixel;
    return get_offset(layout, slot / kTileWidth, slot % kTileWidth, threadIdx.x % kChunksPerPixel * kChunkBytes);
  }
  FASTVAR_LANE_METHOD int get_halo_chunk_offset(const Layout& layout, int index) const {
    const int slot = threadIdx.x / kChunksPerPixel + index * kTilePixels;
    return get_offset(layout, slot / kHaloWidth - 1, slot % kHaloWidth - 1,
                      threadIdx.x % kChunksPerPixel * kChunkBytes);
  }
};

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
FASTVAR_INLINE void start_copy(void* shared, const void* source, bool is_valid) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source), "r"(is_valid ? 16 : 0));
}
FASTVAR_INLINE void commit_stage() { asm volatile("cp.async.commit_group;"); }
template <int kPendingCount> FASTVAR_INLINE void wait_for_stages() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPendingCount) : "memory");
}
#else
FASTVAR_INLINE void start_copy(void* shared, const void* source, bool is_valid) {
  using Chunk = AlignedArray<uint32_t, kChunkBytes / 4>;
  *static_cast<Chunk*>(shared) = is_valid ? *static_cast<const Chunk*>(source) : Chunk{};
}
FASTVAR_INLINE void commit_stage() {}
template <int kPendingCount> FASTVAR_INLINE void wait_for_stages() {}
#endif

// Copies one chunk to shared memory, or zeros if `offset` is negative.
FASTVAR_INLINE void copy_chunk(char* stage, int slot, const char* frame, int offset) {
  char* destination = stage + slot * kPixelBytes + threadIdx.x * kChunkBytes;
  start_copy(destination, frame + static_cast<uint32_t>(offset), offset >= 0);
}

FASTVAR_INLINE void copy_with_halo(char* stage, int slot, const char* frame, const int* offsets) {
  copy_chunk(stage, slot, frame, offsets[0]);
  if (threadIdx.x < (kHaloPixels - kTilePixels) * kChunksPerPixel)
    copy_chunk(stage, slot + kTilePixels, frame, offsets[1]);
}

// A ring buffer of frames in shared memory, prefetched kStageCount − 1 frames ahead, across tile boundaries.
// begin_tile(tile) is called before a tile's first frame, and copy_frame(stage, frame) for each frame.
template <int kStageCount, int kStagePixels> struct Pipeline {
  const Geometry& shape;
  unsigned tile = blockIdx.x, frame = 0, stage = 0;  // the source and destination of the next prefetch

  FASTVAR_LANE_METHOD char* get_stage() const {
    return get_dynamic_shared<char>() + stage * (kStagePixels * kPixelBytes);
  }

  template <class BeginTile, class CopyFrame>
  FASTVAR_LANE_METHOD void prefetch_frame(BeginTile begin_tile, CopyFrame copy_frame) {
    if (tile < static_cast<unsigned>(shape.tile_count)) {
      if (frame == 0) begin_tile(Tile(shape, tile));
      copy_frame(get_stage(), frame);
      if (++frame == static_cast<unsigned>(shape.input.frame_count)) frame = 0, tile += gridDim.x;
    }
    commit_stage();
    stage = (stage + 1) % kStageCount;
  }

  template <class BeginTile, class CopyFrame>
  FASTVAR_LANE_METHOD void fill_stages(BeginTile begin_tile, CopyFrame copy_frame) {
    _Pragma("unroll 1") for (int i = 0; i < kStageCount - 1; ++i) prefetch_frame(begin_tile, copy_frame);
  }

  // Returns the oldest stage, and prefetches into the previous one, which no warp reads any more.
  template <class BeginTile, class CopyFrame>
  FASTVAR_LANE_METHOD const char* get_next_frame(BeginTile begin_tile, CopyFrame copy_frame) {
    wait_for_stages<kStageCount - 2>();
    __syncthreads();
    prefetch_frame(begin_tile, copy_frame);
    return get_stage();
  }
};

// A thread's position in its tile.
template <class T> struct Patch {
  using V = Pack<kLaneChannels<T>>;
  const int row = threadIdx.x / 32 / (kTileWidth / 2) * 2, column = threadIdx.x / 32 % (kTileWidth / 2) * 2;
  const int byte = threadIdx.x % 32 * 4;

  FASTVAR_LANE_METHOD V load_slot(const char* stage, int slot) const {
    const T* source = reinterpret_cast<const T*>(stage + slot * kPixelBytes + byte);
    if constexpr (std::is_same_v<T, bf16>) {  // one instruction per value
      const uint32_t pair = *reinterpret_cast<const uint32_t*>(source), words[2] = {pair << 16, pair & 0xffff0000};
      V values;
      memcpy(&values, words, sizeof values);
      return values;
    } else {
      return load<kLaneChannels<T>>(source);
    }
  }
  FASTVAR_LANE_METHOD V load_interior(const char* stage, int slot, int y, int x) const {
    return load_slot(stage, slot + (row + y) * kTileWidth + column + x);
  }
  FASTVAR_LANE_METHOD V load_with_halo(const char* stage, int slot, int y, int x) const {
    return load_slot(stage, slot + (row + y) * kHaloWidth + column + x);
  }

  FASTVAR_LANE_METHOD void compute_offsets(const Tile& tile, const Layout& layout, int* offsets) const {
    FASTVAR_UNROLL for (int i = 0; i < 4; ++i) offsets[i] = tile.get_offset(layout, row + i / 2, column + i % 2, byte);
  }
  FASTVAR_LANE_METHOD void store_if(bool is_valid, char* frame, int offset, V value) const {
    if (is_valid && offset >= 0) store(reinterpret_cast<T*>(frame + static_cast<uint32_t>(offset)), value);
  }

  template <int kTapCount> FASTVAR_LANE_METHOD void read_weights(const float* weights, int channel_count, V* k) const {
    const int channel = (blockIdx.y * kPixelBytes + byte) / sizeof(T);
    weights += min(channel, channel_count - kLaneChannels<T>);  // a lane past the last channel writes nothing
    FASTVAR_UNROLL for (int tap = 0; tap < kTapCount; ++tap)
      k[tap] = load<kLaneChannels<T>>(weights + tap * channel_count);
  }
};

template <class T, int kBranchCount>
__global__ void __launch_bounds__(kThreadCount, 1)
    md3d_forward_kernel(const char* x, const float* __restrict__ weights, char* out, const Geometry shape) {
  using V = Pack<kLaneChannels<T>>;
  const char* source = nullptr;
  int chunk_offsets[2] = {};
  const auto begin_tile = [&](const Tile& tile) {
    source = x + shape.input.get_frame_offset(tile.clip, 0);
    FASTVAR_UNROLL for (int i = 0; i < 2; ++i) chunk_offsets[i] = tile.get_halo_chunk_offset(shape.input, i);
  };
  const auto copy_frame = [&](char* stage, int) {
    copy_with_halo(stage, 0, source, chunk_offsets);
    source += shape.input.frame_bytes;
  };
  Pipeline<kForwardStages, kHaloPixels> pipeline{shape};
  pipeline.fill_stages(begin_tile, copy_frame);
  const Patch<T> patch;
  V k[count_taps(kBranchCount)];
  patch.template read_weights<count_taps(kBranchCount)>(weights, shape.channel_count, k);

  for (int index = blockIdx.x; index < shape.tile_count; index += gridDim.x) {
    const Tile tile(shape, index);
    int offsets[4];
    patch.compute_offsets(tile, shape.output, offsets);
    char* output_frame = out + shape.output.get_frame_offset(tile.clip, -1);
    PartialSums<V> partial_sums[kBranchCount] = {};
    for (int frame = 0; frame < shape.input.frame_count; ++frame, output_frame += shape.output.frame_bytes) {
      const char* stage = pipeline.get_next_frame(begin_tile, copy_frame);
      V results[4][kBranchCount];
      run_forward_step<kBranchCount>(
          k, partial_sums, [&](int row, int column) { return patch.load_with_halo(stage, 0, row, column); },
          [&](int branch, int pixel, V value) { results[pixel][branch] = value; });
      FASTVAR_UNROLL for (int pixel = 0; pixel < 4; ++pixel)
        FASTVAR_UNROLL for (int branch = 0; branch < kBranchCount; ++branch)
          patch.store_if(frame > 0, output_frame + branch * shape.input.pixel_bytes, offsets[pixel],
                         results[pixel][branch]);
    }
  }
}

// Sums the warps' gradients in a fixed order.
template <class T, int kTapCount, class V>
FASTVAR_INLINE void write_partial(const Geometry& shape, const V* dk, float* partial) {
  float* sums = get_dynamic_shared<float>();
  constexpr int kSumsPerWarp = kTapCount * kBlockChannels<T>;
  __syncthreads();
  FASTVAR_UNROLL for (int tap = 0; tap < kTapCount; ++tap)
    store(sums + threadIdx.x / 32 * kSumsPerWarp + tap * kBlockChannels<T> + threadIdx.x % 32 * kLaneChannels<T>,
          dk[tap]);
  __syncthreads();
  for (int i = threadIdx.x; i < kSumsPerWarp; i += kThreadCount) {
    float total = 0;
    for (int warp = 0; warp < kWarpCount; ++warp) total += sums[warp * kSumsPerWarp + i];
    const int channel = blockIdx.y * kBlockChannels<T> + i % kBlockChannels<T>;
    if (channel < shape.channel_count) partial[i / kBlockChannels<T> * shape.channel_count + channel] = total;
  }
}

template <class T, int kBranchCount>
__global__ void __launch_bounds__(kThreadCount, 1)
    md3d_backward_kernel(const char* gradient, const char* x, const float* __restrict__ weights, char* dx,
                         float* __restrict__ partials, const Geometry shape) {
  using V = Pack<kLaneChannels<T>>;
  constexpr int kTapCount = count_taps(kBranchCount);
  const char *source = nullptr, *output_frame = nullptr;
  int source_offset = 0, gradient_offset = 0, halo_offsets[2] = {};
  const auto begin_tile = [&](const Tile& tile) {
    source = x + shape.input.get_frame_offset(tile.clip, 0);
    output_frame = gradient + shape.output.get_frame_offset(tile.clip, 0);
    source_offset = tile.get_chunk_offset(shape.input), gradient_offset = tile.get_chunk_offset(shape.output);
    FASTVAR_UNROLL for (int i = 0; i < 2; ++i) halo_offsets[i] = tile.get_halo_chunk_offset(shape.output, i);
  };
  const auto copy_frame = [&](char* stage, int frame) {
    copy_chunk(stage, 0, source, source_offset);
    source += shape.input.frame_bytes;
    if (frame == 0) return;
    copy_chunk(stage, kTilePixels, output_frame, gradient_offset);
    FASTVAR_UNROLL for (int branch = 1; branch < kBranchCount; ++branch)
      copy_with_halo(stage, get_branch_slot(branch), output_frame + branch * shape.input.pixel_bytes, halo_offsets);
    output_frame += shape.output.frame_bytes;
  };
  Pipeline<kBackwardStages, get_branch_slot(kBranchCount)> pipeline{shape};
  pipeline.fill_stages(begin_tile, copy_frame);
  const Patch<T> patch;
  V k[kTapCount], dk[kTapCount] = {};
  patch.template read_weights<kTapCount>(weights, shape.channel_count, k);

  for (int index = blockIdx.x; index < shape.tile_count; index += gridDim.x) {
    const Tile tile(shape, index);
    int offsets[4];
    patch.compute_offsets(tile, shape.input, offsets);
    char* result = dx + shape.input.get_frame_offset(tile.clip, -1);
    BackwardState<V> state = {};
    const char* stage = pipeline.get_next_frame(begin_tile, copy_frame);
    const auto load_input = [&](int pixel) { return patch.load_interior(stage, 0, pixel / 2, pixel % 2); };
    const auto load_gradient = [&](int branch, int row, int column) {
      return branch ? patch.load_with_halo(stage, get_branch_slot(branch), row, column)
                    : patch.load_interior(stage, kTilePixels, row - 1, column - 1);
    };
    FASTVAR_UNROLL for (int pixel = 0; pixel < 4; ++pixel) state.current[pixel] = load_input(pixel);
    for (int frame = 1; frame < shape.input.frame_count; ++frame, result += shape.input.frame_bytes) {
      stage = pipeline.get_next_frame(begin_tile, copy_frame);
      run_backward_step<kBranchCount>(k, dk, state, load_gradient, load_input, [&](int pixel, V value) {
        patch.store_if(frame > 1, result, offsets[pixel], value);
      });
    }
    FASTVAR_UNROLL for (int pixel = 0; pixel < 4; ++pixel) {
      patch.store_if(true, result, offsets[pixel], state.gradient.first[pixel]);
      patch.store_if(true, result + shape.input.frame_bytes, offsets[pixel], state.gradient.second[pixel]);
    }
  }
  write_partial<T, kTapCount>(shape, dk, partials + int64_t{blockIdx.x} * kTapCount * shape.channel_count);
}

#ifndef __CUDACC_RTC__

// One block per multiprocessor; each runs a grid-stride loop over the tiles.
dim3 compute_grid(const Tensor& x) {
  const int channel_group_count = ceil_div(Layout(x).pixel_bytes, kPixelBytes);
  return dim3(std::min(Geometry(x, x).tile_count, std::max(1, get_multiprocessor_count() / channel_group_count)),
              channel_group_count);
}

int64_t md3d_task_count(Tensor x) { return compute_grid(x).x; }

void md3d_forward(Tensor x, Tensor weights, Tensor out) {
  if (out.size[2] * out.size[3] * out.size[4] > INT32_MAX / 4)
    throw std::invalid_argument("md3d: an output frame is too large: expected height * width * channels < 2^29");
  dispatch_variant(x, weights, [&](auto type, auto branch_count) {
    using T = decltype(type);
    launch<md3d_forward_kernel<T, decltype(branch_count)::value>>(
        compute_grid(x), kThreadCount, kForwardStages * kHaloPixels * kPixelBytes, x.as<const char>(),
        weights.as<const float>(), out.as<char>(), Geometry(x, out));
  });
}

void md3d_backward(Tensor gradient, Tensor x, Tensor weights, Tensor dx, Tensor partials) {
  dispatch_variant(x, weights, [&](auto type, auto branch_count) {
    using T = decltype(type);
    constexpr int kBranchCount = decltype(branch_count)::value;
    const int shared_bytes =
        std::min(kBackwardStages * get_branch_slot(kBranchCount) * kPixelBytes, get_max_shared_bytes());
    launch<md3d_backward_kernel<T, kBranchCount>>(
        compute_grid(x), kThreadCount, shared_bytes, gradient.as<const char>(), x.as<const char>(),
        weights.as<const float>(), dx.as<char>(), partials.as<float>(), Geometry(x, gradient));
  });
}

FASTVAR_KERNEL(md3d_task_count);
FASTVAR_KERNEL(md3d_forward);
FASTVAR_KERNEL(md3d_backward);

#endif

}  // namespace
}  // namespace fastvar::md3d

#include "common/gpu.cuh"

#include "batch_norm/batch_norm.h"

namespace fastvar {
namespace {

constexpr int kThreadCount = 256;
constexpr int kBlocksPerMultiprocessor = 4;

FASTVAR_INLINE void store_block_sums(const Sums& sums, Table partials) {
  __shared__ __align__(16) float thread_sums[2][kThreadCount * Lanes::kWidth];
  const int width = blockDim.x * Lanes::kWidth, thread = threadIdx.y * blockDim.x + threadIdx.x;
  store(&thread_sums[0][thread * Lanes::kWidth], sums.first);
  store(&thread_sums[1][thread * Lanes::kWidth], sums.second);
  __syncthreads();
  for (int i = thread; i < 2 * width; i += blockDim.x * blockDim.y) {
    const int sum_index = i / width, channel = i % width;
    float total = 0;
    for (int row = 0; row < int(blockDim.y); ++row) total += thread_sums[sum_index][row * width + channel];
    *partials.get_address(2 * blockIdx.y + sum_index, blockIdx.x * width + channel) = total;
  }
}

// Passes with sums run from the last row to the first: they start on rows that the previous kernel left in L2, and end
// on the rows that the next pass reads first.
template <class Pass, int kUnroll>
__global__ void __launch_bounds__(kThreadCount, Pass::kInputCount == 1 ? 4 : 2)
    batch_norm_row_kernel(const __grid_constant__ Pass pass, int64_t row_count, Table partials) {
  const typename Pass::Worker worker(pass, Lanes{int(blockIdx.x * blockDim.x + threadIdx.x) * Lanes::kWidth});
  const int stride = gridDim.y * blockDim.y;
  const auto get_row = [&](int64_t position) { return Pass::kHasSums ? row_count - 1 - position : position; };
  Sums sums{};
  int64_t position = blockIdx.y * blockDim.y + threadIdx.y;
  for (; position + (kUnroll - 1) * stride < row_count; position += kUnroll * stride) {
    decltype(worker.read_row(0)) raw[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) raw[i] = worker.read_row(get_row(position + i * stride));
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) worker.process_row(get_row(position + i * stride), raw[i], sums);
  }
#pragma unroll 1
  for (; position < row_count; position += stride)
    worker.process_row(get_row(position), worker.read_row(get_row(position)), sums);
  if constexpr (Pass::kHasSums) store_block_sums(sums, partials);
}

// One warp per channel.
template <class Functor>
__global__ void batch_norm_channel_kernel(const __grid_constant__ Functor functor, Table partials) {
  const int channel = blockIdx.x * blockDim.y + threadIdx.y;
  double first = 0, second = 0;
#pragma unroll 8
  for (int chunk = threadIdx.x; chunk < partials.chunk_count; chunk += 32) {
    first += *partials.get_address(2 * chunk, channel);
    second += *partials.get_address(2 * chunk + 1, channel);
  }
  for (int lane_mask = 16; lane_mask; lane_mask /= 2) {
    first += __shfl_xor_sync(0xffffffffu, first, lane_mask);
    second += __shfl_xor_sync(0xffffffffu, second, lane_mask);
  }
  if (threadIdx.x == 0) functor(channel, first, second);
}

#ifndef __CUDACC_RTC__

// A block covers a tile of channels (x) and a chunk of rows (y). Narrow tiles reduce the number of partial sums.
struct Geometry {
  dim3 grid, block;

  Geometry(int64_t row_count, int channel_count) {
    const int channel_group_count = channel_count / Lanes::kWidth;
    int threads_x = 16;
    while (channel_group_count % threads_x) --threads_x;
    block = dim3(threads_x, kThreadCount / threads_x);
    const int tile_count = channel_group_count / threads_x;
    const int max_chunk_count = std::max(1, get_multiprocessor_count() * kBlocksPerMultiprocessor / tile_count);
    grid = dim3(tile_count, std::min<int64_t>(max_chunk_count, ceil_div(row_count, 4 * block.y)));
  }
};

int64_t batch_norm_chunk_count(TensorList x) {
  return Geometry(x.data[0].size[0], ConcatView<char>(x).channel_count()).grid.y;
}

template <class Pass> void run_row_pass(const Pass& pass, int64_t row_count, Table partials) {
  constexpr int kUnroll = (Pass::kInputCount == 3 ? 4 : 8) / sizeof *pass.get_tensors().data[0];
  const Geometry geometry(row_count, pass.get_tensors().channel_count());
  launch<batch_norm_row_kernel<Pass, kUnroll>>(geometry.grid, geometry.block, 0, pass, row_count, partials);
}

template <class Functor> void for_each_channel(const Functor& functor, int channel_count, Table partials) {
  launch<batch_norm_channel_kernel<Functor>>(channel_count / 4, dim3(32, 4), 0, functor, partials);
}

FASTVAR_BATCH_NORM_KERNELS;

#endif

}  // namespace
}  // namespace fastvar

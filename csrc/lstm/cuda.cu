// One block per sequence, for all steps, so the recurrent matrix stays in that multiprocessor's L1 cache.
#include "common/gpu.cuh"
#include "lstm/lstm.h"

namespace {

using namespace fastvar;
using namespace fastvar::lstm;

constexpr int kMaxThreadCount = 512;

struct BlockTeam {
  const int rank = threadIdx.x, size = blockDim.x, group = rank / 32, group_count = size / 32;
  const int lane = rank % 32, lane_count = 32;

  FASTVAR_INLINE float reduce_sum(float value) { return warp_reduce_sum(value); }
  FASTVAR_INLINE void synchronize() { __syncthreads(); }

  __device__ __forceinline__ void multiply_gates(const float* __restrict__ matrices, const float* vectors,
                                                 int vector_stride, float* out, int H) const {
    for (int i = rank; i < kGateCount * H; i += size) {
      const float *column = matrices + i / H * H * H + i % H, *vector = vectors + i / H * vector_stride;
      float total = 0;
#pragma unroll 16
      for (int k = 0; k < H; ++k) total += column[k * H] * vector[k];
      out[i] = total;
    }
  }
};

__global__ void __launch_bounds__(kMaxThreadCount, 1)
    lstm_forward_kernel(SequenceBatch batch, const float* projected, float* hidden) {
  run_forward(BlockTeam{}, batch, blockIdx.x, projected, hidden, get_dynamic_shared<float>());
}

__global__ void __launch_bounds__(kMaxThreadCount, 1)
    lstm_backward_kernel(SequenceBatch batch, const float* d_hidden, float* d_projected, float* d_affine) {
  run_backward(BlockTeam{}, batch, blockIdx.x, d_hidden, d_projected, d_affine, get_dynamic_shared<float>());
}

#ifndef __CUDACC_RTC__

template <auto kernel, class... Pointers> void launch_per_sequence(const SequenceBatch& batch, Pointers... pointers) {
  const int thread_count = std::min<int64_t>(kMaxThreadCount, ceil_div(kGateCount * batch.hidden_size, 32) * 32);
  launch<kernel>(batch.sequence_count, thread_count, batch.get_scratch_size() * sizeof(float), batch, pointers...);
}

void lstm_forward(Tensor projected, Tensor recurrent, Tensor gain, Tensor shift, Tensor hidden, Tensor saved) {
  launch_per_sequence<lstm_forward_kernel>(SequenceBatch(recurrent, gain, shift, saved), projected.as<const float>(),
                                           hidden.as<float>());
}

void lstm_backward(Tensor d_hidden, Tensor recurrent, Tensor gain, Tensor shift, Tensor saved, Tensor d_projected,
                   Tensor d_affine) {
  launch_per_sequence<lstm_backward_kernel>(SequenceBatch(recurrent, gain, shift, saved), d_hidden.as<const float>(),
                                            d_projected.as<float>(), d_affine.as<float>());
}

FASTVAR_KERNEL(lstm_forward);
FASTVAR_KERNEL(lstm_backward);

#endif

}  // namespace

// Solves one batch with concurrent blocks and with sequential blocks, and prints the queue's statistics as JSON.
#include <cstdio>
#include <vector>

#include "emulation.h"
#include "tvl1/cuda.cu"

int main() {
  // Several tiles per step, more pairs than slots, two levels, and warps that converge at different iterations.
  constexpr int kPairCount = 70, kHeight = 20, kWidth = 72, kPixelCount = kPairCount * kHeight * kWidth;
  constexpr int kScaleCount = 2, kWarpCount = 2, kIterationCount = 4;
  std::vector<uint8_t> frames[2];
  for (int frame = 0; frame < 2; ++frame)
    for (int index = 0; index < kPixelCount; ++index) {
      const float x = index % kWidth + frame * 0.02f * (index / kWidth / kHeight), y = index / kWidth;
      frames[frame].push_back(128 + 60 * sinf(0.4f * x) + 60 * sinf(0.3f * y));
    }
  const auto make_tensor = [](void* data) { return Tensor{data, DType::other, 3, {kPairCount, kHeight, kWidth}}; };
  std::vector<float4> scratch(tvl1_scratch_bytes(make_tensor(nullptr), kScaleCount) / sizeof(float4));
  const auto solve_batch = [&](int worker_count) {
    std::vector<float> flow(2 * kPixelCount, NAN);
    emulation::worker_count = worker_count;
    tvl1_solve(make_tensor(frames[0].data()), make_tensor(frames[1].data()), make_tensor(flow.data()),
               make_tensor(scratch.data()), kScaleCount, kWarpCount, kIterationCount, 0.05);
    return flow;
  };
  const std::vector<float> concurrent_flow = solve_batch(emulation::kMaxWorkerCount);
  Job job{make_plan(make_tensor(nullptr), kScaleCount, 0, 0, 0)};
  partition_scratch(job, kPairCount, scratch.data());
  printf("{\"pair_count\": %d, \"slot_count\": %d, \"task_count\": %u, \"ring_capacity\": %u, ", kPairCount,
         job.slot_count, job.queue.counters->tail_index, job.queue.capacity);
  printf("\"matches_sequential\": %s}\n", concurrent_flow == solve_batch(1) ? "true" : "false");
}

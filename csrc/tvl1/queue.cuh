// The task queue of the GPU solver. A frame pair passes through steps, and a step is a set of independent tiles. Blocks
// pop tiles from one queue; the block that completes a step's last tile selects the next step and pushes its tiles. So
// pairs never wait for each other or for the host, and blocks need not be co-resident.
#pragma once

#include "common/gpu.cuh"
#include "tvl1/tvl1.h"

namespace fastvar::tvl1 {

enum class Step : int { downsample, initialize, warp, iterate, output };

// The state of the frame pair in one slot of the scratch memory.
struct alignas(16) SolverState {
  Step step;
  int pair, level, warp;
  int remaining_count;     // iterations left in this warp
  int iterations_to_test;  // iterations before the next convergence test
  int fused_count;         // iterations in this step
  int buffer_index;        // the newer of the two buffers of flow and duals
  int tile_count;
};

struct Counters { unsigned head_index, tail_index; int next_pair, pending_count; };

constexpr int kTileBits = 22;

// Ring buffer of tasks, with capacity >= slot_count * max_tile_count. An entry of 0 is empty.
struct Queue {
  Counters* counters;
  unsigned* ring;
  unsigned capacity;  // a power of two

  // Called by a whole warp, after lane 0 has written the slot's state.
  __device__ void push(int slot, int tile_count) const {
    const int lane = threadIdx.x % 32;
    const unsigned first_index = __shfl_sync(~0u, lane ? 0 : atomicAdd(&counters->tail_index, unsigned(tile_count)), 0);
    __syncwarp();
    __threadfence();
    for (int tile = lane; tile < tile_count; tile += 32)
      while (atomicCAS(&ring[(first_index + tile) & (capacity - 1)], 0u, 1u + (unsigned(slot) << kTileBits | tile))) {}
  }

  __device__ int load_pending_count() const { return load_volatile(&counters->pending_count); }

  // Called by one thread. Waits for a task and returns slot << kTileBits | tile, or −1 once every pair is complete.
  __device__ int pop() const {
    unsigned* entry = &ring[atomicAdd(&counters->head_index, 1u) & (capacity - 1)];
    unsigned task;
    while (!(task = atomicExch(entry, 0u)))
      if (!load_pending_count()) return -1;
    __threadfence();
    return task - 1;
  }
};

FASTVAR_INLINE SolverState make_initial_state(int pair) { return {Step::downsample, pair}; }

// Returns the state after `state`, whose step is not Step::output. `change` is the last iteration's squared change.
FASTVAR_INLINE SolverState get_next_state(SolverState state, float change, const Plan& plan, int max_fused_count) {
  switch (state.step) {
    case Step::downsample:
      if (state.level + 1 < plan.level_count) ++state.level;
      else state.step = Step::initialize;
      return state;
    case Step::initialize:
      state.step = Step::warp, state.warp = 0, state.buffer_index ^= 1;
      return state;
    case Step::warp:
      state.step = Step::iterate, state.remaining_count = plan.max_iterations;
      state.iterations_to_test = count_iterations_to_test(0, plan.get_threshold(state.level), state.remaining_count);
      break;
    default:
      state.buffer_index ^= 1;
      state.remaining_count -= state.fused_count, state.iterations_to_test -= state.fused_count;
      if (state.iterations_to_test) break;
      if (state.remaining_count && change > plan.get_threshold(state.level)) {
        state.iterations_to_test =
            count_iterations_to_test(change, plan.get_threshold(state.level), state.remaining_count);
        break;
      }
      if (++state.warp < plan.warp_count) state.step = Step::warp;
      else if (state.level) state.step = Step::initialize, --state.level;
      else state.step = Step::output;
  }
  state.fused_count = min(state.iterations_to_test, max_fused_count);
  return state;
}

}  // namespace fastvar::tvl1

// Emulates a GPU, so that the host compiler can build and run the .cu files of csrc.
//
// Blocks run concurrently on a few worker threads. A block's threads are fibers that yield at barriers and shuffles;
// even blocks run them in ascending order and odd blocks in descending order, so a missing barrier changes the result.
// Atomics are relaxed, as on a GPU, and ThreadSanitizer sees only the ordering that __threadfence adds to them.
#pragma once

#include <sched.h>

#include <functional>

#include "common/cuda_types.h"

#define FASTVAR_EMULATED 1
#define __shared__ static thread_local

inline thread_local dim3 threadIdx, blockIdx;
inline dim3 blockDim, gridDim;

namespace emulation {

constexpr int kMaxWorkerCount = 7;  // a prime, so that neighbors along any axis of most grids get different workers
constexpr int kMaxSharedBytes = 99 * 1024;  // of sm_86 and sm_120
inline int worker_count = kMaxWorkerCount;

// In block_scheduler.cpp.
void run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& kernel);
int get_worker_index();
int get_lane();
char* get_shared_memory();
void synchronize_block();
void synchronize_warp();
uint64_t shuffle_bits(uint64_t bits, int source_lane);

// In memory_order.cpp.
void reset_memory_order();
void run_fence(const char* file, int line);
struct AtomicAccess {  // spans one atomic operation
  AtomicAccess(const void* address, bool is_write);
  ~AtomicAccess();
};

template <class T> T shuffle(T value, int source_lane) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = shuffle_bits(bits, source_lane);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// Replaces the value at `address` by `update(value)`, and returns the old value.
template <class T, class Update> T update_atomically(T* address, Update update) {
  const AtomicAccess access(address, true);
  T old_value;
  __atomic_load(address, &old_value, __ATOMIC_RELAXED);
  T updated = update(old_value);
  __atomic_store(address, &updated, __ATOMIC_RELAXED);
  return old_value;
}

}  // namespace emulation

inline void __syncthreads() { emulation::synchronize_block(); }
inline void __syncwarp(unsigned = ~0u) { emulation::synchronize_warp(); }
inline void __threadfence(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  emulation::run_fence(file, line);
}

template <class T> T __shfl_sync(unsigned, T value, int source, int width = 32) {
  return emulation::shuffle(value, emulation::get_lane() / width * width + (source & (width - 1)));
}
template <class T> T __shfl_xor_sync(unsigned, T value, int mask, int = 32) {
  return emulation::shuffle(value, emulation::get_lane() ^ mask);
}
template <class T> T __shfl_down_sync(unsigned, T value, int delta, int width = 32) {
  const int lane = emulation::get_lane();
  return emulation::shuffle(value, lane % width + delta < width ? lane + delta : lane);
}
template <class T> T __shfl_up_sync(unsigned, T value, int delta, int width = 32) {
  const int lane = emulation::get_lane();
  return emulation::shuffle(value, lane % width >= delta ? lane - delta : lane);
}

template <class T, class U> T atomicAdd(T* address, U value) {
  return emulation::update_atomically(address, [=](T old_value) { return T(old_value + value); });
}
template <class T> T atomicExch(T* address, T value) {
  return emulation::update_atomically(address, [=](T) { return value; });
}
template <class T> T atomicCAS(T* address, T expected, T value) {
  return emulation::update_atomically(address, [=](T old_value) { return old_value == expected ? value : old_value; });
}
template <class T> T __ldg(const T* address) { return *address; }
template <class T> T __ldcg(const T* address) { return *address; }
inline float __fdividef(float a, float b) { return a / b; }

namespace fastvar {

template <auto kernel, class... Arguments>
void launch(dim3 grid, dim3 block, size_t shared_bytes, Arguments... arguments) {
  if (grid.x && grid.y && grid.z) emulation::run_grid(grid, block, shared_bytes, [&] { kernel(arguments...); });
}

template <class T> T load_volatile(const T* address) {
  sched_yield();  // the caller may be polling
  const emulation::AtomicAccess access(address, false);
  return __atomic_load_n(address, __ATOMIC_RELAXED);
}

template <class T> T* get_dynamic_shared() { return reinterpret_cast<T*>(emulation::get_shared_memory()); }
static inline int get_multiprocessor_count() { return 2; }
static inline int get_max_shared_bytes() { return emulation::kMaxSharedBytes; }

}  // namespace fastvar

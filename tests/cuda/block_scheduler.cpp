// Runs a grid: a thread for each worker, and on it a fiber for each thread of the worker's current block.
// It is built without instrumentation. To ThreadSanitizer, a worker and all of its fibers are one thread.
#include <sanitizer/common_interface_defs.h>

#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "emulation.h"

#ifndef WITH_ADDRESS_SANITIZER
#define __sanitizer_start_switch_fiber(...)
#define __sanitizer_finish_switch_fiber(...)
#endif

extern "C" const char fastvar_sources[] = "{}";  // the binding refers to it

namespace emulation {
namespace {

// Saves this stack's pointer and continues on another. swapcontext would cost a system call each time.
__attribute__((naked, noipa)) void switch_stack(void**, void*) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi); mov %rsi, %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

struct Barrier { int expected_count = 0, waiting_count = 0; unsigned generation = 0; };
struct Fiber { void* stack_pointer; dim3 index; bool is_done; };

constexpr size_t kStackBytes = 128 * 1024;

struct Worker {
  std::vector<char*> stacks;
  std::vector<Fiber> fibers;
  std::vector<char> shared_memory;
  int current_fiber;
  void* scheduler_stack_pointer;
  const void* scheduler_stack;
  size_t scheduler_stack_bytes;
  uint64_t event_count;
  Barrier block_barrier, warp_barriers[32];
  uint64_t shuffled_bits[1024];
  std::exception_ptr error;
};

Worker workers[kMaxWorkerCount];
thread_local Worker* current_worker;
const std::function<void()>* current_kernel;

void yield(Worker& worker) {
  [[maybe_unused]] void* fake_stack;
  __sanitizer_start_switch_fiber(&fake_stack, worker.scheduler_stack, worker.scheduler_stack_bytes);
  switch_stack(&worker.fibers[worker.current_fiber].stack_pointer, worker.scheduler_stack_pointer);
  __sanitizer_finish_switch_fiber(fake_stack, &worker.scheduler_stack, &worker.scheduler_stack_bytes);
}

void release_if_full(Worker& worker, Barrier& barrier) {
  ++worker.event_count;
  if (barrier.waiting_count && barrier.waiting_count == barrier.expected_count)
    barrier.waiting_count = 0, ++barrier.generation;
}

void wait_at_barrier(Worker& worker, Barrier& barrier) {
  const unsigned generation = barrier.generation;
  ++barrier.waiting_count;
  release_if_full(worker, barrier);
  do yield(worker);
  while (barrier.generation == generation);
}

void run_fiber() {
  Worker& worker = *current_worker;
  __sanitizer_finish_switch_fiber(nullptr, &worker.scheduler_stack, &worker.scheduler_stack_bytes);
  (*current_kernel)();
  Fiber& fiber = worker.fibers[worker.current_fiber];
  fiber.is_done = true;
  for (Barrier* barrier : {&worker.block_barrier, &worker.warp_barriers[worker.current_fiber / 32]})
    --barrier->expected_count, release_if_full(worker, *barrier);
  __sanitizer_start_switch_fiber(nullptr, worker.scheduler_stack, worker.scheduler_stack_bytes);
  switch_stack(&fiber.stack_pointer, worker.scheduler_stack_pointer);
}

dim3 unravel_index(uint64_t index, dim3 shape) {
  return dim3(index % shape.x, index / shape.x % shape.y, index / shape.x / shape.y);
}

void run_block(Worker& worker, bool is_descending) {
  const int thread_count = blockDim.x * blockDim.y * blockDim.z;
  while (int(worker.stacks.size()) < thread_count)
    worker.stacks.push_back(static_cast<char*>(aligned_alloc(16, kStackBytes)));
  worker.fibers.resize(thread_count);
  worker.block_barrier = {thread_count};
  for (int thread = 0; thread < thread_count; ++thread) {
    void** top = reinterpret_cast<void**>(worker.stacks[thread] + kStackBytes) - 2;
    top[0] = reinterpret_cast<void*>(run_fiber);
    worker.fibers[thread] = {top - 6, unravel_index(thread, blockDim), false};
    worker.warp_barriers[thread / 32] = {std::min(32, thread_count - thread / 32 * 32)};
  }
  while (worker.block_barrier.expected_count) {
    const uint64_t previous_event_count = worker.event_count;
    for (int order = 0; order < thread_count; ++order) {
      const int thread = worker.current_fiber = is_descending ? thread_count - 1 - order : order;
      if (worker.fibers[thread].is_done) continue;
      threadIdx = worker.fibers[thread].index;
      [[maybe_unused]] void* fake_stack;
      __sanitizer_start_switch_fiber(&fake_stack, worker.stacks[thread], kStackBytes);
      switch_stack(&worker.scheduler_stack_pointer, worker.fibers[thread].stack_pointer);
      __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
    }
    if (worker.event_count == previous_event_count)
      throw std::runtime_error("deadlock: threads wait at different barriers");
  }
}

void run_worker(int worker_index, uint64_t block_count, size_t shared_bytes) {
  Worker& worker = *(current_worker = &workers[worker_index]);
  try {
    for (uint64_t block = worker_index; block < block_count; block += worker_count) {
      blockIdx = unravel_index(block, gridDim);
      worker.shared_memory = std::vector<char>(shared_bytes, char(0xff));  // NaN in every float type
      run_block(worker, (blockIdx.x + blockIdx.y + blockIdx.z) % 2);
    }
  } catch (...) {
    worker.error = std::current_exception();
  }
}

}  // namespace

int get_worker_index() { return current_worker - workers; }
int get_lane() { return current_worker->current_fiber % 32; }
char* get_shared_memory() { return current_worker->shared_memory.data(); }
void synchronize_block() { wait_at_barrier(*current_worker, current_worker->block_barrier); }
void synchronize_warp() {
  wait_at_barrier(*current_worker, current_worker->warp_barriers[current_worker->current_fiber / 32]);
}

uint64_t shuffle_bits(uint64_t bits, int source_lane) {
  Worker& worker = *current_worker;
  worker.shuffled_bits[worker.current_fiber] = bits;
  synchronize_warp();
  bits = worker.shuffled_bits[worker.current_fiber / 32 * 32 + source_lane];
  synchronize_warp();
  return bits;
}

void run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& kernel) {
  const unsigned thread_count = block.x * block.y * block.z;
  if (!thread_count || thread_count > 1024 || block.z > 64 || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535 ||
      shared_bytes > kMaxSharedBytes)
    throw std::runtime_error("invalid launch configuration");
  static std::mutex mutex;
  const std::lock_guard<std::mutex> lock(mutex);
  gridDim = grid, blockDim = block, current_kernel = &kernel;
  reset_memory_order();
  const uint64_t block_count = uint64_t{grid.x} * grid.y * grid.z;
  std::vector<std::thread> threads;
  for (uint64_t index = 0; index < std::min<uint64_t>(worker_count, block_count); ++index)
    threads.emplace_back(run_worker, index, block_count, shared_bytes);
  for (std::thread& thread : threads) thread.join();
  std::exception_ptr error;
  for (Worker& worker : workers)
    if (worker.error) error = std::exchange(worker.error, nullptr);
  if (error) std::rethrow_exception(error);
}

}  // namespace emulation

// Tells ThreadSanitizer, which does not model fences, the ordering that CUDA guarantees between blocks: if A runs a
// fence and then writes an atomic, and B reads that atomic and then runs a fence, A's fence happens before B's.
//
// Each fence releases its own token. An atomic write stores the writer's last token at the address, a read collects the
// tokens there, and the reader's next fence acquires them. The file is built without instrumentation and calls no
// intercepted function, so ThreadSanitizer does not see its lock.
//
// EMULATION_SKIPPED_FENCE=file:line disables one fence, to test that the resulting race is found.
#include <atomic>
#include <cstdio>

#include "emulation.h"

extern "C" __attribute__((weak)) void __tsan_acquire(void*), __tsan_release(void*);

namespace emulation {
namespace {

// For each worker, the number of its latest fence that is ordered before this point; 0 for none.
struct VectorClock {
  uint32_t fence_numbers[kMaxWorkerCount];

  void merge(const VectorClock& other) {
    for (int index = 0; index < kMaxWorkerCount; ++index)
      fence_numbers[index] = std::max(fence_numbers[index], other.fence_numbers[index]);
  }
};

struct AtomicLocation { const void* address; uint32_t launch_number; VectorClock clock; };

constexpr uint32_t kLocationCount = 1 << 16, kTokenCount = 1 << 20;
AtomicLocation locations[kLocationCount];  // a hash table; entries of earlier launches are free
uint64_t tokens[kTokenCount];
uint32_t launch_number, fence_count, last_fence_numbers[kMaxWorkerCount];
VectorClock observed_clocks[kMaxWorkerCount];
std::atomic_flag is_locked;
const char* const skipped_fence = getenv("EMULATION_SKIPPED_FENCE");

void lock() {
  while (is_locked.test_and_set(std::memory_order_acquire)) sched_yield();
}

void unlock() { is_locked.clear(std::memory_order_release); }

VectorClock& find_clock(const void* address) {
  for (uint32_t probe = 0; probe < kLocationCount; ++probe) {
    AtomicLocation& location = locations[(reinterpret_cast<uintptr_t>(address) / 4 + probe) % kLocationCount];
    if (location.launch_number != launch_number) location = {address, launch_number, {}};
    if (location.address == address) return location.clock;
  }
  abort();
}

bool is_skipped(const char* file, int line) {
  if (!skipped_fence) return false;
  char location[512];
  snprintf(location, sizeof location, "%s:%d", basename(file), line);
  return !strcmp(location, skipped_fence);
}

}  // namespace

void reset_memory_order() {
  ++launch_number, fence_count = 0;
  for (int index = 0; index < kMaxWorkerCount; ++index) last_fence_numbers[index] = 0, observed_clocks[index] = {};
}

void run_fence(const char* file, int line) {
  if (!__tsan_release || is_skipped(file, line)) return;
  const int worker = get_worker_index();
  for (uint32_t& number : observed_clocks[worker].fence_numbers)
    if (number) __tsan_acquire(&tokens[std::exchange(number, 0)]);
  const uint32_t number = __atomic_add_fetch(&fence_count, 1, __ATOMIC_RELAXED);
  if (number >= kTokenCount) abort();
  __tsan_release(&tokens[last_fence_numbers[worker] = number]);
}

AtomicAccess::AtomicAccess(const void* address, bool is_write) {
  lock();
  const int worker = get_worker_index();
  VectorClock& clock = find_clock(address);
  observed_clocks[worker].merge(clock);
  if (is_write) clock.fence_numbers[worker] = last_fence_numbers[worker];
}

AtomicAccess::~AtomicAccess() { unlock(); }

}  // namespace emulation

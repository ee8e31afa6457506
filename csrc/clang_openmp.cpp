// Runs the OpenMP regions of a Clang build on libgomp, whose thread pool torch uses. Clang emits calls for LLVM's
// runtime, which may be missing and would start a second pool. This file implements those that csrc needs.
#include <algorithm>
#include <array>
#include <cstdarg>
#include <cstdint>
#include <cstdlib>
#include <tuple>
#include <utility>

#include "common/openmp.h"

extern "C" {
void GOMP_parallel(void (*body)(void*), void* data, unsigned thread_count, unsigned flags);
void GOMP_parallel_start(void (*body)(void*), void* data, unsigned thread_count);
void GOMP_parallel_end();
void GOMP_barrier();
bool GOMP_single_start();
void GOMP_critical_start();
void GOMP_critical_end();
bool GOMP_loop_dynamic_start(long start, long end, long step, long chunk_size, long* first, long* limit);
bool GOMP_loop_dynamic_next(long* first, long* limit);
bool GOMP_loop_guided_start(long start, long end, long step, long chunk_size, long* first, long* limit);
bool GOMP_loop_guided_next(long* first, long* limit);
void GOMP_loop_end_nowait();
}

namespace {

constexpr int kMaxCaptureCount = 32;
constexpr int kScheduleMask = 0xff, kScheduleStaticChunked = 33, kScheduleGuided = 36;

// The outlined body of a region takes two thread indices, then a word for each captured variable.
struct Region {
  void (*body)();
  std::array<void*, kMaxCaptureCount> captures;
};

// Passes every slot: on x86-64 and AArch64 a function ignores surplus arguments.
void run_region(void* data) {
  const Region& region = *static_cast<Region*>(data);
  int32_t thread_index = omp_get_thread_num();
  std::apply(
      [&](auto... captures) {
        reinterpret_cast<void (*)(int32_t*, int32_t*, decltype(captures)...)>(region.body)(&thread_index, &thread_index,
                                                                                           captures...);
      },
      region.captures);
}

thread_local unsigned requested_thread_count = 0;  // 0: the default

// Clang normalizes every loop to a step of 1 and inclusive bounds.
template <class Index, class Stride>
void split_static_loop(int schedule, int32_t* is_last, Index* lower, Index* upper, Stride* stride, int64_t chunk_size) {
  const int64_t count = *upper - *lower + 1, thread_count = omp_get_num_threads(), thread = omp_get_thread_num();
  int64_t offset = thread * (count / thread_count) + std::min(thread, count % thread_count);
  int64_t size = count / thread_count + (thread < count % thread_count);
  *is_last = size && offset + size == count, *stride = count;
  if ((schedule & kScheduleMask) == kScheduleStaticChunked) {
    offset = thread * chunk_size, size = chunk_size;
    *is_last = (count - 1) / chunk_size % thread_count == thread, *stride = thread_count * chunk_size;
  }
  *lower += offset;
  *upper = *lower + size - 1;
}

struct DynamicLoop { bool is_guided, has_started; long start, end, chunk_size; };
thread_local DynamicLoop dynamic_loop;

template <class Index, class Stride> int get_next_chunk(int32_t* is_last, Index* lower, Index* upper, Stride* stride) {
  DynamicLoop& loop = dynamic_loop;
  const auto start = loop.is_guided ? GOMP_loop_guided_start : GOMP_loop_dynamic_start;
  const auto next = loop.is_guided ? GOMP_loop_guided_next : GOMP_loop_dynamic_next;
  long first, limit;
  const bool has_chunk = std::exchange(loop.has_started, true)
                             ? next(&first, &limit)
                             : start(loop.start, loop.end, 1, loop.chunk_size, &first, &limit);
  if (has_chunk) *is_last = limit == loop.end, *lower = first, *upper = limit - 1, *stride = 1;
  else GOMP_loop_end_nowait();
  return has_chunk;
}

}  // namespace

// Most take a source location and a global thread index first. Neither is needed here.
extern "C" {

int32_t __kmpc_global_thread_num(void*) { return 0; }
void __kmpc_push_num_threads(void*, int32_t, int32_t count) { requested_thread_count = count; }

void __kmpc_fork_call(void*, int32_t capture_count, void (*body)(), ...) {
  if (capture_count > kMaxCaptureCount) std::abort();
  Region region{body, {}};
  va_list captures;
  va_start(captures, body);
  for (int index = 0; index < capture_count; ++index) region.captures[index] = va_arg(captures, void*);
  va_end(captures);
  GOMP_parallel(run_region, &region, std::exchange(requested_thread_count, 0), 0);
}

// Around a region whose `if` clause is false: a team of the calling thread alone.
void __kmpc_serialized_parallel(void*, int32_t) {
  requested_thread_count = 0, GOMP_parallel_start(nullptr, nullptr, 1);
}
void __kmpc_end_serialized_parallel(void*, int32_t) { GOMP_parallel_end(); }

void __kmpc_barrier(void*, int32_t) { GOMP_barrier(); }
int32_t __kmpc_single(void*, int32_t) { return GOMP_single_start(); }
void __kmpc_end_single(void*, int32_t) {}
void __kmpc_critical(void*, int32_t, void*) { GOMP_critical_start(); }
void __kmpc_end_critical(void*, int32_t, void*) { GOMP_critical_end(); }

// Returning 1 makes each thread add its partial result, here under a lock.
int32_t __kmpc_reduce_nowait(void*, int32_t, int32_t, size_t, void*, void*, void*) { return GOMP_critical_start(), 1; }
void __kmpc_end_reduce_nowait(void*, int32_t, void*) { GOMP_critical_end(); }

void __kmpc_for_static_fini(void*, int32_t) {}
void __kmpc_dispatch_deinit(void*, int32_t) {}

#define FASTVAR_LOOP_FUNCTIONS(suffix, Index, Stride)                                                                \
  void __kmpc_for_static_init_##suffix(void*, int32_t, int32_t schedule, int32_t* is_last, Index* lower,             \
                                       Index* upper, Stride* stride, Stride, Stride chunk_size) {                    \
    split_static_loop(schedule, is_last, lower, upper, stride, chunk_size);                                          \
  }                                                                                                                  \
  void __kmpc_dispatch_init_##suffix(void*, int32_t, int32_t schedule, Index lower, Index upper, Stride,             \
                                     Stride chunk_size) {                                                            \
    dynamic_loop = {(schedule & kScheduleMask) == kScheduleGuided, false, long(lower), long(upper) + 1, chunk_size}; \
  }                                                                                                                  \
  int __kmpc_dispatch_next_##suffix(void*, int32_t, int32_t* is_last, Index* lower, Index* upper, Stride* stride) {  \
    return get_next_chunk(is_last, lower, upper, stride);                                                           \
  }
FASTVAR_LOOP_FUNCTIONS(4, int32_t, int32_t)
FASTVAR_LOOP_FUNCTIONS(4u, uint32_t, int32_t)
FASTVAR_LOOP_FUNCTIONS(8, int64_t, int64_t)
FASTVAR_LOOP_FUNCTIONS(8u, uint64_t, int64_t)

}  // extern "C"

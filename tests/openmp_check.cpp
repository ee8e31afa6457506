// Uses each OpenMP construct that csrc/clang_openmp.cpp implements, and aborts on a wrong result.
#include <algorithm>
#include <atomic>
#include <cassert>
#include <cstdint>
#include <vector>

#include "common/openmp.h"

template <class Index> void check_loops(Index count, int thread_count) {
  constexpr int kLoopCount = 4;
  std::vector<int> visit_counts(count);
  std::atomic<int> member_count = 0, single_count = 0;
#pragma omp parallel num_threads(thread_count)
  {
    ++member_count;
#pragma omp single
    ++single_count;
#pragma omp for schedule(static)
    for (Index index = 0; index < count; ++index) assert(visit_counts[index]++ == 0);
#pragma omp for schedule(dynamic)
    for (Index index = 0; index < count; ++index) assert(visit_counts[count - 1 - index]++ == 1);
#pragma omp for schedule(static, 3)
    for (Index index = 0; index < count; ++index) assert(visit_counts[index]++ == 2);
#pragma omp for schedule(guided) nowait
    for (Index index = 0; index < count; ++index) assert(visit_counts[index]++ == 3);
  }
  assert(member_count == thread_count && single_count == 1);
  assert(Index(std::count(visit_counts.begin(), visit_counts.end(), kLoopCount)) == count);

  int64_t total = 0;
#pragma omp parallel for collapse(2) reduction(+ : total) if (count > 2)
  for (Index row = 0; row < count; ++row)
    for (Index column = 0; column < 3; ++column) total += omp_get_num_threads();
  assert(total == 3 * int64_t(count) * (count > 2 ? omp_get_max_threads() : 1));
}

int main() {
  for (int thread_count : {1, 2, 5})
    for (int count : {0, 1, 2, 4, 5, 101})
      check_loops<int32_t>(count, thread_count), check_loops<int64_t>(count, thread_count),
          check_loops<uint64_t>(count, thread_count);
}

#include "batch_norm/batch_norm.h"

#include <vector>

namespace fastvar {
namespace {

constexpr int kRowBlockBytes = 2048;  // a block of rows stays in L1 while every channel group is processed

// Depends only on `row_count`, so sums do not change with the thread count.
int64_t count_chunks(int64_t row_count) { return std::min<int64_t>(64, ceil_div(row_count, 256)); }
int64_t batch_norm_chunk_count(TensorList x) { return count_chunks(x.data[0].size[0]); }

template <class Pass> void run_row_pass(const Pass& pass, int64_t row_count, Table partials) {
  const auto& tensors = pass.get_tensors();
  std::vector<typename Pass::Worker> workers;
  for (int index = 0; index < kMaxTensorCount; ++index)
    for (int channel = tensors.start[index]; channel < tensors.start[index + 1]; channel += Lanes::kWidth)
      workers.emplace_back(pass, Lanes{channel, tensors.start[index + 1] - channel});
  const int64_t chunk_count = count_chunks(row_count);
  const int64_t block_row_count =
      std::max<int64_t>(4, kRowBlockBytes / Pass::kInputCount / (tensors.channel_count() * sizeof *tensors.data[0]));

#pragma omp parallel for schedule(static) if (chunk_count > 1)
  for (int64_t chunk = 0; chunk < chunk_count; ++chunk) {
    if constexpr (Pass::kHasSums) std::fill_n(partials.get_address(2 * chunk, 0), 2 * partials.channel_count, 0.f);
    const int64_t chunk_end = row_count * (chunk + 1) / chunk_count;
    for (int64_t first_row = row_count * chunk / chunk_count; first_row < chunk_end; first_row += block_row_count)
      for (const auto& worker : workers) {
        Sums sums{};
        const int64_t end_row = std::min(first_row + block_row_count, chunk_end);
        for (int64_t row = first_row; row < end_row; ++row) worker.process_row(row, worker.read_row(row), sums);
        if constexpr (Pass::kHasSums) {
          float* first_sum = partials.get_address(2 * chunk, worker.lanes.channel);
          float* second_sum = first_sum + partials.channel_count;
          worker.lanes.write(first_sum, worker.lanes.read(first_sum) + sums.first);
          worker.lanes.write(second_sum, worker.lanes.read(second_sum) + sums.second);
        }
      }
  }
}

template <class Functor> void for_each_channel(const Functor& functor, int channel_count, Table partials) {
  std::vector<double> totals(2 * channel_count);
  for (int chunk = 0; chunk < partials.chunk_count; ++chunk)
    for (int i = 0; i < 2 * channel_count; ++i) totals[i] += *partials.get_address(2 * chunk, i);
  for (int channel = 0; channel < channel_count; ++channel)
    functor(channel, totals[channel], totals[channel_count + channel]);
}

FASTVAR_BATCH_NORM_KERNELS;

}  // namespace
}  // namespace fastvar

// A task processes two rows of one clip over all frames. Channels are innermost, so reads are sequential, and each
// patch's state stays in cache between frames.
#include <sys/mman.h>

#include <vector>

#include "common/registers.h"
#include "md3d/md3d.h"

namespace {

using namespace fastvar;
using namespace fastvar::md3d;

// Has internal linkage, so that the linker cannot merge the std::vector instantiations of different targets.
template <class T> struct Internal { T value; };

int count_lanes(int64_t channel, int64_t channel_count) {
  return std::min<int64_t>(kLaneCount, channel_count - channel);
}

template <int kBranchCount> struct Taps { FloatVec data[count_taps(kBranchCount)]; };

template <int kBranchCount> std::vector<Taps<kBranchCount>> load_taps(const Tensor& weights) {
  const int64_t channel_count = weights.size[1];
  std::vector<Taps<kBranchCount>> taps(ceil_div(channel_count, kLaneCount));
  for (int64_t c = 0; c < channel_count; c += kLaneCount)
    for (int tap = 0; tap < count_taps(kBranchCount); ++tap)
      taps[c / kLaneCount].data[tap] =
          load(weights.as<float>() + tap * channel_count + c, count_lanes(c, channel_count));
  return taps;
}

// The addresses of kSide×kSide pixels of a frame. Out-of-bounds pixels point at `fallback`: zeros, or a discard buffer.
template <class T, int kSide> struct PixelWindow {
  T* data[kSide * kSide];
  int64_t prefetch_distance;  // in elements

  PixelWindow(const Tensor& tensor, int64_t clip, int64_t frame, int64_t top, int64_t left, T* fallback)
      : prefetch_distance(4 * tensor.size[4]) {
    const int64_t height = tensor.size[2], width = tensor.size[3], channel_count = tensor.size[4];
    FASTVAR_UNROLL for (int i = 0; i < kSide * kSide; ++i) {
      const int64_t row = top + i / kSide, column = left + i % kSide;
      const bool is_valid = frame >= 0 && row >= 0 && row < height && column >= 0 && column < width;
      const int64_t pixel = ((clip * tensor.size[1] + frame) * height + row) * width + column;
      data[i] = is_valid ? tensor.as<T>() + pixel * channel_count : fallback;
    }
  }

  // The rows are too many and too short for the hardware prefetcher.
  FASTVAR_METHOD void prefetch(int64_t channel, int margin = 0) const {
    if (channel * sizeof(T) % 64) return;
    FASTVAR_UNROLL for (int row = margin; row < kSide - margin; ++row)
      FASTVAR_UNROLL for (int column = kSide - 2; column < kSide; ++column)
        __builtin_prefetch(data[row * kSide + column] + channel + prefetch_distance, 0, 2);
  }
};

int64_t md3d_task_count(Tensor x) { return x.size[0] * ceil_div(x.size[2], 2); }

template <class T, int kBranchCount> void run_forward(const Tensor& x, const Tensor& weights, const Tensor& out) {
  const int64_t frame_count = x.size[1], row_pair_count = ceil_div(x.size[2], 2), width = x.size[3];
  const int64_t channel_count = x.size[4];
  const auto taps = load_taps<kBranchCount>(weights);
#pragma omp parallel
  {
    std::vector<Internal<PartialSums<FloatVec>[kBranchCount]>> states(ceil_div(width, 2) * taps.size());
    std::vector<Internal<T>> zeros(channel_count), discarded(kBranchCount * channel_count);
#pragma omp for schedule(static)
    for (int64_t task = 0; task < md3d_task_count(x); ++task) {
      const int64_t clip = task / row_pair_count, top = task % row_pair_count * 2;
      std::memset(states.data(), 0, states.size() * sizeof states[0]);
      for (int64_t frame = 0; frame < frame_count; ++frame) {
        auto* state = states.data();
        for (int64_t left = 0; left < width; left += 2) {
          const PixelWindow<T, 4> source(x, clip, frame, top - 1, left - 1, &zeros[0].value);
          const PixelWindow<T, 2> result(out, clip, frame - 1, top, left, &discarded[0].value);
          for_each_vector(channel_count, [&](int64_t c, auto lane_count) {
            source.prefetch(c);
            FASTVAR_UNROLL for (int branch = 0; branch < kBranchCount; ++branch)
              result.prefetch(branch * channel_count + c);
            run_forward_step<kBranchCount>(
                taps[c / kLaneCount].data, state->value,
                [&](int row, int column) { return load(source.data[4 * row + column] + c, lane_count); },
                [&](int branch, int pixel, FloatVec value) {
                  store(result.data[pixel] + branch * channel_count + c, value, lane_count);
                });
            ++state;
          });
        }
      }
    }
  }
}

template <class T, int kBranchCount>
void run_backward(const Tensor& gradient, const Tensor& x, const Tensor& weights, const Tensor& dx,
                  const Tensor& partials) {
  const int64_t frame_count = x.size[1], row_pair_count = ceil_div(x.size[2], 2), width = x.size[3];
  const int64_t channel_count = x.size[4];
  const auto taps = load_taps<kBranchCount>(weights);
#pragma omp parallel
  {
    std::vector<Internal<BackwardState<FloatVec>>> states(ceil_div(width, 2) * taps.size());
    std::vector<Internal<T>> zeros(kBranchCount * channel_count), discarded(channel_count);
    std::vector<Taps<kBranchCount>> sums(taps.size());
#pragma omp for schedule(static)
    for (int64_t task = 0; task < md3d_task_count(x); ++task) {
      const int64_t clip = task / row_pair_count, top = task % row_pair_count * 2;
      std::memset(states.data(), 0, states.size() * sizeof states[0]);
      std::memset(sums.data(), 0, sums.size() * sizeof sums[0]);
      // The gradient of a frame is complete two frames later, so the last two frames remain in `states`.
      for (int64_t frame = 0; frame < frame_count; ++frame) {
        auto* state = states.data();
        for (int64_t left = 0; left < width; left += 2) {
          const PixelWindow<T, 4> dy(gradient, clip, frame - 1, top - 1, left - 1, &zeros[0].value);
          const PixelWindow<T, 2> source(x, clip, frame, top, left, &zeros[0].value);
          const PixelWindow<T, 2> result(dx, clip, frame - 2, top, left, &discarded[0].value);
          for_each_vector(channel_count, [&](int64_t c, auto lane_count) {
            source.prefetch(c), result.prefetch(c), dy.prefetch(c, 1);
            FASTVAR_UNROLL for (int branch = 1; branch < kBranchCount; ++branch)
              dy.prefetch(branch * channel_count + c);
            run_backward_step<kBranchCount>(
                taps[c / kLaneCount].data, sums[c / kLaneCount].data, state->value,
                [&](int branch, int row, int column) {
                  return load(dy.data[4 * row + column] + branch * channel_count + c, lane_count);
                },
                [&](int pixel) { return load(source.data[pixel] + c, lane_count); },
                [&](int pixel, FloatVec value) { store(result.data[pixel] + c, value, lane_count); });
            ++state;
          });
        }
      }
      auto* state = states.data();
      for (int64_t left = 0; left < width; left += 2) {
        const PixelWindow<T, 2> first(dx, clip, frame_count - 2, top, left, &discarded[0].value);
        const PixelWindow<T, 2> second(dx, clip, frame_count - 1, top, left, &discarded[0].value);
        for (int64_t c = 0; c < channel_count; c += kLaneCount, ++state)
          for (int pixel = 0; pixel < 4; ++pixel) {
            store(first.data[pixel] + c, state->value.gradient.first[pixel], count_lanes(c, channel_count));
            store(second.data[pixel] + c, state->value.gradient.second[pixel], count_lanes(c, channel_count));
          }
      }
      float* partial = partials.as<float>() + task * count_taps(kBranchCount) * channel_count;
      for (int tap = 0; tap < count_taps(kBranchCount); ++tap)
        for (int64_t c = 0; c < channel_count; c += kLaneCount)
          store(partial + tap * channel_count + c, sums[c / kLaneCount].data[tap], count_lanes(c, channel_count));
    }
  }
}

// A large output is usually unmapped memory, and its 4 KB page faults take longer than the computation.
void advise_huge_pages(const Tensor& result) {
  constexpr uintptr_t kHugePageBytes = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(result.data);
  const uintptr_t first = ceil_div(start, kHugePageBytes) * kHugePageBytes;
  const uintptr_t bytes = result.size[0] * result.stride[0] * (result.dtype == DType::float32 ? 4 : 2);
  const uintptr_t end = (start + bytes) / kHugePageBytes * kHugePageBytes;
  if (end > first) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
}

// `out` may have more channels than the branches produce; those are not written.
void md3d_forward(Tensor x, Tensor weights, Tensor out) {
  advise_huge_pages(out);
  dispatch_variant(x, weights,
                   [&](auto type, auto branch_count) { run_forward<decltype(type), branch_count>(x, weights, out); });
}

// `partials` is [md3d_task_count, taps, C]; its sum over tasks is the weight gradient, independent of the thread count.
void md3d_backward(Tensor gradient, Tensor x, Tensor weights, Tensor dx, Tensor partials) {
  advise_huge_pages(dx);
  dispatch_variant(x, weights, [&](auto type, auto branch_count) {
    run_backward<decltype(type), branch_count>(gradient, x, weights, dx, partials);
  });
}

}  // namespace

FASTVAR_KERNEL(md3d_task_count);
FASTVAR_KERNEL(md3d_forward);
FASTVAR_KERNEL(md3d_backward);

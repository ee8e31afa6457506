// TV-L1 on the CPU, one frame pair per thread. Fused iterations run as a wavefront, each one row behind the previous
// one, so all but the first read their rows from cache.
#include <memory>
#include <vector>

#include "common/simd.h"
#ifdef __SSE2__
#include <xmmintrin.h>
#endif

namespace fastvar::tvl1 {

FASTVAR_INLINE FloatVec clamp_lanes(FloatVec x, FloatVec low, FloatVec high) {
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(0xffff, _mm512_maskz_max_ps(0xffff, x, low), high);
#elif defined(__AVX2__)
  return _mm256_min_ps(_mm256_max_ps(x, low), high);
#else
  x = x > low ? x : low;
  return x < high ? x : high;
#endif
}

FASTVAR_INLINE FloatVec clamp_symmetric(FloatVec x, float limit) {
  return clamp_lanes(x, broadcast(-limit), broadcast(limit));
}
FASTVAR_INLINE FloatVec approximate_reciprocal(FloatVec x) { return 1.f / x; }

FASTVAR_INLINE FloatVec approximate_sqrt(FloatVec x) {
#if defined(__AVX512F__)
  return x * (FloatVec)_mm512_maskz_rsqrt14_ps(0xffff, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);  // the rsqrt approximation has only 12 bits
#else
  return FloatVec{std::sqrt(x[0]), std::sqrt(x[1]), std::sqrt(x[2]), std::sqrt(x[3])};
#endif
}

// Returns kLaneCount lanes of the concatenation of a and b, starting at kFirstLane, which is 1 or kLaneCount − 1.
template <int kFirstLane> FASTVAR_INLINE FloatVec align_lanes(FloatVec a, FloatVec b) {
#if defined(__AVX512F__)
  return (FloatVec)_mm512_maskz_alignr_epi32(0xffff, (__m512i)b, (__m512i)a, kFirstLane);
#elif defined(__AVX2__)
  const __m256i middle = (__m256i)_mm256_permute2f128_ps(a, b, 0x21);
  return (FloatVec)(kFirstLane == 1 ? _mm256_alignr_epi8(middle, (__m256i)a, 4)
                                    : _mm256_alignr_epi8((__m256i)b, middle, 12));
#else
  return kFirstLane == 1 ? FloatVec{a[1], a[2], a[3], b[0]} : FloatVec{a[3], b[0], b[1], b[2]};
#endif
}

}  // namespace fastvar::tvl1

#include "tvl1/tvl1.h"

using namespace fastvar;
using namespace fastvar::tvl1;

namespace {

constexpr int kCacheBytes = 256 * 1024;  // for the rows of one wavefront
constexpr int kPadding = 3;              // replicated border of the warped image, so that taps need no clamping

// kLaneCount pixels of a row. Lanes past the right edge are zero, and the equations preserve that.
struct Cell {
  FloatVec u, v;
  Dual<FloatVec> p;
  Residual<FloatVec> residual;
  FloatVec inverse;
};

// Brightness, its two derivatives and padding. The four taps of one bicubic row are then 64 contiguous bytes.
typedef float Texel __attribute__((vector_size(16)));

// Returns the squared change of the flow if kMeasureChange, else zero. `above` is all zeros for the top row.
template <bool kMeasureChange>
FASTVAR_INLINE FloatVec update_flow_row(Cell* __restrict row, const Cell* __restrict above, int cell_count) {
  FloatVec change{}, left_ux{}, left_vx{};
  for (int i = 0; i < cell_count; ++i) {
    Cell& cell = row[i];
    FloatVec u = cell.u, v = cell.v;
    const FloatVec div_u = (cell.p.ux - align_lanes<kLaneCount - 1>(left_ux, cell.p.ux)) + (cell.p.uy - above[i].p.uy);
    const FloatVec div_v = (cell.p.vx - align_lanes<kLaneCount - 1>(left_vx, cell.p.vx)) + (cell.p.vy - above[i].p.vy);
    left_ux = cell.p.ux, left_vx = cell.p.vx;
    update_flow(cell.residual, cell.inverse, div_u, div_v, u, v);
    if (kMeasureChange) change += (u - cell.u) * (u - cell.u) + (v - cell.v) * (v - cell.v);
    cell.u = u, cell.v = v;
  }
  return change;
}

// For the bottom row, `below` equals `row`. `has_right` is 1 in the lanes of the last cell that have a right neighbor.
FASTVAR_INLINE void update_dual_row(Cell* row, const Cell* below, int cell_count, FloatVec has_right) {
  FloatVec u = row->u, v = row->v;
  for (; --cell_count; ++row, ++below) {
    const FloatVec next_u = row[1].u, next_v = row[1].v;
    update_dual(row->p, {align_lanes<1>(u, next_u) - u, below->u - u, align_lanes<1>(v, next_v) - v, below->v - v});
    u = next_u, v = next_v;
  }
  const FloatVec ux = (align_lanes<1>(u, u) - u) * has_right, vx = (align_lanes<1>(v, v) - v) * has_right;
  update_dual(row->p, {ux, below->u - u, vx, below->v - v});
}

FASTVAR_INLINE FloatVec make_lane_indices() {
  FloatVec indices;
  for (int lane = 0; lane < kLaneCount; ++lane) indices[lane] = lane;
  return indices;
}

// One thread's buffers, reused for each frame pair.
class Solver {
 public:
  explicit Solver(const Plan& plan) : plan(plan) {
    const LevelSize full_size = plan.sizes[0];
    for (int index = 0; index < plan.level_count; ++index)
      level_offsets[index + 1] = level_offsets[index] + int64_t{plan.sizes[index].width} * plan.sizes[index].height;
    for (auto& pyramid : pyramids) pyramid.reset(new float[level_offsets[plan.level_count] + kLaneCount]());
    grid.reset(new Cell[ceil_div(full_size.width, kLaneCount) * (full_size.height + 1)]);
    texels.reset(new Texel[int64_t{full_size.width + 2 * kPadding} * (full_size.height + 2 * kPadding)]);
    taps.resize(full_size.width);
    row_buffer.resize(2 * (full_size.width + kLaneCount));
  }

  void solve_pair(const Tensor& first, const Tensor& second, int64_t pair, float* flow) {
    build_pyramid(first, pair, pyramids[0].get());
    build_pyramid(second, pair, pyramids[1].get());
    for (int index = plan.level_count - 1; index >= 0; --index) {
      size = plan.sizes[index];
      cell_count = ceil_div(size.width, kLaneCount);
      initialize_flow(index, flow);
      build_texels(pyramids[1].get() + level_offsets[index]);
      for (int warp = 0; warp < plan.warp_count; ++warp) {
        for (int y = 0; y < size.height; ++y) warp_row(y, pyramids[0].get() + level_offsets[index]);
        iterate_until_converged(plan.get_threshold(index));
      }
      write_flow(flow);  // coarser levels pass their result to the next level through `flow`
    }
  }

 private:
  Cell* get_row(int64_t y) const { return grid.get() + (y + 1) * cell_count; }  // row −1 stays zero

  void set_taps(float ratio, int source_size, int target_size) {
    for (int x = 0; x < target_size; ++x) taps[x] = compute_tap(x, ratio, source_size);
  }

  // Computes one row of a bilinear resize, with the horizontal taps of `set_taps`.
  void resize_row(const float* source, int source_width, Tap tap_y, int width, float* __restrict out) {
    const float *low = source + int64_t{tap_y.low} * source_width, *high = source + int64_t{tap_y.high} * source_width;
    float* __restrict interpolated = row_buffer.data();
    for (int x = 0; x < source_width; ++x) interpolated[x] = interpolate(low[x], high[x], tap_y.weight);
    for (int x = 0; x < width; ++x)
      out[x] = interpolate(interpolated[taps[x].low], interpolated[taps[x].high], taps[x].weight);
  }

  void build_pyramid(const Tensor& frames, int64_t pair, float* pyramid) {
    const LevelSize full_size = plan.sizes[0];
    std::copy_n(frames.as<uint8_t>() + pair * frames.stride[0], int64_t{full_size.width} * full_size.height, pyramid);
    for (int index = 1; index < plan.level_count; ++index) {
      const LevelSize source_size = plan.sizes[index - 1], target_size = plan.sizes[index];
      set_taps(kLevelRatio, source_size.width, target_size.width);
      for (int64_t y = 0; y < target_size.height; ++y)
        resize_row(pyramid + level_offsets[index - 1], source_size.width,
                   compute_tap(y, kLevelRatio, source_size.height), target_size.width,
                   pyramid + level_offsets[index] + y * target_size.width);
    }
  }

  void initialize_flow(int index, const float* coarse) {
    std::fill_n(grid.get(), int64_t{cell_count} * (size.height + 1), Cell{});
    if (index == plan.level_count - 1) return;
    const LevelSize source_size = plan.sizes[index + 1];
    float* values = row_buffer.data() + row_buffer.size() / 2;
    std::fill_n(values, cell_count * kLaneCount, 0.f);
    set_taps(float(source_size.width) / size.width, source_size.width, size.width);
    for (int y = 0; y < size.height; ++y) {
      const Tap tap_y = compute_tap(y, float(source_size.height) / size.height, source_size.height);
      resize_row(coarse, source_size.width, tap_y, size.width, values);
      for (int i = 0; i < cell_count; ++i) get_row(y)[i].u = kLevelRatio * load(values + i * kLaneCount);
      resize_row(coarse + int64_t{source_size.width} * source_size.height, source_size.width, tap_y, size.width,
                 values);
      for (int i = 0; i < cell_count; ++i) get_row(y)[i].v = kLevelRatio * load(values + i * kLaneCount);
    }
  }

  void write_flow(float* flow) const {
    for (int64_t y = 0; y < size.height; ++y)
      for (int i = 0; i < cell_count; ++i) {
        const int lane_count = std::min(kLaneCount, size.width - i * kLaneCount);
        store(flow + y * size.width + i * kLaneCount, get_row(y)[i].u, lane_count);
        store(flow + (size.height + y) * size.width + i * kLaneCount, get_row(y)[i].v, lane_count);
      }
  }

  void build_texels(const float* image) {
    const int64_t width = size.width, last_y = size.height - 1;
    for (int64_t padded_y = 0; padded_y < size.height + 2 * kPadding; ++padded_y) {
      const int64_t y = std::clamp<int64_t>(padded_y - kPadding, 0, last_y);
      const float *center = image + y * width, *above = center - (y > 0) * width;
      const float* below = center + (y < last_y) * width;
      Texel* out = texels.get() + padded_y * (width + 2 * kPadding) + kPadding;
      for (int64_t x = 0; x < width; ++x) {
        const float dx = center[x + (x < width - 1)] - center[x - (x > 0)];
        out[x] = Texel{center[x], 0.5f * dx, 0.5f * (below[x] - above[x]), 0};
      }
      std::fill_n(out - kPadding, kPadding, out[0]);
      std::fill_n(out + width, kPadding, out[width - 1]);
    }
  }

  void warp_row(int y, const float* first) {
    constexpr int kTexelsPerLoad = kLaneCount / 4;
    const int64_t pitch = size.width + 2 * kPadding;
    for (int i = 0; i < cell_count; ++i) {
      Cell& cell = get_row(y)[i];
      const FloatVec columns = make_lane_indices() + float(i * kLaneCount);
      const FloatVec px = clamp_lanes(columns + cell.u, broadcast(-1), broadcast(size.width)) + float(kPadding);
      const FloatVec py = clamp_lanes(float(y) + cell.v, broadcast(-1), broadcast(size.height)) + float(kPadding);
      const IntVec ix = __builtin_convertvector(px, IntVec), iy = __builtin_convertvector(py, IntVec);
      const IntVec corner = (iy - 1) * int(pitch) + (ix - 1);
      FloatVec wx[4], wy[4];
      compute_cubic_weights(px - __builtin_convertvector(ix, FloatVec), wx);
      compute_cubic_weights(py - __builtin_convertvector(iy, FloatVec), wy);

      Texel column_sums[kLaneCount][4];
      float sampled[kLaneCount][4];
#pragma GCC unroll 1
      for (int lane = 0; lane < kLaneCount; ++lane)
        for (int tap = 0; tap < 4; tap += kTexelsPerLoad) {
          const float* source = reinterpret_cast<const float*>(texels.get() + corner[lane] + tap);
          store(reinterpret_cast<float*>(&column_sums[lane][tap]),
                wy[0][lane] * load(source) + wy[1][lane] * load(source + 4 * pitch) +
                    wy[2][lane] * load(source + 8 * pitch) + wy[3][lane] * load(source + 12 * pitch));
        }
#pragma GCC unroll 1
      for (int lane = 0; lane < kLaneCount; ++lane) {
        const Texel* source = column_sums[lane];
        const Texel sum =
            wx[0][lane] * source[0] + wx[1][lane] * source[1] + wx[2][lane] * source[2] + wx[3][lane] * source[3];
        std::memcpy(sampled[lane], &sum, sizeof sum);
      }
      float planes[3][kLaneCount];
      for (int lane = 0; lane < kLaneCount; ++lane)
        planes[0][lane] = sampled[lane][0], planes[1][lane] = sampled[lane][1], planes[2][lane] = sampled[lane][2];

      const FloatVec valid_mask = select_greater(broadcast(size.width), columns, broadcast(1), FloatVec{});
      cell.residual = linearize_residual(load(first + int64_t{y} * size.width + i * kLaneCount), load(planes[0]),
                                         load(planes[1]) * valid_mask, load(planes[2]) * valid_mask, cell.u, cell.v);
      cell.inverse = approximate_reciprocal(compute_squared_gradient(cell.residual));
    }
  }

  void iterate_until_converged(float threshold) {
    const int max_fused_count = std::max<int>(2, kCacheBytes / (cell_count * sizeof(Cell)));
    float change = 0;
    for (int remaining_count = plan.max_iterations; remaining_count > 0;) {
      int count = count_iterations_to_test(change, threshold, remaining_count);
      remaining_count -= count;
      for (; count > 0; count -= max_fused_count) change = run_row_pass(std::min(count, max_fused_count));
      if (change <= threshold) return;
    }
  }

  // Runs `fused_count` iterations, and returns the squared change of the flow in the last one.
  float run_row_pass(int fused_count) {
    const FloatVec columns = make_lane_indices() + float((cell_count - 1) * kLaneCount);
    const FloatVec has_right = select_greater(broadcast(size.width - 1), columns, broadcast(1), FloatVec{});
    FloatVec change{};
    for (int wavefront = 0; wavefront < size.height + fused_count; ++wavefront)
      for (int stage = std::max(0, wavefront - size.height); stage < fused_count && stage <= wavefront; ++stage) {
        const int y = wavefront - stage;
        if (y < size.height && stage == fused_count - 1)
          change += update_flow_row<true>(get_row(y), get_row(y - 1), cell_count);
        else if (y < size.height) update_flow_row<false>(get_row(y), get_row(y - 1), cell_count);
        if (y > 0) update_dual_row(get_row(y - 1), get_row(std::min(y, size.height - 1)), cell_count, has_right);
      }
    return sum_lanes(change);
  }

  const Plan& plan;
  int64_t level_offsets[kMaxLevels + 1] = {};  // of each level in a pyramid
  std::unique_ptr<float[]> pyramids[2];
  std::unique_ptr<Cell[]> grid;
  std::unique_ptr<Texel[]> texels;
  std::vector<Tap> taps;
  std::vector<float> row_buffer;
  LevelSize size{};  // the level being solved
  int cell_count = 0;
};

// Flow that diffuses into a static region takes subnormal values, which are very slow on many CPUs.
struct FlushSubnormalsGuard {
#ifdef __SSE2__
  const unsigned saved_csr = _mm_getcsr();
  FlushSubnormalsGuard() { _mm_setcsr(saved_csr | 0x8040); }
  ~FlushSubnormalsGuard() { _mm_setcsr(saved_csr); }
#endif
};

// Each Solver allocates its own buffers.
int64_t tvl1_scratch_bytes(Tensor, int64_t) { return 0; }

// first, second: contiguous uint8 [P,H,W]. flow: contiguous [P,2,H,W].
void tvl1_solve(Tensor first, Tensor second, Tensor flow, Tensor, int64_t scale_count, int64_t warp_count,
                int64_t max_iterations, double epsilon) {
  const Plan plan = make_plan(first, scale_count, warp_count, max_iterations, epsilon);
  std::vector<Solver> solvers;  // allocated outside the parallel region, which exceptions cannot leave
  while (int64_t(solvers.size()) < std::min<int64_t>(omp_get_max_threads(), first.size[0])) solvers.emplace_back(plan);
#pragma omp parallel for schedule(dynamic) num_threads(solvers.size())
  for (int64_t pair = 0; pair < first.size[0]; ++pair) {
    [[maybe_unused]] const FlushSubnormalsGuard guard;
    solvers[omp_get_thread_num()].solve_pair(first, second, pair, flow.as<float>() + pair * flow.stride[0]);
  }
}

}  // namespace

FASTVAR_KERNEL(tvl1_scratch_bytes);
FASTVAR_KERNEL(tvl1_solve);

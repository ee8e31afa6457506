// TV-L1 on the GPU: one launch solves a whole batch (queue.cuh). A tile runs several fused iterations in registers per
// round trip to global memory, and needs one pixel of halo for each.
#include "common/gpu.cuh"

namespace fastvar::tvl1 {

FASTVAR_INLINE float clamp_symmetric(float x, float limit) { return fminf(fmaxf(x, -limit), limit); }
#ifdef __CUDACC__
FASTVAR_INLINE float approximate_sqrt(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
FASTVAR_INLINE float approximate_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#else
FASTVAR_INLINE float approximate_sqrt(float x) { return sqrtf(x); }
FASTVAR_INLINE float approximate_reciprocal(float x) { return 1 / x; }
#endif

}  // namespace fastvar::tvl1

#include "tvl1/queue.cuh"

using namespace fastvar;
using namespace fastvar::tvl1;

namespace {

using Float4 = Pack<4>;

// A tile is kThreadsX × kThreadsY threads, and a thread holds kPatchRows rows of four pixels. Two blocks per
// multiprocessor hide memory latency; more rows would then spill registers.
constexpr int kThreadsX = 16, kThreadsY = 16, kPatchRows = 3, kBlocksPerMultiprocessor = 2;
constexpr int kThreadCount = kThreadsX * kThreadsY, kTileWidth = 4 * kThreadsX, kTileHeight = kThreadsY * kPatchRows;
constexpr int kMaxFusedIterations = 8;

// A slot is the scratch memory of one frame pair. A free slot takes the next pair immediately.
constexpr int64_t kMaxSlots = 64, kMaxScratchBytes = 1 << 30;

// Plane indices in a slot. Flow and duals (u, v, ux, uy, vx, vy) are double-buffered, since tiles read a halo.
constexpr int kStatePlaneCount = 6, kResidualPlane = 12, kTexelPlane = 15, kPyramidPlane = 19;

FASTVAR_METHOD int round_up_to_4(int width) { return (width + 3) & ~3; }

// Returns the tile count along one axis. Tiles need no halo at the image boundary.
FASTVAR_METHOD int count_axis_tiles(int length, int tile_size, int halo) {
  return length <= tile_size ? 1 : (length - 2 * halo + tile_size - 2 * halo - 1) / (tile_size - 2 * halo);
}

FASTVAR_METHOD int count_tiles(LevelSize size, int fused_count) {
  return count_axis_tiles(size.width, kTileWidth, round_up_to_4(fused_count)) *
         count_axis_tiles(size.height, kTileHeight, fused_count);
}

struct Job {
  Plan plan;
  const uint8_t* frames[2];
  float* flow;
  int pair_count, slot_count, max_tile_count;
  Queue queue;
  SolverState* states;
  int* done_counts;  // [slot]; separate from `states`, which blocks read while others increment this
  float* changes;  // [slot][tile]
  float* planes;
  int64_t plane_size, slot_size, level_offsets[kMaxLevels + 1];

  __device__ float* get_plane(int slot, int index) const { return planes + slot * slot_size + index * plane_size; }
  __device__ float* get_image(int slot, int frame, int level) const {
    return get_plane(slot, kPyramidPlane) + frame * level_offsets[plan.level_count] + level_offsets[level];
  }
};

struct Task { int slot, tile; SolverState state; };

// Calls body(x, y, offset) for this task's pixels, including those that pad each row to a multiple of 4.
template <class Body> FASTVAR_INLINE void for_each_pixel(const Task& task, LevelSize size, Body body) {
  const int pitch = round_up_to_4(size.width);
  const int pixels_per_tile = (pitch * size.height / 32 / task.state.tile_count + 1) * 32;
  const int end = min(pitch * size.height, (task.tile + 1) * pixels_per_tile);
  for (int offset = task.tile * pixels_per_tile + threadIdx.x; offset < end; offset += blockDim.x)
    body(offset % pitch, offset / pitch, offset);
}

FASTVAR_INLINE float sample_bilinear(const float* plane, LevelSize size, Tap x, Tap y) {
  const float *low = plane + y.low * round_up_to_4(size.width), *high = plane + y.high * round_up_to_4(size.width);
  return interpolate(interpolate(low[x.low], high[x.low], y.weight), interpolate(low[x.high], high[x.high], y.weight),
                     x.weight);
}

FASTVAR_INLINE void downsample_level(const Job& job, const Task& task, LevelSize size) {
  const int level = task.state.level;
  const LevelSize source_size = job.plan.sizes[max(level - 1, 0)];
  for_each_pixel(task, size, [&](int x, int y, int offset) {
    if (x >= size.width) return;
    const Tap tap_x = compute_tap(x, kLevelRatio, source_size.width);
    const Tap tap_y = compute_tap(y, kLevelRatio, source_size.height);
    float values[2];
    for (int frame = 0; frame < 2; ++frame)
      values[frame] = level ? sample_bilinear(job.get_image(task.slot, frame, level - 1), source_size, tap_x, tap_y)
                            : job.frames[frame][(int64_t{task.state.pair} * size.height + y) * size.width + x];
    for (int frame = 0; frame < 2; ++frame) job.get_image(task.slot, frame, level)[offset] = values[frame];
  });
}

FASTVAR_INLINE void initialize_level(const Job& job, const Task& task, LevelSize size) {
  const bool is_coarsest = task.state.level == job.plan.level_count - 1;
  const LevelSize source_size = job.plan.sizes[task.state.level + !is_coarsest];
  const float* coarse = job.get_plane(task.slot, kStatePlaneCount * task.state.buffer_index);
  const float* image = job.get_image(task.slot, 1, task.state.level);
  float* state = job.get_plane(task.slot, kStatePlaneCount * !task.state.buffer_index);
  float* texels = job.get_plane(task.slot, kTexelPlane);
  const int pitch = round_up_to_4(size.width);
  for_each_pixel(task, size, [&](int x, int y, int offset) {
    float initial[kStatePlaneCount] = {};
    if (x < size.width && !is_coarsest) {
      const Tap tap_x = compute_tap(x, float(source_size.width) / size.width, source_size.width);
      const Tap tap_y = compute_tap(y, float(source_size.height) / size.height, source_size.height);
      for (int k = 0; k < 2; ++k)
        initial[k] = kLevelRatio * sample_bilinear(coarse + k * job.plane_size, source_size, tap_x, tap_y);
    }
    if (x < size.width) {
      const float* center = image + offset;
      const float dx = center[x < size.width - 1] - center[-(x > 0)];
      const float dy = center[(y < size.height - 1) * pitch] - center[-(y > 0) * pitch];
      store(texels + int64_t{4} * offset, Float4{{center[0], 0.5f * dx, 0.5f * dy, 0}});
    }
    for (int k = 0; k < kStatePlaneCount; ++k) state[k * job.plane_size + offset] = initial[k];
  });
}

FASTVAR_INLINE Float4 sample_bicubic(const float* texels, LevelSize size, float x, float y) {
  x = fminf(fmaxf(x, -1), size.width), y = fminf(fmaxf(y, -1), size.height);
  const int left = int(floorf(x)) - 1, top = int(floorf(y)) - 1;
  float wx[4], wy[4];
  compute_cubic_weights(x - floorf(x), wx);
  compute_cubic_weights(y - floorf(y), wy);
  Float4 sum{};
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const int row = min(max(top + j, 0), size.height - 1) * round_up_to_4(size.width);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      sum += wy[j] * wx[i] * load<4>(texels + int64_t{4} * (row + min(max(left + i, 0), size.width - 1)));
  }
  return sum;
}

FASTVAR_INLINE void warp_level(const Job& job, const Task& task, LevelSize size) {
  const float* state = job.get_plane(task.slot, kStatePlaneCount * task.state.buffer_index);
  const float* first = job.get_image(task.slot, 0, task.state.level);
  float* out = job.get_plane(task.slot, kResidualPlane);
  for_each_pixel(task, size, [&](int x, int y, int offset) {
    Residual<float> residual{};
    if (x < size.width) {
      const float u = state[offset], v = state[job.plane_size + offset], brightness = first[offset];
      const Float4 sample = sample_bicubic(job.get_plane(task.slot, kTexelPlane), size, x + u, y + v);
      residual = linearize_residual(brightness, sample[0], sample[1], sample[2], u, v);
    }
    out[offset] = residual.gx, out[job.plane_size + offset] = residual.gy;
    out[2 * job.plane_size + offset] = residual.c;
  });
}

FASTVAR_INLINE void write_output(const Job& job, const Task& task, LevelSize size) {
  const float* state = job.get_plane(task.slot, kStatePlaneCount * task.state.buffer_index);
  for_each_pixel(task, size, [&](int x, int y, int offset) {
    if (x >= size.width) return;
    const float u = state[offset], v = state[job.plane_size + offset];
    float* out = job.flow + (int64_t{2} * task.state.pair * size.height + y) * size.width + x;
    out[0] = u, out[size.height * size.width] = v;
  });
}

// Copies four floats to shared memory. From sm_80 the copy is asynchronous, and complete after `wait_for_copies`.
FASTVAR_INLINE void copy_or_zero(float* shared, const float* source, bool is_valid) {
  if (!is_valid) return store(shared, Float4{});
#if __CUDA_ARCH__ >= 800
  const unsigned address = __cvta_generic_to_shared(shared);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(source) : "memory");
#else
  store(shared, load<4>(source));
#endif
}

FASTVAR_INLINE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// One thread's part of a tile. Pixels outside the image are zero, and the equations preserve that.
struct Patch {
  static constexpr int kSharedVectorCount = 3 * kPatchRows + 2;
  enum { u, v, ux, uy, vx, vy };
  Float4 state[kPatchRows][kStatePlaneCount];
  int remaining_columns, remaining_rows;  // from the patch's origin to the image's right and bottom edges
  unsigned owned_row_mask;                // a bit for each row outside the halo

  // Vectors 0 and 1 are exchanged with the thread below: duals down, then flow up. Each thread writes only after its
  // own read. The other vectors hold the residual, to save registers.
  __device__ static float* get_shared(int index, int thread_offset = 0) {
    return get_dynamic_shared<float>() + 4 * (index * kThreadCount + int(threadIdx.x) + thread_offset);
  }

  template <bool kMeasureChange> __device__ __forceinline__ float update_patch_flow() {
    store(get_shared(0), state[kPatchRows - 1][uy]), store(get_shared(1), state[kPatchRows - 1][vy]);
    __syncthreads();
    Float4 upper_u{}, upper_v{};
    if (threadIdx.x >= kThreadsX)
      upper_u = load<4>(get_shared(0, -kThreadsX)), upper_v = load<4>(get_shared(1, -kThreadsX));
    float change = 0;
#pragma unroll
    for (int r = 0; r < kPatchRows; ++r) {
      Float4* row = state[r];
      float left_u = __shfl_up_sync(~0u, row[ux][3], 1), left_v = __shfl_up_sync(~0u, row[vx][3], 1);
      if (threadIdx.x % kThreadsX == 0) left_u = left_v = 0;
      const Float4 gx = load<4>(get_shared(2 + 3 * r)), gy = load<4>(get_shared(3 + 3 * r));
      const Float4 c = load<4>(get_shared(4 + 3 * r));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Residual<float> residual{gx[i], gy[i], c[i]};
        const float old_u = row[u][i], old_v = row[v][i];
        update_flow(residual, approximate_reciprocal(compute_squared_gradient(residual)),
                    (row[ux][i] - left_u) + (row[uy][i] - upper_u[i]),
                    (row[vx][i] - left_v) + (row[vy][i] - upper_v[i]), row[u][i], row[v][i]);
        left_u = row[ux][i], left_v = row[vx][i];
        const float du = row[u][i] - old_u, dv = row[v][i] - old_v;
        if (kMeasureChange && owned_row_mask >> r & 1) change += du * du + dv * dv;
      }
      upper_u = row[uy], upper_v = row[vy];
    }
    return change;
  }

  __device__ __forceinline__ void update_patch_duals() {
    if (threadIdx.x >= kThreadsX)
      store(get_shared(0, -kThreadsX), state[0][u]), store(get_shared(1, -kThreadsX), state[0][v]);
    __syncthreads();
#pragma unroll
    for (int r = 0; r < kPatchRows; ++r) {
      Float4* row = state[r];
      const Float4 lower_u = r + 1 < kPatchRows ? state[(r + 1) % kPatchRows][u] : load<4>(get_shared(0));
      const Float4 lower_v = r + 1 < kPatchRows ? state[(r + 1) % kPatchRows][v] : load<4>(get_shared(1));
      const float next_u = __shfl_down_sync(~0u, row[u][0], 1), next_v = __shfl_down_sync(~0u, row[v][0], 1);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Dual<float> difference{(i < 3 ? row[u][(i + 1) % 4] : next_u) - row[u][i], lower_u[i] - row[u][i],
                               (i < 3 ? row[v][(i + 1) % 4] : next_v) - row[v][i], lower_v[i] - row[v][i]};
        if (i + 1 >= remaining_columns) difference.ux = difference.vx = 0;
        if (r + 1 >= remaining_rows) difference.uy = difference.vy = 0;
        Dual<float> p{row[ux][i], row[uy][i], row[vx][i], row[vy][i]};
        update_dual(p, difference);
        row[ux][i] = p.ux, row[uy][i] = p.uy, row[vx][i] = p.vx, row[vy][i] = p.vy;
      }
    }
  }
};

// Returns whether `index`, relative to a tile at `start`, lies inside the image and outside the tile's halo.
FASTVAR_INLINE bool is_owned(int index, int start, int tile_size, int halo, int length) {
  return (start == 0 || index >= halo) &&
         (start + tile_size >= length ? start + index < length : index < tile_size - halo);
}

// Returns this thread's partial sum of the squared change in the last iteration.
FASTVAR_INLINE float run_iterations(const Job& job, const Task& task, LevelSize size) {
  const int fused_count = task.state.fused_count, halo = round_up_to_4(fused_count), pitch = round_up_to_4(size.width);
  const int tiles_x = count_axis_tiles(size.width, kTileWidth, halo);
  const int left = task.tile % tiles_x * (kTileWidth - 2 * halo);
  const int top = task.tile / tiles_x * (kTileHeight - 2 * fused_count);
  const int x = threadIdx.x % kThreadsX * 4, y = threadIdx.x / kThreadsX * kPatchRows;
  const int origin = (top + y) * pitch + left + x;

  Patch patch;
  patch.remaining_columns = size.width - left - x, patch.remaining_rows = size.height - top - y;
  patch.owned_row_mask = 0;
  const float* source = job.get_plane(task.slot, kStatePlaneCount * task.state.buffer_index) + origin;
  const float* residual = job.get_plane(task.slot, kResidualPlane) + origin;
#pragma unroll
  for (int r = 0; r < kPatchRows; ++r) {
    const bool is_valid = patch.remaining_columns > 0 && r < patch.remaining_rows;
#pragma unroll
    for (int k = 0; k < 3; ++k)
      copy_or_zero(patch.get_shared(2 + 3 * r + k), residual + k * job.plane_size + r * pitch, is_valid);
#pragma unroll
    for (int k = 0; k < kStatePlaneCount; ++k)
      patch.state[r][k] = is_valid ? load<4>(source + k * job.plane_size + r * pitch) : Float4{};
    if (is_owned(x, left, kTileWidth, halo, size.width) && is_owned(y + r, top, kTileHeight, fused_count, size.height))
      patch.owned_row_mask |= 1 << r;
  }
  wait_for_copies();

  for (int i = 1; i < fused_count; ++i) patch.update_patch_flow<false>(), patch.update_patch_duals();
  const float change = patch.update_patch_flow<true>();
  patch.update_patch_duals();

  float* destination = job.get_plane(task.slot, kStatePlaneCount * !task.state.buffer_index) + origin;
#pragma unroll
  for (int r = 0; r < kPatchRows; ++r)
#pragma unroll
    for (int k = 0; k < kStatePlaneCount; ++k)
      if (patch.owned_row_mask >> r & 1) store(destination + k * job.plane_size + r * pitch, patch.state[r][k]);
  return change;
}

// Called by a whole warp. Stores lane 0's `next` as the slot's state, and enqueues its tiles.
FASTVAR_INLINE void begin_step(const Job& job, int slot, SolverState next) {
  next.tile_count =
      count_tiles(job.plan.sizes[next.level], next.step == Step::iterate ? next.fused_count : kMaxFusedIterations);
  if (threadIdx.x % 32 == 0) job.states[slot] = next, atomicExch(&job.done_counts[slot], 0);
  job.queue.push(slot, next.tile_count);
}

// Called by the block's first warp, after the block has written its tile.
FASTVAR_INLINE void finish_tile(const Job& job, const Task& task, float change) {
  const int lane = threadIdx.x;
  float* changes = job.changes + int64_t{task.slot} * job.max_tile_count;
  int done_count = 0;
  if (lane == 0) {
    changes[task.tile] = change;
    __threadfence();
    done_count = atomicAdd(&job.done_counts[task.slot], 1) + 1;
  }
  if (__shfl_sync(~0u, done_count, 0) < task.state.tile_count) return;
  __syncwarp();
  __threadfence();

  if (task.state.step == Step::output) {
    const int pair = __shfl_sync(~0u, lane ? 0 : atomicAdd(&job.queue.counters->next_pair, 1), 0);
    if (pair < job.pair_count) begin_step(job, task.slot, make_initial_state(pair));
    if (lane == 0) atomicAdd(&job.queue.counters->pending_count, -1);
    return;
  }
  float total = 0;  // summed in a fixed order, so it does not depend on block scheduling
  if (task.state.step == Step::iterate && task.state.iterations_to_test == task.state.fused_count) {
    for (int tile = lane; tile < task.state.tile_count; tile += 32) total += changes[tile];
    total = warp_reduce_sum(total);
  }
  begin_step(job, task.slot, get_next_state(task.state, total, job.plan, kMaxFusedIterations));
}

__global__ void tvl1_init_kernel(const __grid_constant__ Job job) {
  for (unsigned index = threadIdx.x; index < job.queue.capacity; index += blockDim.x) job.queue.ring[index] = 0;
  if (threadIdx.x == 0) *job.queue.counters = {0, 0, job.slot_count, job.pair_count};
  __syncthreads();
  for (int slot = threadIdx.x / 32; slot < job.slot_count; slot += blockDim.x / 32)
    begin_step(job, slot, make_initial_state(slot));
}

__global__ void __launch_bounds__(kThreadCount, kBlocksPerMultiprocessor)
    tvl1_solve_kernel(const __grid_constant__ Job job) {
  __shared__ Task task;
  __shared__ float warp_changes[kThreadCount / 32];
  int pending_count = job.pair_count;
  while (true) {
    if (threadIdx.x == 0) {
      // Blocks that exceed the pending pairs' tile count exit, which frees the GPU for other CUDA streams.
      const int entry = blockIdx.x < int64_t{pending_count} * job.max_tile_count ? job.queue.pop() : -1;
      task.slot = entry >> kTileBits, task.tile = entry & ((1 << kTileBits) - 1);
      if (entry >= 0) task.state = job.states[task.slot];
    }
    __syncthreads();
    if (task.slot < 0) return;
    const LevelSize size = job.plan.sizes[task.state.level];
    float change = 0;
    switch (task.state.step) {
      case Step::downsample: downsample_level(job, task, size); break;
      case Step::initialize: initialize_level(job, task, size); break;
      case Step::warp: warp_level(job, task, size); break;
      case Step::iterate: change = warp_reduce_sum(run_iterations(job, task, size)); break;
      case Step::output: write_output(job, task, size); break;
    }
    if (threadIdx.x % 32 == 0) warp_changes[threadIdx.x / 32] = change;
    if (threadIdx.x == 0) pending_count = job.queue.load_pending_count();
    __syncthreads();
    if (threadIdx.x >= 32) continue;
    finish_tile(job, task, warp_reduce_sum(threadIdx.x < kThreadCount / 32 ? warp_changes[threadIdx.x] : 0.f));
    __syncwarp();
  }
}

#ifndef __CUDACC_RTC__

// Points the arrays of `job` into `scratch`, and returns their total size in bytes.
int64_t partition_scratch(Job& job, int pair_count, void* scratch) {
  const Plan& plan = job.plan;
  for (int index = 0; index < plan.level_count; ++index)
    job.level_offsets[index + 1] =
        job.level_offsets[index] + round_up_to_4(plan.sizes[index].width) * plan.sizes[index].height;
  job.plane_size = ceil_div(job.level_offsets[1], 32) * 32;
  job.slot_size = kPyramidPlane * job.plane_size + ceil_div(2 * job.level_offsets[plan.level_count], 32) * 32;
  job.max_tile_count = count_tiles(plan.sizes[0], kMaxFusedIterations);
  job.pair_count = pair_count;
  job.slot_count =
      std::min<int64_t>(pair_count, std::clamp<int64_t>(kMaxScratchBytes / (4 * job.slot_size), 1, kMaxSlots));
  for (job.queue.capacity = 1024; job.queue.capacity < unsigned(job.slot_count * job.max_tile_count);)
    job.queue.capacity *= 2;

  int64_t byte_count = 0;
  auto allocate = [&](auto*& array, int64_t count) {
    array =
        reinterpret_cast<std::remove_reference_t<decltype(array)>>(reinterpret_cast<uintptr_t>(scratch) + byte_count);
    byte_count += ceil_div(count * sizeof *array, 128) * 128;
  };
  allocate(job.queue.counters, 1), allocate(job.queue.ring, job.queue.capacity), allocate(job.states, job.slot_count);
  allocate(job.done_counts, job.slot_count);
  allocate(job.changes, job.slot_count * job.max_tile_count), allocate(job.planes, job.slot_count * job.slot_size);
  return byte_count;
}

int64_t tvl1_scratch_bytes(Tensor first, int64_t scale_count) {
  Job job{make_plan(first, scale_count, 0, 0, 0)};
  return partition_scratch(job, first.size[0], nullptr);
}

// first, second: contiguous uint8 [P,H,W]. flow: contiguous [P,2,H,W].
void tvl1_solve(Tensor first, Tensor second, Tensor flow, Tensor scratch, int64_t scale_count, int64_t warp_count,
                int64_t max_iterations, double epsilon) {
  Job job{make_plan(first, scale_count, warp_count, max_iterations, epsilon),
          {first.as<uint8_t>(), second.as<uint8_t>()},
          flow.as<float>()};
  partition_scratch(job, first.size[0], scratch.data);
  const int block_count =
      std::min(get_multiprocessor_count() * kBlocksPerMultiprocessor, job.slot_count * job.max_tile_count);
  launch<tvl1_init_kernel>(1, 256, 0, job);
  launch<tvl1_solve_kernel>(block_count, kThreadCount, Patch::kSharedVectorCount * kThreadCount * sizeof(Float4), job);
}

FASTVAR_KERNEL(tvl1_scratch_bytes);
FASTVAR_KERNEL(tvl1_solve);

#endif

}  // namespace

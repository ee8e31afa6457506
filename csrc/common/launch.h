// Host compilation of a .cu file. The C++ compiler type-checks the device code and emits none of it.
// `launch<kernel>` records the name of the instantiation, which NVRTC compiles at the first launch.
#pragma once

#include "common/cuda_types.h"
#include "common/driver.h"
#include "common/kernel.h"
#include "common/parameter_layout.h"

// Declared only. Device code that needs another intrinsic adds it here and to tests/cuda/emulation.h.
#define __shared__ static
extern const dim3 threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
void __syncwarp(unsigned mask = ~0u);
void __threadfence();
template <class T> T __shfl_sync(unsigned mask, T value, int source_lane, int width = 32);
template <class T> T __shfl_xor_sync(unsigned mask, T value, int lane_mask, int width = 32);
template <class T> T __shfl_down_sync(unsigned mask, T value, int delta, int width = 32);
template <class T> T __shfl_up_sync(unsigned mask, T value, int delta, int width = 32);
template <class T, class U> T atomicAdd(T* address, U value);
template <class T> T atomicExch(T* address, T value);
template <class T> T atomicCAS(T* address, T expected, T value);
template <class T> T __ldg(const T* address);
template <class T> T __ldcg(const T* address);
float __fdividef(float dividend, float divisor);

namespace fastvar {

template <class T> T* get_dynamic_shared();
template <class T> T load_volatile(const T* address);

template <auto kernel> struct KernelTag {};

template <auto kernel, class Signature = decltype(kernel)> struct Launcher;
template <auto kernel, class... Parameters> struct Launcher<kernel, void (*)(Parameters...)> {
  static_assert((std::is_trivially_copyable_v<Parameters> && ...), "kernel parameters are copied as bytes");

  static inline DeviceKernel device_kernel{FASTVAR_QUOTE(FASTVAR_SOURCE), typeid(KernelTag<kernel>),
                                           hash_parameter_layout(decltype(kernel){})};

  static void run(const LaunchShape& shape, Parameters... parameters) {
    void* addresses[] = {&parameters...};
    launch_kernel(device_kernel, shape, addresses);
  }
};

// Launches `kernel` on the stream of the launch context, with `arguments` converted to its parameter types.
template <auto kernel, class... Arguments>
static void launch(dim3 grid, dim3 block, size_t shared_bytes, const Arguments&... arguments) {
  if (!grid.x || !grid.y || !grid.z) return;
  Launcher<kernel>::run({{grid.x, grid.y, grid.z}, {block.x, block.y, block.z}, unsigned(shared_bytes)}, arguments...);
}

}  // namespace fastvar

// The CUDA driver API, opened at first use so that the extension loads on a machine without a driver.
#pragma once

#include <atomic>
#include <string>
#include <typeinfo>

#include "common/standard.h"

namespace fastvar {

constexpr int kMaxDeviceCount = 64;

// The device and stream of the calling thread's launches. The binding sets it before each call.
struct LaunchContext { int device; void* stream; };
LaunchContext& get_launch_context();

struct CudaError : std::runtime_error {
  CudaError(const std::string& message, bool out_of_memory = false)
      : std::runtime_error(message), out_of_memory(out_of_memory) {}
  bool out_of_memory;
};

// One instantiation of a __global__ function. The constructor inserts it into the linked list at `list_head`.
struct DeviceKernel {
  DeviceKernel(const char* source, const std::type_info& tag, uint64_t layout)
      : source(source), tag(tag), layout(layout), next(std::exchange(list_head, this)) {}

  // Returns the demangled name of `tag`, which contains the kernel's name and template arguments.
  std::string get_tag_name() const;

  static inline DeviceKernel* list_head = nullptr;
  const char* source;  // relative to csrc
  const std::type_info& tag;
  uint64_t layout;  // see hash_parameter_layout
  DeviceKernel* next;
  std::atomic<void*> functions[kMaxDeviceCount] = {};  // a CUfunction for each device that has loaded it
  std::atomic<bool> has_large_shared_limit[kMaxDeviceCount] = {};
};

// A cubin or PTX, and the mangled name of the kernel in it.
struct KernelImage { std::string code, symbol; };

// Called at a kernel's first launch on a device, with no lock held. `architecture` is 90 for sm_90.
inline KernelImage (*compile_kernel)(const DeviceKernel& kernel, int architecture) = nullptr;

struct LaunchShape { unsigned grid[3], block[3], shared_bytes; };

// These three use the device of the launch context.
void launch_kernel(DeviceKernel& kernel, const LaunchShape& shape, void** parameters);
int get_multiprocessor_count();
int get_max_shared_bytes();  // for one block

}  // namespace fastvar

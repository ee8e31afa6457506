// Loads and launches kernels in the primary context of a device, which is the context that torch uses.
#include "common/driver.h"

#include <cxxabi.h>
#include <dlfcn.h>

#include <cstdlib>
#include <memory>
#include <mutex>

namespace fastvar {
namespace {

// Values of the enumerations in cuda.h.
constexpr int kErrorOutOfMemory = 2;
constexpr int kDeviceMultiprocessorCount = 16, kDeviceMajor = 75, kDeviceMinor = 76, kDeviceMaxSharedOptIn = 97;
constexpr int kFunctionStaticSharedBytes = 1, kFunctionMaxDynamicSharedBytes = 8;
constexpr int kCaptureModeRelaxed = 2;

// A block may use 48 KB without opting in, static shared memory included.
constexpr unsigned kDefaultDynamicSharedBytes = 32 * 1024;

void* find_driver_symbol(const char* name) {
  static void* const library = [] {
    if (void* handle = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL)) return handle;
    throw CudaError(std::string("the NVIDIA driver did not load: ") + dlerror());
  }();
  if (void* symbol = dlsym(library, name)) return symbol;
  throw CudaError(std::string("the NVIDIA driver does not export ") + name + "; update the driver");
}

// A function of the driver. Calling it throws CudaError on failure, and `unchecked` returns the CUresult.
template <class... Parameters> struct DriverFunction {
  DriverFunction(const char* name)
      : name(name), unchecked(reinterpret_cast<int (*)(Parameters...)>(find_driver_symbol(name))) {}

  void operator()(Parameters... parameters) const {
    const int status = unchecked(parameters...);
    if (!status) return;
    const char* description = nullptr;
    reinterpret_cast<int (*)(int, const char**)>(find_driver_symbol("cuGetErrorString"))(status, &description);
    throw CudaError(std::string(name) + " failed with CUDA error " + std::to_string(status) + ": " +
                        (description ? description : "unknown error"),
                    status == kErrorOutOfMemory);
  }

  const char* name;
  int (*unchecked)(Parameters...);
};

struct Driver {
  DriverFunction<unsigned> initialize{"cuInit"};
  DriverFunction<int*, int> get_device{"cuDeviceGet"};
  DriverFunction<int*, int, int> get_device_attribute{"cuDeviceGetAttribute"};
  DriverFunction<void**, int> retain_primary_context{"cuDevicePrimaryCtxRetain"};
  DriverFunction<void**> get_context{"cuCtxGetCurrent"};
  DriverFunction<void*> push_context{"cuCtxPushCurrent_v2"};
  DriverFunction<void**> pop_context{"cuCtxPopCurrent_v2"};
  DriverFunction<int*> exchange_capture_mode{"cuThreadExchangeStreamCaptureMode"};
  DriverFunction<void**, const void*> load_module{"cuModuleLoadData"};
  DriverFunction<void**, void*, const char*> get_function{"cuModuleGetFunction"};
  DriverFunction<int*, int, void*> get_function_attribute{"cuFuncGetAttribute"};
  DriverFunction<void*, int, int> set_function_attribute{"cuFuncSetAttribute"};
  DriverFunction<void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void**>
      launch{"cuLaunchKernel"};
};

const Driver& get_driver() {
  static const Driver driver;
  return driver;
}

struct Device {
  std::atomic<void*> context = nullptr;  // stored last, so the other members are valid once it is set
  int architecture = 0, multiprocessor_count = 0, max_shared_bytes = 0;
};

const Device& open_device(int index) {
  static Device devices[kMaxDeviceCount];
  static std::mutex mutex;
  if (index < 0 || index >= kMaxDeviceCount) throw CudaError("invalid CUDA device index " + std::to_string(index));
  Device& device = devices[index];
  if (device.context) return device;

  const std::lock_guard<std::mutex> lock(mutex);
  if (device.context) return device;
  const Driver& driver = get_driver();
  int handle, major, minor;
  void* context;
  driver.initialize(0);
  driver.get_device(&handle, index);
  driver.get_device_attribute(&major, kDeviceMajor, handle);
  driver.get_device_attribute(&minor, kDeviceMinor, handle);
  driver.get_device_attribute(&device.multiprocessor_count, kDeviceMultiprocessorCount, handle);
  driver.get_device_attribute(&device.max_shared_bytes, kDeviceMaxSharedOptIn, handle);
  driver.retain_primary_context(&context, handle);
  device.architecture = 10 * major + minor;
  device.context = context;
  return device;
}

// Makes a context current. A new thread has none, and a thread that uses several GPUs may have another.
class ContextGuard {
 public:
  explicit ContextGuard(void* context) {
    void* current;
    get_driver().get_context(&current);
    if ((pushed_ = current != context)) get_driver().push_context(context);
  }
  ~ContextGuard() {
    void* popped;
    if (pushed_) get_driver().pop_context.unchecked(&popped);
  }

 private:
  bool pushed_;
};

// Lets this thread load a module while a CUDA graph is being captured.
class RelaxedCaptureGuard {
 public:
  RelaxedCaptureGuard() { get_driver().exchange_capture_mode(&mode_); }
  ~RelaxedCaptureGuard() { get_driver().exchange_capture_mode.unchecked(&mode_); }

 private:
  int mode_ = kCaptureModeRelaxed;
};

// Modules are never unloaded: captured graphs refer to them.
void* load_function(DeviceKernel& kernel, int device_index, int architecture) {
  const KernelImage image = compile_kernel(kernel, architecture);  // takes the GIL, so it precedes the lock
  static std::mutex mutex;
  const std::lock_guard<std::mutex> lock(mutex);
  if (void* function = kernel.functions[device_index]) return function;
  const RelaxedCaptureGuard relaxed;
  void *module, *function;
  get_driver().load_module(&module, image.code.c_str());
  get_driver().get_function(&function, module, image.symbol.c_str());
  return kernel.functions[device_index] = function;
}

}  // namespace

LaunchContext& get_launch_context() {
  static thread_local LaunchContext context{};
  return context;
}

std::string DeviceKernel::get_tag_name() const {
  const std::unique_ptr<char, void (*)(void*)> name(abi::__cxa_demangle(tag.name(), nullptr, nullptr, nullptr),
                                                    std::free);
  if (!name) throw CudaError(std::string("cannot demangle the kernel name ") + tag.name());
  return name.get();
}

int get_multiprocessor_count() { return open_device(get_launch_context().device).multiprocessor_count; }

int get_max_shared_bytes() { return open_device(get_launch_context().device).max_shared_bytes; }

void launch_kernel(DeviceKernel& kernel, const LaunchShape& shape, void** parameters) {
  const auto [index, stream] = get_launch_context();
  const Device& device = open_device(index);
  const Driver& driver = get_driver();
  const ContextGuard guard(device.context);
  void* function = kernel.functions[index];
  if (!function) function = load_function(kernel, index, device.architecture);
  if (shape.shared_bytes > kDefaultDynamicSharedBytes && !kernel.has_large_shared_limit[index]) {
    int static_bytes;
    driver.get_function_attribute(&static_bytes, kFunctionStaticSharedBytes, function);
    driver.set_function_attribute(function, kFunctionMaxDynamicSharedBytes, device.max_shared_bytes - static_bytes);
    kernel.has_large_shared_limit[index] = true;
  }
  driver.launch(function, shape.grid[0], shape.grid[1], shape.grid[2], shape.block[0], shape.block[1], shape.block[2],
                shape.shared_bytes, stream, parameters, nullptr);
}

}  // namespace fastvar

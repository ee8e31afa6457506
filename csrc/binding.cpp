// The only file that knows Python: it finds a kernel by name and target, and converts the arguments.
#include <pybind11/pybind11.h>
#include <sys/mman.h>

#include <cstdlib>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "common/kernel.h"

namespace py = pybind11;
using namespace fastvar;

extern "C" Kernel __start_fastvar_kernels[] __attribute__((weak)), __stop_fastvar_kernels[] __attribute__((weak));

Placement& fastvar::placement() {
  static thread_local Placement current{};
  return current;
}

static thread_local std::unique_ptr<void, void (*)(void*)> work_memory(nullptr, std::free);
static thread_local int64_t work_bytes = 0;

static int64_t free_work_space() {
  work_memory.reset();
  return std::exchange(work_bytes, 0);
}

void* fastvar::work_space(int64_t bytes) {
  constexpr int64_t kHugePage = 2 << 20;
  if (bytes = ceil_div(bytes, kHugePage) * kHugePage; bytes > work_bytes) {
    free_work_space();
    work_memory.reset(std::aligned_alloc(kHugePage, bytes));
    if (!work_memory) throw std::bad_alloc();
    madvise(work_memory.get(), work_bytes = bytes, MADV_HUGEPAGE);
  }
  return work_memory.get();
}

namespace {

const Kernel& find_kernel(const std::string& name, const std::string& target) {
  for (const Kernel* kernel = __start_fastvar_kernels; kernel != __stop_fastvar_kernels; ++kernel)
    if (name == kernel->name && target == kernel->target) return *kernel;
  throw std::invalid_argument("no kernel " + name + " for " + target + "; rebuild with `pip install -e .`");
}

int checked_dims(size_t dims) {
  if (dims > Tensor::kMaxDims) throw std::invalid_argument("a tensor has too many dimensions");
  return static_cast<int>(dims);
}

Tensor view_of_tensor(py::handle source) {
  static const auto* dtypes = [] {
    py::object torch = py::module_::import("torch");
    return new std::map<PyObject*, DType>{{torch.attr("float32").ptr(), DType::float32},
                                          {torch.attr("bfloat16").ptr(), DType::bfloat16},
                                          {torch.attr("float16").ptr(), DType::float16}};
  }();
  py::tuple sizes = source.attr("shape"), strides = source.attr("stride")();
  auto known = dtypes->find(source.attr("dtype").ptr());
  Tensor view{PyLong_AsVoidPtr(source.attr("data_ptr")().ptr()), known == dtypes->end() ? DType::other : known->second,
              checked_dims(sizes.size()), {}, {}};
  for (int axis = 0; axis < view.dims; ++axis) {
    view.size[axis] = sizes[axis].cast<int64_t>();
    view.stride[axis] = strides[axis].cast<int64_t>();
  }
  return view;
}

Tensor view_of_buffer(const py::buffer_info& buffer) {
  Tensor view{buffer.ptr, buffer.format == "f" ? DType::float32 : DType::other, checked_dims(buffer.ndim), {}, {}};
  for (int axis = 0; axis < view.dims; ++axis) {
    view.size[axis] = buffer.shape[axis];
    view.stride[axis] = buffer.strides[axis] / buffer.itemsize;
  }
  return view;
}

Tensor view_of(py::handle source) {
  if (source.is_none()) return Tensor{nullptr, DType::other, 0, {}, {}};
  if (PyObject_CheckBuffer(source.ptr())) return view_of_buffer(py::reinterpret_borrow<py::buffer>(source).request());
  return view_of_tensor(source);
}

Tensors views_of(py::handle source, std::vector<Tensor>& views) {
  for (py::handle item : source) views.push_back(view_of(item));
  return {views.data(), static_cast<int>(views.size())};
}

int64_t call(const std::string& name, const std::string& target, int device, uintptr_t stream, py::tuple given) {
  const Kernel& kernel = find_kernel(name, target);
  const std::string signature = kernel.signature;
  if (given.size() != signature.size())
    throw std::invalid_argument(name + " takes " + std::to_string(signature.size()) + " arguments");
  std::vector<Argument> arguments(given.size());
  std::vector<std::vector<Tensor>> lists(given.size());
  for (size_t i = 0; i < given.size(); ++i) {
    if (signature[i] == 't') arguments[i].tensor = view_of(given[i]);
    else if (signature[i] == 'l') arguments[i].list = views_of(given[i], lists[i]);
    else if (signature[i] == 'i') arguments[i].integer = given[i].cast<int64_t>();
    else arguments[i].real = given[i].cast<double>();
  }
  placement() = {device, reinterpret_cast<void*>(stream)};
  py::gil_scoped_release unlocked;
  return kernel.call(arguments.data());
}

// The CPU targets that this processor can run, plainest first.
py::list cpu_targets() {
  py::list targets;
  targets.append("portable");
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
  if (!(HAS("avx2") && HAS("fma") && HAS("f16c"))) return targets;
  targets.append("avx2");
  if (!(HAS("avx512f") && HAS("avx512bw") && HAS("avx512vl") && HAS("avx512dq"))) return targets;
  targets.append("avx512");
  if (HAS("avx512bf16")) targets.append("avx512bf16");
#endif
  return targets;
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.def("call", &call);
  module.def("cpu_targets", &cpu_targets);
  module.def("free_work_space", &free_work_space, "Frees the calling thread's work space, and gives its bytes.");
}

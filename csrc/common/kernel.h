// Registers a C++ function as a kernel that Python can call, without libtorch.
//
//   namespace { void scale(Tensor x, double factor, Tensor out) { ... } }
//   FASTVAR_KERNEL(scale);
//
// Parameters are Tensor, TensorList, int64_t, bool or double; the result is void or int64_t.
#pragma once

#include "common/standard.h"

#ifdef __CUDACC__
#define FASTVAR_INLINE static __device__ __forceinline__
#define FASTVAR_METHOD __host__ __device__ __forceinline__
#define FASTVAR_UNROLL _Pragma("unroll")
#else
#define FASTVAR_INLINE static inline __attribute__((always_inline))
#define FASTVAR_METHOD inline __attribute__((always_inline))
#define FASTVAR_UNROLL _Pragma("GCC unroll 16")
#endif

namespace fastvar {

struct bf16 { uint16_t bits; };
struct fp16 { uint16_t bits; };

enum class DType { float32, bfloat16, float16, other };

// A view of a torch tensor or a Python buffer. Strides are in elements. For None, `data` is null.
struct Tensor {
  static constexpr int kMaxDims = 6;
  void* data;
  DType dtype;
  int ndim;
  int64_t size[kMaxDims];
  int64_t stride[kMaxDims];

  template <class T> FASTVAR_METHOD T* as() const { return static_cast<T*>(data); }
};

// A Python list of tensors.
struct TensorList {
  const Tensor* data;
  int count;
};

static constexpr FASTVAR_METHOD int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

#ifndef __CUDACC_RTC__

// Calls `body(T{})` with the element type of a floating-point tensor.
template <class Body> static void dispatch_float_type(const Tensor& tensor, Body body) {
  switch (tensor.dtype) {
    case DType::float32: return body(float{});
    case DType::bfloat16: return body(bf16{});
    case DType::float16: return body(fp16{});
    default: throw std::invalid_argument("unsupported dtype: expected float32, bfloat16 or float16");
  }
}

// Returns a thread-local buffer of at least `bytes`. It is reused between calls, to avoid page faults.
void* get_workspace(int64_t bytes);

union Argument { Tensor tensor; TensorList list; int64_t integer; double real; };

struct alignas(32) Kernel {
  const char* name;
  const char* target;
  const char* signature;  // a type code per parameter: t(ensor), l(ist), i(nteger) or r(eal)
  int64_t (*call)(const Argument*);
};

template <auto function> struct KernelEntry;
template <class Result, class... Parameters, Result (*function)(Parameters...)> struct KernelEntry<function> {
  template <class T> static constexpr char kTypeCode =
      std::is_same_v<T, Tensor> ? 't' : std::is_same_v<T, TensorList> ? 'l' : std::is_integral_v<T> ? 'i' : 'r';
  static constexpr char signature[] = {kTypeCode<Parameters>..., '\0'};

  template <class T> static T get_argument(const Argument& argument) {
    if constexpr (std::is_same_v<T, Tensor>) return argument.tensor;
    else if constexpr (std::is_same_v<T, TensorList>) return argument.list;
    else if constexpr (std::is_integral_v<T>) return static_cast<T>(argument.integer);
    else return static_cast<T>(argument.real);
  }
  template <size_t... I>
  static int64_t invoke_function([[maybe_unused]] const Argument* arguments, std::index_sequence<I...>) {
    if constexpr (std::is_void_v<Result>) return function(get_argument<Parameters>(arguments[I])...), 0;
    else return function(get_argument<Parameters>(arguments[I])...);
  }
  static int64_t call(const Argument* arguments) {
    return invoke_function(arguments, std::index_sequence_for<Parameters...>{});
  }
};

#endif

}  // namespace fastvar

// Entries are constants in a linker section: a static constructor could run AVX-512 code on a CPU without it.
#define FASTVAR_QUOTE_(text) #text
#define FASTVAR_QUOTE(text) FASTVAR_QUOTE_(text)
#define FASTVAR_KERNEL(function)                                                                        \
  __attribute__((used, unused, section("fastvar_kernels"))) static fastvar::Kernel function##_entry = { \
      #function, FASTVAR_QUOTE(FASTVAR_TARGET), fastvar::KernelEntry<function>::signature,              \
      fastvar::KernelEntry<function>::call}

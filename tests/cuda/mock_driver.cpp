// A libcuda.so.1 that validates each call as the driver does, and prints each load and launch as a line of JSON.
// It is compiled against cuda.h, which checks its signatures and gives the values of the enumerations.
//
// Device 0 is an H100 and device 1 a T4. MOCK_LOAD_STATUS is the CUresult of loading a module.
#include <cuda.h>
#include <elf.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

struct CUctx_st { int major, minor, multiprocessor_count, max_shared_bytes, static_shared_bytes; };
struct CUmod_st { CUcontext context; std::vector<char> image; };
struct CUfunc_st { CUcontext context; const char* name; int max_dynamic_shared_bytes; };

namespace {

CUctx_st contexts[] = {{9, 0, 132, 227 * 1024, 16}, {7, 5, 40, 64 * 1024, 0}};
bool initialized = false;
thread_local std::vector<CUcontext> context_stack;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUcontext get_current_context() { return context_stack.empty() ? nullptr : context_stack.back(); }

const char* find_function_name(const char* image, const char* name) {
  const auto* header = reinterpret_cast<const Elf64_Ehdr*>(image);
  const auto* sections = reinterpret_cast<const Elf64_Shdr*>(image + header->e_shoff);
  for (const auto* section = sections; section < sections + header->e_shnum; ++section) {
    if (section->sh_type != SHT_SYMTAB) continue;
    const auto* symbols = reinterpret_cast<const Elf64_Sym*>(image + section->sh_offset);
    for (const auto* symbol = symbols; symbol < symbols + section->sh_size / sizeof *symbol; ++symbol) {
      const char* symbol_name = image + sections[section->sh_link].sh_offset + symbol->st_name;
      if (ELF64_ST_TYPE(symbol->st_info) == STT_FUNC && !strcmp(symbol_name, name)) return symbol_name;
    }
  }
  return nullptr;
}

}  // namespace

extern "C" int mock_get_context_depth() { return context_stack.size(); }

CUresult cuInit(unsigned) { return initialized = true, CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult, const char** text) { return *text = "mock failure", CUDA_SUCCESS; }

CUresult cuDeviceGet(CUdevice* device, int index) {
  if (!initialized) return CUDA_ERROR_NOT_INITIALIZED;
  return index < 2 ? (*device = index, CUDA_SUCCESS) : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = contexts[device].major; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = contexts[device].minor; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = contexts[device].multiprocessor_count; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = contexts[device].max_shared_bytes; break;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return *context = contexts + device, CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) { return *context = get_current_context(), CUDA_SUCCESS; }

CUresult cuCtxPushCurrent(CUcontext context) { return context_stack.push_back(context), CUDA_SUCCESS; }

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (!(*context = get_current_context())) return CUDA_ERROR_INVALID_CONTEXT;
  return context_stack.pop_back(), CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return std::swap(*mode, capture_mode), CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (const char* status = getenv("MOCK_LOAD_STATUS")) return CUresult(atoi(status));
  if (!get_current_context()) return CUDA_ERROR_INVALID_CONTEXT;
  if (capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  const auto* header = static_cast<const Elf64_Ehdr*>(image);
  if (memcmp(header->e_ident, ELFMAG, SELFMAG)) return CUDA_ERROR_INVALID_IMAGE;
  const int architecture = header->e_flags >> (header->e_ident[EI_ABIVERSION] >= 8 ? 8 : 0) & 0xff;
  if (architecture != 10 * get_current_context()->major + get_current_context()->minor)
    return CUDA_ERROR_NO_BINARY_FOR_GPU;
  const char* bytes = static_cast<const char*>(image);
  *module =
      new CUmod_st{get_current_context(), {bytes, bytes + header->e_shoff + header->e_shnum * sizeof(Elf64_Shdr)}};
  printf("{\"event\": \"load\", \"architecture\": %d}\n", architecture);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  if (!(name = find_function_name(module->image.data(), name))) return CUDA_ERROR_NOT_FOUND;
  return *function = new CUfunc_st{module->context, name, 48 * 1024 - module->context->static_shared_bytes},
         CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  if (attribute != CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  return *value = function->context->static_shared_bytes, CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  if (value + function->context->static_shared_bytes > function->context->max_shared_bytes)
    return CUDA_ERROR_INVALID_VALUE;
  return function->max_dynamic_shared_bytes = value, CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void** parameters,
                        void** extra) {
  if (function->context != get_current_context()) return CUDA_ERROR_INVALID_HANDLE;
  if (extra || int(shared_bytes) > function->max_dynamic_shared_bytes) return CUDA_ERROR_INVALID_VALUE;
  if (capture_mode != CU_STREAM_CAPTURE_MODE_GLOBAL) return CUDA_ERROR_ILLEGAL_STATE;  // it was not restored
  printf(
      "{\"event\": \"launch\", \"name\": \"%s\", \"device\": %d, \"grid\": [%u, %u, %u], \"block\": [%u, %u, %u], "
      "\"shared_bytes\": %u, \"stream\": %lu, \"pointers\": [%lu, %lu, %lu]}\n",
      function->name, int(function->context - contexts), grid_x, grid_y, grid_z, block_x, block_y, block_z,
      shared_bytes, reinterpret_cast<unsigned long>(stream), *static_cast<unsigned long*>(parameters[0]),
      *static_cast<unsigned long*>(parameters[1]), *static_cast<unsigned long*>(parameters[2]));
  return CUDA_SUCCESS;
}

// The C++ compiler lays out a kernel's arguments and NVRTC its parameters. A static_assert compares the two.
#pragma once

#include "common/standard.h"

namespace fastvar {

// Returns a hash of the size and alignment of each parameter, in order.
template <class... Parameters> constexpr uint64_t hash_parameter_layout(void (*)(Parameters...)) {
  uint64_t hash = sizeof...(Parameters);
  ((hash = (hash * 1000003 + sizeof(Parameters)) * 1000003 + alignof(Parameters)), ...);
  return hash;
}

}  // namespace fastvar

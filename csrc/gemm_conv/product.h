// The GEMM microkernel. A 32-bit word holds one float, or two consecutive bfloat16 terms of a dot product.
#pragma once

#include "common/convolution.h"

namespace fastvar {
namespace {

constexpr int kTileRows = 6, kPanelVectors = kLaneCount == 16 ? 4 : 2, kPanelWidth = kPanelVectors * kLaneCount;
constexpr int kChunkSteps = 96;  // words of a dot product per chunk, so that its panel stays in L1

template <class T> constexpr int kValuesPerWord = 4 / sizeof(T);

// Packs `read(0)` and, for bfloat16, `read(1)` into words. The values must be exactly representable in T.
template <class T, class Read> FASTVAR_INLINE FloatVec pack_words(Read read) {
  if constexpr (kValuesPerWord<T> == 1) return read(0);
  else return (FloatVec)((WordVec)read(0) >> 16 | (WordVec)read(1));
}

template <class T> FASTVAR_INLINE void add_product(FloatVec& sums, WordVec a, FloatVec b) {
  if constexpr (kValuesPerWord<T> == 1) {
    sums += (FloatVec)a * b;
  } else {
#ifdef __AVX512BF16__
    FloatVec accumulator = sums;  // with an array element as its operand, the asm would spill the whole array
    asm("vdpbf16ps %2, %1, %0" : "+v"(accumulator) : "v"(a), "v"(b));
    sums = accumulator;
#else
    sums += (FloatVec)(a << 16) * (FloatVec)((WordVec)b << 16) +
            (FloatVec)(a & 0xffff0000) * (FloatVec)((WordVec)b & 0xffff0000);
#endif
  }
}

// sums += rows × panel. Word `step` of a row is at byte `offset + step * kStride`.
template <class T, int kStride, int kVectorCount>
FASTVAR_INLINE void multiply_tile(const T* const* rows, int64_t offset, const FloatVec* panel, int step_count,
                                  FloatVec (&sums)[kTileRows][kVectorCount]) {
  const char* starts[kTileRows];
  FASTVAR_UNROLL for (int row = 0; row < kTileRows; ++row) starts[row] = reinterpret_cast<const char*>(rows[row]);
  for (const int64_t end = offset + step_count * kStride; offset < end; offset += kStride, panel += kVectorCount) {
    FloatVec columns[kVectorCount];
    FASTVAR_UNROLL for (int i = 0; i < kVectorCount; ++i) columns[i] = panel[i];
    FASTVAR_UNROLL for (int row = 0; row < kTileRows; ++row) {
      uint32_t word;
      std::memcpy(&word, starts[row] + offset, sizeof word);
      FASTVAR_UNROLL for (int i = 0; i < kVectorCount; ++i) add_product<T>(sums[row][i], WordVec{} + word, columns[i]);
    }
  }
}

// Calls `body` with the vector count of a panel as a constant. It is below kPanelVectors only for the last panel.
template <int kMaxCount = kPanelVectors, class Body>
FASTVAR_INLINE void dispatch_vector_count(int64_t column_count, Body body) {
  if constexpr (kMaxCount > 1)
    if (column_count <= (kMaxCount - 1) * kLaneCount) return dispatch_vector_count<kMaxCount - 1>(column_count, body);
  body(std::integral_constant<int, kMaxCount>{});
}

// Prefetches `bytes` from `first` over `call_count` calls, so that the loads overlap the arithmetic.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const void* first, int64_t bytes, int64_t call_count)
      : next_(static_cast<const char*>(first)),
        lines_per_call_(std::min<int64_t>(ceil_div(bytes, 64 * call_count), 48)) {}

  FASTVAR_METHOD void prefetch_next() {
    for (int line = 0; line < lines_per_call_; ++line, next_ += 64) __builtin_prefetch(next_, 0, 2);
  }

 private:
  const char* next_ = nullptr;
  int lines_per_call_ = 0;
};

}  // namespace
}  // namespace fastvar

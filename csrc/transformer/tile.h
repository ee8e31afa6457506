// The register tile of the integer matrix products. An operand is a sequence of 32-bit words, each of which holds four
// 8-bit or two 16-bit integers of the reduction axis.
#pragma once

#include "common/simd.h"

namespace fastvar {
namespace {

typedef int16_t PairVec __attribute__((vector_size(4 * kLaneCount)));
typedef uint16_t UnsignedPairVec __attribute__((vector_size(4 * kLaneCount)));

constexpr int kTileRows = 6, kTileVectors = kLaneCount == 16 ? 4 : 2, kPanelWidth = kTileVectors * kLaneCount;

using Tile = IntVec[kTileRows][kTileVectors];

#if defined(__AVX512VNNI__)
constexpr bool kHasVnni = true;
#else
constexpr bool kHasVnni = false;
#endif

constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

FASTVAR_INLINE IntVec load_words(const int32_t* source) {
  IntVec words;
  std::memcpy(&words, source, sizeof words);
  return words;
}

FASTVAR_INLINE void store_words(int32_t* destination, IntVec words) { std::memcpy(destination, &words, sizeof words); }

FASTVAR_INLINE FloatVec to_floats(IntVec values) { return __builtin_convertvector(values, FloatVec); }

// Returns the dot products of the int16 pairs of `a` and `b`.
FASTVAR_INLINE IntVec multiply_pairs(IntVec a, IntVec b) {
#if defined(__AVX512F__)
  return (IntVec)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return (IntVec)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
  return ((IntVec)((WordVec)a << 16) >> 16) * ((IntVec)((WordVec)b << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
}

// With intrinsics, GCC copies or spills each accumulator of a tile at every step.
#if defined(__AVX512VNNI__)
#define FASTVAR_ACCUMULATE(vnni, multiply, add) asm volatile(vnni " %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b))
#elif defined(__AVX2__)
#define FASTVAR_ACCUMULATE(vnni, multiply, add) \
  IntVec products;                              \
  asm volatile(multiply " %3, %2, %1; " add " %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b))
#endif

// The products of int16 operands, accumulated in int32.
struct PairProduct {
  FASTVAR_INLINE void accumulate(IntVec& sums, IntVec a, IntVec b) {
#ifdef FASTVAR_ACCUMULATE
    FASTVAR_ACCUMULATE("vpdpwssd", "vpmaddwd", "vpaddd");
#else
    sums += multiply_pairs(a, b);
#endif
  }
};

// The products of uint8 `a` and int8 `b`. Without VNNI, a word of `sums` is two int16 accumulators that wrap around:
// one for bytes 0 and 1, and one for bytes 2 and 3. The sum of one such pair of products must fit in int16.
struct ByteProduct {
  FASTVAR_INLINE void accumulate(IntVec& sums, IntVec a, IntVec b) {
#ifdef FASTVAR_ACCUMULATE
    FASTVAR_ACCUMULATE("vpdpbusd", "vpmaddubsw", "vpaddw");
#else
    const auto bytes = (UnsignedPairVec)a;
    const PairVec low = (PairVec)((UnsignedPairVec)b << 8) >> 8, high = (PairVec)b >> 8;
    const auto products = (bytes & 255) * (UnsignedPairVec)low + (bytes >> 8) * (UnsignedPairVec)high;
    sums = (IntVec)((UnsignedPairVec)sums + products);
#endif
  }

  // Returns the accumulator word whose halves start at `low` and `high`.
  FASTVAR_INLINE int32_t create_accumulator(int32_t low, int32_t high) {
    return kHasVnni ? low + high : static_cast<int32_t>((low & 0xffff) | static_cast<uint32_t>(high) << 16);
  }

  FASTVAR_INLINE IntVec get_total(IntVec sums) { return kHasVnni ? sums : multiply_pairs(sums, IntVec{} + 0x10001); }
};

template <class Product>
FASTVAR_INLINE void accumulate_step(const int32_t* rows, int64_t row_stride, const int32_t* panel, Tile& sums) {
  IntVec columns[kTileVectors];
  FASTVAR_UNROLL for (int v = 0; v < kTileVectors; ++v) columns[v] = load_words(panel + v * kLaneCount);
  FASTVAR_UNROLL for (int r = 0; r < kTileRows; ++r) {
    const IntVec row = IntVec{} + rows[r * row_stride];
    FASTVAR_UNROLL for (int v = 0; v < kTileVectors; ++v) Product::accumulate(sums[r][v], row, columns[v]);
  }
}

// Adds the product of `rows` [kTileRows, step_count], `row_stride` words apart, and `panel` [step_count, kPanelWidth].
// `step_count` is a multiple of 4.
template <class Product>
FASTVAR_INLINE void accumulate_tile(const int32_t* rows, int64_t row_stride, const int32_t* panel, int64_t step_count,
                                    Tile& sums) {
  for (int64_t step = 0; step < step_count; step += 4)
    FASTVAR_UNROLL for (int i = 0; i < 4; ++i)
      accumulate_step<Product>(rows + step + i, row_stride, panel + (step + i) * kPanelWidth, sums);
}

}  // namespace
}  // namespace fastvar

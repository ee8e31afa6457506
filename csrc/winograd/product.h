// The 36 matrix products of a Winograd convolution, and the packed form of their operands.
//
// The transforms amplify rounding errors fivefold, too much for bfloat16's 8-bit significand. So for bfloat16 tensors
// the operands are 16-bit integers, which have the same throughput. Each vector of a dot product is scaled to the L2
// norm kTargetNorm: by the Cauchy-Schwarz inequality no sum overflows, and each element keeps about 12 bits.
#pragma once

#include "winograd/transforms.h"

namespace fastvar {
namespace {

constexpr int kPanelWidth = 2 * kLaneCount;          // columns of the register tile
constexpr int kTileRows = kLaneCount == 16 ? 8 : 4;  // rows of the register tile
constexpr int kMaxDepth = 128;                       // the longest dot product with one quantization scale

constexpr int kProductRowSize = 2 * kPositionCount;  // vectors in one row of a panel's 36 products

struct FloatFormat {
  static constexpr int kValuesPerWord = 1;
  using Sums = FloatVec;
  FASTVAR_INLINE FloatVec compute_scale(FloatVec) { return broadcast(1); }
  FASTVAR_INLINE FloatVec pack(const FloatVec* values, int64_t, FloatVec) { return *values; }
  FASTVAR_INLINE void add_product(Sums& sums, FloatVec a, FloatVec b) { sums += a * b; }
  FASTVAR_INLINE FloatVec dequantize(Sums sums, float, FloatVec) { return sums; }
};

#ifdef __AVX2__
struct Int16Format {
  static constexpr int kValuesPerWord = 2;
  static constexpr float kTargetNorm = 32700;
  using Sums = IntVec;

  // Returns the quantization step for a vector's sum of squares. It propagates NaN to the result.
  FASTVAR_INLINE FloatVec compute_scale(FloatVec square_sums) {
#ifdef __AVX512F__
    return _mm512_maskz_sqrt_ps(0xffff, square_sums + 1e-36f) * (1 / kTargetNorm);
#else
    return _mm256_sqrt_ps(square_sums + 1e-36f) * (1 / kTargetNorm);
#endif
  }
  FASTVAR_INLINE FloatVec pack(const FloatVec* values, int64_t stride, FloatVec inverse_scale) {
    constexpr float kRoundingMagic = 0x1.8p23f;  // adding this leaves the nearest integer in a float's low bits
    const WordVec low = (WordVec)(values[0] * inverse_scale + kRoundingMagic);
    const WordVec high = (WordVec)(values[stride] * inverse_scale + kRoundingMagic);
    return (FloatVec)((low & 0xffff) | high << 16);
  }
  FASTVAR_INLINE void add_product(Sums& sums, FloatVec a, FloatVec b) {
#if defined(__AVX512BF16__)  // every such processor has VNNI; with the intrinsic, GCC copies each sum twice
    asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#elif defined(__AVX512F__)
    sums += (IntVec)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#else
    sums += (IntVec)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#endif
  }
  FASTVAR_INLINE FloatVec dequantize(Sums sums, float row_scale, FloatVec column_scales) {
    return __builtin_convertvector(sums, FloatVec) * row_scale * column_scales;
  }
};
template <class T>
using OperandFormat = std::conditional_t<std::is_same_v<T, bf16>, Int16Format, FloatFormat>;
#else
template <class T>
using OperandFormat = FloatFormat;
#endif

// kPanelWidth columns of an operand. For each position: two vectors of scales, then two vectors of words per step.
template <class Format>
struct Panel {
  FloatVec* data;
  int step_count;

  static int64_t get_size(int depth) { return kPositionCount * 2 * (1 + ceil_div(depth, Format::kValuesPerWord)); }
  Panel(FloatVec* memory, int depth) : data(memory), step_count(ceil_div(depth, Format::kValuesPerWord)) {}
  FloatVec* get_scales(int position) const { return data + position * 2 * (1 + step_count); }
  FloatVec* get_words(int position) const { return get_scales(position) + 2; }
};

// Buffers one vector of a panel's columns in float32, until their norms are known.
template <class Format>
class PanelWriter {
 public:
  static constexpr int64_t kStride = kMaxDepth + 1, kStagingSize = kPositionCount * kStride;

  PanelWriter(Panel<Format> panel, int half, FloatVec* staging) : panel_(panel), half_(half), staging_(staging) {}

  FASTVAR_METHOD void write(int index, int position, FloatVec values) {
    if constexpr (Format::kValuesPerWord == 1) panel_.get_words(position)[2 * index + half_] = values;
    else staging_[position * kStride + index] = values, square_sums_[position] += values * values;
  }

  void quantize_columns(int depth) {
    if constexpr (Format::kValuesPerWord == 1) return;
    for (int position = 0; position < kPositionCount; ++position) {
      FloatVec *values = staging_ + position * kStride, *words = panel_.get_words(position) + half_;
      const FloatVec scale = Format::compute_scale(square_sums_[position]), inverse_scale = 1 / scale;
      panel_.get_scales(position)[half_] = scale;
      values[depth] = FloatVec{};
      for (int step = 0, step_count = panel_.step_count; step < step_count; ++step)
        words[2 * step] = Format::pack(values + 2 * step, 1, inverse_scale);
    }
  }

 private:
  Panel<Format> panel_;
  int half_;
  FloatVec* staging_;
  FloatVec square_sums_[kPositionCount] = {};
};

// The left operand of one position: word `step` of row `row` is words[row * row_stride + step * step_stride].
struct RowOperand {
  const float *words, *scales, *next;
  int64_t row_stride, step_stride;
};

// out[row][position][kPanelWidth] (+)= rows × panel, for `row_count` rounded up to a multiple of kTileRows.
template <class Format>
FASTVAR_INLINE void multiply_panel(RowOperand rows, int row_count, Panel<Format> panel, int position, bool accumulate,
                                   FloatVec* out) {
  const FloatVec *columns = panel.get_words(position), *scales = panel.get_scales(position);
  // Prefetches the next position's operands during this product.
  const char* next_columns = reinterpret_cast<const char*>(panel.get_scales(position + 1));
  const char* next_rows = reinterpret_cast<const char*>(rows.next);
  for (int first = 0; first < row_count; first += kTileRows, out += kTileRows * kProductRowSize) {
    typename Format::Sums sums[kTileRows][2] = {};
    const float* words = rows.words + first * rows.row_stride;
    for (int step = 0; step < panel.step_count; ++step, words += rows.step_stride) {
      const FloatVec left = columns[2 * step], right = columns[2 * step + 1];
      __builtin_prefetch(next_columns += 4 * kTileRows, 0, 2);
      __builtin_prefetch(next_rows += 4 * kTileRows);
      FASTVAR_UNROLL for (int row = 0; row < kTileRows; ++row) {
        const FloatVec word = broadcast(words[row * rows.row_stride]);
        Format::add_product(sums[row][0], word, left);
        Format::add_product(sums[row][1], word, right);
      }
    }
    FASTVAR_UNROLL for (int index = 0; index < 2 * kTileRows; ++index) {
      const FloatVec values =
          Format::dequantize(sums[index / 2][index % 2], rows.scales[first + index / 2], scales[index % 2]);
      FloatVec& sum = out[index / 2 * kProductRowSize + 2 * position + index % 2];
      sum = accumulate ? sum + values : values;
    }
  }
}

}  // namespace
}  // namespace fastvar

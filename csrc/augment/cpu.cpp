// Crop, resize, flip, color conversion and normalization in one pass, from decoded planes to a network's input.
// Each output row is filtered vertically, then horizontally, and stays in L1.
#include <new>
#include <vector>

#include "common/simd.h"

using namespace fastvar;

namespace {

// Aligns to the SIMD width, since an access that spans two cache lines costs as much as two accesses.
template <class T> struct AlignedAllocator {
  using value_type = T;
  static constexpr std::align_val_t kAlignment{sizeof(FloatVec)};
  T* allocate(size_t count) { return static_cast<T*>(::operator new(count * sizeof(T), kAlignment)); }
  void deallocate(T* memory, size_t) { ::operator delete(memory, kAlignment); }
};
template <class T> using AlignedVector = std::vector<T, AlignedAllocator<T>>;

// An antialiasing triangle filter: its support widens when downsampling. Every output has `tap_count` taps.
struct Filter {
  int tap_count = 1;
  AlignedVector<int> first;      // source position of each output's first tap
  AlignedVector<float> weights;  // [taps][outputs]

  // Samples `count` outputs from `start` to `stop`; stop < start flips. Outputs up to `padded_count` repeat the last.
  Filter(double start, double stop, int count, int padded_count, int source_count) : first(padded_count) {
    const double step = (stop - start) / count, radius = std::max(1.0, std::fabs(step)), tolerance = 1e-4;
    const auto get_center = [&](int i) {
      return std::clamp(start + (std::min(i, count - 1) + 0.5) * step - 0.5, 0.0, source_count - 1.0);
    };
    for (int i = 0; i < padded_count; ++i) {
      first[i] = std::max(0, int(std::floor(get_center(i) - radius + tolerance)) + 1);
      tap_count =
          std::max(tap_count, std::min(source_count, int(std::ceil(get_center(i) + radius - tolerance))) - first[i]);
    }
    weights.resize(size_t(tap_count) * padded_count);
    for (int i = 0; i < padded_count; ++i) {
      first[i] = std::min(first[i], source_count - tap_count);
      const auto get_weight = [&](int tap) {
        return std::max(0.0, radius - std::fabs(first[i] + tap - get_center(i)));
      };
      double total = 0;
      for (int tap = 0; tap < tap_count; ++tap) total += get_weight(tap);
      for (int tap = 0; tap < tap_count; ++tap) weights[size_t(tap) * padded_count + i] = get_weight(tap) / total;
    }
  }

  const float* get_weights(int tap, int output) const { return &weights[tap * first.size() + output]; }
};

FASTVAR_INLINE FloatVec load_bytes(const uint8_t* source) {
#if defined(__AVX512F__)
  const IntVec values = (IntVec)_mm512_maskz_cvtepu8_epi32(0xffff, _mm_loadu_si128((const __m128i*)source));
#elif defined(__AVX2__)
  const IntVec values = (IntVec)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)source));
#else
  const IntVec values{source[0], source[1], source[2], source[3]};
#endif
  return __builtin_convertvector(values, FloatVec);
}

struct Box { double left, top, right, bottom; };

// Resamples one plane, uint8 [N, h, w, channels], a row at a time.
class Resampler {
 public:
  Resampler(const Tensor& plane, Box box, int width, int height)
      : plane_(plane), channel_count_(plane.size[3]), padded_width_(ceil_div(width, kLaneCount) * kLaneCount),
        filter_x_(box.left, box.right, width, padded_width_, plane.size[2]),
        filter_y_(box.top, box.bottom, height, height, plane.size[1]), indices_(padded_width_) {
    const auto [minimum, maximum] = std::minmax_element(filter_x_.first.begin(), filter_x_.first.end());
    start_ = *minimum * channel_count_;
    span_ = (*maximum + filter_x_.tap_count) * channel_count_ - start_;
    row_.resize(span_ + 2 * kLaneCount);
    for (int x = 0; x < padded_width_; x += kLaneCount) {
      const int* first = &filter_x_.first[x];
      const int begin = std::min(first[0], first[kLaneCount - 1]) * channel_count_ - start_;
      const int end = (std::max(first[0], first[kLaneCount - 1]) + filter_x_.tap_count) * channel_count_ - start_;
      const int aligned = begin / kLaneCount * kLaneCount, base = end - aligned <= 2 * kLaneCount ? aligned : begin;
      bases_.push_back(base);
      for (int lane = 0; lane < kLaneCount; ++lane) indices_[x + lane] = first[lane] * channel_count_ - start_ - base;
      can_shuffle_ &= end - base <= 2 * kLaneCount;
    }
  }

  // Writes output row `y` of each channel, `padded_width_` floats apart, and returns the end of the last row.
  float* resample_row(int64_t frame, int y, float* out) {
    dispatch_tap_count(filter_y_.tap_count, [&](auto tap_count) { filter_vertically(frame, y, tap_count); });
    for (int channel = 0; channel < channel_count_; ++channel, out += padded_width_) {
      if (can_shuffle_)
        dispatch_tap_count(filter_x_.tap_count,
                           [&](auto tap_count) { filter_horizontally<true>(channel, tap_count, out); });
      else filter_horizontally<false>(channel, filter_x_.tap_count, out);
    }
    return out;
  }

 private:
  // Passes the common tap counts as constants, so that their loops unroll.
  template <class Body> static void dispatch_tap_count(int tap_count, Body body) {
    if (tap_count == 2) body(std::integral_constant<int, 2>{});
    else if (tap_count == 3) body(std::integral_constant<int, 3>{});
    else body(tap_count);
  }

  template <class Count> void filter_vertically(int64_t frame, int y, Count tap_count) {
    const int64_t pitch = plane_.stride[1], row_count = filter_y_.first.size();
    const uint8_t* source = plane_.as<uint8_t>() + frame * plane_.stride[0] + filter_y_.first[y] * pitch + start_;
    const float* __restrict weights = filter_y_.get_weights(0, y);
    float* __restrict row = row_.data();
    const int span = span_;
    for (int i = 0; span < kLaneCount && i < span; ++i) {
      row[i] = 0;
      for (int tap = 0; tap < tap_count; ++tap) row[i] += weights[tap * row_count] * source[tap * pitch + i];
    }
    for (int next = 0; span >= kLaneCount && next < span; next += kLaneCount) {
      const int i = std::min(next, span - kLaneCount);  // the last vector overlaps, to stay inside the row
      FloatVec sum = weights[0] * load_bytes(source + i);
      for (int tap = 1; tap < tap_count; ++tap) sum += weights[tap * row_count] * load_bytes(source + tap * pitch + i);
      store(row + i, sum);
    }
  }

  // kCanShuffle: the taps of one output vector lie within two vectors of the row, so a shuffle replaces a gather.
  template <bool kCanShuffle, class Count> void filter_horizontally(int channel, Count tap_count, float* out) const {
    const int padded_count = padded_width_, channel_count = channel_count_;
    const int *bases = bases_.data(), *index_data = indices_.data();
    const float *row = row_.data(), *weights = filter_x_.weights.data();
    for (int x = 0; x < padded_count; x += kLaneCount) {
      const float* window = row + *bases++;
      const FloatVec low = load(window), high = load(window + kLaneCount);
      IntVec indices;
      std::memcpy(&indices, index_data + x, sizeof indices);
      FloatVec sum{};
      for (int tap = 0; tap < tap_count; ++tap) {
        const int shift = tap * channel_count + channel;
        FloatVec values;
        if constexpr (kCanShuffle) values = shuffle_lanes(low, high, indices + shift);
        else for (int lane = 0; lane < kLaneCount; ++lane) values[lane] = window[index_data[x + lane] + shift];
        sum += values * load(weights + tap * padded_count + x);
      }
      store(out + x, sum);
    }
  }

  Tensor plane_;
  int channel_count_, padded_width_, start_, span_;
  bool can_shuffle_ = true;
  Filter filter_x_, filter_y_;
  AlignedVector<int> indices_, bases_;
  AlignedVector<float> row_;
};

// Returns vector `kPart` of the three that hold a, b and c interleaved.
template <int kPart, int... kLane>
FASTVAR_INLINE FloatVec interleave_channels(FloatVec a, FloatVec b, FloatVec c, std::integer_sequence<int, kLane...>) {
  constexpr int offset = kPart * kLaneCount;
  const FloatVec ab = shuffle_lanes(a, b, IntVec{((offset + kLane) / 3 + ((offset + kLane) % 3 == 1) * kLaneCount)...});
  return shuffle_lanes(ab, c, IntVec{((offset + kLane) % 3 == 2 ? kLaneCount + (offset + kLane) / 3 : kLane)...});
}

// For each output channel: the weights of the three source channels, a bias, and the minimum and maximum value.
struct ColorTable { float rows[3][6]; };

template <class T>
void write_row(const float* rows, int padded_count, const ColorTable table, const Tensor& out, T* target) {
  const int width = out.size[2], channel_count = out.size[3];
  const int64_t pixel_stride = out.stride[2], channel_stride = out.stride[3];
  const bool is_interleaved = channel_count == 3 && pixel_stride == 3 && channel_stride == 1;
  for (int x = 0; x < width; x += kLaneCount) {
    const FloatVec a = load(rows + x), b = load(rows + padded_count + x), c = load(rows + 2 * padded_count + x);
    const auto convert_color = [&](const float* m) {
      const FloatVec value = m[3] + m[0] * a + m[1] * b + m[2] * c;
      const FloatVec minimum = broadcast(m[4]), maximum = broadcast(m[5]);
      const FloatVec lower_clamped = value > minimum ? value : minimum;
      return lower_clamped < maximum ? lower_clamped : maximum;
    };
    if (is_interleaved && x + kLaneCount <= width) {
      const FloatVec red = convert_color(table.rows[0]), green = convert_color(table.rows[1]);
      const FloatVec blue = convert_color(table.rows[2]);
      constexpr std::make_integer_sequence<int, kLaneCount> lanes;
      store(target + 3 * x, interleave_channels<0>(red, green, blue, lanes));
      store(target + 3 * x + kLaneCount, interleave_channels<1>(red, green, blue, lanes));
      store(target + 3 * x + 2 * kLaneCount, interleave_channels<2>(red, green, blue, lanes));
      continue;
    }
    for (int channel = 0; channel < channel_count; ++channel) {
      T values[kLaneCount];
      store(values, convert_color(table.rows[channel]));
      for (int lane = 0; lane < std::min(kLaneCount, width - x); ++lane)
        target[(x + lane) * pixel_stride + channel * channel_stride] = values[lane];
    }
  }
}

// `first` holds up to three interleaved channels, or luma with chroma in `second` and `third`. The crop box is in
// pixels of `first`. out[n], [H, W, C] with any strides, is computed from frame frame_indices[n].
void augment(Tensor first, Tensor second, Tensor third, Tensor frame_indices, double left, double top, double right,
             double bottom, Tensor color_table, Tensor out) {
  const int height = out.size[1], width = out.size[2], padded_count = ceil_div(width, kLaneCount) * kLaneCount;
  std::vector<Resampler> resamplers;
  for (const Tensor& plane : {first, second, third}) {
    if (!plane.data) continue;
    const double subsampling_x = ceil_div(first.size[2], plane.size[2]);
    const double subsampling_y = ceil_div(first.size[1], plane.size[1]);
    resamplers.emplace_back(
        plane, Box{left / subsampling_x, top / subsampling_y, right / subsampling_x, bottom / subsampling_y}, width,
        height);
  }
  ColorTable table{};
  std::memcpy(&table, color_table.data, out.size[3] * sizeof table.rows[0]);
  AlignedVector<float> rows(3 * padded_count);
  for (int64_t n = 0; n < out.size[0]; ++n) {
    for (int y = 0; y < height; ++y) {
      float* next = rows.data();
      for (Resampler& resampler : resamplers) next = resampler.resample_row(frame_indices.as<int64_t>()[n], y, next);
      dispatch_float_type(out, [&](auto zero) {
        write_row(rows.data(), padded_count, table, out,
                  out.as<decltype(zero)>() + n * out.stride[0] + y * out.stride[1]);
      });
    }
  }
}

}  // namespace

FASTVAR_KERNEL(augment);

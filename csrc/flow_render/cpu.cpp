// Renders stacks of flow records: motion crop, antialiased resize, flip, gain and normalization. The plan format and
// the equations are in fastvar/ops/flow/flow_render.py. The cropped bytes are first transposed to channels-last order,
// so that both filter passes run on contiguous vectors.
#include "common/flow_record.h"
#include "common/simd.h"

using namespace fastvar;

namespace {

constexpr double kCropDeviations = 4.0;
constexpr float kNoiseFraction = 0.1f;
constexpr float kUniformWeight = 1e-3f;
constexpr double kMinZoomFraction = 0.4;

// The columns of a plan that follow its record offsets. `start` and `stop` hold x, then y.
struct StackParameters {
  int64_t size[2];
  double start[2], stop[2], gain;
};

struct Moments { double mean, deviation; };

Moments compute_moments(const std::vector<double>& weights) {
  double total = 0, mean = 0, variance = 0;
  for (size_t i = 0; i < weights.size(); ++i) total += weights[i], mean += weights[i] * (i * kSpeedStride + 0.5);
  mean /= total;
  for (size_t i = 0; i < weights.size(); ++i) {
    const double distance = i * kSpeedStride + 0.5 - mean;
    variance += weights[i] * distance * distance;
  }
  return {mean, std::sqrt(variance / total)};
}

// An antialiasing triangle filter: its support widens when downsampling. Every output has `tap_count` taps.
struct Filter {
  int tap_count, begin, end;   // source positions [begin, end) are read
  std::vector<int> first;      // source position of each output's first tap
  std::vector<float> weights;  // [output][tap]

  void configure(double start, double stop, int output_count, int source_count) {
    const double step = (stop - start) / output_count, radius = std::max(1.0, std::fabs(step));
    tap_count = std::min<int>(source_count, std::ceil(2 * radius));
    first.resize(output_count), weights.resize(size_t(output_count) * tap_count);
    for (int i = 0; i < output_count; ++i) {
      const double center = std::clamp(start + (i + 0.5) * step - 0.5, 0.0, source_count - 1.0);
      first[i] = std::clamp(int(std::floor(center - radius)) + 1, 0, source_count - tap_count);
      const auto get_weight = [&](int tap) { return std::max(0.0, radius - std::fabs(first[i] + tap - center)); };
      double total = 0;
      for (int tap = 0; tap < tap_count; ++tap) total += get_weight(tap);
      for (int tap = 0; tap < tap_count; ++tap) weights[i * tap_count + tap] = get_weight(tap) / total;
    }
    begin = std::min(first.front(), first.back()), end = std::max(first.front(), first.back()) + tap_count;
  }
};

// Passes the common tap counts as constants, so that their loops unroll.
template <class Body> void dispatch_tap_count(int tap_count, Body body) {
  if (tap_count == 2) body(std::integral_constant<int, 2>{});
  else if (tap_count == 3) body(std::integral_constant<int, 3>{});
  else body(tap_count);
}

// One thread's buffers.
class StackRenderer {
 public:
  StackRenderer(int field_count, int width, int height, double focus_scale, const double* mean, const double* std)
      : field_count_(field_count), output_size_{width, height}, focus_scale_(focus_scale), mean_(mean), std_(std),
        records_(field_count), scales_(2 * field_count + kLaneCount), biases_(2 * field_count + kLaneCount) {}

  template <class T> void render(uintptr_t base_address, const int64_t* plan, T* output) {
    std::memcpy(&stack_, plan + field_count_, sizeof stack_);
    const int64_t row_length = int64_t{2} * field_count_ * output_size_[0];
    if (stack_.size[0] <= 0) return void(std::fill_n(output, row_length * output_size_[1], T{}));
    for (int i = 0; i < field_count_; ++i) records_[i] = reinterpret_cast<const uint8_t*>(base_address + plan[i]);
    configure_normalization();
    configure_filters();
    transpose_crop();
    for (int y = 0; y < output_size_[1]; ++y) {
      dispatch_tap_count(filters_[1].tap_count, [&](auto tap_count) { filter_vertically(y, tap_count); });
      dispatch_tap_count(filters_[0].tap_count,
                         [&](auto tap_count) { filter_horizontally(tap_count, output + y * row_length); });
    }
  }

 private:
  void configure_normalization() {
    for (int channel = 0; channel < 2 * field_count_; ++channel) {
      const int axis = channel % 2;
      const bool is_negated = axis == 0 && stack_.start[0] > stack_.stop[0];
      scales_[channel] = (is_negated ? -stack_.gain : stack_.gain) / std_[axis];
      biases_[channel] = stack_.gain * ((is_negated ? 255 : 0) - mean_[axis]) / std_[axis];
    }
  }

  void configure_filters() {
    double start[2], stop[2];
    for (int axis = 0; axis < 2; ++axis)
      start[axis] = stack_.start[axis] * stack_.size[axis], stop[axis] = stack_.stop[axis] * stack_.size[axis];
    if (focus_scale_ > 0) compute_motion_crop(start, stop);
    for (int axis = 0; axis < 2; ++axis)
      filters_[axis].configure(start[axis], stop[axis], output_size_[axis], stack_.size[axis]);
  }

  // Sums the motion weights of each column into marginals_[0], and of each row into marginals_[1].
  void compute_marginals() {
    const int column_count = ceil_div(stack_.size[0], kSpeedStride), row_count = ceil_div(stack_.size[1], kSpeedStride);
    speeds_.assign(size_t(column_count) * row_count, 0.f);
    for (const uint8_t* record : records_) {
      const auto* map = reinterpret_cast<const float*>(record + get_speed_map_offset(stack_.size[0], stack_.size[1]));
      for (size_t cell = 0; cell < speeds_.size(); ++cell) speeds_[cell] += map[cell];
    }
    for (float& speed : speeds_) speed /= field_count_;
    const float median = compute_median(median_scratch_ = speeds_);
    const float threshold = kNoiseFraction * (*std::max_element(speeds_.begin(), speeds_.end()) - median);
    marginals_[0].assign(column_count, 0.0), marginals_[1].assign(row_count, 0.0);
    for (int y = 0; y < row_count; ++y) {
      double row_total = 0;
      for (int x = 0; x < column_count; ++x) {
        const float weight = std::max(0.f, speeds_[y * column_count + x] - median - threshold) + kUniformWeight;
        marginals_[0][x] += weight, row_total += weight;
      }
      marginals_[1][y] = row_total;
    }
  }

  void compute_motion_crop(double* start, double* stop) {
    compute_marginals();
    const Moments moments[2] = {compute_moments(marginals_[0]), compute_moments(marginals_[1])};
    const double max_zoom =
        std::min(double(stack_.size[0]) / output_size_[0], double(stack_.size[1]) / output_size_[1]);
    const double spread = std::max(moments[0].deviation / output_size_[0], moments[1].deviation / output_size_[1]);
    const double zoom = std::clamp(kCropDeviations * spread, kMinZoomFraction * max_zoom, max_zoom) * focus_scale_;
    double extent[2], overshoot = 1;
    for (int axis = 0; axis < 2; ++axis) {
      extent[axis] = output_size_[axis] * zoom * std::fabs(stack_.stop[axis] - stack_.start[axis]);
      overshoot = std::max(overshoot, extent[axis] / stack_.size[axis]);
    }
    for (int axis = 0; axis < 2; ++axis) {
      const double length = extent[axis] / overshoot, limit = stack_.size[axis];
      const double shift = output_size_[axis] * zoom * (stack_.start[axis] + stack_.stop[axis] - 1) / 2;
      start[axis] = std::clamp(moments[axis].mean + shift - length / 2, 0.0, std::max(0.0, limit - length));
      stop[axis] = std::min(start[axis] + length, limit);
      if (stack_.start[axis] > stack_.stop[axis]) std::swap(start[axis], stop[axis]);
    }
  }

  // Fills crop_, uint8 [row][column][field][2], with the source pixels that the filters read.
  void transpose_crop() {
    const int column_count = filters_[0].end - filters_[0].begin, row_count = filters_[1].end - filters_[1].begin;
    const int64_t pixel_bytes = 2 * field_count_, source_pitch = 2 * stack_.size[0];
    crop_pitch_ = column_count * pixel_bytes;
    if (crop_.size() < size_t(crop_pitch_ * row_count)) crop_.resize(crop_pitch_ * row_count);
    row_.resize(crop_pitch_ + kLaneCount);
    for (int y = 0; y < row_count; ++y) {
      const int64_t offset = (filters_[1].begin + y) * source_pitch + 2 * filters_[0].begin;
      for (int field = 0; field < field_count_; ++field) {
        const uint8_t* source = records_[field] + offset;
        if (y + kPrefetchRows < row_count)
          for (int x = 0; x < 2 * column_count + 63; x += 64)
            __builtin_prefetch(source + kPrefetchRows * source_pitch + x);
        uint8_t* target = crop_.data() + y * crop_pitch_ + 2 * field;
#pragma GCC unroll 8
        for (int x = 0; x < column_count; ++x) std::memcpy(target + x * pixel_bytes, source + 2 * x, 2);
      }
    }
  }

  template <class Count> void filter_vertically(int y, Count tap_count) {
    const Filter& filter = filters_[1];
    const int64_t pitch = crop_pitch_;
    const uint8_t* __restrict source = crop_.data() + (filter.first[y] - filter.begin) * pitch;
    const float* __restrict weights = &filter.weights[y * tap_count];
    float* __restrict row = row_.data();
    if constexpr (std::is_same_v<Count, int>) {
      std::fill_n(row, pitch, 0.f);
      for (int tap = 0; tap < tap_count; ++tap)
        for (int64_t i = 0; i < pitch; ++i) row[i] += weights[tap] * source[tap * pitch + i];
    } else {
      for (int64_t i = 0; i < pitch; ++i) {
        float sum = weights[0] * source[i];
        for (int tap = 1; tap < tap_count; ++tap) sum += weights[tap] * source[tap * pitch + i];
        row[i] = sum;
      }
    }
  }

  // A vector may extend past its pixel's channels; the next pixels overwrite those lanes.
  template <class Count, class T> void filter_horizontally(Count tap_count, T* output) const {
    const int channel_count = 2 * field_count_, width = output_size_[0], begin = filters_[0].begin;
    const int* first = filters_[0].first.data();
    const float *weights = filters_[0].weights.data(), *row = row_.data();
    const float *scales = scales_.data(), *biases = biases_.data();
    for (int x = 0; x < width; ++x, weights += tap_count, output += channel_count) {
      const float* source = row + (first[x] - begin) * channel_count;
      for (int channel = 0; channel < channel_count; channel += kLaneCount) {
        FloatVec sum = weights[0] * load(source + channel);
        for (int tap = 1; tap < tap_count; ++tap) sum += weights[tap] * load(source + tap * channel_count + channel);
        const FloatVec values = sum * load(scales + channel) + load(biases + channel);
        const int remaining_count = (width - x) * channel_count - channel;
        if (remaining_count >= kLaneCount) store(output + channel, values);
        else store(output + channel, values, remaining_count);
      }
    }
  }

  static constexpr int kPrefetchRows = 3;

  const int field_count_, output_size_[2];
  const double focus_scale_, *mean_, *std_;
  StackParameters stack_;
  Filter filters_[2];
  int64_t crop_pitch_;
  std::vector<const uint8_t*> records_;
  std::vector<float> scales_, biases_, speeds_, median_scratch_, row_;
  std::vector<double> marginals_[2];
  std::vector<uint8_t> crop_;
};

// plans: contiguous int64 [S, L + 7], with offsets from the start of `memory`. output: contiguous [S, H, W, 2L].
void flow_render(Tensor memory, Tensor plans, double focus_scale, double mean_x, double mean_y, double std_x,
                 double std_y, Tensor output) {
  const double mean[2] = {mean_x, mean_y}, std[2] = {std_x, std_y};
  const int64_t stack_count = plans.size[0], stack_length = output.size[1] * output.size[2] * output.size[3];
  bool is_out_of_memory = false;
  dispatch_float_type(output, [&](auto zero) {
#pragma omp parallel if (stack_count > 1) reduction(|| : is_out_of_memory)
    try {  // an exception must not leave the parallel region
      StackRenderer renderer(output.size[3] / 2, output.size[2], output.size[1], focus_scale, mean, std);
      for (int64_t stack = omp_get_thread_num(); stack < stack_count; stack += omp_get_num_threads())
        renderer.render(reinterpret_cast<uintptr_t>(memory.data), plans.as<int64_t>() + stack * plans.size[1],
                        output.as<decltype(zero)>() + stack * stack_length);
    } catch (const std::bad_alloc&) {
      is_out_of_memory = true;
    }
  });
  if (is_out_of_memory) throw std::bad_alloc();
}

}  // namespace

FASTVAR_KERNEL(flow_render);

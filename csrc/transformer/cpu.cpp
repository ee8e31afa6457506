// Transformer layers with integer matrix products, for frozen weights. Tensors are contiguous, and float32 by default.
#include <vector>

#include "transformer/attention.h"
#include "transformer/linear.h"

namespace {

using namespace fastvar;

// A buffer for each thread, large enough for `multiply`, and for `quantize_rows` at `width`.
struct ThreadBuffers {
  int64_t size;
  float* data;

  ThreadBuffers() = default;
  ThreadBuffers(WorkspaceAllocator& allocator, int64_t width)
      : size(std::max<int64_t>(kTaskSize, round_up(width, kBlockSize))),
        data(allocator.allocate<float>(omp_get_max_threads() * size)) {}

  float* get_buffer() const { return data + omp_get_thread_num() * size; }
};

// weight: [N,K], of any float type. words, steps: see `Weights`. Their layout depends on the target.
void pack_int8_weight(Tensor weight, Tensor words, Tensor steps) {
  const int64_t height = weight.size[0], width = weight.size[1], block_count = words.size[1];
  ThreadBuffers buffers;
  WorkspaceAllocator::assign_arrays([&](WorkspaceAllocator& allocator) { buffers = {allocator, width}; });
  dispatch_float_type(weight, [&](auto type) {
#pragma omp parallel for schedule(dynamic, kBlockSize)
    for (int64_t row = 0; row < steps.size[0]; ++row) {
      float* const buffer = buffers.get_buffer();
      copy_padded(weight.as<decltype(type)>() + std::min(row, height - 1) * width, row < height ? width : 0,
                  block_count * kBlockSize, buffer);
      int32_t* const panel = words.as<int32_t>() + row / kPanelWidth * block_count * kPanelBlockWords;
      steps.as<float>()[row] = quantize_weight_row(buffer, block_count, panel + row % kPanelWidth);
    }
  });
}

// x: [M,K]. out: [M,N].
void int8_linear(Tensor x, TensorList layer, Tensor out) {
  const int64_t width = x.size[1];
  Activations input;
  ThreadBuffers buffers;
  WorkspaceAllocator::assign_arrays([&](WorkspaceAllocator& allocator) {
    input = {allocator, x.size[0], width, true};
    buffers = {allocator, width};
  });
#pragma omp parallel
  {
    quantize_rows(x.as<float>(), width, nullptr, buffers.get_buffer(), input);
    apply_linear(input, Weights(layer), nullptr, buffers.get_buffer(), out.as<float>());
  }
}

// x, out: [B,T,D]. scale, shift: [D]. cos, sin: [T, D/head_count], or None.
void int8_attention(Tensor x, Tensor scale, Tensor shift, double epsilon, TensorList qkv_layer, TensorList projection,
                    int64_t head_count, Tensor cos, Tensor sin, Tensor out) {
  const int64_t token_count = x.size[1], width = x.size[2], row_count = x.size[0] * token_count;
  const int64_t head_width = width / head_count;
  const LayerNorm norm{scale.as<float>(), shift.as<float>(), static_cast<float>(epsilon)};
  Activations input;
  ThreadBuffers buffers;
  std::vector<Attention> attentions;
  float* qkv;
  WorkspaceAllocator::assign_arrays([&](WorkspaceAllocator& allocator) {
    input = {allocator, row_count, width, true};
    buffers = {allocator, width};
    qkv = allocator.allocate<float>(row_count * 3 * width);
    attentions.clear();
    for (int thread = 0; thread < omp_get_max_threads(); ++thread)
      attentions.emplace_back(allocator, token_count, head_width);
  });
#pragma omp parallel
  {
    float* const buffer = buffers.get_buffer();
    quantize_rows(x.as<float>(), width, &norm, buffer, input);
    apply_linear(input, Weights(qkv_layer), nullptr, buffer, qkv);
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < x.size[0] * head_count; ++task) {
      const int64_t offset = task / head_count * token_count * width, channel = task % head_count * head_width;
      attentions[omp_get_thread_num()].attend(qkv + 3 * offset + channel, width, cos.as<float>(), sin.as<float>(),
                                              out.as<float>() + offset + channel);
    }
    quantize_rows(out.as<float>(), width, nullptr, buffer, input);
    apply_linear(input, Weights(projection), x.as<float>(), buffer, out.as<float>());
  }
}

// x, out: [M,D]. scale, shift: [D]. The activation is h·sigmoid(linear·h + cubic·h³ + quintic·h⁵).
void int8_feed_forward(Tensor x, Tensor scale, Tensor shift, double epsilon, TensorList expansion,
                       TensorList projection, double linear, double cubic, double quintic, Tensor out) {
  constexpr float kMaxSquare = 50;  // the sigmoid is saturated there, and the polynomial still increases
  const int64_t row_count = x.size[0], width = x.size[1];
  const LayerNorm norm{scale.as<float>(), shift.as<float>(), static_cast<float>(epsilon)};
  const float c1 = -M_LOG2E * linear, c3 = -M_LOG2E * cubic, c5 = -M_LOG2E * quintic;
  Activations input, hidden;
  ThreadBuffers buffers;
  WorkspaceAllocator::assign_arrays([&](WorkspaceAllocator& allocator) {
    input = {allocator, row_count, width, true};
    hidden = {allocator, row_count, Weights(expansion).width, false};
    buffers = {allocator, width};
  });
#pragma omp parallel
  {
    float* const buffer = buffers.get_buffer();
    quantize_rows(x.as<float>(), width, &norm, buffer, input);
    multiply(input, Weights(expansion), buffer, [=](int64_t row, int64_t first_column, const float* values, int64_t) {
      float activated[kBlockSize];
      _Pragma("GCC unroll 4") for (int c = 0; c < kBlockSize; c += kLaneCount) {
        const FloatVec h = load(values + c), square = get_minimum(h * h, broadcast(kMaxSquare));
        store(activated + c, h / (1 + compute_exp2(h * ((c5 * square + c3) * square + c1))));
      }
      hidden.set_block(row, first_column / kBlockSize, activated);
    });
    apply_linear(hidden, Weights(projection), x.as<float>(), buffer, out.as<float>());
  }
}

}  // namespace

FASTVAR_KERNEL(pack_int8_weight);
FASTVAR_KERNEL(int8_linear);
FASTVAR_KERNEL(int8_attention);
FASTVAR_KERNEL(int8_feed_forward);

// A lossless codec for smooth 8-bit images. A residual is the zigzag-coded difference from the pixel above. Each group
// of 32 residuals is stored as one byte with its bit depth, then that many bit planes of 4 bytes.
#include <cstring>
#include <vector>

#include "common/kernel.h"

using namespace fastvar;

namespace {

constexpr int kGroupSize = 32;
constexpr int kWordCount = kGroupSize / 4;
constexpr uint32_t kLowBits = 0x01010101;
constexpr uint8_t kFirstRowPrediction = 128;

uint8_t encode_zigzag(uint8_t difference) { return uint8_t(difference << 1) ^ uint8_t(int8_t(difference) >> 7); }
uint8_t decode_zigzag(uint8_t residual) { return (residual >> 1) ^ uint8_t(-(residual & 1)); }

// Returns the end of the output.
uint8_t* pack_group(const uint8_t* residuals, uint8_t* output) {
  uint32_t words[kWordCount], used_bits = 0;
  std::memcpy(words, residuals, kGroupSize);
  for (const uint32_t word : words) used_bits |= word;
  used_bits = (used_bits | used_bits >> 8 | used_bits >> 16 | used_bits >> 24) & 0xff;
  const int bit_depth = used_bits ? 32 - __builtin_clz(used_bits) : 0;
  *output++ = bit_depth;
  for (int bit = 0; bit < bit_depth; ++bit, output += 4) {
    uint32_t plane = 0;
    for (int word = 0; word < kWordCount; ++word) plane |= (words[word] >> bit & kLowBits) << word;
    std::memcpy(output, &plane, 4);
  }
  return output;
}

// Returns the end of the group's input, or null if the group is malformed.
const uint8_t* unpack_group(const uint8_t* input, const uint8_t* input_end, uint8_t* residuals) {
  if (input == input_end || *input > 8 || input_end - input <= 4 * *input) return nullptr;
  const int bit_depth = *input++;
  uint32_t words[kWordCount] = {};
  for (int bit = 0; bit < bit_depth; ++bit, input += 4) {
    uint32_t plane;
    std::memcpy(&plane, input, 4);
    for (int word = 0; word < kWordCount; ++word) words[word] |= (plane >> word & kLowBits) << bit;
  }
  std::memcpy(residuals, words, kGroupSize);
  return input;
}

// images: contiguous uint8 [P, H, W]. output: uint8, with 33 bytes for each group. end_offsets: int64 [P], which
// receives the offset in `output` after each image.
void flow_compress(Tensor images, Tensor output, Tensor end_offsets) {
  const int64_t width = images.size[2], pixel_count = images.size[1] * width;
  std::vector<uint8_t> buffer(ceil_div(pixel_count, kGroupSize) * kGroupSize);
  uint8_t *cursor = output.as<uint8_t>(), *residuals = buffer.data();
  for (int64_t index = 0; index < images.size[0]; ++index) {
    const uint8_t* pixels = images.as<uint8_t>() + index * pixel_count;
    for (int64_t i = 0; i < width; ++i) residuals[i] = encode_zigzag(pixels[i] - kFirstRowPrediction);
    for (int64_t i = width; i < pixel_count; ++i) residuals[i] = encode_zigzag(pixels[i] - pixels[i - width]);
    for (int64_t i = 0; i < pixel_count; i += kGroupSize) cursor = pack_group(residuals + i, cursor);
    end_offsets.as<int64_t>()[index] = cursor - output.as<uint8_t>();
  }
}

// Decodes the concatenated images of `input` into `images`. Returns 1 if `input` holds exactly that many, else 0.
int64_t flow_decompress(Tensor input, Tensor images) {
  const int64_t width = images.size[2], pixel_count = images.size[1] * width;
  std::vector<uint8_t> buffer(ceil_div(pixel_count, kGroupSize) * kGroupSize);
  uint8_t* residuals = buffer.data();
  const uint8_t *cursor = input.as<uint8_t>(), *input_end = cursor + input.size[0];
  for (int64_t index = 0; index < images.size[0]; ++index) {
    for (int64_t i = 0; i < pixel_count; i += kGroupSize)
      if (!(cursor = unpack_group(cursor, input_end, residuals + i))) return 0;
    uint8_t* pixels = images.as<uint8_t>() + index * pixel_count;
    for (int64_t x = 0; x < width; ++x) pixels[x] = kFirstRowPrediction + decode_zigzag(residuals[x]);
    for (int64_t row = width; row < pixel_count; row += width)
      for (int64_t x = 0; x < width; ++x) pixels[row + x] = pixels[row - width + x] + decode_zigzag(residuals[row + x]);
  }
  return cursor == input_end;
}

}  // namespace

FASTVAR_KERNEL(flow_compress);
FASTVAR_KERNEL(flow_decompress);

#include "pool/pool.h"

#include "common/registers.h"

namespace fastvar {
namespace {

#ifdef __AVX512F__

FASTVAR_INLINE Values read_bytes(const uint8_t* address, Lanes lanes) {
  const __mmask16 mask = (1u << lanes.get_count()) - 1;
  return __builtin_convertvector((IntVec)_mm512_maskz_cvtepu8_epi32(mask, _mm_maskz_loadu_epi8(mask, address)),
                                 FloatVec);
}

FASTVAR_INLINE void write_bytes(uint8_t* address, Values values, Lanes lanes) {
  _mm512_mask_cvtepi32_storeu_epi8(address, (1u << lanes.get_count()) - 1,
                                   (__m512i) __builtin_convertvector(values, IntVec));
}

#else

typedef uint8_t ByteVec __attribute__((vector_size(kLaneCount)));

FASTVAR_INLINE Values read_bytes(const uint8_t* address, Lanes) {
  ByteVec bytes;
  std::memcpy(&bytes, address, sizeof bytes);
  return __builtin_convertvector(__builtin_convertvector(__builtin_convertvector(bytes, ShortVec), IntVec), FloatVec);
}

FASTVAR_INLINE void write_bytes(uint8_t* address, Values values, Lanes) {
  const ByteVec bytes =
      __builtin_convertvector(__builtin_convertvector(__builtin_convertvector(values, IntVec), ShortVec), ByteVec);
  std::memcpy(address, &bytes, sizeof bytes);
}

#endif

FASTVAR_INLINE Values select_equal(Values key, float expected, Values values) {
  return key == expected ? values : Values{};
}

template <class Functor>
void for_each_pixel(const Functor& shared_functor, int image_count, int height, int width, int channel_count) {
#pragma omp parallel for collapse(2) schedule(static)
  for (int image = 0; image < image_count; ++image)
    for (int y = 0; y < height; ++y) {
      const Functor functor = shared_functor;  // a local copy, which stores cannot alias
      for (int x = 0; x < width; ++x) {
        const auto process_pixel = [&](auto is_interior) __attribute__((always_inline)) {
          for_each_vector(channel_count, [&](int channel, auto lane_count) __attribute__((always_inline)) {
            functor(image, y, x, Lanes{channel, lane_count}, is_interior);
          });
        };
        functor.is_interior_pixel(y, x) ? process_pixel(std::true_type{}) : process_pixel(std::false_type{});
      }
    }
}

FASTVAR_POOL_KERNELS;

}  // namespace
}  // namespace fastvar

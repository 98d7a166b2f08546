// Whole numbers of one byte, which load as float.
#pragma once

#include "simd/vec.h"

namespace fluxlet {

template <>
struct Storage<int8_t> {
  using Bytes = int8_t __attribute__((vector_size(kLanes)));

  static FLUXLET_INLINE Vec load(const int8_t* from, int64_t count = kLanes) {
    Bytes bytes = {};
    if (__builtin_expect(count >= kLanes, 1)) {
      std::memcpy(&bytes, from, kLanes);
    } else {
#if defined(__AVX512F__)
      bytes = Bytes(_mm_maskz_loadu_epi8((1u << count) - 1, from));
#else
      std::memcpy(&bytes, from, count);
#endif
    }
    return __builtin_convertvector(extended(bytes), Vec);
  }

 private:
  // GCC takes the generic conversion lane by lane.
  static FLUXLET_INLINE IntVec extended(Bytes bytes) {
#if defined(__AVX512F__)
    return IntVec(_mm512_maskz_cvtepi8_epi32(0xffff, __m128i(bytes)));
#elif defined(__AVX2__)
    return IntVec(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(int64_t(bytes))));
#else
    // Each lane gets all four bytes, and keeps its own.
    using Words = uint32_t __attribute__((vector_size(sizeof(Vec))));
    static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
    return IntVec((Words{} + uint32_t(bytes)) << Words{24, 16, 8, 0}) >> 24;
#endif
  }
};

}  // namespace fluxlet

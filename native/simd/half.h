// bfloat16 and float16, which are only stored. They load as float, and round to the nearest even.
#pragma once

#include "array.h"
#include "simd/math.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace fluxlet {

template <ElementType kType>
struct Half {
  uint16_t bits;

  Half() = default;
  FLUXLET_INLINE explicit Half(float value) { store(this, splat(value), 1); }
  FLUXLET_INLINE explicit operator float() const { return load(this, 1)[0]; }
};

using BFloat16 = Half<ElementType::kBFloat16>;
using Float16 = Half<ElementType::kFloat16>;

template <ElementType kType>
constexpr ElementType element_type(const Half<kType>*) {
  return kType;
}

using HalfBits = uint16_t __attribute__((vector_size(sizeof(Vec) / 2)));
using Quadwords = uint64_t __attribute__((vector_size(16)));

// Like `load`, with no conversion.
FLUXLET_INLINE HalfBits load_bits(const void* from, int64_t count) {
  HalfBits bits = {};
  if (__builtin_expect(count >= kLanes, 1)) return std::memcpy(&bits, from, sizeof bits), bits;
#if defined(__AVX512F__)
  return HalfBits(_mm256_maskz_loadu_epi16((1u << count) - 1, from));
#else
  // In pieces of fixed sizes: a call of memcpy would cost more than the work on a few channels.
  const char* bytes = static_cast<const char*>(from);
  uint64_t four = 0, rest = 0;
  if (count & 1) std::memcpy(&rest, bytes + 2 * (count - 1), 2);
  if (count & 2) {
    uint32_t two;
    std::memcpy(&two, bytes + 2 * (count & 4), 4), rest = rest << 32 | two;
  }
  if (count & 4) std::memcpy(&four, bytes, 8);
  const Quadwords words = {count & 4 ? four : rest, count & 4 ? rest : 0};
  return std::memcpy(&bits, &words, sizeof bits), bits;
#endif
}

FLUXLET_INLINE void store_bits(void* to, HalfBits bits, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return void(std::memcpy(to, &bits, sizeof bits));
#if defined(__AVX512F__)
  _mm256_mask_storeu_epi16(to, (1u << count) - 1, __m256i(bits));
#else
  char* bytes = static_cast<char*>(to);
  Quadwords words = {};
  std::memcpy(&words, &bits, sizeof bits);
  uint64_t rest = words[0];
  if (count & 4) std::memcpy(bytes, &rest, 8), rest = words[1], bytes += 8;
  if (count & 2) std::memcpy(bytes, &rest, 4), rest >>= 32, bytes += 4;
  if (count & 1) std::memcpy(bytes, &rest, 2);
#endif
}

// GCC takes the generic conversions in two halves.
FLUXLET_INLINE BitVec extended(HalfBits bits) {
#if defined(__AVX512F__)
  return BitVec(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(bits)));
#elif defined(__AVX2__)
  return BitVec(_mm256_cvtepu16_epi32(__m128i(bits)));
#else
  return __builtin_convertvector(bits, BitVec);
#endif
}

// For lanes below 2^16.
FLUXLET_INLINE HalfBits shortened(BitVec bits) {
#if defined(__AVX512F__)
  return HalfBits(_mm512_maskz_cvtepi32_epi16(0xffff, __m512i(bits)));
#elif defined(__AVX2__)
  const __m256i all = __m256i(bits);
  return HalfBits(_mm_packus_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1)));
#else
  return __builtin_convertvector(bits, HalfBits);
#endif
}

FLUXLET_INLINE Vec from_bfloat16(HalfBits bits) { return Vec(extended(bits) << 16); }

FLUXLET_INLINE HalfBits to_bfloat16(Vec value) {
  const BitVec bits = BitVec(value), rounded = bits + 0x7fff + (bits >> 16 & 1);
  return shortened(value == value ? rounded >> 16 : BitVec{} + 0x7fc0);
}

// The portable versions make no denormal float, which XLA's threads would flush to zero.
FLUXLET_INLINE Vec from_float16(HalfBits half) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(half));
#elif defined(__F16C__) && defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(half));
#elif defined(FLUXLET_NEON)
  return Vec(vcvt_f32_f16(float16x4_t(half)));
#else
  const BitVec bits = extended(half);
  const IntVec size = IntVec(bits & 0x7fff), normal = (size << 13) + (112 << 23);
  const IntVec small = IntVec(__builtin_convertvector(size, Vec) * 0x1p-24f);
  const IntVec result = size < 0x400 ? small : size < 0x7c00 ? normal : normal + (112 << 23);
  return Vec(BitVec(result) | (bits & 0x8000) << 16);
#endif
}

FLUXLET_INLINE HalfBits to_float16(Vec value) {
#if defined(__AVX512F__)
  return HalfBits(_mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__F16C__) && defined(__AVX2__)
  return HalfBits(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(FLUXLET_NEON)
  return HalfBits(vcvt_f16_f32(float32x4_t(value)));
#else
  const IntVec size = IntVec(smaller(splat(65536), Vec(BitVec(value) & 0x7fffffff)));
  const BitVec normal = (BitVec(size) - (112 << 23) + 0xfff + (BitVec(size) >> 13 & 1)) >> 13;
  // The last place of a float near 0.5 is that of a denormal float16.
  const BitVec small = BitVec(Vec(size) + 0.5f) - (126 << 23);
  const BitVec result = (size < (113 << 23) ? small : normal) | (BitVec(value) >> 16 & 0x8000);
  return shortened(value == value ? result : BitVec{} + 0x7e00);
#endif
}

template <ElementType kType>
struct Storage<Half<kType>> {
  static constexpr bool kBrain = kType == ElementType::kBFloat16;

  static FLUXLET_INLINE Vec load(const Half<kType>* from, int64_t count = kLanes) {
    return kBrain ? from_bfloat16(load_bits(from, count)) : from_float16(load_bits(from, count));
  }
  static FLUXLET_INLINE void store(Half<kType>* to, Vec value, int64_t count = kLanes) {
    store_bits(to, kBrain ? to_bfloat16(value) : to_float16(value), count);
  }
};

template <class From, class To>
FLUXLET_INLINE void convert(const From* from, int64_t count, To* to) {
  for_each_vector(count, [&](int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
    store(to + j, load(from + j, lanes), lanes);
  });
}

// A pointer to numbers of any floating type. Code that passes these on is compiled once, and only
// the loops that `visit` them are compiled for each type.
class Numbers {
 public:
  Numbers() = default;
  template <class T>
  Numbers(const T* data) : data_(const_cast<T*>(data)), type_(kElementType<T>) {}

  explicit operator bool() const { return data_; }

  Numbers operator+(int64_t count) const {
    Numbers later;
    visit([&](auto* data) { later = data + count; });
    return later;
  }

  // Null unless the numbers are of that type.
  template <class T>
  T* as() const {
    return type_ == kElementType<T> ? static_cast<T*>(data_) : nullptr;
  }

  template <class Visit>
  void visit(Visit visit) const {
    if (type_ == ElementType::kBFloat16) return visit(as<BFloat16>());
    type_ == ElementType::kFloat16 ? visit(as<Float16>()) : visit(as<float>());
  }

 private:
  void* data_ = nullptr;
  ElementType type_ = ElementType::kFloat32;
};

}  // namespace fluxlet

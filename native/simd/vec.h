// The vector type that every kernel is written over. A port is a width and a register count.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define FLUXLET_INLINE inline __attribute__((always_inline))
#define FLUXLET_UNROLL _Pragma("GCC unroll 64")

namespace fluxlet {

#if defined(__AVX512F__)
constexpr int64_t kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int64_t kLanes = 8, kRegisters = 16;
#elif defined(FLUXLET_NEON)
constexpr int64_t kLanes = 4, kRegisters = 32;
#else
constexpr int64_t kLanes = 4, kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(kLanes * sizeof(float))));
using IntVec = int32_t __attribute__((vector_size(kLanes * sizeof(float))));

// Subtracting zero keeps -0 and NaN, so it compiles to a bare broadcast.
FLUXLET_INLINE Vec splat(float value) { return value - Vec{}; }

// A typedef, because Clang ignores `aligned` on the right of a `using`.
typedef float UnalignedVec __attribute__((vector_size(kLanes * sizeof(float)), aligned(4)));
static_assert(alignof(UnalignedVec) == 4);

// How numbers that are stored as T become a Vec, and back. Arithmetic is always in float.
template <class T>
struct Storage;

template <>
struct Storage<float> {
  static FLUXLET_INLINE Vec load(const float* from) {
    return *reinterpret_cast<const UnalignedVec*>(from);
  }

  static FLUXLET_INLINE void store(float* to, Vec value) {
    *reinterpret_cast<UnalignedVec*>(to) = value;
  }

  static FLUXLET_INLINE Vec load(const float* from, int64_t count) {
    if (__builtin_expect(count >= kLanes, 1)) return load(from);
#if defined(__AVX512F__)
    return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif defined(__AVX2__)
    return _mm256_maskload_ps(from, __m256i(IntVec{0, 1, 2, 3, 4, 5, 6, 7} < int32_t(count)));
#else
    return Vec{count > 0 ? from[0] : 0, count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
#endif
  }

  static FLUXLET_INLINE void store(float* to, Vec value, int64_t count) {
    if (__builtin_expect(count >= kLanes, 1)) return store(to, value);
#if defined(__AVX512F__)
    _mm512_mask_storeu_ps(to, (1u << count) - 1, value);
#elif defined(__AVX2__)
    // A masked store takes tens of cycles on AMD before Zen 4.
    __m128 part = _mm256_castps256_ps128(value);
    if (count & 4) _mm_storeu_ps(to, part), part = _mm256_extractf128_ps(value, 1), to += 4;
    if (count & 2) std::memcpy(to, &part, 8), part = _mm_movehl_ps(part, part), to += 2;
    if (count & 1) _mm_store_ss(to, part);
#else
    if (count > 0) to[0] = value[0];
    if (count > 1) to[1] = value[1];
    if (count > 2) to[2] = value[2];
#endif
  }
};

template <class T>
FLUXLET_INLINE Vec load(const T* from) {
  return Storage<T>::load(from);
}

template <class T>
FLUXLET_INLINE void store(T* to, Vec value) {
  Storage<T>::store(to, value);
}

// Reads min(count, kLanes) numbers and fills the other lanes with zero. `count` is not negative.
template <class T>
FLUXLET_INLINE Vec load(const T* from, int64_t count) {
  return Storage<T>::load(from, count);
}

// Writes the first min(count, kLanes) lanes. `count` is not negative.
template <class T>
FLUXLET_INLINE void store(T* to, Vec value, int64_t count) {
  Storage<T>::store(to, value, count);
}

// Keeps NaN.
FLUXLET_INLINE Vec relu(Vec value) { return Vec{} > value ? Vec{} : value; }

// Interleaves the lower (kHalf = 0) or upper halves of two vectors.
template <int kHalf, int... kLane>
FLUXLET_INLINE Vec zip(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kHalf * kLanes / 2 + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, IntVec{(kHalf * kLanes / 2 + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

FLUXLET_INLINE void transpose(Vec (&rows)[kLanes]) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
  FLUXLET_UNROLL
  for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    Vec mixed[kLanes];
    FLUXLET_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = zip<0>(rows[i], rows[i + kLanes / 2], lanes);
      mixed[2 * i + 1] = zip<1>(rows[i], rows[i + kLanes / 2], lanes);
    }
    FLUXLET_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
}

}  // namespace fluxlet

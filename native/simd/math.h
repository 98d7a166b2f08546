// Reductions and elementary functions of vectors, accurate to a few units in the last place.
#pragma once

#include <limits>

#include "simd/vec.h"

namespace fluxlet {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

// These stand in for <cmath>, whose special functions GCC would instantiate in every file.
FLUXLET_INLINE float square_root(float x) { return __builtin_sqrtf(x); }
FLUXLET_INLINE double square_root(double x) { return __builtin_sqrt(x); }
FLUXLET_INLINE float logarithm(float x) { return __builtin_logf(x); }

using BitVec = uint32_t __attribute__((vector_size(sizeof(Vec))));

// Like x86's instructions, these give `b` if either number is NaN.
FLUXLET_INLINE Vec larger(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

FLUXLET_INLINE Vec smaller(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(0xffff, a, b);
#elif defined(__AVX2__)
  return _mm256_min_ps(a, b);
#else
  return a < b ? a : b;
#endif
}

// Keeps NaN.
FLUXLET_INLINE Vec clamp(Vec x, float low, float high) {
  return smaller(splat(high), larger(splat(low), x));
}

namespace detail {

using Lanes = std::make_integer_sequence<int, kLanes>;

template <int... kLane>
FLUXLET_INLINE IntVec numbered(std::integer_sequence<int, kLane...>) {
  return IntVec{kLane...};
}

template <int kDistance, int... kLane>
FLUXLET_INLINE Vec exchanged(Vec x, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(x, x, (kLane ^ kDistance)...);
#else
  return __builtin_shuffle(x, IntVec{(kLane ^ kDistance)...});
#endif
}

// exp(x) = power * (1 + rest * series), where power is 2^n and |rest| <= log(2) / 2.
struct Exponential {
  Vec power, rest, series;

  // For x in [-88, 89], at whose ends the power's bits are those of 0 and of infinity.
  FLUXLET_INLINE explicit Exponential(Vec x) {
    // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits; 127 is the bias.
    constexpr float kRounder = 12582912 + 127;
    const Vec rounded = x * 1.44269504f + kRounder;
    power = Vec(BitVec(rounded) << 23);
    rest = x - (rounded - kRounder) * 0.693147181f;
    series = rest * (1.f / 720) + 1.f / 120;
    series = (((series * rest + 1.f / 24) * rest + 1.f / 6) * rest + 0.5f) * rest + 1;
  }
};

}  // namespace detail

// 0, 1, 2, ...
FLUXLET_INLINE IntVec lane_numbers() { return detail::numbered(detail::Lanes()); }

// The first `count` lanes of `x`, and `filler` in the others.
FLUXLET_INLINE Vec first_lanes(Vec x, int64_t count, float filler = 0) {
  if (__builtin_expect(count >= kLanes, 1)) return x;
  return lane_numbers() < int32_t(count) ? x : splat(filler);
}

template <int kDistance = kLanes / 2>
FLUXLET_INLINE float sum_of_lanes(Vec x) {
  if constexpr (kDistance == 0) {
    return x[0];
  } else {
    return sum_of_lanes<kDistance / 2>(x + detail::exchanged<kDistance>(x, detail::Lanes()));
  }
}

template <int kDistance = kLanes / 2>
FLUXLET_INLINE float largest_lane(Vec x) {
  if constexpr (kDistance == 0) {
    return x[0];
  } else {
    return largest_lane<kDistance / 2>(larger(x, detail::exchanged<kDistance>(x, detail::Lanes())));
  }
}

// Calls body(offset, count) for each vector of `size` numbers. The count is a constant in all calls
// but the last, so that the tests in `load` and `store` compile away.
template <class Body>
FLUXLET_INLINE void for_each_vector(int64_t size, Body body) {
  int64_t offset = 0;
  for (; offset + kLanes <= size; offset += kLanes) body(offset, kLanes);
  if (offset < size) body(offset, size - offset);
}

// Marks a lambda that must become part of its caller's loop.
#define FLUXLET_INLINE_LAMBDA __attribute__((always_inline))

// Adds `count` rows, which lie `step` apart, to the `size` numbers of `total`, in order.
inline void add_rows(const float* rows, int64_t count, int64_t step, int64_t size, float* total) {
  for_each_vector(size, [&](int64_t j, int64_t lanes) {
    Vec sum = load(total + j, lanes);
    for (int64_t i = 0; i < count; ++i) sum += load(rows + i * step + j, lanes);
    store(total + j, sum, lanes);
  });
}

FLUXLET_INLINE float dot(const float* a, const float* b, int64_t size) {
  Vec sum = {};
  for_each_vector(size, [&](int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
    sum += load(a + j, lanes) * load(b + j, lanes);
  });
  return sum_of_lanes(sum);
}

FLUXLET_INLINE Vec square_root(Vec value) {
  FLUXLET_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) value[lane] = square_root(value[lane]);
  return value;
}

// Exactly 0 below -87.7, and infinite above 88.4.
FLUXLET_INLINE Vec exp(Vec x) {
  const detail::Exponential e(clamp(x, -88, 89));
  return e.power * (e.rest * e.series + 1);
}

FLUXLET_INLINE Vec sigmoid(Vec x) { return 1 / (1 + exp(-x)); }

// Through exp(2x) - 1, taken without cancellation so that small results keep their digits.
FLUXLET_INLINE Vec tanh(Vec x) {
  const detail::Exponential e(clamp(x + x, -20, 20));
  const Vec less_one = e.power * (e.rest * e.series) + (e.power - 1);
  return less_one / (less_one + 2);
}

}  // namespace fluxlet

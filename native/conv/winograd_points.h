// The one-dimensional transforms of Winograd's F(4, 3), at the points 0, +a, -a, +b, -b and
// infinity. A tile of outputs is from_products(from_filter(w) * from_inputs(x)); the filter
// gradient takes the transposes of two of these.
#pragma once

#include "simd/vec.h"

namespace fluxlet::winograd {

// These points lose less in float32 than the textbook's 1 and 2.
constexpr float a = 0.625f, b = 1.5f, aa = a * a, bb = b * b;
constexpr float kAtZero = 1 / (aa * bb), kAtA = 1 / (2 * aa * (aa - bb)),
                kAtB = 1 / (2 * bb * (bb - aa));

FLUXLET_INLINE void from_inputs(const Vec (&x)[6], Vec (&out)[6]) {
  const Vec even_a = x[4] - bb * x[2], odd_a = x[3] - bb * x[1];
  const Vec even_b = x[4] - aa * x[2], odd_b = x[3] - aa * x[1];
  out[0] = x[4] - (aa + bb) * x[2] + aa * bb * x[0];
  out[1] = even_a + a * odd_a, out[2] = even_a - a * odd_a;
  out[3] = even_b + b * odd_b, out[4] = even_b - b * odd_b;
  out[5] = x[5] - (aa + bb) * x[3] + aa * bb * x[1];
}

FLUXLET_INLINE void from_filter(const Vec (&w)[3], Vec (&out)[6]) {
  const Vec even_a = kAtA * w[0] + kAtA * aa * w[2], even_b = kAtB * w[0] + kAtB * bb * w[2];
  out[0] = kAtZero * w[0];
  out[1] = even_a + kAtA * a * w[1], out[2] = even_a - kAtA * a * w[1];
  out[3] = even_b + kAtB * b * w[1], out[4] = even_b - kAtB * b * w[1];
  out[5] = w[2];
}

FLUXLET_INLINE void from_products(const Vec (&m)[6], Vec (&out)[4]) {
  const Vec even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
  out[0] = m[0] + even_a + even_b;
  out[1] = a * odd_a + b * odd_b;
  out[2] = aa * even_a + bb * even_b;
  out[3] = m[5] + a * aa * odd_a + b * bb * odd_b;
}

// The transpose of from_products.
FLUXLET_INLINE void from_gradients(const Vec (&dy)[4], Vec (&out)[6]) {
  const Vec even_a = dy[0] + aa * dy[2], odd_a = dy[1] + aa * dy[3];
  const Vec even_b = dy[0] + bb * dy[2], odd_b = dy[1] + bb * dy[3];
  out[0] = dy[0];
  out[1] = even_a + a * odd_a, out[2] = even_a - a * odd_a;
  out[3] = even_b + b * odd_b, out[4] = even_b - b * odd_b;
  out[5] = dy[3];
}

// The transpose of from_filter.
FLUXLET_INLINE void from_sums(const Vec (&s)[6], Vec (&out)[3]) {
  const Vec even_a = s[1] + s[2], odd_a = s[1] - s[2], even_b = s[3] + s[4], odd_b = s[3] - s[4];
  out[0] = kAtZero * s[0] + kAtA * even_a + kAtB * even_b;
  out[1] = kAtA * a * odd_a + kAtB * b * odd_b;
  out[2] = s[5] + kAtA * aa * even_a + kAtB * bb * even_b;
}

// Applies `kLine` along both axes of a square. get(i, line) fills its i-th line, or returns false
// for one of zeros. put(i, j, value) takes the results, with i, the line, changing fastest.
template <int kIn, int kOut, void (*kLine)(const Vec (&)[kIn], Vec (&)[kOut]), class Get, class Put>
FLUXLET_INLINE void transform(Get get, Put put) {
  Vec halfway[kIn][kOut], line[kIn], result[kOut];
  FLUXLET_UNROLL
  for (int i = 0; i < kIn; ++i) {
    if (__builtin_expect(get(i, line), true)) {
      kLine(line, halfway[i]);
    } else {
      FLUXLET_UNROLL
      for (int j = 0; j < kOut; ++j) halfway[i][j] = Vec{};
    }
  }
  FLUXLET_UNROLL
  for (int j = 0; j < kOut; ++j) {
    FLUXLET_UNROLL
    for (int i = 0; i < kIn; ++i) line[i] = halfway[i][j];
    kLine(line, result);
    FLUXLET_UNROLL
    for (int i = 0; i < kOut; ++i) put(i, j, result[i]);
  }
}

}  // namespace fluxlet::winograd

// The smooth activations, with their derivatives.
#pragma once

#include "simd/math.h"

namespace fluxlet {

// Each smooth activation is x times a gate between 0 and 1.
struct Gate {
  Vec value, slope;
};

FLUXLET_INLINE Gate swish_gate(Vec x) {
  const Vec gate = sigmoid(x);
  return {gate, gate - gate * gate};
}

// (1 + tanh(u)) / 2 is sigmoid(2u).
FLUXLET_INLINE Gate gelu_tanh_gate(Vec x) {
  constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
  // The gate is flat out there, and a square that overflowed would make its slope NaN.
  const Vec square = smaller(splat(1e4f), x * x);
  const Gate outer = swish_gate(x * (kLinear + kCubic * square));
  return {outer.value, outer.slope * (kLinear + 3 * kCubic * square)};
}

// The normal distribution's tail by Abramowitz and Stegun's formula 26.2.17, good to 7.5e-8.
FLUXLET_INLINE Gate gelu_erf_gate(Vec x) {
  const Vec density = 0.398942280f * exp(-0.5f * x * x);
  const Vec t = 1 / (1 + 0.2316419f * larger(-x, x));
  const Vec high_terms = (1.330274429f * t - 1.821255978f) * t + 1.781477937f;
  const Vec tail = density * t * ((high_terms * t - 0.356563782f) * t + 0.319381530f);
  return {x > 0 ? 1 - tail : tail, density};
}

}  // namespace fluxlet

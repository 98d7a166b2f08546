#include "array.h"
#include "dense/matmul.h"
#include "simd/math.h"

namespace fluxlet {
namespace {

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

template <Gate (*gate_of)(Vec)>
void apply_gate(float* values, float* slopes, int64_t count) {
  for_each_vector(count, [&](int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
    const Vec x = load(values + j, lanes);
    const Gate gate = gate_of(x);
    store(values + j, x * gate.value, lanes);
    if (slopes) store(slopes + j, gate.value + x * gate.slope, lanes);
  });
}

}  // namespace

Activation activation_named(std::string_view name) {
  if (name == "identity") return Activation::kIdentity;
  if (name == "relu") return Activation::kRelu;
  if (name == "gelu_erf") return Activation::kGeluErf;
  if (name == "gelu_tanh") return Activation::kGeluTanh;
  if (name == "swish") return Activation::kSwish;
  throw ArgumentError("there is no activation named " + std::string(name));
}

void activate(const Matmul& m, int64_t offset, int64_t count) {
  float* values = m.c + offset;
  float* slopes = m.slopes ? m.slopes + offset : nullptr;
  switch (m.activation) {
    case Activation::kIdentity:
      return;
    case Activation::kRelu:
      return for_each_vector(count, [&](int64_t j, int64_t lanes) {
        store(values + j, relu(load(values + j, lanes)), lanes);
      });
    case Activation::kGeluErf:
      return apply_gate<gelu_erf_gate>(values, slopes, count);
    case Activation::kGeluTanh:
      return apply_gate<gelu_tanh_gate>(values, slopes, count);
    case Activation::kSwish:
      return apply_gate<swish_gate>(values, slopes, count);
  }
}

}  // namespace fluxlet

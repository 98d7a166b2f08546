// The passes that BatchNorm and GroupNorm share: y = activation((x - mean) * scale + bias), with
// numbers for each channel. Going back they compute the activation's input again, to read no y.
#pragma once

#include "gemm/result.h"
#include "norm/channels.h"

namespace fluxlet {

inline Activation activation_of(const Call& call) {
  return activation_named(call.option<std::string_view>("activation"));
}

// For each channel, the sum of x - centre; and then for each, the sum of its square.
void sum_offsets(const Channels& channels, Numbers x, const Repeated& centre, double* totals);

// All its large arrays have the type of x.
class Normalization {
 public:
  template <class MeanOf, class ScaleOf>
  Normalization(const Channels& channels, Numbers x, Activation activation, MeanOf mean,
                ScaleOf scale, const float* bias)
      : channels_(channels),
        x_(x),
        activation_(activation),
        mean_(channels, mean),
        scale_(channels, scale),
        bias_(channels, [=](int64_t c) { return bias ? bias[c] : 0; }) {}

  const float* scale() const { return scale_; }

  void apply(Numbers y) const;

  // With g the gradient of the activation's input: for each channel, the sum of g * (x - mean); and
  // then for each, the sum of g.
  void sum_gradients(Numbers dy, double* totals) const;

  // dx = g * scale - shift - slope * (x - mean)
  void pull_back(Numbers dy, const Repeated& shift, const Repeated& slope, Numbers dx) const;

 private:
  template <class Visit>
  void with_view(Visit visit) const;

  const Channels& channels_;
  Numbers x_;
  Activation activation_;
  Repeated mean_, scale_, bias_;
};

}  // namespace fluxlet

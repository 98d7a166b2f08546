// Checks a backward kernel against finite differences of a forward pass written in double.
#pragma once

#include <cmath>
#include <string>

#include "tests/harness.h"

namespace fluxlet::testing {

inline Doubles widened(const Floats& numbers) { return {numbers.begin(), numbers.end()}; }

inline double inner(const Doubles& a, const Floats& b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += a[i] * b[i];
  return sum;
}

// `loss()` reads `x`. Its slope along a random direction must be the one that `gradient` gives.
template <class Loss>
void expect_gradient(const Floats& gradient, Doubles& x, const Loss& loss, std::string_view what) {
  constexpr double kStep = 1e-6;
  const Doubles start = x, direction = widened(normal(x.size()));
  const auto loss_at = [&](double distance) {
    for (size_t i = 0; i < x.size(); ++i) x[i] = start[i] + distance * direction[i];
    return loss();
  };
  const double slope = (loss_at(kStep) - loss_at(-kStep)) / (2 * kStep);
  x = start;
  const double error = std::abs(inner(direction, gradient) - slope);
  const double scale = 1 + std::sqrt(inner(widened(gradient), gradient));
  expect(error <= 2e-5 * scale, std::string(what) + " is off by " + std::to_string(error));
}

}  // namespace fluxlet::testing

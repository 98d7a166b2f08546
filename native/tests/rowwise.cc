#include <algorithm>
#include <cmath>

#include "tests/differences.h"

namespace fluxlet::testing {
namespace {

Doubles normalised(const Doubles& x, const Doubles& weight, const Doubles& bias, bool centre) {
  const size_t size = weight.size();
  Doubles y;
  for (size_t row = 0; row < x.size(); row += size) {
    double mean = 0, variance = 0;
    for (size_t j = 0; j < size; ++j) mean += centre * x[row + j] / size;
    for (size_t j = 0; j < size; ++j) variance += std::pow(x[row + j] - mean, 2) / size;
    for (size_t j = 0; j < size; ++j) {
      y.push_back((x[row + j] - mean) / std::sqrt(variance + 0.1) * weight[j] + bias[j]);
    }
  }
  return y;
}

FLUXLET_TEST(layer_norm_and_its_gradient) {
  for (int trial = 0; trial < 24; ++trial) {
    const int64_t rows = trial ? between(1, 9) : 1500, size = trial ? between(1, 70) : 67;
    const bool centre = trial % 2 == 0, affine = trial % 3 != 1;
    const Floats x = normal(rows * size), dy = normal(rows * size);
    const Floats w = affine ? normal(size) : Floats(size, 1),
                 b = affine ? normal(size) : Floats(size);
    const Shape all = {rows, size}, each = {size};
    const Given weight = Given(w, each).only_if(affine), bias = Given(b, each).only_if(affine);
    const Options options = {{"centre", centre}, {"eps", 0.1}};
    const auto y = run("layer_norm", {{x, all}, weight, bias}, {all}, options);
    const auto gradients =
        run("layer_norm_grad", {{x, all}, weight, {dy, all}}, {all, each, each}, options);
    Doubles wide[] = {widened(x), widened(w), widened(b)};
    const auto expected = [&] { return normalised(wide[0], wide[1], wide[2], centre); };
    expect_close(y[0], expected(), "y");
    for (int i = 0; i < 3; ++i) {
      expect_gradient(gradients[i], wide[i], [&] { return inner(expected(), dy); }, "a gradient");
    }
  }
}

FLUXLET_TEST(cross_entropy_and_its_gradient) {
  for (int trial = 0; trial < 20; ++trial) {
    const int64_t rows = trial ? between(1, 9) : 50, classes = trial ? between(2, 40) : 1301;
    const Floats x = normal(rows * classes), dlosses = normal(rows);
    std::vector<int32_t> labels(rows);
    for (int32_t& label : labels) label = between(0, classes - 1);
    Doubles wide = widened(x);
    const auto expected = [&] {
      Doubles losses;
      for (int64_t i = 0; i < rows; ++i) {
        double total = 0;
        for (int64_t j = 0; j < classes; ++j) total += std::exp(wide[i * classes + j]);
        losses.push_back(std::log(total) - wide[i * classes + labels[i]]);
      }
      return losses;
    };
    const Shape all = {rows, classes}, each = {rows};
    const auto y = run("cross_entropy", {Given(x, all), Given(labels, each)}, {each, each, each});
    const auto dx =
        run("cross_entropy_grad",
            {{x, all}, {labels, each}, {y[1], each}, {y[2], each}, {dlosses, each}}, {all});
    expect_close(y[0], expected(), "losses");
    expect_gradient(dx[0], wide, [&] { return inner(expected(), dlosses); }, "dlogits");
  }
}

FLUXLET_TEST(cross_entropy_never_follows_a_stray_label) {
  const Floats x = normal(6), dlosses = normal(2);
  const std::vector<int32_t> labels = {-1, 3};
  const Shape all = {2, 3}, each = {2};
  const auto y = run("cross_entropy", {Given(x, all), Given(labels, each)}, {each, each, each});
  const auto dx =
      run("cross_entropy_grad",
          {{x, all}, {labels, each}, {y[1], each}, {y[2], each}, {dlosses, each}}, {all});
  for (const Floats& result : {y[0], dx[0]}) {
    expect(std::all_of(result.begin(), result.end(), [](float v) { return std::isnan(v); }), "NaN");
  }
}

}  // namespace
}  // namespace fluxlet::testing

#include <cmath>

#include "tests/harness.h"

namespace fluxlet::testing {
namespace {

constexpr std::string_view kActivations[] = {"identity", "relu", "gelu_erf", "gelu_tanh", "swish"};

double activated(int64_t activation, double x) {
  const double values[] = {
      x, std::max(x, 0.0), x * std::erfc(-x / std::sqrt(2)) / 2,
      x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2,
      x / (1 + std::exp(-x))};
  return values[activation];
}

// Normal numbers, except that each row is zeros with a chance of `padding` percent.
Floats padded(int64_t rows, int64_t width, int padding) {
  Floats numbers = normal(rows * width);
  for (int64_t row = 0; padding && row < rows; ++row) {
    if (between(1, 100) <= padding) std::fill_n(&numbers[row * width], width, 0.0f);
  }
  return numbers;
}

void check_forward(int64_t rows, int64_t in, int64_t out, bool transposed, int64_t activation,
                   int padding = 0) {
  Floats x = padded(rows, in, padding);
  for (float& number : x) number *= 2 / std::sqrt(in);
  const Floats w = normal(in * out), b = normal(out);
  const bool biased = !padding && between(0, 1), smooth = activation > 1;
  Doubles y, slopes;
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < out; ++j) {
      double sum = biased ? b[j] : 0;
      for (int64_t k = 0; k < in; ++k)
        sum += x[i * in + k] * w[transposed ? j * in + k : k * out + j];
      y.push_back(activated(activation, sum));
      if (smooth) slopes.push_back((activated(activation, sum + 1e-6) - y.back()) / 1e-6);
    }
  }
  const Given weight(w, transposed ? Shape{out, in} : Shape{in, out});
  const auto results = run(
      "dense", {Given(x, {rows, in}), weight, Given(b, {out}).only_if(biased)},
      {Shape{rows, out}, Shape{smooth * rows, out}},
      {{"transposed", transposed}, {"activation", kActivations[activation]}, {"slopes", smooth}});
  expect_close(results[0], y, "y");
  expect_close(results[1], slopes, "slopes");
}

void check_weight_gradient(int64_t rows, int64_t in, int64_t out, int padding = 0) {
  const Floats x = normal(rows * in), dy = padded(rows, out, padding);
  Doubles dw(in * out), db(out);
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < out; ++j) {
      db[j] += dy[i * out + j];
      for (int64_t k = 0; k < in; ++k) dw[k * out + j] += x[i * in + k] * dy[i * out + j];
    }
  }
  const auto results = run("dense_grad_weight", {Given(x, {rows, in}), Given(dy, {rows, out})},
                           {Shape{in, out}, Shape{out}});
  expect_close(results[0], dw, "dw");
  expect_close(results[1], db, "db");
}

FLUXLET_TEST(dense_on_small_random_shapes) {
  for (int trial = 0; trial < 60; ++trial) {
    const int64_t rows = between(1, 20), in = between(1, 40), out = between(3, 70);
    check_forward(rows, in, out, trial % 2, trial % 5);
    check_weight_gradient(rows, in, out);
  }
}

FLUXLET_TEST(dense_in_several_blocks) {
  for (const bool transposed : {false, true}) {
    check_forward(610, 21, 70, transposed, 1);
    check_forward(13, 530, 131, transposed, 3);
    check_forward(37, 70, 1 + 3 * transposed, transposed, 2);
    check_forward(10, 9, 1100, transposed, 2);
    check_forward(1, 301, 709, transposed, 4);
    check_forward(8, 250, 600, transposed, 1);
  }
  check_weight_gradient(1600, 19, 33);
  check_weight_gradient(1100, 131, 1);
  check_weight_gradient(70, 5, 3);
  check_weight_gradient(300, 310, 10);
  check_weight_gradient(7, 100, 1100);
}

FLUXLET_TEST(dense_with_rows_of_zeros) {
  for (const int padding : {40, 98}) {
    check_forward(520, 65, 67, padding == 40, 0, padding);
    check_weight_gradient(520, 67, 65, padding);
  }
}

}  // namespace
}  // namespace fluxlet::testing

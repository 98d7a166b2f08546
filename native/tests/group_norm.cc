#include <cmath>

#include "tests/harness.h"

namespace fluxlet::testing {
namespace {

constexpr double kEps = 1e-3;

double activated(std::string_view name, double x) {
  if (name == "swish") return x / (1 + std::exp(-x));
  if (name == "gelu_erf") return x * (1 + std::erf(x / std::sqrt(2))) / 2;
  if (name == "gelu_tanh")
    return x * (1 + std::tanh(0.7978845608 * (x + 0.044715 * x * x * x))) / 2;
  return x;
}

struct Truth {
  Doubles y, dx, dweight, dbias;
};

// Standardises the numbers of each set; set_of(i) is below `sets`.
template <class SetOf>
Truth by_definition(const Floats& x, const Floats& weight, const Floats& bias, const Floats& dy,
                    std::string_view activation, int64_t sets, SetOf set_of) {
  const int64_t size = x.size(), channels = weight.size(), count = size / sets;
  Doubles mean(sets), var(sets, kEps), standard(size), dstandard(size), shift(sets), slope(sets);
  Truth truth = {Doubles(size), Doubles(size), Doubles(channels), Doubles(channels)};
  for (int64_t i = 0; i < size; ++i) mean[set_of(i)] += double(x[i]) / count;
  for (int64_t i = 0; i < size; ++i) var[set_of(i)] += std::pow(x[i] - mean[set_of(i)], 2) / count;
  for (int64_t i = 0; i < size; ++i) {
    const int64_t set = set_of(i), c = i % channels;
    standard[i] = (x[i] - mean[set]) / std::sqrt(var[set]);
    const double input = standard[i] * weight[c] + bias[c];
    const double g =
        dy[i] * (activated(activation, input + 1e-5) - activated(activation, input - 1e-5)) / 2e-5;
    truth.y[i] = activated(activation, input), dstandard[i] = g * weight[c];
    truth.dweight[c] += g * standard[i], truth.dbias[c] += g;
    shift[set] += dstandard[i] / count, slope[set] += dstandard[i] * standard[i] / count;
  }
  for (int64_t i = 0; i < size; ++i) {
    const int64_t set = set_of(i);
    truth.dx[i] = (dstandard[i] - shift[set] - standard[i] * slope[set]) / std::sqrt(var[set]);
  }
  return truth;
}

void expect_truth(const Truth& truth, const Floats& y, const Floats& dx, const Floats& dweight,
                  const Floats& dbias) {
  expect_close(y, truth.y, "y");
  expect_close(dx, truth.dx, "dx");
  expect_close(dweight, truth.dweight, "dweight");
  expect_close(dbias, truth.dbias, "dbias");
}

constexpr std::string_view kActivations[] = {"identity", "swish", "gelu_erf", "gelu_tanh"};

void check_group_norm(const Shape& all, int64_t groups, std::string_view activation) {
  const int64_t channels = all[-1], size = all.size() / all[0];
  const Shape each = {channels};
  const Floats x = normal(all.size()), dy = normal(all.size());
  const Floats weight = normal(channels), bias = normal(channels);
  const Options options = {{"eps", kEps}, {"groups", groups}, {"activation", activation}};
  const std::vector<Given> inputs = {{x, all}, {weight, each}, {bias, each}, {dy, all}};
  const auto d = run("group_norm_grad", inputs, {all, each, each}, options);
  const auto set_of = [&](int64_t i) {
    return i / size * groups + i % channels * groups / channels;
  };
  expect_truth(by_definition(x, weight, bias, dy, activation, all[0] * groups, set_of),
               run("group_norm", inputs, {all}, options)[0], d[0], d[1], d[2]);
}

FLUXLET_TEST(group_norm_of_random_shapes) {
  for (int i = 0; i < 24; ++i) {
    const int64_t groups = between(1, 9);
    check_group_norm({between(1, 5), between(4, 90), groups * between(1, 7)}, groups,
                     kActivations[i % 4]);
  }
  check_group_norm({1, 11'001, 12}, 3, "identity");
  check_group_norm({9, 100, 64}, 32, "swish");
}

FLUXLET_TEST(batch_norm_before_a_smooth_activation) {
  for (const std::string_view activation : kActivations) {
    const int64_t channels = between(2, 70);
    const Shape all = {between(4, 300), channels}, each = {channels};
    const Floats x = normal(all.size()), dy = normal(all.size());
    const Floats weight = normal(channels), bias = normal(channels);
    const Options options = {{"eps", kEps}, {"activation", activation}, {"shards", int64_t{1}}};
    const auto moments = run("batch_moments", {Given(x, all)}, {each, each});
    std::vector<Given> inputs = {{x, all},       {moments[0], each}, {moments[1], each},
                                 {weight, each}, {bias, each},       {dy, all}};
    const auto sums = run("gated_batch_norm_sums", inputs, {each, each}, options);
    for (const Floats& sum : sums) inputs.emplace_back(sum, each);
    const auto set_of = [&](int64_t i) { return i % channels; };
    expect_truth(by_definition(x, weight, bias, dy, activation, channels, set_of),
                 run("gated_batch_normalize", inputs, {all}, options)[0],
                 run("gated_batch_norm_gradient", inputs, {all}, options)[0], sums[0], sums[1]);
  }
}

}  // namespace
}  // namespace fluxlet::testing

#include <cmath>

#include "tests/harness.h"

namespace fluxlet::testing {
namespace {

// Around a vector, around a block, and enough in all to use the threads.
const std::vector<int64_t> kSizes = {1, 15, 0, 16, 67, 32768, 32769, 70001};

Given flat(const Floats& numbers) { return {numbers, {int64_t(numbers.size())}}; }

FLUXLET_TEST(norms_match_double) {
  for (const float scale : {1.0f, 1e25f}) {
    std::vector<Floats> arrays;
    std::vector<Given> inputs;
    Doubles expected;
    for (const int64_t size : kSizes) {
      double total = 0;
      for (float& x : arrays.emplace_back(normal(size))) x *= scale, total += double(x) * x;
      inputs.push_back(flat(arrays.back()));
      expected.push_back(std::sqrt(total));
    }
    expect_close(run("norms", inputs, {Shape{int64_t(kSizes.size())}})[0], expected, "norms");
  }
}

FLUXLET_TEST(norms_notice_a_bad_entry_in_any_lane) {
  constexpr int64_t kSize = 83;
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    for (int64_t i = 0; i < kSize; ++i) {
      Floats x = normal(kSize);
      x[i] = bad;
      expect(!std::isfinite(run("norms", {flat(x)}, {Shape{1}})[0][0]), "a finite norm");
    }
  }
}

FLUXLET_TEST(adam_matches_double_and_leaves_dead_arrays) {
  const size_t count = kSizes.size(), dead = 4;
  for (const int64_t threads : {1, 2, 8}) {
    Floats table;
    std::vector<Floats> gradients, state(3 * count);
    std::vector<Doubles> expected(3 * count);
    for (size_t a = 0; a < count; ++a) {
      const float step = 0.01f * (a + 1);
      table.insert(table.end(), {float(a != dead), 0.5f, 0.75f, 0.875f, step, 3, 0.001f, 0.125f});
      gradients.push_back(normal(kSizes[a]));
      for (const size_t k : {a, count + a, 2 * count + a}) state[k] = normal(kSizes[a]);
      for (int64_t i = 0; i < kSizes[a]; ++i) {
        double x = state[a][i], m = state[count + a][i];
        double v = state[2 * count + a][i] = std::abs(state[2 * count + a][i]);
        if (a != dead) {
          const double g = 0.5 * gradients[a][i];
          m = 0.75 * m + 0.25 * g;
          v = 0.875 * v + 0.125 * g * g;
          x -= step * m / (std::sqrt(3 * v) + 0.001) + 0.125 * x;
        }
        expected[a].push_back(x);
        expected[count + a].push_back(m);
        expected[2 * count + a].push_back(v);
      }
    }
    std::vector<Given> inputs = {Given(table, {int64_t(count), 8})}, outputs;
    for (const Floats& gradient : gradients) inputs.push_back(flat(gradient));
    for (const Floats& array : state) outputs.push_back(flat(array));
    run_into("adam_update", threads, inputs, outputs);
    for (size_t k = 0; k < state.size(); ++k) expect_close(state[k], expected[k], "adam_update");
  }
}

}  // namespace
}  // namespace fluxlet::testing

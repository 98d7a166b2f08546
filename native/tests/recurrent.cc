#include <algorithm>
#include <cmath>

#include "tests/differences.h"

namespace fluxlet::testing {
namespace {

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

struct Layer {
  bool lstm;
  int64_t examples, steps, units, width = (lstm ? 4 : 3) * units;
  std::vector<int32_t> lengths = {};
  Floats weight = {}, bias = {};
  // Offsets are added to the hidden state's terms, to give those a gradient.
  Doubles terms = {}, h = {}, c = {}, offsets = {};

  void step(int64_t row, double* h, double* c) const {
    Doubles hidden(&offsets[row * width], &offsets[row * width] + width);
    for (int64_t k = 0; k < units; ++k) {
      for (int64_t j = 0; j < width; ++j) hidden[j] += h[k] * weight[k * width + j];
    }
    for (int64_t j = 0; j < units; ++j) {
      const auto from_input = [&](int g) { return terms[row * width + g * units + j]; };
      const auto from_state = [&](int g) { return hidden[g * units + j] + bias[g * units + j]; };
      const auto gate = [&](int g) { return sigmoid(from_input(g) + from_state(g)); };
      if (lstm) {
        c[j] = gate(1) * c[j] + gate(0) * std::tanh(from_input(2) + from_state(2));
        h[j] = gate(3) * std::tanh(c[j]);
      } else {
        h[j] = gate(1) * h[j] + (1 - gate(1)) * std::tanh(from_input(2) + gate(0) * from_state(2));
      }
    }
  }

  // y, the last h and the last c.
  std::vector<Doubles> expected() const {
    std::vector<Doubles> out = {Doubles(examples * steps * units), h, c};
    for (int64_t n = 0; n < examples; ++n) {
      for (int64_t row = n * steps; row < n * steps + lengths[n]; ++row) {
        step(row, &out[1][n * units], &out[2][n * units]);
        std::copy_n(&out[1][n * units], units, &out[0][row * units]);
      }
    }
    return out;
  }
};

void check(Layer layer, bool ragged) {
  const bool lstm = layer.lstm;
  const int64_t state = layer.examples * layer.units, sequence = state * layer.steps;
  const int64_t all_terms = layer.examples * layer.steps * layer.width;
  const Floats terms = normal(all_terms), h = normal(state), c = normal(state);
  const Floats d[] = {normal(sequence), normal(state), normal(state)};
  layer.weight = normal(layer.units * layer.width), layer.bias = normal(layer.width);
  for (float& number : layer.weight) number /= std::sqrt(layer.units);
  for (int64_t n = 0; n < layer.examples; ++n) {
    layer.lengths.push_back(ragged ? between(0, layer.steps) : layer.steps);
  }
  layer.terms = widened(terms), layer.h = widened(h), layer.c = widened(c);
  layer.offsets.resize(all_terms);

  const void *lengths = ragged ? layer.lengths.data() : nullptr, *weight = layer.weight.data();
  const std::vector<int64_t> ints = {layer.examples, layer.steps, layer.units, true};
  std::vector<int64_t> sizes(2 + lstm, state);
  sizes[0] = sequence, sizes.push_back(all_terms), sizes.push_back(sequence);
  const auto out =
      run(lstm ? "lstm" : "gru",
          {lengths, terms.data(), h.data(), c.data(), weight, layer.bias.data()}, sizes, ints);
  const std::vector<Doubles> expected = layer.expected();
  for (int i = 0; i < 2 + lstm; ++i) expect_close(out[i], expected[i], "an output");

  const float *gates = out[2 + lstm].data(), *memos = out[3 + lstm].data();
  const auto gradients =
      run(lstm ? "lstm_grad" : "gru_grad",
          {lengths, gates, memos, lstm ? memos : out[0].data(), lstm ? c.data() : h.data(), weight,
           d[0].data(), d[1].data(), d[2].data()},
          {all_terms, state, lstm ? state : all_terms}, ints);
  const auto loss = [&] {
    const std::vector<Doubles> y = layer.expected();
    return inner(y[0], d[0]) + inner(y[1], d[1]) + inner(y[2], d[2]);
  };
  expect_gradient(gradients[0], layer.terms, loss, "dterms");
  expect_gradient(gradients[1], layer.h, loss, "dh");
  expect_gradient(gradients[2], lstm ? layer.c : layer.offsets, loss, "dc or dhidden");
}

FLUXLET_TEST(recurrent_layers_on_random_shapes) {
  for (int trial = 0; trial < 24; ++trial) {
    check({bool(trial & 1), between(1, 5), between(1, 5), between(1, 20)}, trial & 2);
  }
}

FLUXLET_TEST(recurrent_layers_shared_by_examples_and_by_units) {
  for (const bool lstm : {false, true}) {
    check({lstm, 101, 3, 30}, true);
    check({lstm, 3, 7, 210}, lstm);
  }
}

}  // namespace
}  // namespace fluxlet::testing

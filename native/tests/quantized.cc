#include <algorithm>
#include <cmath>
#include <cstring>

#include "tests/harness.h"

namespace fluxlet::testing {
namespace {

struct Case {
  int64_t rows, in, out;
  bool transposed;
  Floats x, in_scales, out_scales, bias;
  std::vector<int8_t> codes;

  Case(int64_t rows, int64_t in, int64_t out, bool transposed)
      : rows(rows),
        in(in),
        out(out),
        transposed(transposed),
        x(normal(rows * in)),
        in_scales(normal(in)),
        out_scales(normal(out)),
        bias(normal(out)),
        codes(in * out) {
    for (int8_t& code : codes) code = between(-128, 127);
  }

  std::vector<Given> inputs(const Given& given_x) const {
    return {given_x, Given(codes, transposed ? Shape{out, in} : Shape{in, out}),
            Given(in_scales, {in}), Given(out_scales, {out}), Given(bias, {out})};
  }

  Doubles expected() const {
    Doubles y;
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < out; ++j) {
        double sum = 0;
        for (int64_t k = 0; k < in; ++k) {
          sum +=
              double(x[i * in + k]) * in_scales[k] * codes[transposed ? j * in + k : k * out + j];
        }
        y.push_back(sum * out_scales[j] + bias[j]);
      }
    }
    return y;
  }

  Options options(std::string_view instructions = "none") const {
    return {{"transposed", transposed},
            {"activation", std::string_view("identity")},
            {"instructions", instructions}};
  }
};

// Rows, inputs and outputs: streamed alone and shared, then in one block and in several.
constexpr int64_t kShapes[][3] = {{1, 1, 3},   {1, 301, 443},  {5, 77, 19},  {8, 290, 260},
                                  {9, 3, 130}, {17, 530, 400}, {270, 40, 70}};

uint16_t truncated(float& number) {
  uint32_t bits;
  std::memcpy(&bits, &number, 4);
  bits &= 0xffff0000;
  std::memcpy(&number, &bits, 4);
  return bits >> 16;
}

FLUXLET_TEST(quantized_dense_in_both_layouts) {
  for (const auto& [rows, in, out] : kShapes) {
    for (const bool transposed : {false, true}) {
      const Case c(rows, in, out, transposed);
      const auto y =
          run("quantized_dense", c.inputs(Given(c.x, {rows, in})), {Shape{rows, out}}, c.options());
      expect_close(y[0], c.expected(), "y");
    }
  }
}

FLUXLET_TEST(quantized_dense_in_bfloat16) {
  constexpr ElementType kType = ElementType::kBFloat16;
  for (const auto& [rows, in, out] : kShapes) {
    for (const bool transposed : {false, true}) {
      Case c(rows, in, out, transposed);
      std::vector<uint16_t> x, y(rows * out);
      for (float& number : c.x) x.push_back(truncated(number));
      const Doubles expected = c.expected();
      double scale = 0;
      for (const double value : expected) scale = std::max(scale, std::abs(value));
      for (const std::string_view instructions : {"none", "software_vectors"}) {
        run_into("quantized_dense", 2, c.inputs(Given(x, kType, {rows, in})),
                 {Given(y, kType, {rows, out})}, c.options(instructions));
        for (size_t i = 0; i < y.size(); ++i) {
          const uint32_t bits = uint32_t(y[i]) << 16;
          float actual;
          std::memcpy(&actual, &bits, 4);
          expect(std::abs(actual - expected[i]) <= scale / 128, "y is not within its rounding");
        }
      }
    }
  }
}

FLUXLET_TEST(writing_to_a_cache_changes_only_the_new_slots) {
  constexpr ElementType kType = ElementType::kFloat16;
  for (const int32_t start : {-1, 0, 2, 9}) {
    std::vector<uint16_t> store(2 * 5 * 3, 1), tokens(2 * 2 * 3, 2);
    const Given cache(store, kType, {2, 5, 1, 3});
    const std::vector<int32_t> slot = {start};
    run_into("write_to_cache", 1, {cache, Given(tokens, kType, {2, 2, 1, 3}), Given(slot, {})},
             {cache});
    const int64_t first = std::clamp(start, 0, 3);
    for (int64_t i = 0; i < 30; ++i) {
      const int64_t place = i / 3 % 5 - first;
      expect(store[i] == (place == 0 || place == 1 ? 2 : 1), "a slot is wrong");
    }
  }
}

}  // namespace
}  // namespace fluxlet::testing

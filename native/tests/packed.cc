// The kernels with packed weights. The numbers are small integers, which bfloat16 holds exactly.
#include <cmath>
#include <cstring>
#include <string>

#include "simd/cpu.h"
#include "tests/harness.h"
#include "tests/windows.h"

FLUXLET_EXPORT bool fluxlet_bf16_runs(const char* name);

namespace fluxlet::testing {
namespace {

using Bits = std::vector<uint16_t>;

Floats integers(int64_t count) {
  Floats numbers(count);
  for (float& number : numbers) number = between(-2, 2);
  return numbers;
}

template <class Numbers>
Bits in_bfloat16(const Numbers& numbers) {
  Bits all;
  for (const float number : numbers) {
    uint32_t bits;
    std::memcpy(&bits, &number, sizeof bits);
    all.push_back((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  }
  return all;
}

// A kernel takes only the packing of its own instruction set, which this file does not know.
template <class Attempt>
void with_the_one_accepted(std::initializer_list<int64_t> widths, Attempt attempt) {
  int accepted = 0;
  for (const int64_t width : widths) {
    try {
      attempt(width), ++accepted;
    } catch (const ArgumentError&) {
    }
  }
  expect(accepted == 1, "exactly one packing is accepted");
}

struct Case {
  int64_t batch, inputs, outputs;
  Window axes;
  std::string_view activation = between(0, 1) ? "relu" : "identity";
  bool has_bias = between(0, 1), has_residual = between(0, 1);

  int64_t depth = volume(axes, &Axis::kernel) * inputs;
  Shape x_shape = shape_of(batch, axes, &Axis::input, inputs);
  Shape y_shape = shape_of(batch, axes, &Axis::output, outputs);
  Floats x = integers(x_shape.size()), w = integers(depth * outputs), bias = integers(outputs);
  Floats residual = integers(y_shape.size());

  Doubles expected() const {
    Doubles y(residual.size());
    for_each_pair(axes, batch, [&](int64_t from, int64_t to, int64_t tap) {
      for (int64_t i = 0; i < inputs; ++i) {
        for (int64_t o = 0; o < outputs; ++o) {
          y[to * outputs + o] += x[from * inputs + i] * w[(tap * inputs + i) * outputs + o];
        }
      }
    });
    for (size_t i = 0; i < y.size(); ++i) {
      y[i] += (has_bias ? bias[i % outputs] : 0) + (has_residual ? residual[i] : 0);
      if (activation == "relu" && y[i] < 0) y[i] = 0;
      if (activation == "swish") y[i] /= 1 + std::exp(-y[i]);
    }
    return y;
  }

  void check_floats(const char* kernel, const Floats& packed, const Shape& shape) const {
    const std::vector<Given> given = {Given(x, x_shape), Given(packed, shape),
                                      Given(bias, {outputs}).only_if(has_bias),
                                      Given(residual, y_shape).only_if(has_residual)};
    const WindowOptions window(axes);
    const Floats y = run(kernel, given, {y_shape}, window.with({{"activation", activation}}))[0];
    expect_close(y, expected(), kernel);
  }

  void check_bfloat16(const char* kernel, const Given& packed, std::string_view name) const {
    constexpr ElementType kType = ElementType::kBFloat16;
    const Bits a = in_bfloat16(x), c = in_bfloat16(residual);
    const WindowOptions window(axes);
    for (const int64_t threads : {1, 8}) {
      Bits y(c.size(), 0x7fff);
      run_into(kernel, threads,
               {Given(a, kType, x_shape), packed, Given(bias, {outputs}).only_if(has_bias),
                Given(c, kType, y_shape).only_if(has_residual)},
               {Given(y, kType, y_shape)},
               window.with({{"activation", activation}, {"instructions", name}}));
      expect(y == in_bfloat16(expected()), kernel);
    }
  }

  void check_panels(const char* kernel) const {
    with_the_one_accepted({8, 16, 64}, [&](int64_t width) {
      const Shape shape = {(outputs + width - 1) / width, depth, width};
      Floats packed(shape.size());
      for (size_t i = 0; i < w.size(); ++i) {
        const int64_t k = i / outputs, j = i % outputs;
        packed[(j / width * depth + k) * width + j % width] = w[i];
      }
      check_floats(kernel, packed, shape);
      if (activation != "swish") check_bfloat16(kernel, Given(packed, shape), "none");
    });
  }

  void check_points() const {
    constexpr double kPoints[] = {0, 0.625, -0.625, 1.5, -1.5};
    const auto factor = [&](int point, int tap) {
      if (point == 5) return double(tap == 2);
      double value = std::pow(kPoints[point], tap);
      for (int other = 0; other < 5; ++other) {
        if (other != point) value /= kPoints[point] - kPoints[other];
      }
      return value;
    };
    with_the_one_accepted({4, 8, 16}, [&](int64_t lanes) {
      const Shape shape = {36, (outputs + lanes - 1) / lanes, inputs, lanes};
      Floats packed(shape.size());
      for (int point = 0; point < 36; ++point) {
        for (int tap = 0; tap < 9; ++tap) {
          const double scale = factor(point / 6, tap / 3) * factor(point % 6, tap % 3);
          for (int64_t i = 0; i < inputs * outputs; ++i) {
            const int64_t k = i / outputs, j = i % outputs;
            packed[((point * shape[1] + j / lanes) * inputs + k) * lanes + j % lanes] +=
                scale * w[tap * inputs * outputs + i];
          }
        }
      }
      check_floats("packed_winograd", packed, shape);
    });
  }

  void check_strips(const char* kernel, std::string_view instructions) const {
    with_the_one_accepted({4, 8, 16}, [&](int64_t lanes) {
      const int64_t side = 2 * lanes, steps = (depth + side - 1) / side;
      const Shape shape = {(outputs + side - 1) / side, steps, 2, lanes, lanes, 2};
      Floats packed(shape.size());
      for (size_t i = 0; i < w.size(); ++i) {
        const int64_t k = i / outputs, j = i % outputs;
        const int64_t tile = (j / side * steps + k / side) * 2 + j % side / lanes;
        packed[((tile * lanes + k % side / 2) * lanes + j % lanes) * 2 + k % 2] = w[i];
      }
      const Bits halves = in_bfloat16(packed);
      check_bfloat16(kernel, Given(halves, ElementType::kBFloat16, shape), instructions);
    });
  }
};

Window line(int64_t rows) { return {make_axis(1, 1), make_axis(1, 1), make_axis(rows, 1)}; }

Window square(int64_t size, int64_t stride) {
  const Axis axis = make_axis(size, 3, stride, 1, between(0, 2), between(0, 2));
  return {make_axis(1, 1), axis, axis};
}

FLUXLET_TEST(products_with_packed_panels) {
  for (int i = 0; i < 20; ++i) {
    Case{between(1, 3), between(1, 20), between(1, 90), random_window(3)}.check_panels(
        "packed_conv");
  }
  Case{1, 800, 70, line(31), "swish"}.check_panels("packed_dense");
  Case{2, 24, 140, line(301)}.check_panels("packed_dense");
  Case{2, 90, 70, square(11, 2), "swish"}.check_panels("packed_conv");
}

FLUXLET_TEST(convolutions_with_transformed_filters) {
  for (int i = 0; i < 8; ++i) {
    Case{between(1, 2), between(1, 20), between(1, 40), square(between(3, 11), 1)}.check_points();
  }
  Case{3, 16, 16, square(20, 1)}.check_points();
  Case{7, 33, 130, square(9, 1)}.check_points();
}

FLUXLET_TEST(products_with_packed_strips) {
  for (const char* name :
       {"software_matrices", "software_vectors", "amx", "avx512_bf16", "bfdot"}) {
    if (!fluxlet_bf16_runs(name)) continue;
    Case{1, between(1, 40), between(1, 40), line(between(1, 40))}.check_strips("packed_dense",
                                                                               name);
    Case{1, 45, 150, line(270)}.check_strips("packed_dense", name);
    Case{2, 32, 37, square(7, between(1, 2))}.check_strips("packed_conv", name);
  }
}

}  // namespace
}  // namespace fluxlet::testing

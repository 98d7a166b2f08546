// LayerNorm, and RMSNorm, which is the same without centring.
// Options: `centre` and `eps`.
#include <algorithm>

#include "kernel.h"
#include "parallel/range.h"
#include "parallel/scratch.h"
#include "parallel/share.h"
#include "simd/half.h"
#include "simd/sums.h"

namespace fluxlet {
namespace {

struct Rows {
  int64_t count, size;
  bool centre;
  float eps;

  Rows(const Call& call, const Shape& shape)
      : count(shape.leading().size()),
        size(shape[-1]),
        centre(call.option<bool>("centre")),
        eps(call.option<double>("eps")) {}
  int64_t work() const { return 10 * count * ceil_div(size, kLanes); }
  Pieces pieces() const { return Pieces(count, std::min<int64_t>(count * size / 16384, 64)); }
};

// A row's statistics. The row is in the cache anyway, so the backward pass takes them again.
struct Standardiser {
  float mean = 0, scale;

  template <class T>
  FLUXLET_INLINE Standardiser(const Rows& rows, const T* x) {
    if (rows.centre) {
      // Summing distances from the first number keeps a large offset from costing digits.
      const float sum = row_sum(rows.size, [&](int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
        return load(x + j, lanes) - float(x[0]);
      });
      mean = float(x[0]) + sum / rows.size;
    }
    const float squares = row_sum(rows.size, [&](int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
      const Vec deviation = load(x + j, lanes) - mean;
      return deviation * deviation;
    });
    scale = 1 / square_root(squares / rows.size + rows.eps);
  }

  FLUXLET_INLINE Vec operator()(Vec x) const { return (x - mean) * scale; }
};

FLUXLET_INLINE Vec weighted(Vec value, const float* weight, int64_t j, int64_t lanes) {
  return weight ? value * load(weight + j, lanes) : value;
}

// `sums` holds the weight's gradient, then the bias's, each padded to whole vectors.
template <class T>
FLUXLET_INLINE void backward_row(const Rows& rows, const T* x, const float* weight, const T* dy,
                                 T* dx, float* sums) {
  const Standardiser standardise(rows, x);
  float* bias_sums = sums + round_up(rows.size, kLanes);
  const auto terms = [&](int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
    const Vec unit = first_lanes(standardise(load(x + j, lanes)), lanes), g = load(dy + j, lanes);
    store(sums + j, load(sums + j) + g * unit);
    store(bias_sums + j, load(bias_sums + j) + g);
    const Vec scaled = weighted(g, weight, j, lanes);
    return std::array<Vec, 2>{scaled, scaled * unit};
  };
  const auto [total, along] = row_sums<2>(rows.size, terms);
  const float shift = rows.centre ? total / rows.size : 0;
  const float slope = along / rows.size;
  for_each_vector(rows.size, [&](int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
    const Vec unit = standardise(load(x + j, lanes));
    const Vec g = weighted(load(dy + j, lanes), weight, j, lanes);
    store(dx + j, (g - shift - slope * unit) * standardise.scale, lanes);
  });
}

}  // namespace

// x, weight?, bias? -> y
FLUXLET_KERNEL(layer_norm, float, BFloat16, Float16) {
  const Shape shape = call.input_shape(0);
  const Rows rows(call, shape);
  const Pieces pieces = rows.pieces();
  const T* all_x = call.input<T>(0, shape);
  const float *weight = call.optional_input<float>(1, {rows.size}),
              *bias = call.optional_input<float>(2, {rows.size});
  T* all_y = call.output<T>(0, shape);
  share(call.team, rows.work(), pieces.count(), [&](int64_t piece) {
    for (auto [i, end] = pieces[piece]; i < end; ++i) {
      const T* x = all_x + i * rows.size;
      T* y = all_y + i * rows.size;
      const Standardiser standardise(rows, x);
      for_each_vector(rows.size, [&](int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
        const Vec scaled = weighted(standardise(load(x + j, lanes)), weight, j, lanes);
        store(y + j, bias ? scaled + load(bias + j, lanes) : scaled, lanes);
      });
    }
  });
}

// x, weight?, dy -> dx, dweight, dbias
FLUXLET_KERNEL(layer_norm_grad, float, BFloat16, Float16) {
  const Shape shape = call.input_shape(0);
  const Rows rows(call, shape);
  const Pieces pieces = rows.pieces();
  const T *x = call.input<T>(0, shape), *dy = call.input<T>(2, shape);
  const float* weight = call.optional_input<float>(1, {rows.size});
  T* dx = call.output<T>(0, shape);
  const int64_t padded = round_up(rows.size, kLanes);
  Scratch<> partial(pieces.count() * 2 * padded);
  share(call.team, 2 * rows.work(), pieces.count(), [&](int64_t piece) {
    // Neighbouring pieces would draw each other's sums from cache to cache.
    Scratch<> sums(2 * padded);
    std::fill_n(sums.data(), 2 * padded, 0.f);
    for (auto [i, end] = pieces[piece]; i < end; ++i) {
      const int64_t at = i * rows.size;
      backward_row(rows, x + at, weight, dy + at, dx + at, sums);
    }
    std::copy_n(sums.data(), 2 * padded, partial + piece * 2 * padded);
  });
  for (const int half : {0, 1}) {
    float* total = call.output<float>(1 + half, {rows.size});
    std::fill_n(total, rows.size, 0.f);
    add_rows(partial + half * padded, pieces.count(), 2 * padded, rows.size, total);
  }
}

}  // namespace fluxlet

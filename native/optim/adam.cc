// Adam's update of many arrays, in place and in one pass over their memory.
#include <cmath>

#include "kernel.h"
#include "optim/blocks.h"
#include "simd/vec.h"

namespace fluxlet {
namespace {

// A row of the first input.
struct Coefficients {
  float live, gradient_scale, beta1, beta2, step, second_scale, eps, decay;
};

FLUXLET_INLINE Vec square_root(Vec value) {
  FLUXLET_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) value[lane] = std::sqrt(value[lane]);
  return value;
}

template <class T>
struct Arrays {
  const T* gradient;
  float *weight, *first, *second;
};

template <class T>
void update(const Coefficients c, const T* gradient, float* weight, float* first, float* second,
            Range range) {
  const auto update_lanes = [&](int64_t i, int64_t count) {
    const Vec g = c.gradient_scale * load(gradient + i, count), x = load(weight + i, count);
    const Vec m = c.beta1 * load(first + i, count) + (1 - c.beta1) * g;
    const Vec v = c.beta2 * load(second + i, count) + (1 - c.beta2) * (g * g);
    const Vec change = c.step * m / (square_root(c.second_scale * v) + c.eps) + c.decay * x;
    store(first + i, m, count);
    store(second + i, v, count);
    store(weight + i, x - change, count);
  };
  int64_t i = range.begin;
  for (; i + kLanes <= range.end; i += kLanes) update_lanes(i, kLanes);
  if (i < range.end) update_lanes(i, range.end - i);
}

}  // namespace

// inputs: n rows of Coefficients, then n gradients.
// outputs: n weights, n first moments and n second moments, which hold their old values on entry.
FLUXLET_KERNEL(adam_update, float) {
  constexpr int64_t kColumns = sizeof(Coefficients) / sizeof(float);
  const int count = call.input_shape(0)[0];
  const auto* table =
      reinterpret_cast<const Coefficients*>(call.input<float>(0, {count, kColumns}));
  std::vector<Arrays<T>> arrays(count);
  Blocks blocks(count);
  for (int i = 0; i < count; ++i) {
    const Shape shape = call.input_shape(1 + i);
    arrays[i] = {call.input<T>(1 + i, shape), call.output<float>(i, shape),
                 call.output<float>(count + i, shape), call.output<float>(2 * count + i, shape)};
    blocks.add(shape.size());
  }
  blocks.for_each(call.team, [&](int64_t, int i, Range range) {
    const Arrays<T>& a = arrays[i];
    if (table[i].live != 0) update(table[i], a.gradient, a.weight, a.first, a.second, range);
  });
}

}  // namespace fluxlet

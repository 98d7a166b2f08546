// The 2-norm of each of many arrays. It is finite whenever every entry is, short of 3e38.
#include "kernel.h"
#include "optim/blocks.h"
#include "simd/math.h"

namespace fluxlet {
namespace {

// Independent sums, to hide the latency of a multiply-add.
constexpr int kChains = 4;

template <class T>
double sum_of_squares(const T* x, int64_t count) {
  Vec sums[kChains] = {};
  int64_t i = 0;
  for (; i + kChains * kLanes <= count; i += kChains * kLanes) {
    FLUXLET_UNROLL
    for (int chain = 0; chain < kChains; ++chain) {
      const Vec value = load(x + i + chain * kLanes);
      sums[chain] += value * value;
    }
  }
  for (; i < count; i += kLanes) {
    const Vec value = load(x + i, count - i);
    sums[0] += value * value;
  }
  for (int chain = 1; chain < kChains; ++chain) sums[0] += sums[chain];
  double total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += sums[0][lane];
  if (!__builtin_isinf(total)) return total;
  // The squares of an exploding gradient leave float32 long before the gradient does.
  total = 0;
  for (i = 0; i < count; ++i) total += double(x[i]) * double(x[i]);
  return total;
}

}  // namespace

// n arrays -> their n norms
FLUXLET_KERNEL(norms, float) {
  const int count = call.input_count();
  float* norms = call.output<float>(0, {count});
  std::vector<const T*> arrays(count);
  Blocks blocks(count);
  for (int i = 0; i < count; ++i) {
    const Shape shape = call.input_shape(i);
    arrays[i] = call.input<T>(i, shape);
    blocks.add(shape.size());
  }
  std::vector<double> partial(blocks.count());
  blocks.for_each(call.team, [&](int64_t block, int array, Range range) {
    partial[block] = sum_of_squares(arrays[array] + range.begin, range.size());
  });
  for (int64_t array = 0, block = 0; array < count; ++array) {
    double total = 0;
    while (block < blocks.count() && blocks.array_of(block) == array) total += partial[block++];
    norms[array] = float(square_root(total));
  }
}

}  // namespace fluxlet

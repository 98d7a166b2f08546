// The gradient of a bias, alone or behind a ReLU.
#include "norm/channels.h"

namespace fluxlet {
namespace {

template <class Term>
void sum_into(const Channels& channels, float* sums, Term term) {
  Scratch<double> totals(channels.count);
  channels.sum<1>(totals, [term](int64_t i, int64_t, int64_t lanes)
                              FLUXLET_INLINE_LAMBDA { return std::array<Vec, 1>{term(i, lanes)}; });
  std::copy_n(totals.data(), channels.count, sums);
}

// dy -> dbias
FLUXLET_KERNEL(bias_gradient, float, BFloat16, Float16) {
  const Shape shape = call.input_shape(0);
  const T* dy = call.input<T>(0, shape);
  sum_into(Channels(call.team, shape), call.output<float>(0, {shape[-1]}),
           [dy](int64_t i, int64_t lanes) { return read(dy + i, lanes); });
}

// dy, y -> the gradient before the ReLU, dbias
FLUXLET_KERNEL(relu_bias_gradient, float, BFloat16, Float16) {
  const Shape shape = call.input_shape(0);
  const T *dy = call.input<T>(0, shape), *y = call.input<T>(1, shape);
  T* passed = call.output<T>(0, shape);
  float* dbias = call.output<float>(1, {shape[-1]});
  sum_into(Channels(call.team, shape), dbias, [dy, y, passed](int64_t i, int64_t lanes) {
    const Vec gradient = read(y + i, lanes) <= 0 ? Vec{} : read(dy + i, lanes);
    write(passed + i, gradient, lanes);
    return gradient;
  });
}

}  // namespace
}  // namespace fluxlet

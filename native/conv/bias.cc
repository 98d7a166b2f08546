// The gradient of a bias, alone or behind a ReLU.
#include "norm/channels.h"

namespace fluxlet {
namespace {

template <class Term>
void sum_into(const Call& call, float* sums, Term term) {
  const Channels channels(call);
  Scratch<double> totals(channels.count);
  channels.sum<1>(totals, [term](int64_t i, int64_t, int64_t lanes)
                              FLUXLET_INLINE_LAMBDA { return std::array<Vec, 1>{term(i, lanes)}; });
  std::copy_n(totals.data(), channels.count, sums);
}

FLUXLET_KERNEL(bias_gradient) {
  sum_into(call, call.output(0),
           [dy = call.input(0)](int64_t i, int64_t lanes) { return read(dy + i, lanes); });
}

// (dy, y) to the gradient before the ReLU, and that of the bias.
FLUXLET_KERNEL(relu_bias_gradient) {
  const float *dy = call.input(0), *y = call.input(1);
  sum_into(call, call.output(1), [dy, y, passed = call.output(0)](int64_t i, int64_t lanes) {
    const Vec gradient = read(y + i, lanes) <= 0 ? Vec{} : read(dy + i, lanes);
    write(passed + i, gradient, lanes);
    return gradient;
  });
}

}  // namespace
}  // namespace fluxlet

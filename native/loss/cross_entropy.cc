// Softmax with the cross-entropy of one label a row. ints: rows, classes.
#include <cmath>

#include "kernel.h"
#include "parallel/range.h"
#include "parallel/share.h"
#include "simd/sums.h"

namespace fluxlet {
namespace {

// Logits of +inf become 0, and so share the probability.
FLUXLET_INLINE Vec shifted(Vec logits, float peak) {
  return logits == kInfinity ? Vec{} : logits - peak;
}

float largest(const float* x, int64_t size) {
  Vec peak = splat(-kInfinity);
  for_each_vector(size, [&](int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
    peak = larger(first_lanes(load(x + j, lanes), lanes, -kInfinity), peak);
  });
  return largest_lane(peak);
}

float sum_of_exponentials(const float* x, int64_t size, float peak) {
  return row_sum(size, [&](int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
    return exp(shifted(load(x + j, lanes), peak));
  });
}

template <class Body>
void for_each_row(const Call& call, const Body& body) {
  const int64_t rows = call.ints[0], work = rows * (20 * ceil_div(call.ints[1], kLanes) + 50);
  const Pieces pieces(rows, 8 * threads_for(call.team, work));
  share(call.team, work, pieces.count(), [&](int64_t piece) {
    for (auto [i, end] = pieces[piece]; i < end; ++i) body(i);
  });
}

}  // namespace

// logits, labels (int32) -> losses, peaks, totals. A label out of range makes the total NaN.
FLUXLET_KERNEL(cross_entropy) {
  const int64_t classes = call.ints[1];
  for_each_row(call, [&](int64_t i) {
    const float* x = call.input(0) + i * classes;
    const int32_t label = call.input<int32_t>(1)[i];
    const bool valid = label >= 0 && label < classes;
    const float peak = largest(x, classes);
    const float total = valid ? sum_of_exponentials(x, classes, peak) : NAN;
    call.output(0)[i] = valid ? std::log(total) - shifted(splat(x[label]), peak)[0] : NAN;
    call.output(1)[i] = peak;
    call.output(2)[i] = total;
  });
}

// logits, labels, peaks, totals, dlosses -> dlogits, which may take the place of the logits.
FLUXLET_KERNEL(cross_entropy_grad) {
  const int64_t classes = call.ints[1];
  for_each_row(call, [&](int64_t i) {
    const float* x = call.input(0) + i * classes;
    float* dx = call.output(0) + i * classes;
    const int32_t label = call.input<int32_t>(1)[i];
    const float peak = call.input(2)[i], dloss = call.input(4)[i];
    const float factor = dloss / call.input(3)[i];
    for_each_vector(classes, [&](int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
      store(dx + j, factor * exp(shifted(load(x + j, lanes), peak)), lanes);
    });
    if (label >= 0 && label < classes) dx[label] -= dloss;
  });
}

}  // namespace fluxlet

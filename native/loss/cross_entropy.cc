// Softmax with the cross-entropy of one label a row.
#include "kernel.h"
#include "loss/softmax_row.h"
#include "parallel/range.h"
#include "parallel/share.h"

namespace fluxlet {
namespace {

template <class Body>
void for_each_row(Team& team, const Shape& logits, const Body& body) {
  const int64_t rows = logits.leading().size(),
                work = rows * (20 * ceil_div(logits[-1], kLanes) + 50);
  const Pieces pieces(rows, 8 * threads_for(team, work));
  share(team, work, pieces.count(), [&](int64_t piece) {
    for (auto [i, end] = pieces[piece]; i < end; ++i) body(i);
  });
}

}  // namespace

// logits, labels (int32) -> losses, peaks, totals. A label out of range makes the total NaN.
FLUXLET_KERNEL(cross_entropy, float, BFloat16, Float16) {
  const Shape shape = call.input_shape(0), rows = shape.leading();
  const int64_t classes = shape[-1];
  const T* logits = call.input<T>(0, shape);
  const int32_t* labels = call.input<int32_t>(1, rows);
  float *losses = call.output<float>(0, rows), *peaks = call.output<float>(1, rows);
  float* totals = call.output<float>(2, rows);
  for_each_row(call.team, shape, [&](int64_t i) {
    const T* x = logits + i * classes;
    const int32_t label = labels[i];
    const bool valid = label >= 0 && label < classes;
    const float peak = largest(x, classes);
    const float total = valid ? sum_of_exponentials(x, classes, peak) : kNaN;
    losses[i] = valid ? logarithm(total) - shifted(splat(float(x[label])), peak)[0] : kNaN;
    peaks[i] = peak;
    totals[i] = total;
  });
}

// logits, labels, peaks, totals, dlosses -> dlogits, which may take the place of the logits.
FLUXLET_KERNEL(cross_entropy_grad, float, BFloat16, Float16) {
  const Shape shape = call.input_shape(0), rows = shape.leading();
  const int64_t classes = shape[-1];
  const T* logits = call.input<T>(0, shape);
  const int32_t* labels = call.input<int32_t>(1, rows);
  const float *peaks = call.input<float>(2, rows), *totals = call.input<float>(3, rows);
  const float* dlosses = call.input<float>(4, rows);
  T* dlogits = call.output<T>(0, shape);
  for_each_row(call.team, shape, [&](int64_t i) {
    const T* x = logits + i * classes;
    T* dx = dlogits + i * classes;
    const int32_t label = labels[i];
    const float peak = peaks[i], dloss = dlosses[i];
    const float factor = dloss / totals[i];
    const auto term = [&](Vec logit)
                          FLUXLET_INLINE_LAMBDA { return factor * exp(shifted(logit, peak)); };
    // The label's two terms nearly cancel, so they must not be rounded apart.
    const bool valid = label >= 0 && label < classes;
    const float chosen = valid ? term(splat(float(x[label])))[0] : 0;
    for_each_vector(classes, [&](int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
      fetch_next_row(x + j, classes);
      store(dx + j, term(load(x + j, lanes)), lanes);
    });
    if (valid) dx[label] = T(chosen - dloss);
  });
}

}  // namespace fluxlet

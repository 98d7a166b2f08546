// BatchNorm over all axes but the last.
#include "norm/normalization.h"

namespace fluxlet {
namespace {

// For kernels whose first inputs are x, mean, var, weight? and bias?. Options: `eps` and
// `activation`.
template <class T>
class BatchNorm {
 public:
  explicit BatchNorm(const Call& call)
      : call_(call),
        shape_(call.input_shape(0)),
        channels_(call.team, shape_),
        var_(per_channel(2)),
        eps_(call.option<double>("eps")),
        normalization_(
            channels_, call.input<T>(0, shape_), activation_of(call),
            [mean = per_channel(1)](int64_t c) { return mean[c]; },
            [this, weight = call.optional_input<float>(3, {channels_.count})](int64_t c) {
              return (weight ? weight[c] : 1) * inverse_deviation(c);
            },
            call.optional_input<float>(4, {channels_.count})) {}

  // With residual? as the next input -> y
  void normalize() const {
    normalization_.apply(call_.optional_input<T>(5, shape_), call_.output<T>(0, shape_));
  }

  // With dy, more_dy? and witness? as the next inputs -> dweight, dbias, then dx if the moments are
  // `fixed`, then g if the option `store` says so.
  void sums(bool fixed) const {
    const int64_t count = channels_.count;
    float *dweight = call_.output<float>(0, {count}), *dbias = call_.output<float>(1, {count});
    Scratch<double> totals(2 * count);
    T* passed = call_.option<bool>("store") ? call_.output<T>(2 + fixed, shape_) : nullptr;
    normalization_.sum_gradients(Upstream::of(call_, 5, passed), totals,
                                 fixed ? call_.output<T>(2, shape_) : nullptr);
    for (int64_t c = 0; c < count; ++c) {
      dweight[c] = totals[c] * inverse_deviation(c), dbias[c] = totals[count + c];
    }
  }

  // With dy and those two sums as the next inputs, gives dx. The sums are over as many arrays like
  // x as the option `shards` says.
  void gradient() const {
    const float rows = channels_.rows() * call_.option<int64_t>("shards");
    const float *dweight = per_channel(6), *dbias = per_channel(7);
    const float* scale = normalization_.scale();
    const Repeated slopes(
        channels_, [&](int64_t c) { return dweight[c] * inverse_deviation(c) / rows * scale[c]; });
    const Repeated shifts(channels_, [&](int64_t c) { return dbias[c] / rows * scale[c]; });
    normalization_.pull_back({call_.input<T>(5, shape_), {}, {}, {}}, shifts, slopes,
                             call_.output<T>(0, shape_));
  }

 private:
  const float* per_channel(int index) const { return call_.input<float>(index, {channels_.count}); }
  float inverse_deviation(int64_t c) const { return 1 / square_root(var_[c] + eps_); }

  const Call& call_;
  const Shape shape_;
  const Channels channels_;
  const float* var_;
  const float eps_;
  const Normalization normalization_;
};

// x -> mean, var
// One pass, about the mean of a sample of rows: that is near enough the true mean for the squares
// not to cancel.
FLUXLET_KERNEL(batch_moments, float, BFloat16, Float16) {
  const Shape shape = call.input_shape(0);
  const Channels channels(call.team, shape);
  const T* x = call.input<T>(0, shape);
  float *mean = call.output<float>(0, {channels.count}),
        *var = call.output<float>(1, {channels.count});
  const int64_t count = channels.count, rows = channels.rows(),
                samples = std::min<int64_t>(rows, 31);
  Scratch<double> totals(2 * count);
  std::fill_n(totals.data(), count, 0.0);
  for (int64_t i = 0; i < samples; ++i) {
    const T* row = x + (2 * i + 1) * rows / (2 * samples) * count;
    for (int64_t c = 0; c < count; ++c) totals[c] += float(row[c]);
  }
  const Repeated guess(channels, [&](int64_t c) { return totals[c] / samples; });
  sum_offsets(channels, x, guess, totals);
  for (int64_t c = 0; c < count; ++c) {
    const double offset = totals[c] / rows;
    mean[c] = guess[c] + offset;
    var[c] = std::max(totals[count + c] / rows - offset * offset, 0.0);
  }
}

FLUXLET_KERNEL(batch_normalize, float, BFloat16, Float16) { BatchNorm<T>(call).normalize(); }

FLUXLET_KERNEL(batch_norm_sums, float, BFloat16, Float16) { BatchNorm<T>(call).sums(false); }

FLUXLET_KERNEL(batch_norm_gradient, float, BFloat16, Float16) { BatchNorm<T>(call).gradient(); }

// With running statistics the backward pass is this one.
FLUXLET_KERNEL(fixed_norm_gradient, float, BFloat16, Float16) { BatchNorm<T>(call).sums(true); }

}  // namespace
}  // namespace fluxlet

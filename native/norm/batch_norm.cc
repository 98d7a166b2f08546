// BatchNorm over all axes but the last.
#include <cmath>

#include "norm/channels.h"

namespace fluxlet {
namespace {

// For kernels whose first inputs are x, mean, var, weight? and bias?, with the options `eps` and
// `relu`, which says that a ReLU follows.
template <class T>
class Normalization {
 public:
  Normalization(const Call& call, const Shape& shape, const Channels& channels)
      : x_(call.input<T>(0, shape)),
        var_(call.input<float>(2, {channels.count})),
        eps_(call.option<double>("eps")),
        relu_(call.option<bool>("relu")),
        mean_(channels,
              [mean = call.input<float>(1, {channels.count})](int64_t c) { return mean[c]; }),
        scale_(channels,
               [this, weight = call.optional_input<float>(3, {channels.count})](int64_t c) {
                 return (weight ? weight[c] : 1) * inverse_deviation(c);
               }),
        bias_(channels, [bias = call.optional_input<float>(4, {channels.count})](int64_t c) {
          return bias ? bias[c] : 0;
        }) {}

  float inverse_deviation(int64_t c) const { return 1 / std::sqrt(var_[c] + eps_); }

  // Small enough to live in registers.
  struct View {
    const T* x;
    const float *mean, *scale, *bias;
    bool relu;

    FLUXLET_INLINE Vec centred(int64_t i, int64_t j, int64_t lanes) const {
      return read(x + i, lanes) - load(mean + j);
    }
    FLUXLET_INLINE Vec affine(Vec centred, int64_t j) const {
      return centred * load(scale + j) + load(bias + j);
    }
    // Computing the ReLU's input again saves reading its output.
    FLUXLET_INLINE Vec passed(Vec dy, Vec centred, int64_t j) const {
      return relu ? (affine(centred, j) <= 0 ? Vec{} : dy) : dy;
    }
  };
  View view() const { return {x_, mean_, scale_, bias_, relu_}; }

 private:
  const T* x_;
  const float* var_;
  float eps_;
  bool relu_;
  Repeated mean_, scale_, bias_;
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
  channels.sum<2>(totals, [x, centre = guess.data()](int64_t i, int64_t j, int64_t lanes)
                              FLUXLET_INLINE_LAMBDA {
                                const Vec offset = read(x + i, lanes) - load(centre + j);
                                return std::array<Vec, 2>{offset, offset * offset};
                              });
  for (int64_t c = 0; c < count; ++c) {
    const double offset = totals[c] / rows;
    mean[c] = guess[c] + offset;
    var[c] = std::max(totals[count + c] / rows - offset * offset, 0.0);
  }
}

FLUXLET_KERNEL(batch_normalize, float, BFloat16, Float16) {
  const Shape shape = call.input_shape(0);
  const Channels channels(call.team, shape);
  const Normalization<T> normalization(call, shape, channels);
  channels.for_each([n = normalization.view(), y = call.output<T>(0, shape)](
                        int64_t i, int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
    const Vec value = n.affine(n.centred(i, j, lanes), j);
    write(y + i, n.relu ? relu(value) : value, lanes);
  });
}

// With dy as the next input, gives the gradients of the weight and the bias.
FLUXLET_KERNEL(batch_norm_sums, float, BFloat16, Float16) {
  const Shape shape = call.input_shape(0);
  const Channels channels(call.team, shape);
  const Normalization<T> normalization(call, shape, channels);
  float *dweight = call.output<float>(0, {channels.count}),
        *dbias = call.output<float>(1, {channels.count});
  Scratch<double> totals(2 * channels.count);
  channels.sum<2>(totals, [n = normalization.view(), dy = call.input<T>(5, shape)](
                              int64_t i, int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
    const Vec centred = n.centred(i, j, lanes), passed = n.passed(read(dy + i, lanes), centred, j);
    return std::array<Vec, 2>{passed * centred, passed};
  });
  for (int64_t c = 0; c < channels.count; ++c) {
    dweight[c] = totals[c] * normalization.inverse_deviation(c);
    dbias[c] = totals[channels.count + c];
  }
}

// With dy and those two sums as the next inputs, gives dx. The sums are over as many arrays like x
// as the option `shards` says.
FLUXLET_KERNEL(batch_norm_gradient, float, BFloat16, Float16) {
  const Shape shape = call.input_shape(0);
  const Channels channels(call.team, shape);
  const Normalization<T> normalization(call, shape, channels);
  const float rows = channels.rows() * call.option<int64_t>("shards");
  const float *dweight = call.input<float>(6, {channels.count}),
              *dbias = call.input<float>(7, {channels.count});
  const Repeated slopes(
      channels, [&](int64_t c) { return dweight[c] * normalization.inverse_deviation(c) / rows; });
  const Repeated means(channels, [&](int64_t c) { return dbias[c] / rows; });
  const T* dy = call.input<T>(5, shape);
  const float *slope = slopes, *mean = means;
  channels.for_each([=, n = normalization.view(), dx = call.output<T>(0, shape)](
                        int64_t i, int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
    const Vec centred = n.centred(i, j, lanes), passed = n.passed(read(dy + i, lanes), centred, j);
    write(dx + i, (passed - load(mean + j) - centred * load(slope + j)) * load(n.scale + j), lanes);
  });
}

}  // namespace
}  // namespace fluxlet

// BatchNorm. Ints: the size of x, its channels, whether ReLU follows, and the number of shards.
#include <cmath>

#include "norm/channels.h"

namespace fluxlet {
namespace {

// For kernels whose first inputs are x, mean, var, weight or null, and bias or null.
class Normalization {
 public:
  Normalization(const Call& call, const Channels& channels)
      : call_(call),
        mean_(channels, [&](int64_t c) { return call.input(1)[c]; }),
        scale_(channels,
               [&](int64_t c) {
                 return (call.input(3) ? call.input(3)[c] : 1) * inverse_deviation(c);
               }),
        bias_(channels, [&](int64_t c) { return call.input(4) ? call.input(4)[c] : 0; }) {}

  float inverse_deviation(int64_t c) const {
    return 1 / std::sqrt(call_.input(2)[c] + float(call_.reals[0]));
  }

  // Small enough to live in registers.
  struct View {
    const float *x, *mean, *scale, *bias;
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
  View view() const { return {call_.input(0), mean_, scale_, bias_, call_.ints[2] != 0}; }

 private:
  const Call& call_;
  Repeated mean_, scale_, bias_;
};

// One pass, about the mean of a sample of rows: that is near enough the true mean for the squares
// not to cancel.
FLUXLET_KERNEL(batch_moments) {
  const Channels channels(call);
  const float* x = call.input(0);
  const int64_t count = channels.count, rows = channels.rows(),
                samples = std::min<int64_t>(rows, 31);
  Scratch<double> totals(2 * count);
  std::fill_n(totals.data(), count, 0.0);
  for (int64_t i = 0; i < samples; ++i) {
    const float* row = x + (2 * i + 1) * rows / (2 * samples) * count;
    for (int64_t c = 0; c < count; ++c) totals[c] += row[c];
  }
  const Repeated guess(channels, [&](int64_t c) { return totals[c] / samples; });
  channels.sum<2>(totals, [x, centre = guess.data()](int64_t i, int64_t j, int64_t lanes)
                              FLUXLET_INLINE_LAMBDA {
                                const Vec offset = read(x + i, lanes) - load(centre + j);
                                return std::array<Vec, 2>{offset, offset * offset};
                              });
  for (int64_t c = 0; c < count; ++c) {
    const double offset = totals[c] / rows;
    call.output(0)[c] = guess[c] + offset;
    call.output(1)[c] = std::max(totals[count + c] / rows - offset * offset, 0.0);
  }
}

FLUXLET_KERNEL(batch_normalize) {
  const Channels channels(call);
  const Normalization normalization(call, channels);
  channels.for_each([n = normalization.view(), y = call.output(0)](
                        int64_t i, int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
    const Vec value = n.affine(n.centred(i, j, lanes), j);
    write(y + i, n.relu ? relu(value) : value, lanes);
  });
}

// With dy as the next input, gives the gradients of the weight and the bias.
FLUXLET_KERNEL(batch_norm_sums) {
  const Channels channels(call);
  const Normalization normalization(call, channels);
  Scratch<double> totals(2 * channels.count);
  channels.sum<2>(totals, [n = normalization.view(), dy = call.input(5)](
                              int64_t i, int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
    const Vec centred = n.centred(i, j, lanes), passed = n.passed(read(dy + i, lanes), centred, j);
    return std::array<Vec, 2>{passed * centred, passed};
  });
  for (int64_t c = 0; c < channels.count; ++c) {
    call.output(0)[c] = totals[c] * normalization.inverse_deviation(c);
    call.output(1)[c] = totals[channels.count + c];
  }
}

// With dy and those two sums as the next inputs, gives dx.
FLUXLET_KERNEL(batch_norm_gradient) {
  const Channels channels(call);
  const Normalization normalization(call, channels);
  const float rows = channels.rows() * call.ints[3];
  const Repeated slopes(channels, [&](int64_t c) {
    return call.input(6)[c] * normalization.inverse_deviation(c) / rows;
  });
  const Repeated means(channels, [&](int64_t c) { return call.input(7)[c] / rows; });
  const float *dy = call.input(5), *slope = slopes, *mean = means;
  channels.for_each([=, n = normalization.view(), dx = call.output(0)](
                        int64_t i, int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
    const Vec centred = n.centred(i, j, lanes), passed = n.passed(read(dy + i, lanes), centred, j);
    write(dx + i, (passed - load(mean + j) - centred * load(slope + j)) * load(n.scale + j), lanes);
  });
}

}  // namespace
}  // namespace fluxlet

// GroupNorm with the residual sum and the activation after it. An example stays in the cache from
// pass to pass, so the backward pass takes its statistics again.
// The first inputs are x, weight? and bias?. Options: `groups`, `eps` and `activation`.
#include "norm/normalization.h"

namespace fluxlet {
namespace {

struct Problem {
  Shape shape;
  int64_t examples, size, channels, groups;
  double eps;
  Activation activation;
  const float *weight, *bias;

  explicit Problem(const Call& call)
      : shape(call.input_shape(0)),
        examples(shape[0]),
        size(shape.size() / examples),
        channels(shape[-1]),
        groups(call.option<int64_t>("groups")),
        eps(call.option<double>("eps")),
        activation(activation_of(call)),
        weight(call.optional_input<float>(1, {channels})),
        bias(call.optional_input<float>(2, {channels})) {
    require(shape.rank() > 1 && groups > 0 && channels % groups == 0,
            "the groups must divide the channels of a batch");
  }

  // The same for some whole groups.
  Problem only(Range some) const {
    Problem part = *this;
    part.channels = some.size(), part.size = size / channels * some.size();
    part.groups = some.size() / (channels / groups);
    if (weight) part.weight += some.begin;
    if (bias) part.bias += some.begin;
    return part;
  }

  float weight_of(int64_t channel) const { return weight ? weight[channel] : 1; }

  // Turns each channel's total into its group's mean.
  void average_groups(double* totals) const {
    const int64_t width = channels / groups;
    for (double* group = totals; group < totals + channels; group += width) {
      std::fill_n(group, width, std::accumulate(group, group + width, 0.0) / (size / groups));
    }
  }
};

struct NoHelpers : ThreadPool {
  int64_t threads() const override { return 1; }
  void schedule(std::function<void()> task) override { task(); }
};

// Calls visit(part of the problem, example, first channel, channels). Threads take an example each.
// If there are too few they take some groups of one, or go through a large one together.
template <class Visit>
void for_each_part(Team& team, const Problem& p, Visit visit) {
  constexpr int64_t kLarge = 1 << 17;
  const Shape pixels = {p.size / p.channels, p.channels};
  if (p.size >= kLarge && p.examples % team.threads() != 0 && p.examples < 4 * team.threads()) {
    for (int64_t n = 0; n < p.examples; ++n) visit(p, n, 0, Channels(team, pixels));
    return;
  }
  const int64_t work = 32 * p.shape.size() / kLanes;
  const int64_t unit =
      round_up(Channels::kLeastSlice, std::lcm(p.channels / p.groups, int64_t{16}));
  const Pieces slices(p.channels, p.channels % 16 ? 1 : threads_for(team, work) / p.examples, unit);
  share(team, work, p.examples * slices.count(), [&](int64_t item) {
    const int64_t n = take_digit(item, p.examples);
    const Range some = slices[item];
    NoHelpers pool;
    Team alone(pool);
    visit(p.only(some), n, some.begin, Channels(alone, pixels).first(some.size()));
  });
}

// For each channel of one example, those of its group.
struct Moments {
  const Scratch<> mean, inverse_deviation;

  Moments(const Problem& p, const Channels& channels, Numbers x)
      : mean(p.channels), inverse_deviation(p.channels) {
    const Scratch<double> offsets(2 * p.channels);
    double* squares = offsets + p.channels;
    std::fill_n(mean.data(), p.channels, 0.f);
    // The second pass is about the mean that the first one found, so that nothing cancels.
    for (int pass = 0; pass < 2; ++pass) {
      sum_offsets(channels, x, Repeated(channels, [&](int64_t c) { return mean[c]; }), offsets);
      p.average_groups(offsets);
      for (int64_t c = 0; c < p.channels; ++c) mean[c] += offsets[c];
    }
    p.average_groups(squares);
    for (int64_t c = 0; c < p.channels; ++c) {
      const float var = std::max(squares[c] - offsets[c] * offsets[c], 0.0);
      inverse_deviation[c] = 1 / square_root(var + float(p.eps));
    }
  }
};

Normalization normalization_of(const Problem& p, const Channels& channels, Numbers x,
                               const Moments& moments) {
  return {channels,
          x,
          p.activation,
          [&](int64_t c) { return moments.mean[c]; },
          [&](int64_t c) { return p.weight_of(c) * moments.inverse_deviation[c]; },
          p.bias};
}

// `dweight` and `dbias` get this example's terms.
void pull_back(const Problem& p, const Channels& channels, Numbers x, const Upstream& upstream,
               Numbers dx, float* dweight, float* dbias) {
  const Moments moments(p, channels, x);
  const Normalization normalization = normalization_of(p, channels, x, moments);
  const float *inverse = moments.inverse_deviation, *scale = normalization.scale();
  const Scratch<double> along(2 * p.channels);
  double* across = along + p.channels;
  normalization.sum_gradients(upstream, along);
  for (int64_t c = 0; c < p.channels; ++c) {
    dweight[c] = along[c] * inverse[c], dbias[c] = across[c];
    along[c] *= double(scale[c]) * inverse[c] * inverse[c], across[c] *= scale[c];
  }
  p.average_groups(along), p.average_groups(across);
  const Repeated shifts(channels, [&](int64_t c) { return across[c]; });
  const Repeated slopes(channels, [&](int64_t c) { return along[c]; });
  normalization.pull_back(upstream, shifts, slopes, dx);
}

}  // namespace

// With residual? as the next input -> y
FLUXLET_KERNEL(group_norm, float, BFloat16, Float16) {
  const Problem p(call);
  const T *x = call.input<T>(0, p.shape), *residual = call.optional_input<T>(3, p.shape);
  T* y = call.output<T>(0, p.shape);
  for_each_part(call.team, p,
                [&](const Problem& part, int64_t n, int64_t first, const Channels& channels) {
                  const int64_t at = n * p.size + first;
                  const Moments moments(part, channels, x + at);
                  normalization_of(part, channels, x + at, moments)
                      .apply(residual ? residual + at : nullptr, y + at);
                });
}

// With dy, more_dy? and witness? as the next inputs -> dweight, dbias, dx, then g if there is a
// witness.
FLUXLET_KERNEL(group_norm_grad, float, BFloat16, Float16) {
  const Problem p(call);
  const T* x = call.input<T>(0, p.shape);
  T* dx = call.output<T>(2, p.shape);
  // Keeping g spares the last pass an exponential, but in half precision it would be rounded twice.
  T* spare = std::is_same_v<T, float> && p.activation > Activation::kRelu ? dx : nullptr;
  const Upstream upstream =
      Upstream::of(call, 3, call.has_input(5) ? call.output<T>(3, p.shape) : spare);
  const Scratch<> sums(p.examples * 2 * p.channels);
  for_each_part(
      call.team, p, [&](const Problem& part, int64_t n, int64_t first, const Channels& channels) {
        const int64_t at = n * p.size + first;
        float* dweight = sums + n * 2 * p.channels + first;
        pull_back(part, channels, x + at, upstream + at, dx + at, dweight, dweight + p.channels);
      });
  for (const int half : {0, 1}) {
    float* total = call.output<float>(half, {p.channels});
    std::fill_n(total, p.channels, 0.f);
    add_rows(sums + half * p.channels, p.examples, 2 * p.channels, p.channels, total);
  }
}

}  // namespace fluxlet

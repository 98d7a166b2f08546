// The data gradient for few input channels. A first product keeps the taps of a row apart, as if
// they were more channels, which fills the vectors. A second pass adds them where they overlap.
#include "conv/direct.h"
#include "parallel/scratch.h"
#include "parallel/share.h"

namespace fluxlet {
namespace {

constexpr int64_t kChunkFloats = 1 << 19, kMostFloats = 1 << 24;

Convolution with_taps_as_channels(Convolution conv) {
  Axis& width = conv.axes[2];
  conv.in_channels *= width.kernel;
  width = {width.output, width.output, 1, 1, 1, 0};
  return conv;
}

int64_t image_floats(const Convolution& conv) {
  return volume(conv.axes, &Axis::input) * conv.in_channels;
}

// Reads whole vectors of `apart`, whose other lanes are dropped.
template <class T>
void add_overlaps(const SweepAxis phase, int64_t channels, const float* apart, T* row) {
  const int64_t pitch = phase.filter.size * channels;
  const int64_t step = phase.tap_step * pitch + phase.filter.step * channels;
  for (int64_t i = 0; i < phase.count; ++i) {
    Vec sum{};
    int64_t pixel = phase.source[i], at = pixel * pitch + phase.filter.first * channels;
    for (int64_t tap = 0; tap < phase.taps; ++tap, pixel += phase.tap_step, at += step) {
      if (phase.source.holds(pixel)) sum += load(apart + at);
    }
    store(row + phase.target[i] * channels, sum, channels);
  }
}

}  // namespace

bool is_narrow(const Convolution& conv) {
  const Axis& width = conv.axes[2];
  if (conv.groups > 1 || conv.in_channels >= kLanes || width.kernel == 1) return false;
  // The vectors that a row takes, with taps as channels and without. The second pass is worth its
  // cost if the first saves a third of them.
  const int64_t apart = width.output * ceil_div(width.kernel * conv.in_channels, kLanes);
  const int64_t direct = width.input * width.kernel / width.stride;
  return (2 * conv.in_channels <= kLanes || 3 * apart <= 2 * direct) &&
         image_floats(with_taps_as_channels(conv)) <= kMostFloats;
}

void data_gradient_narrow(Team& team, const Convolution& conv, const Operands& operands) {
  Convolution wide = with_taps_as_channels(conv);
  const Axis& width = conv.axes[2];
  const std::vector<SweepAxis> phases = backward_phases(width, conv.flip);
  const Pieces chunks = Pieces::of_size(conv.batch, kChunkFloats / image_floats(wide));
  Scratch<> apart(chunks.largest() * image_floats(wide) + kLanes);
  for (int64_t chunk = 0; chunk < chunks.count(); ++chunk) {
    const Range images = chunks[chunk];
    const Numbers dy =
        operands.source + images.begin * volume(conv.axes, &Axis::output) * conv.out_channels;
    const Numbers dx = operands.target + images.begin * image_floats(conv);
    wide.batch = images.size();
    sweep_as_product(team, backward_sweeps(wide), {dy, operands.filter, apart.data()});

    const int64_t rows = images.size() * conv.axes[0].input * conv.axes[1].input;
    const Pieces pieces(rows, 4 * team.threads());
    share(team, 4 * rows * width.output * width.kernel, pieces.count(), [&](int64_t item) {
      for (int64_t row = pieces[item].begin, end = pieces[item].end; row < end; ++row) {
        for (const SweepAxis& phase : phases) {
          dx.visit([&](auto* all) {
            add_overlaps(phase, conv.in_channels, apart + row * width.output * wide.in_channels,
                         all + row * width.input * conv.in_channels);
          });
        }
      }
    });
  }
}

}  // namespace fluxlet

// Depthwise convolution: the implicit product, with each lane reading its own channel.
#include "conv/direct.h"
#include "conv/patches.h"
#include "parallel/partial_sums.h"

namespace fluxlet {
namespace {

// Long runs of channels stream well from memory; a box of them stays within the L2 cache.
constexpr int64_t kChannels = 256, kInputFloats = 64 * 1024;

Boxes boxes_for(const Sweep& sweep, const Pieces& channels) {
  // Fewer rows than a patch has would mostly copy their neighbours' inputs.
  const int64_t rows = std::min<int64_t>(sweep.axes[1].taps * sweep.axes[2].count, 1024);
  const int64_t lanes = round_up(channels.largest(), kLanes);
  return Boxes(sweep, std::max({pixels_in_cache(sweep, lanes, kInputFloats), rows, int64_t{16}}));
}

int64_t work_of(const Sweep& sweep) {
  return sweep.pixels() * (sweep.taps() + 8) * sweep.groups / kLanes;
}

void sweep_box(const Sweep& sweep, const Box& box, Range channels, const Operands& operands) {
  if (box.pixels() == 0) return;
  Scratch<int64_t> targets(box.pixels());
  target_pixels(sweep, box).list(targets);
  float* target = operands.target + channels.begin;
  if (sweep.taps() == 0) return clear_rows(target, targets, box.pixels(), channels.size());
  const int64_t step = round_up(channels.size(), kLanes);
  Scratch<> filter(sweep.taps() * step);
  float* row = filter;
  sweep.for_each_tap([&](int64_t tap) {
    pack(operands.filter + tap + channels.begin, 0, 1, channels.size(), row, step);
    row += step;
  });
  const Patches patches(sweep, box, operands.source, channels, 1, step > channels.size());
  multiply_lanewise({box.pixels(), sweep.taps(), channels.size(), patches.data(), patches.pixels(),
                     patches.taps(), filter, step, target, targets, false,
                     operands.epilogue.from_column(channels.begin)});
}

}  // namespace

void sweep_depthwise(Team& team, const std::vector<Sweep>& phases, const Operands& operands) {
  const Sweep& largest = phases.front();
  const Pieces channels = Pieces::of_size(largest.groups, kChannels, 16);
  const Boxes boxes = boxes_for(largest, channels);
  share(team, work_of(largest) * phases.size(), boxes.count() * channels.count(),
        [&](int64_t item) {
          const Range some_channels = channels[take_digit(item, channels.count())];
          for (const Sweep& phase : phases) {
            sweep_box(phase, boxes[item].within(phase), some_channels, operands);
          }
        });
}

void filter_gradient_depthwise(Team& team, const Convolution& conv, const float* x, const float* dy,
                               float* dw) {
  const Sweep sweep = forward_sweep(conv);
  const Pieces channels = Pieces::of_size(conv.groups, kChannels, 16);
  const Boxes boxes = boxes_for(sweep, channels);
  const Pieces parts(boxes.count(), PartialSums::wanted(channels.count()));
  const PartialSums sums(dw, conv.filter_size(), parts.count());
  Scratch<int64_t> rows(sweep.taps());
  int64_t* row = rows;
  sweep.for_each_tap([&](int64_t tap) { *row++ = tap; });

  share(team, work_of(sweep), channels.count() * parts.count(), [&](int64_t item) {
    const Range lanes = channels[take_digit(item, channels.count())], part = parts[item];
    const int64_t width = round_up(lanes.size(), kLanes);
    const bool ragged = width > lanes.size();
    for (int64_t i = part.begin; i < part.end; ++i) {
      const Box box = boxes[i];
      const Patches patches(sweep, box, x, lanes, 1, ragged);
      const float* factors = dy + target_pixels(sweep, box).first + lanes.begin;
      Scratch<> packed(ragged ? box.pixels() * width : 0);
      if (ragged) pack(factors, conv.groups, box.pixels(), lanes.size(), packed, width);
      multiply_lanewise({sweep.taps(), box.pixels(), lanes.size(), patches.data(), patches.taps(),
                         patches.pixels(), ragged ? packed : factors, ragged ? width : conv.groups,
                         sums[item] + lanes.begin, rows, i > part.begin});
    }
  });
  sums.add_up(team);
}

}  // namespace fluxlet

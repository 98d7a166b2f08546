// Depthwise convolution: the implicit product, with each lane reading its own channel.
#include "conv/direct.h"
#include "conv/patches.h"
#include "gemm/result.h"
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

// Few taps use each input too seldom to pay for a copy. So a box of long rows is visited in parts,
// of which only the thin ones at the sides touch padding. Half precision is copied anyway.
template <class Visit>
void for_each_part(const Sweep& sweep, const Box& box, Numbers source, Visit visit) {
  const SweepAxis& w = sweep.axes[2];
  const Range all = box.ranges[3];
  const int64_t past_last = w.source.size - w.source.first - (w.taps - 1) * w.tap_step;
  const Range inside{
      std::max(all.begin, ceil_div(std::max<int64_t>(-w.source.first, 0), w.source.step)),
      std::min(all.end, ceil_div(std::max<int64_t>(past_last, 0), w.source.step))};
  const bool long_rows = std::max(w.source.size, w.target.size) >= 48;
  if (!source.as<float>() || sweep.taps() > 9 || !long_rows || inside.size() <= 0)
    return visit(box);
  for (const Range columns : {inside, Range{all.begin, inside.begin}, Range{inside.end, all.end}}) {
    if (columns.size() > 0) visit(Box{{box.ranges[0], box.ranges[1], box.ranges[2], columns}});
  }
}

// Rounds the sums of a few pixels at a time, while they are in the L1 cache.
void multiply_and_round(Product<Table> p, Numbers target, Range channels) {
  constexpr int64_t kPixels = 24;
  const Scratch<> sums(kPixels * p.b_step);
  int64_t offsets[kPixels];
  for (int64_t i = 0; i < kPixels; ++i) offsets[i] = i * p.b_step;
  Result result = {target, 0, p.c_rows};
  p.c = sums, p.c_rows = offsets;
  for (int64_t left = p.rows; left > 0; left -= kPixels) {
    p.rows = std::min(left, kPixels);
    multiply_lanewise(p);
    result.finish(sums, p.b_step, {0, p.rows}, channels);
    p.a_rows += p.rows, result.rows += p.rows;
  }
}

void sweep_box(const Sweep& sweep, const Box& box, Range channels, const Operands& operands) {
  if (box.pixels() == 0) return;
  Scratch<int64_t> targets(box.pixels());
  target_pixels(sweep, box).list(targets);
  if (sweep.taps() == 0) {
    return clear_rows(operands.target + channels.begin, targets, box.pixels(), channels.size());
  }
  const int64_t step = round_up(channels.size(), kLanes);
  Scratch<> filter(sweep.taps() * step);
  float* row = filter;
  sweep.for_each_tap([&](int64_t tap) {
    pack(operands.filter + tap + channels.begin, 0, 1, channels.size(), row, step);
    row += step;
  });
  const Patches patches(sweep, box, operands.source, channels, 1, step > channels.size());
  float* floats = operands.target.as<float>();
  const Product<Table> product = {box.pixels(),
                                  sweep.taps(),
                                  channels.size(),
                                  patches.data(),
                                  patches.pixels(),
                                  patches.taps(),
                                  filter,
                                  step,
                                  floats ? floats + channels.begin : nullptr,
                                  targets,
                                  false,
                                  operands.epilogue.from_column(channels.begin)};
  floats ? multiply_lanewise(product) : multiply_and_round(product, operands.target, channels);
}

void sum_box(const Sweep& sweep, const Box& box, Range channels, Numbers x, Numbers dy, float* dw,
             Table rows) {
  const int64_t width = round_up(channels.size(), kLanes), pixels = box.pixels();
  const bool packs = width > channels.size() || !dy.as<float>();
  const Patches patches(sweep, box, x, channels, 1, packs);
  Scratch<int64_t> targets(pixels);
  target_pixels(sweep, box).list(targets);
  // The gradients of a run of pixels lie side by side.
  const int64_t run = box.ranges[3].size() == sweep.axes[2].count ? pixels : box.ranges[3].size();
  Scratch<> packed(packs ? run * width : 0);
  for (int64_t first = 0; first < pixels; first += run) {
    const int64_t at = targets[first] + channels.begin;
    if (packs)
      dy.visit(
          [&](auto* all) { pack(all + at, sweep.groups, run, channels.size(), packed, width); });
    multiply_lanewise({sweep.taps(), run, channels.size(), patches.data(), patches.taps(),
                       patches.pixels() + first, packs ? packed : dy.as<float>() + at,
                       packs ? width : sweep.groups, dw + channels.begin, rows, true});
  }
}

}  // namespace

void sweep_depthwise(Team& team, const std::vector<Sweep>& phases, const Operands& operands) {
  const Sweep& largest = phases.front();
  const Pieces channels = Pieces::of_size(largest.groups, kChannels, 16);
  const Boxes boxes = boxes_for(largest, channels);
  share(
      team, work_of(largest) * phases.size(), boxes.count() * channels.count(), [&](int64_t item) {
        const Range some_channels = channels[take_digit(item, channels.count())];
        for (const Sweep& phase : phases) {
          for_each_part(phase, boxes[item].within(phase), operands.source,
                        [&](const Box& part) { sweep_box(phase, part, some_channels, operands); });
        }
      });
}

void filter_gradient_depthwise(Team& team, const Convolution& conv, Numbers x, Numbers dy,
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
    clear_rows(sums[item] + lanes.begin, rows, sweep.taps(), lanes.size());
    for (int64_t i = part.begin; i < part.end; ++i) {
      for_each_part(sweep, boxes[i], x,
                    [&](const Box& box) { sum_box(sweep, box, lanes, x, dy, sums[item], rows); });
    }
  });
  sums.add_up(team);
}

}  // namespace fluxlet

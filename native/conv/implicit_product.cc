// Convolution as a matrix product whose left operand is read through tables.
#include "conv/borders.h"
#include "conv/direct.h"
#include "conv/patches.h"
#include "conv/pointwise.h"
#include "gemm/result.h"
#include "parallel/grid.h"
#include "parallel/partial_sums.h"

namespace fluxlet {
namespace {

// A panel of the filter this deep, a box's inputs and its outputs share the L2 cache.
constexpr int64_t kDepth = 512, kInputFloats = 96 * 1024, kOutputFloats = 128 * 1024;
// Packing the filter costs a few percent of using it on this many pixels.
constexpr int64_t kManyPixels = 512, kFewPixels = 96;
// Fetching and copying a number takes as long as this many multiplications of it.
constexpr int64_t kCopyCost = 6;
// So many numbers take about as long to read as one takes to come from memory.
constexpr int64_t kAhead = 512;
// Half-precision results are rounded this many columns at a time, which is whole cache lines.
constexpr int64_t kRounded = 64, kRoundedPanels = kRounded / kPanel;

void sweep_box(const Sweep& sweep, const Box& box, Range groups, Range columns,
               const Operands& operands) {
  const int64_t pixels = box.pixels();
  if (pixels == 0) return;
  Scratch<int64_t> targets(pixels);
  target_pixels(sweep, box).list(targets);
  if (sweep.taps() == 0) {
    for (int64_t group = groups.begin; group < groups.end; ++group) {
      clear_rows(operands.target + (group * sweep.columns + columns.begin), targets, pixels,
                 columns.size());
    }
    return;
  }
  const Pieces blocks = channel_blocks(sweep, kDepth);
  const Pieces panels = Pieces::of_size(columns.size(), kPanel, kLanes);
  Scratch<> packed(sweep.taps() * blocks.largest() * round_up(panels.largest(), kLanes));

  // A half-precision target's sums add up in scratch memory. With one block they need not wait
  // there for another, so every run of columns uses the same.
  float* const floats = operands.target.as<float>();
  const bool waits = blocks.count() > 1;
  const int64_t width = waits ? groups.size() * columns.size() : std::min(columns.size(), kRounded);
  Scratch<> sums(floats ? 0 : pixels * width);
  Scratch<int64_t> sum_rows(floats ? 0 : pixels);
  if (!floats) Lattice{0, {1, 1, 1, pixels}, {0, 0, 0, width}}.list(sum_rows);

  for (int64_t b = 0; b < blocks.count(); ++b) {
    const Range block = blocks[b];
    const bool last = b + 1 == blocks.count();
    const Patches patches(sweep, box, operands.source, channels_of(sweep, groups, block),
                          block.size());
    const float* stretch = as_stretch(sweep, box, block, operands.source);
    const float* ahead =
        stretch && floats ? beyond(stretch, kPanel * block.size() + kAhead) : nullptr;
    for (int64_t group = groups.begin; group < groups.end; ++group) {
      for (int64_t turn = 0; turn < panels.count(); ++turn) {
        // Only a panel of full width fetches ahead, so the last, which is the widest, goes first.
        const int64_t p = ahead ? panels.count() - 1 - turn : turn;
        const Range panel = panels[p] + columns.begin;
        const int64_t step = round_up(panel.size(), kLanes);
        const int64_t channel = group * sweep.columns + panel.begin;
        const int64_t run = panels[p - p % kRoundedPanels].begin, within = panels[p].begin - run;
        float* const run_sums = sums + (waits ? (group - groups.begin) * columns.size() + run : 0);
        pack_filter(sweep, operands.filter, group, block, panel, packed, step);
        multiply_fetching(
            {pixels, sweep.taps() * block.size(), panel.size(),
             patches.data() + (group - groups.begin) * sweep.depth, patches.pixels(),
             patches.taps(), packed, step, floats ? floats + channel : run_sums + within,
             floats ? targets : sum_rows, b > 0,
             last ? operands.epilogue.from_column(channel) : Epilogue{}},
            turn == 0 ? ahead : nullptr);
        if (!floats && last && ((p + 1) % kRoundedPanels == 0 || p + 1 == panels.count())) {
          Result{operands.target, 0, targets}.finish(run_sums, width, {0, pixels},
                                                     {channel - within, channel + panel.size()});
        }
      }
    }
  }
}

// Adds one box's share to the gradient of `block` and `columns` in each of `groups`.
void sum_box(const Sweep& sweep, const Box& box, Range groups, Range block, Range columns,
             Numbers x, Numbers dy, float* dw, Table rows, bool accumulate) {
  const int64_t stride = sweep.axes[2].source.step;
  const bool far_apart = sweep.source_channels() * stride % (stride > 1 ? 64 : 256) == 0;
  const Patches patches(sweep, box, x, channels_of(sweep, groups, block), block.size(), far_apart);
  const int64_t pixels = box.pixels(), channels = sweep.target_channels();
  // Lanes past a row's end do no harm, so long as they lie within the array.
  const int64_t first = target_pixels(sweep, box).first;
  const bool readable = sweep.columns % kLanes == 0 ||
                        first + pixels * channels + kLanes <= sweep.pixels() * channels;
  const bool is_packed = dy.as<float>() && channels <= kPanel && readable;
  const int64_t step = is_packed ? channels : std::min(round_up(columns.size(), kLanes), kPanel);
  Scratch<> packed(is_packed ? 0
                             : pixels * std::min(round_up(columns.size(), step), kPackedColumns));
  dy = dy + first;
  const float* stretch = as_stretch(sweep, box, block, x);
  for (int64_t group = groups.begin; group < groups.end; ++group) {
    const Range all = columns + group * sweep.columns;
    for (int64_t j = all.begin; j < all.end; j += kPanel) {
      const int64_t within = (j - all.begin) % kPackedColumns;
      if (!is_packed && step < kPanel) {
        dy.visit([&](auto* from) { pack(from + j, channels, pixels, all.size(), packed, step); });
      } else if (!is_packed && within == 0) {
        const Range some = {j, std::min(j + kPackedColumns, all.end)};
        dy.visit(
            [&](auto* from) { pack_strips<kPanel>(from, channels, {0, pixels}, some, packed); });
      }
      const Product<Table> product = {sweep.taps() * block.size(),
                                      pixels,
                                      std::min(kPanel, all.end - j),
                                      patches.data() + (group - groups.begin) * sweep.depth,
                                      patches.taps(),
                                      patches.pixels(),
                                      is_packed ? dy.as<float>() + j : packed + within * pixels,
                                      step,
                                      dw + j,
                                      rows,
                                      accumulate};
      // The first panel fetches the next box of x, and each of the others its share of dy.
      if (stretch && j > all.begin && all.size() == channels) {
        multiply_and_fetch(product, beyond(dy.as<float>(), pixels * (channels + j - kPanel)));
      } else {
        multiply_fetching(
            product, stretch && j == all.begin ? beyond(stretch, pixels * block.size()) : nullptr);
      }
    }
  }
}

}  // namespace

void sweep_as_product(Team& team, const std::vector<Sweep>& phases, const Operands& operands) {
  const Sweep& largest = phases.front();
  int64_t work = 0;
  for (const Sweep& phase : phases) work += phase.work() + phase.pixels();
  const Pieces bundles = bundles_of_groups(largest);
  const int64_t inputs = bundles.largest() * channel_blocks(largest, kDepth).largest();
  const int64_t pixels = std::clamp(pixels_in_cache(largest, inputs, kInputFloats), kFewPixels,
                                    largest.depth < 32 ? 2 * kManyPixels : kManyPixels);

  const int64_t to_fit =
      ceil_div(largest.columns * std::min(pixels, largest.pixels()), kOutputFloats);
  const BoxesAndColumns coarse = {Boxes(largest, pixels), Pieces(largest.columns, to_fit, 64)};
  const BoxesAndColumns cut = coarse.for_threads(largest, threads_for(team, work), bundles.count(),
                                                 {kCopyCost / 2, kCopyCost});
  const int64_t images = std::min(largest.batch, pixels * largest.batch / largest.pixels());
  const std::vector<Sweep> sweeps = images ? with_borders_apart(phases, images) : phases;

  share(team, work, cut.count() * bundles.count(), [&](int64_t item) {
    const Range some_columns = cut.columns[take_digit(item, cut.columns.count())];
    const Range groups = bundles[take_digit(item, bundles.count())];
    for (const Sweep& sweep : sweeps) {
      sweep_box(sweep, cut.boxes[item].within(sweep), groups, some_columns, operands);
    }
  });
}

void filter_gradient_as_product(Team& team, const Convolution& conv, Numbers x, Numbers dy,
                                float* dw) {
  const Sweep sweep = forward_sweep(conv);
  const Pieces bundles = bundles_of_groups(sweep);
  const Grid coarse = {channel_blocks(sweep, kDepth), Pieces::of_size(sweep.columns, 256, kLanes)};
  const int64_t inputs = bundles.largest() * coarse.rows.largest();
  const Boxes boxes(sweep, std::clamp<int64_t>(pixels_in_cache(sweep, inputs, 16384), 128, 256));
  const Pieces parts(boxes.count(), PartialSums::wanted(bundles.count() * coarse.count(),
                                                        sweep.pixels() / kManyPixels));
  const int64_t copies = bundles.count() * parts.count();
  const Grid grid = coarse.for_threads(threads_for(team, sweep.work()), copies,
                                       {kCopyCost, ceil_div(kCopyCost, sweep.taps())}, 16);
  const PartialSums sums(dw, conv.filter_size(), parts.count());

  share(team, sweep.work(), grid.count() * copies, [&](int64_t item) {
    const Range some_columns = grid.columns[take_digit(item, grid.columns.count())];
    const Range block = grid.rows[take_digit(item, grid.rows.count())];
    const Range groups = bundles[take_digit(item, bundles.count())];
    Scratch<int64_t> rows(sweep.taps() * block.size());
    int64_t* row = rows;
    sweep.for_each_tap([&](int64_t tap) {
      for (int64_t c = block.begin; c < block.end; ++c) *row++ = tap + c * conv.out_channels;
    });
    const Range part = parts[item];
    for (int64_t i = part.begin; i < part.end; ++i) {
      sum_box(sweep, boxes[i], groups, block, some_columns, x, dy, sums[item], rows,
              i > part.begin);
    }
  });
  sums.add_up(team);
}

}  // namespace fluxlet

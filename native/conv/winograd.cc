// Winograd's F(4x4, 3x3): 36 small matrix products in place of 144, on blocks that stay in the L2
// cache. Transforming a block again costs less than fetching it from further away, so an item
// shares nothing with others but a small filter.
#include "conv/arguments.h"
#include "conv/winograd_tiles.h"
#include "parallel/grid.h"
#include "parallel/partial_sums.h"

namespace fluxlet::winograd {
namespace {

// With AVX-512 the three sets of 36 matrices fill most of a 1 MiB cache. Narrower vectors leave
// time to fetch from the next level, and gain more from larger blocks.
constexpr int64_t kRoom = kLanes == 16 ? 1 : 2;
constexpr int64_t kColumns = 64, kManyTiles = 48, kSummedTiles = 16 * kRoom, kLeastPart = 64;
// Up to this many weights for each point, a panel of the transformed filter stays cached between
// blocks of tiles. A larger one is transformed again for each.
constexpr int64_t kSmallFilter = 64 * 64 * kRoom;
// A transform takes as long as this many multiplications of each of its points.
constexpr int64_t kTileCost = 10, kFilterCost = 6;

// y or dx. A panel is some columns of one group; a step is some channels of one tap in depth.
class TileSweep {
 public:
  TileSweep(Team& team, const Sweep& sweep, const Operands& operands)
      : team_(team),
        sweep_(sweep),
        operands_(operands),
        keeps_filter_(sweep.axes[0].taps * sweep.depth *
                              round_up(wide_columns().largest(), kLanes) <=
                          kSmallFilter &&
                      tile_count(sweep) > kManyTiles),
        channels_(
            Pieces::of_size(sweep.depth, keeps_filter_ ? kColumns : kColumns / 2 * kRoom, kLanes)),
        grid_(cut()),
        steps_(sweep.axes[0].taps * channels_.count()),
        panels_(sweep.groups * columns_.count()),
        filter_floats_(Matrices::floats(channels_.largest(), columns_.largest())),
        kept_(keeps_filter_ ? panels_ * steps_ * filter_floats_ : 0) {}

  void run() const {
    if (keeps_filter_) transform_whole_filter();
    const int64_t wanted = ceil_div(12 * team_.threads(), panels_);
    const Pieces runs = Pieces::of_size(blocks_.count(), ceil_div(blocks_.count(), wanted));
    share(team_, work(), panels_ * runs.count(),
          [&](int64_t item) { sweep_blocks(item / runs.count(), runs[item % runs.count()]); });
  }

 private:
  struct Step {
    Sweep slice;
    int64_t group;
    Range depth, columns;

    Range inputs() const { return depth + group * slice.depth; }
    Range outputs() const { return columns + group * slice.columns; }
    Matrices filter(float* memory) const { return {memory, depth.size(), columns.size()}; }
  };

  int64_t work() const { return sweep_.work() / 2; }
  Pieces wide_columns() const { return Pieces::of_size(sweep_.columns, kColumns, kLanes); }

  // Into blocks of tiles and panels of columns.
  Grid cut() const {
    const Pieces columns = wide_columns();
    const Pieces blocks =
        Pieces::of_size(tile_count(sweep_), keeps_filter_ ? kManyTiles / 3 : kManyTiles,
                        columns.largest() > 32 ? 4 : 8);
    return Grid{blocks, columns}.for_threads(threads_for(team_, work()), sweep_.groups,
                                             {kTileCost, keeps_filter_ ? 1 : kFilterCost}, 8);
  }

  Step step_of(int64_t panel, int64_t index) const {
    const Range columns = columns_[take_digit(panel, columns_.count())];
    const Range depth = channels_[take_digit(index, channels_.count())];
    return {at_depth_tap(sweep_, index), panel, depth, columns};
  }

  // Too little work to share for its own sake, but it wakes the helpers for the loop that follows.
  void transform_whole_filter() const {
    constexpr int64_t kRows = 16;
    const int64_t bands = ceil_div(channels_.largest(), kRows);
    share(team_, work(), panels_ * steps_ * bands, [&](int64_t item) {
      const int64_t first = take_digit(item, bands) * kRows;
      const Step step = step_of(item / steps_, item % steps_);
      const Range rows = {first, std::min(first + kRows, step.depth.size())};
      if (rows.size() <= 0) return;
      transform_filter(step.slice, operands_.filter, step.group, rows + step.depth.begin,
                       step.columns, step.filter(kept_ + item * filter_floats_).only(rows));
    });
  }

  void sweep_blocks(int64_t panel, Range run) const {
    const int64_t v_floats = Matrices::floats(blocks_.largest(), channels_.largest());
    const int64_t m_floats = Matrices::floats(blocks_.largest(), columns_.largest());
    // One allocation, so that a huge page spreads all three evenly over the cache.
    Scratch<> room(m_floats + v_floats + (keeps_filter_ ? 0 : filter_floats_));
    Step step = step_of(panel, 0);
    for (int64_t b = run.begin; b < run.end; ++b) {
      const Range tiles = blocks_[b];
      const Matrices m(room, tiles.size(), step.columns.size());
      for (int64_t s = 0; s < steps_; ++s) {
        const Matrices v(room + m_floats, tiles.size(), step.depth.size());
        const Matrices u = step.filter(keeps_filter_ ? kept_ + (panel * steps_ + s) * filter_floats_
                                                     : v.data + v_floats);
        transform_source(step.slice, operands_.source, tiles, step.inputs(), v);
        if (!keeps_filter_)
          transform_filter(step.slice, operands_.filter, step.group, step.depth, step.columns, u);

        const bool last = s + 1 == steps_;
        if (steps_ > 1) step = step_of(panel, last ? 0 : s + 1);
        Lookahead lookahead;
        if (last) request_target(sweep_, operands_.target, tiles, step.outputs(), lookahead);
        if (b + last < run.end) {
          request_source(step.slice, operands_.source, blocks_[b + last], step.inputs(), lookahead);
          if (!keeps_filter_)
            request_filter(step.slice, operands_.filter, step.group, step.depth, step.columns,
                           lookahead);
        }
        multiply(v, u, m, s > 0, lookahead);
      }
      restore_target(sweep_, m, tiles, step.outputs(), operands_.target, operands_.epilogue);
    }
  }

  Team& team_;
  const Sweep sweep_;
  const Operands operands_;
  const bool keeps_filter_;
  const Pieces channels_;
  const Grid grid_;
  const Pieces &blocks_ = grid_.rows, &columns_ = grid_.columns;
  const int64_t steps_, panels_, filter_floats_;
  const Scratch<> kept_;
};

// Sums over tiles in the transformed domain, and transforms back once.
void sum_tiles(Team& team, const Convolution& conv, Numbers x, Numbers dy, float* dw) {
  const Sweep sweep = forward_sweep(conv);
  const int64_t tiles = tile_count(sweep), depth_taps = sweep.axes[0].taps;
  const Grid coarse = {Pieces::of_size(sweep.depth, kColumns, kLanes),
                       Pieces::of_size(sweep.columns, kColumns, kLanes)};
  const Pieces blocks = Pieces::of_size(tiles, kSummedTiles, 4);
  const int64_t filters = sweep.groups * depth_taps, work = sweep.work() / 2;
  const Pieces parts(blocks.count(),
                     PartialSums::wanted(filters * coarse.count(), tiles / kLeastPart));
  const Grid grid = coarse.for_threads(threads_for(team, work), filters * parts.count(),
                                       {kTileCost, kTileCost}, 16);
  const PartialSums sums(dw, conv.filter_size(), parts.count());

  share(team, work, filters * grid.count() * parts.count(), [&](int64_t item) {
    const Range some_columns = grid.columns[take_digit(item, grid.columns.count())];
    const Range depth = grid.rows[take_digit(item, grid.rows.count())];
    const Sweep slice = at_depth_tap(sweep, take_digit(item, depth_taps));
    const int64_t group = take_digit(item, sweep.groups);
    const Range inputs = depth + group * sweep.depth,
                outputs = some_columns + group * sweep.columns;
    const int64_t v_floats = Matrices::floats(blocks.largest(), inputs.size());
    const int64_t g_floats = Matrices::floats(blocks.largest(), outputs.size());
    Scratch<> room(v_floats + g_floats + Matrices::floats(inputs.size(), outputs.size()));
    const Matrices s(room + v_floats + g_floats, inputs.size(), outputs.size());
    const Range part = parts[item];
    for (int64_t b = part.begin; b < part.end; ++b) {
      const Range block = blocks[b];
      const Matrices v(room, block.size(), inputs.size()),
          g(room + v_floats, block.size(), outputs.size());
      transform_source(slice, x, block, inputs, v);
      transform_target(slice, dy, block, outputs, g);
      Lookahead lookahead;
      if (b + 1 < part.end) {
        request_source(slice, x, blocks[b + 1], inputs, lookahead);
        request_target(slice, dy, blocks[b + 1], outputs, lookahead);
      } else {
        request_filter(slice, sums[item], group, depth, some_columns, lookahead);
      }
      multiply_transposed(v, g, s, b > part.begin, lookahead);
    }
    restore_filter(slice, s, group, depth, some_columns, sums[item]);
  });
  sums.add_up(team);
}

FLUXLET_KERNEL(winograd_conv_y, float, BFloat16, Float16) {
  const auto [conv, operands] = read_forward<T>(call);
  TileSweep(call.team, forward_sweep(conv), operands).run();
}

FLUXLET_KERNEL(winograd_conv_dx, float, BFloat16, Float16) {
  const auto [conv, operands] = read_data_gradient<T>(call);
  TileSweep(call.team, backward_sweeps(conv).front(), operands).run();
}

FLUXLET_KERNEL(winograd_conv_dw, float, BFloat16, Float16) {
  const auto [conv, x, dy, dw] = read_filter_gradient<T>(call);
  sum_tiles(call.team, conv, x, dy, dw);
}

}  // namespace
}  // namespace fluxlet::winograd

// Winograd's F(4x4, 3x3): 36 small matrix products in place of 144, on blocks that stay in the L2
// cache. Transforming a block again costs less than fetching it from further away, so an item
// shares nothing with others but a small filter.
#include "conv/winograd_tiles.h"
#include "parallel/partial_sums.h"
#include "tune.h"

namespace fluxlet::winograd {
namespace {

constexpr int64_t kColumns = 64;
// Up to this many weights for each point, a transformed filter stays in the cache between blocks.
const int64_t kSmallFilter = TUNE(SMALL, 64 * 64);

Range shifted(Range range, int64_t by) { return {range.begin + by, range.end + by}; }

void sweep_tiles(Team& team, const Sweep& sweep, const Operands& operands) {
  const int64_t tiles = tile_count(sweep), depth_taps = sweep.axes[0].taps;
  const Pieces columns = Pieces::of_size(sweep.columns, kColumns, kLanes);
  const int64_t width = round_up(columns.largest(), kLanes);
  const bool kept = depth_taps * sweep.depth * width <= kSmallFilter && tiles > 48;
  const Pieces channels = Pieces::of_size(sweep.depth, kept ? 64 : TUNE(WCB, 32), kLanes);
  const int64_t steps = depth_taps * channels.count(), panels = sweep.groups * columns.count();
  const int64_t row_tile = width % kPanel ? 8 : 6;
  const Pieces blocks =
      Pieces::of_size(tiles, kept ? TUNE(WT, 2) * row_tile : TUNE(WTB, 36), kept ? row_tile : 2);
  const Pieces runs(blocks.count(), ceil_div(16 * team.threads(), panels));

  const int64_t slab = Matrices::floats(channels.largest(), width);
  const auto filter_block = [&](int64_t panel, int64_t step, float* memory, bool fill) {
    const Range some_columns = columns[take_digit(panel, columns.count())];
    const Range depth = channels[take_digit(step, channels.count())];
    const Matrices u(memory, depth.size(), some_columns.size());
    if (fill)
      transform_filter(at_depth_tap(sweep, step), operands.filter, panel, depth, some_columns, u);
    return u;
  };
  Scratch<> kept_filter(kept ? panels * steps * slab : 0);
  share(team, panels * steps * slab / 4, kept ? panels * steps : 0, [&](int64_t item) {
    filter_block(item / steps, item % steps, kept_filter + item * slab, true);
  });

  share(team, sweep.work() / 2, panels * runs.count(), [&](int64_t item) {
    const Range run = runs[take_digit(item, runs.count())];
    const int64_t panel = item, group = panel / columns.count();
    const Range outputs = shifted(columns[panel % columns.count()], group * sweep.columns);
    // One allocation, so that a huge page spreads all three evenly over the cache.
    const int64_t v_floats = Matrices::floats(blocks.largest(), channels.largest());
    const int64_t m_floats = Matrices::floats(blocks.largest(), width);
    Scratch<> room(v_floats + m_floats + (kept ? 0 : slab));
    for (int64_t b = run.begin; b < run.end; ++b) {
      const Range block = blocks[b];
      const Matrices m(room + v_floats, block.size(), outputs.size());
      for (int64_t step = 0; step < steps; ++step) {
        const Range inputs = shifted(channels[step % channels.count()], group * sweep.depth);
        const Matrices v(room, block.size(), inputs.size());
        transform_source(at_depth_tap(sweep, step / channels.count()), operands.source, block,
                         inputs, v);
        float* memory = kept ? kept_filter + (panel * steps + step) * slab : m.data + m_floats;
        const Matrices u = filter_block(panel, step, memory, !kept);
        for (int64_t point = 0; point < kPoints; ++point) {
          multiply(Product<Stride>{block.size(),
                                   inputs.size(),
                                   m.row_step,
                                   v[point],
                                   {v.row_step},
                                   {1},
                                   u[point],
                                   u.row_step,
                                   m[point],
                                   {m.row_step},
                                   step > 0});
        }
      }
      restore_target(sweep, m, block, outputs, operands.target, operands.epilogue);
    }
  });
}

// Sums over tiles in the transformed domain, and transforms back once.
void sum_tiles(Team& team, const Convolution& conv, const float* x, const float* dy, float* dw) {
  const Sweep sweep = forward_sweep(conv);
  const int64_t tiles = tile_count(sweep), depth_taps = sweep.axes[0].taps;
  const Pieces columns = Pieces::of_size(sweep.columns, kColumns, kLanes);
  const Pieces channels = Pieces::of_size(sweep.depth, TUNE(GCB, 32), kLanes);
  const Pieces blocks = Pieces::of_size(tiles, TUNE(GT, 32));
  const int64_t items = sweep.groups * depth_taps * channels.count() * columns.count();
  const Pieces parts(blocks.count(), std::min(PartialSums::wanted(items), tiles / TUNE(GP, 128)));
  const PartialSums sums(dw, conv.filter_size(), parts.count());

  share(team, sweep.work() / 2, items * parts.count(), [&](int64_t item) {
    const Range outputs = columns[take_digit(item, columns.count())];
    const Range inputs = channels[take_digit(item, channels.count())];
    const Sweep slice = at_depth_tap(sweep, take_digit(item, depth_taps));
    const int64_t group = take_digit(item, sweep.groups);
    const int64_t v_floats = Matrices::floats(blocks.largest(), inputs.size());
    const int64_t g_floats = Matrices::floats(blocks.largest(), outputs.size());
    Scratch<> room(v_floats + g_floats + Matrices::floats(inputs.size(), outputs.size()));
    const Matrices v(room, blocks.largest(), inputs.size());
    const Matrices g(room + v_floats, blocks.largest(), outputs.size());
    const Matrices s(g.data + g_floats, inputs.size(), outputs.size());
    const Range part = parts[item];
    for (int64_t b = part.begin; b < part.end; ++b) {
      const Range block = blocks[b];
      transform_source(slice, x, block, shifted(inputs, group * sweep.depth), v);
      transform_target(slice, dy, block, shifted(outputs, group * sweep.columns), g);
      for (int64_t point = 0; point < kPoints; ++point) {
        multiply(Product<Stride>{inputs.size(),
                                 block.size(),
                                 s.row_step,
                                 v[point],
                                 {1},
                                 {v.row_step},
                                 g[point],
                                 g.row_step,
                                 s[point],
                                 {s.row_step},
                                 b > part.begin});
      }
    }
    restore_filter(slice, s, group, inputs, outputs, sums[item]);
  });
  sums.add_up(team);
}

FLUXLET_KERNEL(winograd_conv_y) {
  const Convolution conv = Convolution::read(call.ints);
  sweep_tiles(call.team, forward_sweep(conv), read_operands(call, conv));
}

FLUXLET_KERNEL(winograd_conv_dx) {
  const Convolution conv = Convolution::read(call.ints);
  sweep_tiles(call.team, backward_sweeps(conv).front(), read_operands(call, conv));
}

FLUXLET_KERNEL(winograd_conv_dw) {
  sum_tiles(call.team, Convolution::read(call.ints), call.input(0), call.input(1), call.output(0));
}

}  // namespace
}  // namespace fluxlet::winograd

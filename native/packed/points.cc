// Winograd's F(4x4, 3x3) with a filter that is already transformed. An item is a block of tiles
// times some columns. A thread transforms the tiles once, at their full depth, for all its columns.
#include "conv/winograd_tiles.h"
#include "packed/packed.h"
#include "parallel/runs.h"
#include "parallel/scratch.h"
#include "parallel/share.h"

namespace fluxlet::packed {
namespace {

using winograd::kPoints;
using winograd::Matrices;

constexpr int64_t kColumns = 64;
// A filter with up to this many weights for each point stays in the L2 cache beside a few tiles.
// A larger one passes through the cache once for each block, so blocks are larger too.
constexpr int64_t kSmallFilter = 64 * 64, kFewTiles = 16, kManyTiles = 56;

Matrices filter_of(const Sweep& sweep, const float* points, Range columns) {
  Matrices u(const_cast<float*>(points) + columns.begin * sweep.depth, sweep.depth, columns.size());
  u.strip_step = sweep.depth * kLanes, u.point_step = round_up(sweep.columns, kLanes) * sweep.depth;
  return u;
}

void request_point(const Matrices& matrices, int64_t point, Lookahead& lookahead) {
  lookahead.add(matrices.data + point * matrices.point_step, 1, 0,
                matrices.strips() * matrices.strip_step);
}

}  // namespace

void multiply_points(Team& team, const Layer& layer, const float* points) {
  const Sweep& sweep = layer.sweep;
  const Numbers target = layer.result.numbers;
  const Epilogue epilogue = {layer.result.bias, layer.result.activation == Activation::kRelu};
  const bool is_small = sweep.depth * sweep.columns <= kSmallFilter;
  const Pieces panels = Pieces::of_size(sweep.columns, kColumns, kLanes);
  const Pieces blocks =
      Pieces::of_size(winograd::tile_count(sweep), is_small ? kFewTiles : kManyTiles,
                      panels.largest() > 32 ? 4 : 8);
  const int64_t m_floats = Matrices::floats(blocks.largest(), panels.largest());
  Runs runs(blocks.count() * panels.count(), threads_for(team, sweep.work() / 2));
  team.for_each(runs.count(), [&](int64_t run) {
    // One allocation, so that a huge page spreads both evenly over the cache.
    const Scratch<> room(m_floats + Matrices::floats(blocks.largest(), sweep.depth));
    int64_t block = -1;
    runs.work(run, [&](int64_t item, int64_t next) {
      const Range columns = panels[take_digit(item, panels.count())], tiles = blocks[item];
      const Range next_columns = panels[take_digit(next, panels.count())];
      const Matrices m(room, tiles.size(), columns.size());
      const Matrices v(room + m_floats, tiles.size(), sweep.depth);
      const Matrices u = filter_of(sweep, points, columns);
      if (item != block) transform_source(sweep, layer.source, tiles, {0, sweep.depth}, v);
      block = item;
      Lookahead lookahead;
      if (is_small) {
        winograd::request_target(sweep, target, tiles, columns, lookahead);
        winograd::request_source(sweep, layer.source, blocks[next], {0, sweep.depth}, lookahead);
      } else {  // One point ahead of the product.
        for (int64_t point = 1; point < kPoints; ++point) {
          request_point(u, point, lookahead);
          request_point(v, point, lookahead);
        }
        request_point(filter_of(sweep, points, next_columns), 0, lookahead);
      }
      multiply(v, u, m, false, lookahead);
      restore_target(sweep, m, tiles, columns, target, epilogue, layer.accumulate);
    });
  });
}

}  // namespace fluxlet::packed

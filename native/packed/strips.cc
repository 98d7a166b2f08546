// An item is a block of rows times a span of columns. A thread packs the rows once for all the
// spans that it takes, and fetches for its next item while it multiplies.
#include "packed/packed.h"
#include "parallel/runs.h"
#include "parallel/scratch.h"
#include "parallel/share.h"

namespace fluxlet::packed {
namespace {

using bf16::kSide;
using bf16::squares;

// A block's packed rows take up to this many numbers of the L2 cache, unless it is very deep.
constexpr int64_t kBlockNumbers = 128 * 1024, kFewRows = 128, kManyRows = 256;
// The same for the weights of a span, whose sums stay in the L1 cache.
constexpr int64_t kSpanNumbers = 32 * 1024, kWidestSpan = 128;

}  // namespace

void multiply_strips(Team& team, const bf16::Instructions& instructions, const Layer& layer,
                     const bf16::Operand& patches, const bf16::Square* strips) {
  const int64_t pixels = layer.sweep.pixels(), depth = layer.depth(), steps = squares(depth);
  const int64_t threads = threads_for(team, layer.sweep.work() / 2);
  const Pieces spans =
      Pieces::of_size(layer.sweep.columns,
                      std::clamp(kSpanNumbers / depth / kSide * kSide, kSide, kWidestSpan), kSide);
  const int64_t to_fit = ceil_div(pixels, std::clamp(kBlockNumbers / depth, kFewRows, kManyRows));
  const Pieces blocks(pixels, std::max(to_fit, ceil_div(4 * threads, spans.count())), kSide);
  const BFloat16* result = layer.result.numbers.as<BFloat16>();
  Runs runs(blocks.count() * spans.count(), threads);
  team.for_each(runs.count(), [&](int64_t run) {
    const Scratch<bf16::Square> left(squares(blocks.largest()) * steps);
    const Scratch<> sums(kSide * kWidestSpan);
    std::fill_n(sums.data(), kSide * kWidestSpan, 0.f);  // The tiles also add to the padding.
    const bf16::Multiplier multiply(instructions);
    int64_t block = -1;
    runs.work(run, [&](int64_t item, int64_t next) {
      const Range columns = spans[take_digit(item, spans.count())], all = blocks[item];
      const Range next_columns = spans[take_digit(next, spans.count())], next_rows = blocks[next];
      Lookahead lookahead;
      if (next != item) request(patches, next_rows, {0, depth}, lookahead);
      if (next_columns.begin != columns.begin) {
        lookahead.add(strips + next_columns.begin / kSide * steps, 1, 0,
                      squares(next_columns.size()) * steps);
      }
      lookahead.add(result + next_rows.begin * layer.result.step + next_columns.begin,
                    next_rows.size(), layer.result.step, next_columns.size());
      lookahead.spread_over(ceil_div(all.size(), bf16::kRowsAtOnce) * squares(columns.size()) *
                            steps);
      bf16::Square* strip = left;
      for (int64_t i = all.begin; i < all.end; i += kSide, strip += steps) {
        const Range rows = {i, std::min(i + kSide, all.end)};
        if (item != block) pack(patches, bf16::Side::kLeft, rows, {0, depth}, strip);
        if (layer.accumulate) layer.widen_result(rows, columns, sums, kWidestSpan);
        multiply({strip, strips + columns.begin / kSide * steps, steps, squares(columns.size()),
                  sums, kWidestSpan, layer.accumulate, rows.size(), &lookahead});
        layer.result.finish(sums, kWidestSpan, rows, columns);
      }
      block = item;
    });
  });
}

}  // namespace fluxlet::packed

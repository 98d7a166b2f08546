// A thread takes one block of c and packs what it needs as it goes. A strip of a stays in the L1
// cache while the block's strips of b pass by from the L2. Meanwhile it fetches the operands
// that it will pack next, and the lines of c that it will write.
#include "bf16/product.h"

#include "gemm/blocks.h"

namespace fluxlet::bf16 {
namespace {

// A block's sums and its strips of b fill about 1 MiB.
constexpr int64_t kBlockRows = 512, kBlockDepth = 576, kBlockColumns = 384;
// Sums are finished this many columns at a time, while they are in the L1 cache.
constexpr int64_t kSpan = 128;
// A small c with a long sum is shared out by depth.
constexpr int64_t kPartDepth = 1024, kMostParts = 16, kMostPartialSums = 1 << 19;

int64_t depth_parts(const TiledProduct& p) {
  if (p.is_deep) return parts_of_deep_product(p.depth, p.rows * p.columns);
  if (p.a.along_depth) return 1;
  return std::min({p.depth / kPartDepth, kMostParts, kMostPartialSums / (p.rows * p.columns)});
}

// Each cut repeats the packing of one operand, which weighs much beside so fast a product.
ProductBlocks choose_blocks(const TiledProduct& p, int64_t threads) {
  // A shallow product keeps no sums, so its blocks may be taller.
  const int64_t most_rows = p.depth <= kBlockDepth ? 4 * kBlockRows : kBlockRows;
  ProductBlocks blocks = {Pieces::of_size(p.rows, most_rows, kSide),
                          Pieces::of_size(p.columns, kBlockColumns, kSide),
                          Pieces(p.depth, depth_parts(p), kSide)};
  while (threads > 1 && blocks.count() < 4 * threads) {
    const int64_t height = blocks.rows.largest(), width = blocks.columns.largest();
    if (std::max(height, width) <= (blocks.count() % threads ? 2 * kSide : 256)) break;
    if (height >= width) {
      blocks.rows = Pieces(p.rows, blocks.rows.count() + 1, kSide);
    } else {
      blocks.columns = Pieces(p.columns, blocks.columns.count() + 1, kSide);
    }
  }
  return blocks;
}

void request_result(const Result& c, Range rows, Range columns, Lookahead& lookahead) {
  for (const Numbers numbers : {c.numbers, c.slopes}) {
    if (!numbers || c.rows) continue;
    numbers.visit([&](auto* all) {
      lookahead.add(all + rows.begin * c.step + columns.begin, rows.size(), c.step, columns.size());
    });
  }
}

// Share `index` of `count` of the lines of a block of b.
void request_share(const Operand& b, Range columns, Range depth, int64_t index, int64_t count,
                   Lookahead& lookahead) {
  Range& lines = b.along_depth ? columns : depth;
  lines = Range{index * lines.size() / count, (index + 1) * lines.size() / count} + lines.begin;
  request(b, columns, depth, lookahead);
}

void multiply_block(const Instructions& instructions, const TiledProduct& p, Range rows,
                    Range columns, Range part) {
  const Pieces depths = Pieces::of_size(part.size(), kBlockDepth, kSide);
  const int64_t most_steps = squares(depths.largest()), spans = ceil_div(columns.size(), kSpan);
  // Lines across the depth are read a few runs at a time.
  const int64_t a_strips = p.a.along_depth ? 1 : 4, b_strips = squares(columns.size());
  const int64_t height = a_strips * kSide, bands = ceil_div(rows.size(), height);
  const auto band_at = [&](int64_t index) {
    return Range{rows.begin + index * height,
                 std::min(rows.begin + (index + 1) * height, rows.end)};
  };
  const bool keeps_sums = depths.count() > 1;
  const int64_t sums_size = kSide * kSpan * (keeps_sums ? squares(rows.size()) * spans : 1);
  // One allocation, so that a huge page spreads all three evenly over the cache.
  Scratch<> room(sums_size + (a_strips + b_strips) * most_steps * sizeof(Square) / sizeof(float));
  Square *a = reinterpret_cast<Square*>(room + sums_size), *b = a + a_strips * most_steps;
  const Multiplier multiply(instructions);
  for (int64_t d = 0; d < depths.count(); ++d) {
    const Range depth = depths[d] + part.begin, next_depth = depths[d + 1] + part.begin;
    const int64_t steps = squares(depth.size());
    const bool last = depth.end == part.end;
    pack(p.b, Side::kRight, columns, depth, b);
    if (p.b_sums && rows.begin == 0) {
      sum_columns(b, steps, columns.size(), p.b_sums + columns.begin, d > 0);
    }
    float* sums = room;
    for (int64_t index = 0; index < bands; ++index) {
      const Range band = band_at(index), next_band = band_at((index + 1) % bands);
      const bool more = index + 1 < bands;
      pack(p.a, Side::kLeft, band, depth, a);
      Lookahead lookahead;
      if (last && index == 0) request_result(p.c, band, columns, lookahead);
      if (last && more) request_result(p.c, next_band, columns, lookahead);
      request(p.a, next_band, more ? depth : next_depth, lookahead);
      request_share(p.b, columns, next_depth, index, bands, lookahead);
      lookahead.spread_over(squares(band.size()) * b_strips * steps * kAdvances);
      for (int64_t i = band.begin; i < band.end; i += kSide) {
        const Range strip = {i, std::min(i + kSide, band.end)};
        for (int64_t j = columns.begin; j < columns.end; j += kSpan) {
          const Range span = {j, std::min(j + kSpan, columns.end)};
          multiply({a + (i - band.begin) / kSide * steps, b + (j - columns.begin) / kSide * steps,
                    steps, squares(span.size()), sums, kSpan, d > 0, strip.size(), &lookahead});
          if (last) p.c.finish(sums, kSpan, strip, span);
          if (keeps_sums) sums += kSide * kSpan;
        }
      }
    }
  }
}

}  // namespace

void multiply(Team& team, const Instructions& instructions, const TiledProduct& p) {
  const int64_t work = p.rows * (p.depth / 4 + 16) * squares(p.columns);
  const ProductBlocks blocks = choose_blocks(p, threads_for(team, work));
  multiply_blocks(team, work, p, blocks,
                  [&](const TiledProduct& part, Range rows, Range columns, Range depth) {
                    multiply_block(instructions, part, rows, columns, depth);
                  });
}

}  // namespace fluxlet::bf16

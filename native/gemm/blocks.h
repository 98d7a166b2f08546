// Sharing a whole product out among threads, one block of c and one part of the depth at a time.
#pragma once

#include "parallel/partial_sums.h"
#include "parallel/range.h"
#include "parallel/share.h"
#include "simd/half.h"

namespace fluxlet {

struct ProductBlocks {
  Pieces rows, columns, parts;
  int64_t count() const { return rows.count() * columns.count() * parts.count(); }
};

// Calls multiply(product, rows, columns, depth) for each block. Each part of the depth is given a
// product with a `c` and `b_sums` of its own, and these are added up at the end.
template <class Whole, class Multiply>
FLUXLET_INLINE void multiply_blocks(Team& team, int64_t work, const Whole& whole,
                                    const ProductBlocks& blocks, Multiply multiply) {
  const int64_t parts = blocks.parts.count();
  const PartialSums c(whole.c.numbers.template as<float>(), whole.rows * whole.columns, parts);
  const PartialSums b_sums(whole.b_sums, whole.columns, whole.b_sums ? parts : 1);
  share(team, work, blocks.count(), [&](int64_t item) {
    const Range columns = blocks.columns[take_digit(item, blocks.columns.count())];
    const Range rows = blocks.rows[take_digit(item, blocks.rows.count())];
    Whole part = whole;
    if (item > 0) part.c.numbers = c[item], part.c.adds = false;
    if (whole.b_sums) part.b_sums = b_sums[item];
    multiply(part, rows, columns, blocks.parts[item]);
  });
  c.add_up(team);
  b_sums.add_up(team);
}

}  // namespace fluxlet

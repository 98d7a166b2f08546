// Scores in tiles. A tile has a row for each key and a column for each query, so the softmax runs
// down the rows with no sums across lanes, and k and v enter their products where they lie.
#pragma once

#include "attention/problem.h"
#include "gemm/product.h"
#include "parallel/scratch.h"

namespace fluxlet::attention {

// The backward pass keeps two tiles in the L1 cache.
constexpr int64_t kTileKeys = 64, kTileQueries = std::max<int64_t>(kPanel, 32);
constexpr int64_t kTileSize = kTileKeys * kTileQueries;

inline Range nth_block(int64_t index, int64_t size, int64_t total) {
  return {index * size, std::min(total, (index + 1) * size)};
}

// One block of one head's queries. Transposed arrays have rows of `width` numbers, as tiles do.
class QueryBlock {
 public:
  QueryBlock(const Problem& problem, int64_t example, int64_t head, int64_t block);

  const Problem& p;
  const int64_t example, head;
  const Range queries;
  const int64_t width;

  // The blocks of keys past these are hidden by causality or the window.
  int64_t key_blocks() const { return ceil_div(p.horizon(queries.end - 1), kTileKeys); }
  Range keys(int64_t block) const {
    return nth_block(block, kTileKeys, p.horizon(queries.end - 1));
  }
  int64_t first_row() const { return p.query_row(example, head, queries.begin); }
  int64_t first_statistic() const { return p.statistic(example, head, queries.begin); }

  // Fills `tile`, with -inf for hidden pairs; or returns false if all are hidden.
  bool score(Range keys, float* tile) const;

  // Multiplies `tile` by dropout's factors.
  void drop(Range keys, float* tile) const;

  // tile = rows * transposed, where `rows` is k or v and has `size` columns.
  void project(const float* rows, int64_t size, Range keys, const float* transposed,
               float* tile) const;

  // transposed += transpose(rows) * tile.
  void gather(const float* rows, int64_t size, Range keys, const float* tile,
              float* transposed) const;

  // Writes `transposed` to this block's rows of `to`, times a factor for each query or, if
  // `factors` is null, times the scale of the scores.
  void write(const float* transposed, int64_t size, const float* factors, float* to,
             bool accumulate) const;

 private:
  template <class T, class Merge>
  void merge(const Broadcast<T>& array, Range keys, float* tile, Merge merge) const;
  void hide_future(Range keys, float* tile) const;
  void hide_past(Range keys, float* tile) const;

  Scratch<> scaled_q_;  // Transposed.
};

}  // namespace fluxlet::attention

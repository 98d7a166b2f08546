// Scores in tiles. A tile has a row for each key and a column for each query, so the softmax runs
// down the rows with no sums across lanes, and k and v enter their products where they lie.
// With bfloat16 instructions the operands are packed instead, and a tile is rounded to be one.
#pragma once

#include <optional>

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
  const std::optional<bf16::Multiplier> tiled;

  // The room that a transposed array of `size` rows takes.
  int64_t room_for(int64_t size) const { return round_up(size, tiled ? bf16::kSide : 1) * width; }

  // Makes this block's rows of q or dy the last operand of `project`.
  void transpose(Numbers rows, int64_t size, float* transposed) const;

  // For the bfloat16 tiles: this block's rows of q or dy, and these keys' rows of k or v.
  bf16::Operand query_rows(Numbers rows, int64_t size, bool along_depth) const {
    return {rows.as<BFloat16>() + first_row() * size, along_depth, {p.heads * size}};
  }
  bf16::Operand key_rows(Numbers rows, int64_t size, Range keys, bool along_depth) const {
    const int64_t first = p.key_row(example, head, keys.begin);
    return {rows.as<BFloat16>() + first * size, along_depth, {p.key_heads * size}};
  }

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
  void project(Numbers rows, int64_t size, Range keys, const float* transposed, float* tile) const;

  // transposed += transpose(rows) * tile.
  void gather(Numbers rows, int64_t size, Range keys, const float* tile, float* transposed) const;

  // Writes `transposed` to this block's rows of `to`, times a factor for each query or, if
  // `factors` is null, times the scale of the scores.
  void write(const float* transposed, int64_t size, const float* factors, Numbers to,
             bool accumulate) const;

 private:
  template <class T, class Merge>
  void merge(const Broadcast<T>& array, Range keys, float* tile, Merge merge) const;
  void hide_future(Range keys, float* tile) const;
  void hide_past(Range keys, float* tile) const;

  Scratch<> q_;  // Transposed, and scaled unless that would round it.
};

}  // namespace fluxlet::attention

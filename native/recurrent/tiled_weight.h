// The hidden weight, packed once for the bfloat16 tiles and then multiplied at every step.
#pragma once

#include "bf16/tiles.h"
#include "parallel/scratch.h"

namespace fluxlet::recurrent {

// It has `strips` strips of bf16::kSide columns. Without instructions it is empty.
class TiledWeight {
 public:
  TiledWeight(const bf16::Instructions* instructions, int64_t depth, int64_t strips)
      : instructions_(instructions),
        depth_(depth),
        steps_(bf16::squares(depth)),
        squares_(instructions ? strips * steps_ : 0) {}

  explicit operator bool() const { return instructions_; }

  // Whether a thread that multiplies a few examples by the whole weight gains from its small size.
  bool suits_few_examples() const { return instructions_ && !instructions_->whole_squares; }

  // From the first `columns` columns of `weight`.
  void pack(int64_t strip, const bf16::Operand& weight, int64_t columns) const {
    bf16::pack(weight, bf16::Side::kRight, {0, columns}, {0, depth_}, squares_ + strip * steps_);
  }

  // Multiplies `count` rows that lie `step` apart by some strips. `sums` has room for whole
  // squares. Meanwhile it fetches what `lookahead` was asked for.
  void multiply(Numbers rows, int64_t step, int64_t count, Range strips, float* sums,
                int64_t sums_step, Lookahead& lookahead) const {
    lookahead.spread_over(ceil_div(count, bf16::kRowsAtOnce) * strips.size() * steps_);
    const bf16::Square* b = squares_ + strips.begin * steps_;
    bf16::Multiplier(*instructions_)
        .with_left(
            {rows.as<BFloat16>(), true, {step}}, count, depth_,
            {nullptr, b, steps_, strips.size(), sums, sums_step, false, bf16::kSide, &lookahead});
  }

 private:
  const bf16::Instructions* instructions_;
  int64_t depth_, steps_;
  Scratch<bf16::Square> squares_;
};

// Some rows as floats: where they lie, or else a copy.
class WideRows {
 public:
  WideRows(const float* rows, int64_t step, int64_t, int64_t) : copy_(0), data(rows), step(step) {}
  template <class T>
  WideRows(const T* rows, int64_t rows_step, int64_t count, int64_t size)
      : copy_(count * (size + 16)), data(copy_), step(size + 16) {
    for (int64_t i = 0; i < count; ++i) convert(rows + i * rows_step, size, copy_ + i * step);
  }

 private:
  const Scratch<> copy_;

 public:
  const float* const data;
  const int64_t step;
};

}  // namespace fluxlet::recurrent

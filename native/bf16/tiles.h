// Products of bfloat16 numbers with float sums. Every instruction for them multiplies pairs of
// neighbours along the depth, so all of them share one packed layout.
#pragma once

#include <string_view>

#include "kernel.h"
#include "parallel/range.h"
#include "simd/half.h"
#include "simd/lookahead.h"

namespace fluxlet::bf16 {

// Operands are packed in squares of this side, padded with zeros.
constexpr int64_t kSide = 2 * kLanes;

// Each lane holds a pair. A tile of the left operand has a vector for each row, and one of the
// right operand has a vector for each pair of the depth. With AVX-512 it is one of AMX's registers.
using Tile = Vec[kLanes];

// The first kLanes rows or columns, then the others. A *strip* is the squares along the depth.
struct Square {
  Tile halves[2];
};

constexpr int64_t squares(int64_t count) { return ceil_div(count, kSide); }

// One strip of the left operand times `strips` of the right, each `steps` squares deep. It gives
// at least `rows` rows of strips * kSide sums, and needs room for kSide. Each sum runs in the order
// of the depth.
struct StripProduct {
  const Square *a, *b;
  int64_t steps, strips;
  float* sums;
  int64_t sums_step;
  bool accumulate;
  int64_t rows = kSide;
  Lookahead* lookahead = nullptr;  // The vector loop advances it kAdvances times for each square.
};

constexpr int64_t kRowsAtOnce = 8, kAdvances = kSide / kRowsAtOnce;

struct Instructions {
  std::string_view name;
  bool (*usable)();
  void (*multiply)(const StripProduct&);
  void (*round)(const float* from, int64_t count, BFloat16* to);
  void (*acquire)() = [] {};
  void (*release)() = [] {};
  bool whole_squares = false;  // Whether a strip of fewer rows takes as long.
};

// Null for "none", and an ArgumentError for any that cannot run here.
const Instructions* instructions_named(std::string_view name);

// Those that the option `instructions` names, if T is bfloat16.
template <class T>
const Instructions* instructions_for(const Call& call) {
  if (!std::is_same_v<T, BFloat16>) return nullptr;
  return instructions_named(call.option<std::string_view>("instructions"));
}

// Offsets from a table, or else evenly spaced.
struct Offsets {
  int64_t step;
  const int64_t* table = nullptr;
  int64_t operator[](int64_t index) const { return table ? table[index] : index * step; }
};

// Number j of a line is data[lines[line] + runs[j / kSide] + j % kSide]. Lines lie either
// `along_depth` or across it. With tables, the lines can be a convolution's patches.
struct Operand {
  const BFloat16* data;
  bool along_depth;
  Offsets lines, runs = {kSide};
  // If given, a run is zeros unless bit (run / runs_per_bit) of its line's entry is set.
  const uint64_t* present = nullptr;
  int64_t runs_per_bit = 1;
  // In the place of `data`, and with no tables: floats, which are rounded as they are packed.
  const float* floats = nullptr;
};

enum class Side { kLeft, kRight };

// Writes a strip for each kSide of `outer`, which are the rows of a left operand or the columns of
// a right one. The range that lies along the lines begins at a multiple of kSide.
void pack(const Operand& operand, Side side, Range outer, Range depth, Square* strips);

// Asks for what `pack` will read, unless it lies behind tables.
void request(const Operand& operand, Range outer, Range depth, Lookahead& lookahead);

// sums[j] (+)= the sum of column j of a packed right operand.
void sum_columns(const Square* strips, int64_t steps, int64_t columns, float* sums,
                 bool accumulate);

// A thread's use of the instructions. XLA's threads also run other libraries' code, so AMX's
// registers are configured for each use, and released after it.
class Multiplier {
 public:
  explicit Multiplier(const Instructions& instructions) : instructions_(instructions) {
    instructions.acquire();
  }
  Multiplier(const Multiplier&) = delete;
  ~Multiplier() { instructions_.release(); }

  void operator()(const StripProduct& product) const { instructions_.multiply(product); }

  // Packs the first `rows` rows of `a` as it goes, a strip at a time, in the place of `product.a`.
  void with_left(const Operand& a, int64_t rows, int64_t depth, StripProduct product) const;

  // `count` is a multiple of kSide.
  void round(const float* from, int64_t count, BFloat16* to) const {
    instructions_.round(from, count, to);
  }

 private:
  const Instructions& instructions_;
};

// The first and the second number of each pair.
FLUXLET_INLINE Vec firsts(Vec pairs) { return Vec(BitVec(pairs) << 16); }
FLUXLET_INLINE Vec seconds(Vec pairs) { return Vec(BitVec(pairs) & 0xffff0000); }

}  // namespace fluxlet::bf16

#include "bf16/tiles.h"

#include "parallel/scratch.h"

namespace fluxlet::bf16 {
namespace {

alignas(64) constexpr BFloat16 kZeros[kSide] = {};

// Packing reads more rows side by side than the hardware's prefetcher can follow.
FLUXLET_INLINE void fetch_later_run(const void* run) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(run) + 128));
}

// One run of each of some lines. Lines past the end are zeros.
class Runs {
 public:
  Runs(const Operand& operand, Range lines, int64_t run)
      : lines_(operand.lines),
        range_(lines),
        data_(operand.data),
        offset_(operand.runs[run]),
        present_(operand.present),
        bit_(present_ ? uint64_t{1} << run / operand.runs_per_bit : 0) {}

  FLUXLET_INLINE const BFloat16* operator[](int64_t index) const {
    const int64_t line = range_.begin + index;
    if (line >= range_.end || (present_ && !(present_[line] & bit_))) return kZeros;
    const BFloat16* run = data_ + (lines_[line] + offset_);
    return fetch_later_run(run), run;
  }

 private:
  Offsets lines_;
  Range range_;
  const BFloat16* data_;
  int64_t offset_;
  const uint64_t* present_;
  uint64_t bit_;
};

// The same for kSide evenly spaced lines, which are most.
struct EvenRuns {
  const BFloat16* first;
  int64_t step;

  FLUXLET_INLINE const BFloat16* operator[](int64_t index) const {
    return fetch_later_run(first + index * step), first + index * step;
  }
};

FLUXLET_INLINE Vec neighbours(const BFloat16* run, int64_t count) {
  Vec pairs = {};
#if defined(__AVX512F__)
  if (count < kSide) return Vec(_mm512_maskz_loadu_epi16((1u << count) - 1, run));
#endif
  std::memcpy(&pairs, run, count < kSide ? 2 * count : sizeof pairs);
  return pairs;
}

FLUXLET_INLINE Vec interleaved(const BFloat16* first, const BFloat16* second, int64_t count) {
  return Vec(extended(load_bits(first, count)) | extended(load_bits(second, count)) << 16);
}

template <class SomeRuns>
FLUXLET_INLINE void fill(const SomeRuns runs, bool along_depth, int64_t count, Square& square) {
  if (along_depth) {
    for (int half = 0; half < 2; ++half) {
      for (int i = 0; i < kLanes; ++i) {
        square.halves[half][i] = neighbours(runs[half * kLanes + i], count);
      }
    }
    return;
  }
  for (int i = 0; i < kLanes; ++i) {
    const BFloat16 *first = runs[2 * i], *second = runs[2 * i + 1];
    square.halves[0][i] = interleaved(first, second, count);
    square.halves[1][i] =
        count > kLanes ? interleaved(first + kLanes, second + kLanes, count - kLanes) : Vec{};
  }
}

// Rounds up to a square of floats, and pads it with zeros.
FLUXLET_INLINE void round_square(const float* from, int64_t step, int64_t lines, int64_t count,
                                 BFloat16* to) {
  if (lines < kSide || count < kSide) std::fill_n(to, kSide * kSide, BFloat16{});
  for (int64_t i = 0; i < std::min(lines, kSide); ++i, from += step, to += kSide) {
    fetch_later_run(from), fetch_later_run(from + kLanes);
    count >= kSide ? convert(from, kSide, to) : convert(from, count, to);
  }
}

FLUXLET_INLINE void fill_square(const Operand& operand, Range lines, int64_t run, int64_t count,
                                Square& square) {
  const bool along_depth = operand.along_depth;
  const int64_t step = operand.lines.step, first = lines.begin * step + operand.runs[run];
  if (operand.floats) {
    alignas(Vec) BFloat16 rounded[kSide * kSide];
    round_square(operand.floats + first, step, lines.size(), count, rounded);
    return fill(EvenRuns{rounded, kSide}, along_depth, kSide, square);
  }
  if (count < kSide) return fill(Runs(operand, lines, run), along_depth, count, square);
  if (lines.size() < kSide || operand.lines.table || operand.present) {
    return fill(Runs(operand, lines, run), along_depth, kSide, square);
  }
  fill(EvenRuns{operand.data + first, step}, along_depth, kSide, square);
}

}  // namespace

void pack(const Operand& operand, Side side, Range outer, Range depth, Square* strips) {
  const bool along_depth = operand.along_depth, turned = along_depth == (side == Side::kRight);
  const Range lines = along_depth ? outer : depth, along = along_depth ? depth : outer;
  const int64_t steps = squares(depth.size());
  for (int64_t i = 0; i < squares(lines.size()); ++i) {
    for (int64_t j = 0; j < squares(along.size()); ++j) {
      Square& square = strips[along_depth ? i * steps + j : j * steps + i];
      fill_square(operand, {lines.begin + i * kSide, lines.end}, along.begin / kSide + j,
                  along.size() - j * kSide, square);
      for (int half = 0; turned && half < 2; ++half) transpose(square.halves[half]);
    }
  }
}

void request(const Operand& operand, Range outer, Range depth, Lookahead& lookahead) {
  if (operand.lines.table || operand.runs.table || outer.size() <= 0 || depth.size() <= 0) return;
  const Range lines = operand.along_depth ? outer : depth,
              along = operand.along_depth ? depth : outer;
  const int64_t step = operand.lines.step, first = lines.begin * step + along.begin;
  operand.floats ? lookahead.add(operand.floats + first, lines.size(), step, along.size())
                 : lookahead.add(operand.data + first, lines.size(), step, along.size());
}

void Multiplier::with_left(const Operand& a, int64_t rows, int64_t depth,
                           StripProduct product) const {
  const Scratch<Square> strip(product.steps);
  for (int64_t i = 0; i < rows; i += kSide) {
    pack(a, Side::kLeft, {i, std::min(i + kSide, rows)}, {0, depth}, strip);
    instructions_.multiply({strip, product.b, product.steps, product.strips,
                            product.sums + i * product.sums_step, product.sums_step,
                            product.accumulate, std::min(kSide, rows - i), product.lookahead});
  }
}

void sum_columns(const Square* strips, int64_t steps, int64_t columns, float* sums,
                 bool accumulate) {
  for_each_vector(columns, [&](int64_t j, int64_t lanes) {
    Vec even = {}, odd = {};
    for (int64_t step = 0; step < steps; ++step) {
      for (const Vec pairs : strips[j / kSide * steps + step].halves[j / kLanes % 2]) {
        even += firsts(pairs), odd += seconds(pairs);
      }
    }
    store(sums + j, even + odd + (accumulate ? load(sums + j, lanes) : Vec{}), lanes);
  });
}

}  // namespace fluxlet::bf16

#include "conv/winograd_product.h"

#include "simd/math.h"

namespace fluxlet::winograd {
namespace {

constexpr int kMostVectors = kRegisters == 32 ? 4 : 3;

// A tile's rows must divide a strip's lanes, and the eight rows to which matrices are padded.
constexpr int rows_of_tile(int vectors) {
  return kLanes >= 8 && 16 * vectors <= kRegisters ? 8 : 4;
}

// All rows of kVectors strips of one point.
template <bool kTransposed, int kVectors>
FLUXLET_INLINE void sweep_strips(const float* a, int64_t a_step, const float* b, int64_t b_step,
                                 float* c, int64_t c_step, int64_t rows, int64_t depth,
                                 bool accumulate, Lookahead& lookahead) {
  constexpr int kRows = rows_of_tile(kVectors);
  constexpr int64_t kAlongRows = kTransposed ? 1 : kLanes, kAlongDepth = kTransposed ? kLanes : 1;
  for (uint64_t row = 0; row < uint64_t(rows); row += kRows, c += kRows * kLanes) {
    lookahead.advance();
    Vec sums[kRows][kVectors] = {};
    const auto add_terms = [&](const float* factors, const float* b_row,
                               int64_t count) FLUXLET_INLINE_LAMBDA {
#pragma GCC unroll 4
      for (int64_t k = 0; k < count; ++k) {
        FLUXLET_UNROLL
        for (int i = 0; i < kRows; ++i) {
          const Vec factor = splat(factors[i * kAlongRows + k * kAlongDepth]);
          FLUXLET_UNROLL
          for (int v = 0; v < kVectors; ++v)
            sums[i][v] += factor * load(b_row + v * b_step + k * kLanes);
        }
      }
    };
    if constexpr (kTransposed) {
      add_terms(a + row / kLanes * a_step + row % kLanes, b, depth);
    } else {
      const float* factors = a + row * kLanes;
      int64_t k = 0;
      for (; k + kLanes <= depth; k += kLanes, factors += a_step)
        add_terms(factors, b + k * kLanes, kLanes);
      for (; k < depth; ++k) add_terms(factors++, b + k * kLanes, 1);
    }
    FLUXLET_UNROLL
    for (int v = 0; v < kVectors && accumulate; ++v) {
      FLUXLET_UNROLL
      for (int i = 0; i < kRows; ++i) sums[i][v] += load(c + v * c_step + i * kLanes);
    }
    FLUXLET_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      FLUXLET_UNROLL
      for (int i = 0; i < kRows; ++i) store(c + v * c_step + i * kLanes, sums[i][v]);
    }
  }
}

template <bool kTransposed, int kVectors = kMostVectors>
FLUXLET_INLINE void sweep_some_strips(const Matrices& a, const Matrices& b, const Matrices& c,
                                      int64_t point, int64_t strip, int64_t strips, bool accumulate,
                                      Lookahead& lookahead) {
  if constexpr (kVectors > 1) {
    if (strips < kVectors) {
      return sweep_some_strips<kTransposed, kVectors - 1>(a, b, c, point, strip, strips, accumulate,
                                                          lookahead);
    }
  }
  sweep_strips<kTransposed, kVectors>(a.data + point * a.point_step, a.strip_step,
                                      b.data + point * b.point_step + strip * b.strip_step,
                                      b.strip_step,
                                      c.data + point * c.point_step + strip * c.strip_step,
                                      c.strip_step, c.rows, b.rows, accumulate, lookahead);
}

template <bool kTransposed>
void sweep_points(const Matrices a, const Matrices b, const Matrices c, bool accumulate,
                  Lookahead& lookahead) {
  const int64_t strips = c.strips();
  const int64_t tiles = ceil_div(c.rows, rows_of_tile(std::min<int64_t>(strips, kMostVectors)));
  lookahead.spread_over(kPoints * tiles * ceil_div(strips, kMostVectors));
  for (int64_t point = 0; point < kPoints; ++point) {
    for (int64_t strip = 0; strip < strips; strip += kMostVectors) {
      sweep_some_strips<kTransposed>(a, b, c, point, strip, strips - strip, accumulate, lookahead);
    }
  }
}

}  // namespace

void multiply(const Matrices& a, const Matrices& b, const Matrices& c, bool accumulate,
              Lookahead& lookahead) {
  sweep_points<false>(a, b, c, accumulate, lookahead);
}

void multiply_transposed(const Matrices& a, const Matrices& b, const Matrices& c, bool accumulate,
                         Lookahead& lookahead) {
  sweep_points<true>(a, b, c, accumulate, lookahead);
}

}  // namespace fluxlet::winograd

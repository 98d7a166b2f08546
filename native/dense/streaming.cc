// Products with a few rows, as in decoding. Their time is that of reading b from memory, so each
// thread reads long runs of it, several at once.
#include <algorithm>

#include "dense/matmul.h"
#include "parallel/partial_sums.h"
#include "parallel/range.h"
#include "parallel/share.h"
#include "simd/math.h"

namespace fluxlet {
namespace {

constexpr int kStreams = 8;
constexpr int64_t kPieceSize = 1 << 16;  // Numbers of b: long enough for the prefetcher to settle.
constexpr int64_t kMostParts = 16;

// Reading a vector from memory takes about as long as this many instructions.
int64_t work_of(const FewRows& m) { return (m.rows + 8) * m.depth * m.columns / kLanes; }

// Adds to `sums` the terms of kCount rows of b, `apart` rows from each other.
template <int kCount, class T>
void add_terms(const FewRows& m, const T* b, int64_t first, int64_t apart, Range columns,
               float* sums) {
  b += first * m.columns + columns.begin;
  const int64_t step = apart * m.columns;
  for (int64_t i = 0; i < m.rows; ++i) {
    Vec factors[kCount];
    for (int s = 0; s < kCount; ++s) factors[s] = splat(m.a[i * m.depth + first + s * apart]);
    float* row = sums + i * m.columns + columns.begin;
    for_each_vector(columns.size(), [&](int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
      Vec sum = load(row + j, lanes);
      FLUXLET_UNROLL
      for (int s = 0; s < kCount; ++s) sum += factors[s] * load(b + s * step + j, lanes);
      store(row + j, sum, lanes);
    });
  }
}

// c is a weighted sum of b's rows. Each part of the depth has sums of its own.
template <class T>
void combine_rows(Team& team, const FewRows& m, const T* b) {
  const int64_t size = m.rows * m.columns;
  const Pieces parts(m.depth, std::min(kMostParts, m.depth * m.columns / kPieceSize), kStreams);
  const Pieces spans = Pieces::of_size(m.columns, 4096 / m.rows, kLanes);
  const PartialSums partial(m.c, size, parts.count());
  share(team, work_of(m), parts.count(), [&](int64_t part) {
    float* sums = partial[part];
    std::fill_n(sums, size, 0.f);
    const auto [begin, end] = parts[part];
    const int64_t apart = (end - begin) / kStreams;
    for (int64_t k = begin; k < begin + apart; ++k) {
      for (int64_t s = 0; s < spans.count(); ++s)
        add_terms<kStreams>(m, b, k, apart, spans[s], sums);
    }
    for (int64_t k = begin + apart * kStreams; k < end; ++k) {
      add_terms<1>(m, b, k, 0, {0, m.columns}, sums);
    }
  });
  partial.add_up(team);
}

// Fills kCount columns of c, `apart` columns from each other.
template <int kCount, class T>
void dot_columns(const FewRows& m, const T* b, int64_t first, int64_t apart) {
  b += first * m.depth;
  const int64_t step = apart * m.depth;
  for (int64_t i = 0; i < m.rows; ++i) {
    Vec sums[kCount] = {};
    for_each_vector(m.depth, [&](int64_t k, int64_t lanes) FLUXLET_INLINE_LAMBDA {
      const Vec a = load(m.a + i * m.depth + k, lanes);
      FLUXLET_UNROLL
      for (int s = 0; s < kCount; ++s) sums[s] += a * load(b + s * step + k, lanes);
    });
    FLUXLET_UNROLL
    for (int s = 0; s < kCount; ++s) m.c[i * m.columns + first + s * apart] = sum_of_lanes(sums[s]);
  }
}

// With b transposed, each number of c is the dot product of two stored rows.
template <class T>
void dot_rows(Team& team, const FewRows& m, const T* b) {
  const int64_t wanted = std::min(m.depth * m.columns / kPieceSize, kMostParts * team.threads());
  const Pieces pieces(m.columns, wanted, kStreams);
  share(team, work_of(m), pieces.count(), [&](int64_t piece) {
    const auto [begin, end] = pieces[piece];
    const int64_t apart = (end - begin) / kStreams;
    for (int64_t j = begin; j < begin + apart; ++j) dot_columns<kStreams>(m, b, j, apart);
    for (int64_t j = begin + apart * kStreams; j < end; ++j) dot_columns<1>(m, b, j, 0);
  });
}

}  // namespace

void multiply_streaming(Team& team, const FewRows& m) {
  m.b.visit([&](auto* b) { m.b_transposed ? dot_rows(team, m, b) : combine_rows(team, m, b); });
}

}  // namespace fluxlet

// Products with a few rows, as in decoding. Their time is that of reading b from memory, so each
// thread reads long runs of it, several at once.
#include "dense/streaming.h"

#include <algorithm>

#include "parallel/partial_sums.h"
#include "parallel/range.h"
#include "parallel/share.h"
#include "simd/int8.h"
#include "simd/math.h"

namespace fluxlet {
namespace {

constexpr int kStreams = 8;
constexpr int64_t kLineBytes = 64, kBytesAhead = 1024;
// A piece of b is long enough for the prefetcher to settle, unless that leaves nothing to share.
constexpr int64_t kPieceBytes = 1 << 18, kLeastSharedBytes = 1 << 16;
constexpr int64_t kMostParts = 16;

// Reading a vector from memory takes about as long as this many instructions.
int64_t work_of(const FewRows& m) { return (m.rows + 8) * m.depth * m.columns / kLanes; }

// A power of two, so that the pieces come out even on most machines.
int64_t pieces_for(int64_t bytes, int64_t most) {
  int64_t count = bytes < kLeastSharedBytes ? 1 : 2;
  while (2 * count <= std::min(most, bytes / kPieceBytes)) count *= 2;
  return count;
}

// kCount rows of b, `step` numbers from each other. Each goes on into the row that follows it.
template <int kCount, class T>
struct Streams {
  const T* first;
  int64_t step;

  FLUXLET_INLINE Vec read(int stream, int64_t offset, int64_t lanes) const {
    return load(first + stream * step + offset, lanes);
  }

  // Through integers, since the address may lie past the end of b.
  FLUXLET_INLINE void fetch(int64_t bytes) const {
    FLUXLET_UNROLL
    for (int s = 0; s < kCount; ++s) {
      const uintptr_t address = reinterpret_cast<uintptr_t>(first + s * step) + bytes;
      __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    }
  }

  void fetch_start() const {
    for (int64_t bytes = 0; bytes < kBytesAhead; bytes += kLineBytes) fetch(bytes);
  }

  // As `for_each_vector`. The hardware alone would stop fetching at the end of each page.
  template <class Body>
  FLUXLET_INLINE void sweep(int64_t size, Body body) const {
    constexpr int64_t kLine = kLineBytes / sizeof(T);
    int64_t j = 0;
    for (; j + kLine <= size; j += kLine) {
      fetch(j * sizeof(T) + kBytesAhead);
#pragma GCC unroll 4
      for (int64_t v = 0; v < kLine; v += kLanes) body(j + v, kLanes);
    }
    for (; j < size; j += kLanes) body(j, size - j);
  }
};

// Adds to `sums` the terms of kCount rows of b, `apart` rows from each other.
template <int kCount, class T>
void add_terms(const FewRows m, const T* b, int64_t first, int64_t apart, float* sums) {
  const Streams<kCount, T> streams = {b + first * m.columns, apart * m.columns};
  // Side by side, and for one row in registers.
  float factors[kMostStreamedRows][kCount];
  for (int64_t i = 0; i < m.rows; ++i) {
    for (int s = 0; s < kCount; ++s) factors[i][s] = m.a[i * m.depth + first + s * apart];
  }
  const auto add_to_rows = [&](int64_t rows) FLUXLET_INLINE_LAMBDA {
    streams.sweep(m.columns, [&](int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
      Vec terms[kCount];
      FLUXLET_UNROLL
      for (int s = 0; s < kCount; ++s) terms[s] = streams.read(s, j, lanes);
#pragma GCC unroll 1
      for (int64_t i = 0; i < rows; ++i) {
        Vec sum = load(sums + i * m.columns + j, lanes);
        FLUXLET_UNROLL
        for (int s = 0; s < kCount; ++s) sum += factors[i][s] * terms[s];
        store(sums + i * m.columns + j, sum, lanes);
      }
    });
  };
  kCount > 1 && m.rows == 1 ? add_to_rows(1) : add_to_rows(m.rows);
}

// c is a weighted sum of b's rows. Each part of the depth has sums of its own.
template <class T>
void combine_rows(Team& team, const FewRows& m, const T* b) {
  const int64_t size = m.rows * m.columns;
  const Pieces parts(m.depth, pieces_for(m.depth * m.columns * sizeof(T), kMostParts), kStreams);
  const PartialSums partial(m.c, size, parts.count());
  share(team, work_of(m), parts.count(), [&](int64_t part) {
    const auto [begin, end] = parts[part];
    const int64_t apart = (end - begin) / kStreams;
    Streams<kStreams, T>{b + begin * m.columns, apart * m.columns}.fetch_start();
    float* sums = partial[part];
    std::fill_n(sums, size, 0.f);
    for (int64_t k = begin; k < begin + apart; ++k) add_terms<kStreams>(m, b, k, apart, sums);
    for (int64_t k = begin + apart * kStreams; k < end; ++k) add_terms<1>(m, b, k, 0, sums);
  });
  partial.add_up(team);
}

// Fills kCount columns of c, `apart` columns from each other, in kRows rows.
template <int kCount, int kRows, class T>
void dot_columns(const FewRows& m, const T* b, int64_t row, int64_t first, int64_t apart) {
  const Streams<kCount, T> streams = {b + first * m.depth, apart * m.depth};
  Vec sums[kRows][kCount] = {};
  streams.sweep(m.depth, [&](int64_t k, int64_t lanes) FLUXLET_INLINE_LAMBDA {
    Vec a[kRows];
    FLUXLET_UNROLL
    for (int i = 0; i < kRows; ++i) a[i] = load(m.a + (row + i) * m.depth + k, lanes);
    FLUXLET_UNROLL
    for (int s = 0; s < kCount; ++s) {
      const Vec term = streams.read(s, k, lanes);
      FLUXLET_UNROLL
      for (int i = 0; i < kRows; ++i) sums[i][s] += a[i] * term;
    }
  });
  FLUXLET_UNROLL
  for (int i = 0; i < kRows; ++i) {
    float* c = m.c + (row + i) * m.columns + first;
    FLUXLET_UNROLL
    for (int s = 0; s < kCount; ++s) c[s * apart] = sum_of_lanes(sums[i][s]);
  }
}

// With b transposed, each number of c is the dot product of two stored rows.
template <class T>
void dot_rows(Team& team, const FewRows& m, const T* b) {
  constexpr int kTogether = kRegisters / (2 * kStreams);
  const int64_t wanted = pieces_for(m.depth * m.columns * sizeof(T), kMostParts * team.threads());
  const Pieces pieces(m.columns, wanted, kStreams);
  share(team, work_of(m), pieces.count(), [&](int64_t piece) {
    const auto [begin, end] = pieces[piece];
    const int64_t apart = (end - begin) / kStreams;
    Streams<kStreams, T>{b + begin * m.depth, apart * m.depth}.fetch_start();
    for (int64_t j = begin; j < begin + apart; ++j) {
      int64_t i = 0;
      for (; i + kTogether <= m.rows; i += kTogether) {
        dot_columns<kStreams, kTogether>(m, b, i, j, apart);
      }
      for (; i < m.rows; ++i) dot_columns<kStreams, 1>(m, b, i, j, apart);
    }
    for (int64_t j = begin + apart * kStreams; j < end; ++j) {
      for (int64_t i = 0; i < m.rows; ++i) dot_columns<1, 1>(m, b, i, j, 0);
    }
  });
}

template <class T>
void stream(Team& team, FewRows m, const T* b) {
  team.keep_helpers();
  for (int64_t left = m.rows; left > 0; left -= m.rows) {
    m.rows = std::min(left, kMostStreamedRows);
    m.b_transposed ? dot_rows(team, m, b) : combine_rows(team, m, b);
    m.a += m.rows * m.depth, m.c += m.rows * m.columns;
  }
}

}  // namespace

void multiply_streaming(Team& team, const FewRows& m) {
  m.b.visit([&](auto* b) { stream(team, m, b); });
}

void multiply_streaming(Team& team, const FewRows& m, const int8_t* b) { stream(team, m, b); }

}  // namespace fluxlet

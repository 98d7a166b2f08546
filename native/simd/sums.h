// Sums along one row, however long it is.
#pragma once

#include <algorithm>
#include <array>

#include "simd/math.h"

namespace fluxlet {

// Adds up each of the kSums vectors that terms(offset, lanes) returns for the vectors of a row;
// their unused lanes must be zero. Short runs are added in float and the runs' sums in double, or
// the late terms of a long row would be lost beside the total.
template <size_t kSums, class Terms>
FLUXLET_INLINE std::array<float, kSums> row_sums(int64_t size, Terms terms) {
  constexpr int64_t kRun = 64 * kLanes;
  std::array<double, kSums> totals = {};
  for (int64_t begin = 0; begin < size; begin += kRun) {
    Vec sums[kSums] = {};
    for_each_vector(std::min(kRun, size - begin),
                    [&](int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
                      const std::array<Vec, kSums> some = terms(begin + j, lanes);
                      for (size_t s = 0; s < kSums; ++s) sums[s] += some[s];
                    });
    for (size_t s = 0; s < kSums; ++s) totals[s] += sum_of_lanes(sums[s]);
  }
  std::array<float, kSums> rounded;
  std::copy(totals.begin(), totals.end(), rounded.begin());
  return rounded;
}

// One sum, of the lanes of term(offset, lanes) that lie within the row.
template <class Term>
FLUXLET_INLINE float row_sum(int64_t size, Term term) {
  return row_sums<1>(size, [&](int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
    return std::array<Vec, 1>{first_lanes(term(j, lanes), lanes)};
  })[0];
}

}  // namespace fluxlet

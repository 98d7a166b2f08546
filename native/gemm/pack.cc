#include <algorithm>

#include "gemm/product.h"
#include "simd/half.h"

namespace fluxlet {

template <class T>
void pack(const T* from, int64_t from_step, int64_t depth, int64_t columns, float* panel,
          int64_t step) {
  // The hardware does not see short runs that lie pages apart as a stream.
  constexpr int64_t kRowsAhead = 8;
  for (int64_t k = 0; k < depth; ++k) {
    const T* row = from + k * from_step;
    const T* ahead = from + std::min(k + kRowsAhead, depth - 1) * from_step;
    for (int64_t j = 0; j < columns; j += kLanes) {
      __builtin_prefetch(ahead + j);
      store(panel + k * step + j, load(row + j, columns - j));
    }
  }
}

template <class T>
void pack_transposed(const T* from, int64_t from_step, int64_t depth, int64_t columns, float* panel,
                     int64_t step) {
  for (int64_t j = 0; j < columns; j += kLanes) {
    for (int64_t k = 0; k < depth; k += kLanes) {
      Vec square[kLanes];
      FLUXLET_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        square[i] = j + i < columns ? load(from + (j + i) * from_step + k, depth - k) : Vec{};
      }
      transpose(square);
      FLUXLET_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (k + i < depth) store(panel + (k + i) * step + j, square[i]);
      }
    }
  }
}

template void pack(const float*, int64_t, int64_t, int64_t, float*, int64_t);
template void pack(const BFloat16*, int64_t, int64_t, int64_t, float*, int64_t);
template void pack(const Float16*, int64_t, int64_t, int64_t, float*, int64_t);
template void pack_transposed(const float*, int64_t, int64_t, int64_t, float*, int64_t);
template void pack_transposed(const BFloat16*, int64_t, int64_t, int64_t, float*, int64_t);
template void pack_transposed(const Float16*, int64_t, int64_t, int64_t, float*, int64_t);

}  // namespace fluxlet

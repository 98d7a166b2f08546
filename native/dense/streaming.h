// The product with few rows, for a type that `Numbers` does not hold.
#pragma once

#include "dense/matmul.h"

namespace fluxlet {

// One pass over b serves this many rows.
constexpr int64_t kMostStreamedRows = 8;

// `b` stands in the place of `m.b`.
void multiply_streaming(Team& team, const FewRows& m, const int8_t* b);

}  // namespace fluxlet

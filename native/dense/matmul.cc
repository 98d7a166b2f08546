#include "dense/matmul.h"

#include "parallel/scratch.h"
#include "simd/math.h"

namespace fluxlet {
namespace {

// Beyond this many rows, copying b into panels pays for itself.
constexpr int64_t kFewRows = 8;
// So few columns would leave most lanes of a tile empty, all along a depth of at least kDeep.
constexpr int64_t kFewColumns = kLanes / 4, kDeep = 4 * kLanes;
// The turned copies are not blocked, so this bounds their size.
constexpr int64_t kLongest = 1 << 18;

void transpose(const float* from, int64_t rows, int64_t columns, float* to) {
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) to[j * rows + i] = from[i * columns + j];
  }
}

// The transpose of a product with few columns is one with few rows.
void multiply_turned(Team& team, const Matmul& m) {
  Scratch<> turned_b(m.columns * m.depth), turned_c(m.columns * m.rows);
  if (!m.b_transposed) transpose(m.b, m.depth, m.columns, turned_b);
  const float* b = m.b_transposed ? m.b : turned_b.data();
  multiply_streaming(team, {m.columns, m.depth, m.rows, b, false, m.a, !m.a_transposed, turned_c});
  transpose(turned_c, m.columns, m.rows, m.c);
  for (int64_t j = 0; m.b_sums && j < m.columns; ++j) {
    Vec sum = {};
    for_each_vector(m.depth,
                    [&](int64_t k, int64_t lanes) { sum += load(b + j * m.depth + k, lanes); });
    m.b_sums[j] = sum_of_lanes(sum);
  }
}

}  // namespace

void multiply(Team& team, const Matmul& m) {
  if (m.rows <= kFewRows && !m.a_transposed) {
    multiply_streaming(team, m);
  } else if (m.columns <= kFewColumns && m.depth >= kDeep &&
             std::max(m.rows, m.depth) <= kLongest) {
    multiply_turned(team, m);
  } else {
    return multiply_in_blocks(team, m);
  }
  for (int64_t i = 0; m.bias && i < m.rows; ++i) {
    float* row = m.c + i * m.columns;
    for (int64_t j = 0; j < m.columns; ++j) row[j] += m.bias[j];
  }
  activate(m, 0, m.rows * m.columns);
}

}  // namespace fluxlet

#include "dense/matmul.h"

#include "bf16/product.h"
#include "parallel/scratch.h"
#include "simd/math.h"

namespace fluxlet {
namespace {

// Beyond this many rows, copying b into panels pays for itself.
constexpr int64_t kFewRows = 8;
// So few columns would leave most lanes of a tile empty, all along a depth of at least kDeep.
constexpr int64_t kFewColumns = kLanes / 4, kDeep = 4 * kLanes;
// Such a product is transposed, in whole copies rather than blocks, and this bounds their size.
constexpr int64_t kLongest = 1 << 18;

void transpose(const float* from, int64_t rows, int64_t columns, float* to) {
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) to[j * rows + i] = from[i * columns + j];
  }
}

// The numbers as floats: themselves, or else a copy.
class Widened {
 public:
  Widened(Numbers numbers, int64_t count)
      : copy_(numbers.as<float>() ? 0 : count), data_(numbers.as<float>()) {
    if (!data_) numbers.visit([&](auto* from) { convert(from, count, data_ = copy_); });
  }
  operator const float*() const { return data_; }

 private:
  Scratch<> copy_;
  float* data_;
};

// Calls sum(room for all of c's sums), and finishes them.
template <class Sum>
void sum_and_finish(const Matmul& m, Sum sum) {
  float* c = m.c.numbers.as<float>();
  Scratch<> room(c ? 0 : m.rows * m.columns);
  float* sums = c ? c : room.data();
  sum(sums);
  if (c && !m.c.bias && m.c.activation == Activation::kIdentity) return;
  m.c.finish(sums, m.columns, {0, m.rows}, {0, m.columns});
}

void multiply_few_rows(Team& team, const Matmul& m, float* sums) {
  const Widened a(m.a, m.rows * m.depth);
  multiply_streaming(team, {m.rows, m.depth, m.columns, a, m.b, m.b_transposed, sums});
}

// The transpose of a product with few columns is one with few rows.
void multiply_turned(Team& team, const Matmul& m, float* sums) {
  const Widened stored_b(m.b, m.columns * m.depth);
  Scratch<> turned_b(m.columns * m.depth), turned_c(m.columns * m.rows);
  if (!m.b_transposed) transpose(stored_b, m.depth, m.columns, turned_b);
  const float* b = m.b_transposed ? static_cast<const float*>(stored_b) : turned_b.data();
  multiply_streaming(team, {m.columns, m.depth, m.rows, b, m.a, !m.a_transposed, turned_c});
  transpose(turned_c, m.columns, m.rows, sums);
  for (int64_t j = 0; m.b_sums && j < m.columns; ++j) {
    Vec sum = {};
    for_each_vector(m.depth,
                    [&](int64_t k, int64_t lanes) { sum += load(b + j * m.depth + k, lanes); });
    m.b_sums[j] = sum_of_lanes(sum);
  }
}

void multiply_in_tiles(Team& team, const Matmul& m) {
  const bf16::Operand a = {
      m.a.as<BFloat16>(), !m.a_transposed, {m.a_transposed ? m.rows : m.depth}};
  bf16::Operand b = {m.b.as<BFloat16>(), m.b_transposed, {m.b_transposed ? m.depth : m.columns}};
  b.floats = m.b.as<float>();
  bf16::multiply(team, *m.instructions,
                 {m.rows, m.depth, m.columns, a, b, m.c, m.b_sums, m.is_deep});
}

}  // namespace

void multiply(Team& team, const Matmul& m) {
  if (m.rows <= kFewRows && !m.a_transposed) {
    sum_and_finish(m, [&](float* sums) { multiply_few_rows(team, m, sums); });
  } else if (m.columns <= kFewColumns && m.depth >= kDeep && !m.c.adds &&
             std::max(m.rows, m.depth) <= kLongest) {
    sum_and_finish(m, [&](float* sums) { multiply_turned(team, m, sums); });
  } else {
    m.instructions ? multiply_in_tiles(team, m) : multiply_in_blocks(team, m);
  }
}

}  // namespace fluxlet

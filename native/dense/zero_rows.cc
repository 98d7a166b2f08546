// Leaving a gradient's rows of zeros out of a product. Each padded token makes one in every layer.
#include <atomic>
#include <vector>

#include "dense/matmul.h"
#include "parallel/scratch.h"
#include "parallel/share.h"

namespace fluxlet {
namespace {

// A smaller product takes little longer than copying its rows would.
constexpr int64_t kSmallest = 64;
// The copies of the other rows stay in a thread's scratch memory, so they are bounded.
constexpr int64_t kMostCopied = 8 << 20;
// Only this many rows are sampled at first, so a product with no rows of zeros loses little.
constexpr int64_t kSamples = 32, kEnoughZeros = 3;

using Indices = std::vector<int64_t>;

struct Rows {
  const float* data;
  int64_t count, width;

  const float* operator[](int64_t row) const { return data + row * width; }
  bool is_zero(int64_t row) const {
    return std::all_of((*this)[row], (*this)[row + 1], [](float x) { return x == 0; });
  }
  bool is_finite(int64_t row) const {
    return std::all_of((*this)[row], (*this)[row + 1],
                       [](float x) { return __builtin_isfinite(x); });
  }
};

template <class Body>
void for_each_row(Team& team, int64_t count, int64_t width, const Body& body) {
  const Pieces pieces = Pieces::of_size(count, (1 << 15) / width);
  share(team, count * width, pieces.count(), [&](int64_t piece) {
    for (int64_t row = pieces[piece].begin; row < pieces[piece].end; ++row) body(row);
  });
}

bool seems_padded(const Rows& rows) {
  int64_t zeros = 0;
  // Steps of the golden ratio meet every position in a sequence, whatever the sequences' length.
  for (uint32_t sample = 0, place = 0; sample < kSamples; ++sample, place += 0x9E3779B9) {
    zeros += rows.is_zero(place / 4294967296.0 * rows.count);
  }
  return zeros >= kEnoughZeros;
}

struct Split {
  Indices kept, zero;

  Split(Team& team, const Rows& rows) {
    std::vector<char> is_zero(rows.count);
    for_each_row(team, rows.count, rows.width, [&](int64_t i) { is_zero[i] = rows.is_zero(i); });
    for (int64_t i = 0; i < rows.count; ++i) (is_zero[i] ? zero : kept).push_back(i);
  }
  bool fits(int64_t width) const { return size() > 0 && size() * width <= kMostCopied; }
  int64_t size() const { return kept.size(); }
};

// Zero times infinity or NaN must still give NaN.
template <class RowAt>
bool are_finite(Team& team, const Rows& rows, int64_t count, RowAt row_at) {
  std::atomic<bool> finite = true;
  for_each_row(team, count, rows.width, [&](int64_t i) {
    if (!rows.is_finite(row_at(i))) finite = false;
  });
  return finite;
}

void gather(Team& team, const Rows& rows, const Indices& chosen, float* to) {
  for_each_row(team, chosen.size(), rows.width,
               [&](int64_t i) { std::copy_n(rows[chosen[i]], rows.width, to + i * rows.width); });
}

// dx = dy w, where a row of zeros gives another.
bool multiply_kept_rows(Team& team, Matmul m, const Rows& dy) {
  const Split split(team, dy);
  const Rows w = {m.b.as<float>(), m.columns, m.depth};
  if (!split.fits(m.depth + m.columns)) return false;
  if (!are_finite(team, w, w.count, [](int64_t i) { return i; })) return false;
  Scratch<> kept_dy(split.size() * m.depth), kept_dx(split.size() * m.columns);
  gather(team, dy, split.kept, kept_dy);
  float* dx = m.c.numbers.as<float>();
  m.rows = split.size(), m.a = kept_dy.data(), m.c.numbers = kept_dx.data();
  multiply(team, m);
  for_each_row(team, split.size(), m.columns, [&](int64_t i) {
    std::copy_n(kept_dx + i * m.columns, m.columns, dx + split.kept[i] * m.columns);
  });
  for_each_row(team, split.zero.size(), m.columns,
               [&](int64_t i) { std::fill_n(dx + split.zero[i] * m.columns, m.columns, 0.0f); });
  return true;
}

// dw = x' dy, where a row of zeros adds nothing.
bool sum_kept_rows(Team& team, Matmul m, const Rows& dy) {
  const Split split(team, dy);
  const Rows x = {m.a.as<float>(), m.depth, m.rows};
  if (!split.fits(m.rows + m.columns)) return false;
  if (!are_finite(team, x, split.zero.size(), [&](int64_t i) { return split.zero[i]; }))
    return false;
  Scratch<> kept_x(split.size() * x.width), kept_dy(split.size() * dy.width);
  gather(team, x, split.kept, kept_x);
  gather(team, dy, split.kept, kept_dy);
  m.depth = split.size(), m.a = kept_x.data(), m.b = kept_dy.data();
  multiply(team, m);
  return true;
}

}  // namespace

void multiply_past_zero_rows(Team& team, const Matmul& m) {
  const bool is_bare = !m.c.bias && !m.c.slopes && m.c.activation == Activation::kIdentity;
  if (is_bare && m.a.as<float>() && std::min({m.rows, m.depth, m.columns}) >= kSmallest) {
    const Rows dy = m.a_transposed ? Rows{m.b.as<float>(), m.depth, m.columns}
                                   : Rows{m.a.as<float>(), m.rows, m.depth};
    const auto leave_out = m.a_transposed ? sum_kept_rows : multiply_kept_rows;
    if (seems_padded(dy) && leave_out(team, m, dy)) return;
  }
  multiply(team, m);
}

}  // namespace fluxlet

// The two inner loops, each over a few operations, and those operations in software. The software
// lets the tests run both loops on any processor.
#pragma once

#include "bf16/tiles.h"

namespace fluxlet::bf16 {

constexpr int64_t kPairBytes = sizeof(uint32_t);

FLUXLET_INLINE Vec pair_in_every_lane(const void* pairs, int index) {
  uint32_t pair;
  std::memcpy(&pair, static_cast<const char*>(pairs) + index * kPairBytes, kPairBytes);
  return Vec(BitVec{} + pair);
}

// Adds the dot product of the pairs in each lane. A product of two bfloat16 is exact in float.
FLUXLET_INLINE Vec dot_in_software(Vec sum, Vec a, Vec b) {
  return sum + seconds(a) * seconds(b) + firsts(a) * firsts(b);
}

// With an instruction like that one: 16 vectors of sums stay in registers. On Zen 4 that runs at
// the instruction's peak, so larger tiles gain nothing.
template <Vec (*kDot)(Vec, Vec, Vec)>
void multiply_with_vectors(const StripProduct& product) {
  constexpr int kRows = kRowsAtOnce, kPairs = 4;
  const StripProduct p = product;  // No store can change a copy.
  for (int64_t strip = 0; strip < p.strips; ++strip) {
    for (int row = 0; row < p.rows; row += kRows) {
      Vec sums[2 * kRows] = {};
      const auto for_each_sum = [&](auto visit) FLUXLET_INLINE_LAMBDA {
        float* place = p.sums + row * p.sums_step + strip * kSide;
        FLUXLET_UNROLL
        for (int i = 0; i < 2 * kRows; i += 2, place += p.sums_step) {
          visit(sums[i], place), visit(sums[i + 1], place + kLanes);
        }
      };
      if (p.accumulate) for_each_sum([](Vec& sum, float* place) { sum = load(place); });
      for (int64_t step = 0; step < p.steps; ++step) {
        if (p.lookahead) p.lookahead->advance();
        const char* a = reinterpret_cast<const char*>(p.a + step) + row * sizeof(Vec);
        const Vec* b = reinterpret_cast<const Vec*>(p.b + strip * p.steps + step);
#pragma GCC unroll 1
        for (const Vec* end = b + kLanes; b < end; b += kPairs, a += kPairs * kPairBytes) {
          FLUXLET_UNROLL
          for (int n = 0; n < kPairs * 2 * kRows; ++n) {
            const int k = n / (2 * kRows), i = n % (2 * kRows);
            sums[i] = kDot(sums[i], pair_in_every_lane(a + i / 2 * sizeof(Vec), k),
                           b[i % 2 * kLanes + k]);
          }
        }
      }
      for_each_sum([](Vec& sum, float* place) { store(place, sum); });
    }
  }
}

// Eight registers of a tile each, as AMX has. Steps are in bytes.
class MatricesInSoftware {
 public:
  template <int kTile>
  void clear() {
    for (Vec& row : tiles_[kTile]) row = Vec{};
  }
  template <int kTile>
  void read(const void* from, int64_t step = sizeof(Vec)) {
    for (int i = 0; i < kLanes; ++i) {
      std::memcpy(&tiles_[kTile][i], static_cast<const char*>(from) + i * step, sizeof(Vec));
    }
  }
  template <int kTile>
  void read_once(const void* from) {
    read<kTile>(from);
  }
  template <int kTile>
  void write(void* to, int64_t step) {
    for (int i = 0; i < kLanes; ++i) {
      std::memcpy(static_cast<char*>(to) + i * step, &tiles_[kTile][i], sizeof(Vec));
    }
  }
  template <int kSums, int kLeft, int kRight>
  void add_product() {
    add_product(tiles_[kSums], tiles_[kLeft], tiles_[kRight]);
  }

 private:
  __attribute__((noinline)) static void add_product(Tile& sums, const Tile& a, const Tile& b) {
    for (int i = 0; i < kLanes * kLanes; ++i) {
      const int row = i / kLanes, k = i % kLanes;
      sums[row] = dot_in_software(sums[row], pair_in_every_lane(a + row, k), b[k]);
    }
  }

  Tile tiles_[8];
};

// Registers 0 to 3 hold a square of sums, 4 and 5 one of a, and 6 and 7 one of b.
template <class Matrices>
void multiply_with_matrices(const StripProduct& p) {
  Matrices m;
  const int64_t steps = p.steps, step = p.sums_step * sizeof(float);
  const Square* b = p.b;
  for (int64_t strip = 0; strip < p.strips; ++strip) {
    float *upper = p.sums + strip * kSide, *lower = upper + kLanes * p.sums_step;
    if (p.accumulate) {
      m.template read<0>(upper, step), m.template read<1>(upper + kLanes, step);
      m.template read<2>(lower, step), m.template read<3>(lower + kLanes, step);
    } else {
      m.template clear<0>(), m.template clear<1>(), m.template clear<2>(), m.template clear<3>();
    }
    for (const Square *a = p.a, *end = a + steps; a < end; ++a, ++b) {
      m.template read<4>(a->halves[0]), m.template read_once<6>(b->halves[0]);
      m.template add_product<0, 4, 6>();
      m.template read_once<7>(b->halves[1]);
      m.template add_product<1, 4, 7>();
      m.template read<5>(a->halves[1]);
      m.template add_product<2, 5, 6>(), m.template add_product<3, 5, 7>();
    }
    m.template write<0>(upper, step), m.template write<1>(upper + kLanes, step);
    m.template write<2>(lower, step), m.template write<3>(lower + kLanes, step);
  }
}

}  // namespace fluxlet::bf16

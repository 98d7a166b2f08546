#include "conv/winograd_tiles.h"

#include "conv/winograd_points.h"
#include "parallel/scratch.h"
#include "simd/math.h"

namespace fluxlet::winograd {
namespace {

// The most channels of one call, so that reading outside an array can read these instead.
alignas(64) const float kZeros[256] = {};

// Calls visit(index, pixels) for each tile, where pixels[i][j] points to the first of `channels`
// in one of the tile's kSize x kSize pixels, or is `outside`.
template <int kSize, class Float, class Visit>
FLUXLET_INLINE void for_each_tile(const Sweep& sweep, Line SweepAxis::* side, Float* array,
                                  int64_t pitch, Float* outside, Range tiles, Visit visit) {
  const Line d = sweep.axes[0].*side, h = sweep.axes[1].*side, w = sweep.axes[2].*side;
  const int64_t across = ceil_div(sweep.axes[2].count, 4), down = ceil_div(sweep.axes[1].count, 4);
  int64_t image = tiles.begin;
  int64_t column = take_digit(image, across), row = take_digit(image, down);
  int64_t slice = take_digit(image, sweep.axes[0].count);
  for (int64_t index = 0; index < tiles.size(); ++index) {
    const int64_t top = h[4 * row], left = w[4 * column];
    const int64_t corner = (((image * d.size + d[slice]) * h.size + top) * w.size + left) * pitch;
    Float* pixels[kSize][kSize];
    FLUXLET_UNROLL
    for (int i = 0; i < kSize; ++i) {
      const bool row_inside = d.holds(d[slice]) && h.holds(top + i);
      FLUXLET_UNROLL
      for (int j = 0; j < kSize; ++j) {
        const bool inside = row_inside & w.holds(left + j);
        pixels[i][j] = inside ? array + (corner + (i * w.size + j) * pitch) : outside;
      }
    }
    visit(index, pixels);
    if (++column < across) continue;
    column = 0;
    if (++row < down) continue;
    row = 0;
    if (++slice == sweep.axes[0].count) slice = 0, ++image;
  }
}

// The points are numbered in the order in which `transform` reads and writes them.
struct Writer {
  float* next;
  int64_t step;
  FLUXLET_INLINE void operator()(int, int, Vec value) { store(next, value), next += step; }
};

struct Reader {
  const float* next;
  int64_t step;
  FLUXLET_INLINE Vec operator()(int, int) { return load(std::exchange(next, next + step)); }
};

template <int kSize, void (*kLine)(const Vec (&)[kSize], Vec (&)[6])>
void transform_tiles(const Sweep& sweep, Line SweepAxis::* side, const float* array, int64_t pitch,
                     Range tiles, Range channels, const Matrices to) {
  const auto visit = [&](int64_t index,
                         const float* const(&pixels)[kSize][kSize]) FLUXLET_INLINE_LAMBDA {
    for_each_vector(channels.size(), [&](int64_t c, int64_t lanes) FLUXLET_INLINE_LAMBDA {
      transform<kSize, 6, kLine>(
          [&](int i, int j) FLUXLET_INLINE_LAMBDA { return load(pixels[i][j] + c, lanes); },
          Writer{to.data + index * to.row_step + c, to.point_step});
    });
  };
  for_each_tile<kSize>(sweep, side, array + channels.begin, pitch, kZeros, tiles, visit);
}

}  // namespace

int64_t tile_count(const Sweep& sweep) {
  const auto& [d, h, w] = sweep.axes;
  return sweep.batch * d.count * ceil_div(h.count, 4) * ceil_div(w.count, 4);
}

Sweep at_depth_tap(Sweep sweep, int64_t tap) {
  SweepAxis& d = sweep.axes[0];
  d.source.first += tap * d.tap_step;
  d.filter.first = d.filter[tap];
  d.taps = 1;
  return sweep;
}

void transform_source(const Sweep& sweep, const float* source, Range tiles, Range channels,
                      const Matrices& to) {
  transform_tiles<6, from_inputs>(sweep, &SweepAxis::source, source, sweep.source_channels(), tiles,
                                  channels, to);
}

void transform_target(const Sweep& sweep, const float* target, Range tiles, Range channels,
                      const Matrices& to) {
  transform_tiles<4, from_gradients>(sweep, &SweepAxis::target, target, sweep.target_channels(),
                                     tiles, channels, to);
}

void restore_target(const Sweep& sweep, const Matrices& matrices, Range tiles, Range channels,
                    float* target, Epilogue all_channels) {
  const Matrices from = matrices;
  const Epilogue epilogue = all_channels.from_column(channels.begin);
  const Vec floor = splat(epilogue.relu ? 0 : -__builtin_inff());
  float discarded[std::size(kZeros)];
  const auto visit = [&](int64_t index, float* const(&pixels)[4][4]) FLUXLET_INLINE_LAMBDA {
    for_each_vector(channels.size(), [&](int64_t c, int64_t lanes) FLUXLET_INLINE_LAMBDA {
      const Vec bias = epilogue.load_bias(c, lanes);
      // The points were written by columns and are read by rows, which swaps the axes.
      transform<6, 4, from_products>(Reader{from.data + index * from.row_step + c, from.point_step},
                                     [&](int j, int i, Vec sum) FLUXLET_INLINE_LAMBDA {
                                       store(pixels[i][j] + c, larger(floor, sum + bias), lanes);
                                     });
    });
  };
  for_each_tile<4>(sweep, &SweepAxis::target, target + channels.begin, sweep.target_channels(),
                   discarded, tiles, visit);
}

void transform_filter(const Sweep& sweep, const float* filter, int64_t group, Range depth,
                      Range columns, const Matrices& matrices) {
  const Matrices to = matrices;
  constexpr int64_t kRows = 16;  // Nine taps of these stay in the L1 cache.
  Scratch<> packed(9 * kRows * to.row_step);
  for (int64_t first = depth.begin; first < depth.end; first += kRows) {
    const Range rows{first, std::min(first + kRows, depth.end)};
    const int64_t tap_step = rows.size() * to.row_step;
    pack_filter(sweep, filter, group, rows, columns, packed, to.row_step);
    for (int64_t k = 0; k < tap_step; k += kLanes) {
      transform<3, 6, from_filter>(
          Reader{packed + k, tap_step},
          Writer{to.data + (first - depth.begin) * to.row_step + k, to.point_step});
    }
  }
}

void restore_filter(const Sweep& sweep, const Matrices& matrices, int64_t group, Range depth,
                    Range columns, float* filter) {
  const Matrices from = matrices;
  float* taps[9];
  float** tap = taps;
  sweep.for_each_tap([&](int64_t offset) { *tap++ = filter + offset + group * sweep.columns; });
  for (int64_t row = 0; row < depth.size(); ++row) {
    const int64_t start = (depth.begin + row) * sweep.target_channels() + columns.begin;
    for_each_vector(columns.size(), [&](int64_t c, int64_t lanes) FLUXLET_INLINE_LAMBDA {
      transform<6, 3, from_sums>(Reader{from.data + row * from.row_step + c, from.point_step},
                                 [&](int j, int i, Vec sum) FLUXLET_INLINE_LAMBDA {
                                   store(taps[3 * i + j] + start + c, sum, lanes);
                                 });
    });
  }
}

}  // namespace fluxlet::winograd

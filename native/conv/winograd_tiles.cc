#include "conv/winograd_tiles.h"

#include "conv/winograd_points.h"
#include "parallel/scratch.h"
#include "simd/math.h"

namespace fluxlet::winograd {
namespace {

// The source or the target of a sweep.
struct Array {
  Line d, h, w;
  int64_t pitch;

  Array(const Sweep& sweep, Line SweepAxis::* side, int64_t pitch)
      : d(sweep.axes[0].*side), h(sweep.axes[1].*side), w(sweep.axes[2].*side), pitch(pitch) {}
  static Array source(const Sweep& sweep) {
    return {sweep, &SweepAxis::source, sweep.source_channels()};
  }
  static Array target(const Sweep& sweep) {
    return {sweep, &SweepAxis::target, sweep.target_channels()};
  }
  int64_t row_step() const { return w.size * pitch; }
};

// Tiles side by side, whose first corner may lie outside the array.
struct Band {
  Range tiles;  // Counted from the start of the block.
  int64_t left, first_row_offset;
  Range rows;  // Those of a tile's rows that are inside.
};

template <class Visit>
FLUXLET_INLINE void for_each_band(const Sweep& sweep, const Array& array, int64_t size, Range tiles,
                                  Visit visit) {
  const int64_t across = ceil_div(sweep.axes[2].count, 4), down = ceil_div(sweep.axes[1].count, 4);
  int64_t image = tiles.begin;
  int64_t column = take_digit(image, across), row = take_digit(image, down);
  int64_t slice = take_digit(image, sweep.axes[0].count);
  for (int64_t index = 0; index < tiles.size(); column = 0) {
    const int64_t end = std::min(tiles.size(), index + across - column), top = array.h[4 * row];
    const int64_t rows = array.d.holds(array.d[slice]) ? std::min(size, array.h.size - top) : 0;
    const int64_t offset =
        ((image * array.d.size + array.d[slice]) * array.h.size + top) * array.row_step();
    visit(Band{{index, end}, array.w[4 * column], offset, {std::max<int64_t>(-top, 0), rows}});
    index = end;
    if (++row < down) continue;
    row = 0;
    if (++slice == sweep.axes[0].count) slice = 0, ++image;
  }
}

// Stops the compiler from keeping 36 addresses, which would not fit in registers.
template <class Float>
FLUXLET_INLINE void step_on(Float*& pointer, int64_t step) {
  pointer += step;
  asm("" : "+r"(pointer));
}

// The points are numbered in the order in which `transform` writes them. Read back in that order,
// the square has its axes swapped: lines go in as columns of the image, and come out as rows.
struct Writer {
  float* next;
  int64_t step;
  FLUXLET_INLINE void operator()(int i, int j, Vec value) {
    store(next, value);
    if (i < 5 || j < 5) step_on(next, step);
  }
};

struct Reader {
  const float* next;
  int64_t step;
  FLUXLET_INLINE bool operator()(int i, Vec (&line)[6]) {
    FLUXLET_UNROLL
    for (int j = 0; j < 6; ++j) {
      line[j] = load(next);
      if (i < 5 || j < 5) step_on(next, step);
    }
    return true;
  }
};

template <int kSize, void (*kLine)(const Vec (&)[kSize], Vec (&)[6]), class T>
void transform_tiles(const Sweep& sweep, const Array array, const T* data, Range tiles,
                     const Matrices to) {
  // Rows outside the array read these, at every column.
  Scratch<T> zeros((kSize - 1) * array.pitch + round_up(to.columns, kLanes));
  for (int j = 0; j < kSize; ++j) std::fill_n(zeros + j * array.pitch, to.columns, T{});
  for_each_band(sweep, array, kSize, tiles, [&](const Band band) FLUXLET_INLINE_LAMBDA {
    for (int64_t tile = band.tiles.begin, left = band.left; tile < band.tiles.end;
         ++tile, left += 4) {
      const int64_t first = std::clamp<int64_t>(left, 0, array.w.size - 1);
      const T* rows[kSize];
      FLUXLET_UNROLL
      for (int i = 0; i < kSize; ++i) {
        const int64_t offset = band.first_row_offset + i * array.row_step() + first * array.pitch;
        rows[i] = i >= band.rows.begin && i < band.rows.end ? data + offset : zeros;
      }
      for_each_vector(to.columns, [&](int64_t c, int64_t lanes) FLUXLET_INLINE_LAMBDA {
        int64_t offset = c;
        const auto column = [&](int j, Vec(&line)[kSize]) FLUXLET_INLINE_LAMBDA {
          if (!array.w.holds(left + j)) return false;
          FLUXLET_UNROLL
          for (int i = 0; i < kSize; ++i) line[i] = load(rows[i] + offset, lanes);
          offset += array.pitch;
          return true;
        };
        transform<kSize, 6, kLine>(column, Writer{to.at(tile, c), to.point_step});
      });
    }
  });
}

template <class T>
void restore_tiles(const Sweep& sweep, const Matrices& matrices, Range tiles, Range channels,
                   T* target, Epilogue all_channels, bool accumulate) {
  const Matrices from = matrices;
  const Array array = Array::target(sweep);
  const Epilogue epilogue = all_channels.from_column(channels.begin);
  const Vec floor = splat(epilogue.relu ? 0 : -__builtin_inff());
  for_each_band(sweep, array, 4, tiles, [&](const Band band) FLUXLET_INLINE_LAMBDA {
    for (int64_t tile = band.tiles.begin, left = band.left; tile < band.tiles.end;
         ++tile, left += 4) {
      T* corner = target + band.first_row_offset + left * array.pitch + channels.begin;
      const int64_t rows = band.rows.end, columns = array.w.size - left;
      for_each_vector(from.columns, [&](int64_t c, int64_t lanes) FLUXLET_INLINE_LAMBDA {
        const Vec bias = epilogue.load_bias(c, lanes);
        T* pixel = nullptr;
        const auto put = [&](int i, int j, Vec sum) FLUXLET_INLINE_LAMBDA {
          if (i >= rows || j >= columns) return;
          i == 0 ? void(pixel = corner + c + j * array.pitch) : step_on(pixel, array.row_step());
          if (accumulate) sum += load(pixel, lanes);
          store(pixel, larger(floor, sum + bias), lanes);
        };
        transform<6, 4, from_products>(Reader{from.at(tile, c), from.point_step}, put);
      });
    }
  });
}

template <class T>
void request(const Sweep& sweep, const Array array, int64_t size, const T* data, Range tiles,
             int64_t channels, Lookahead& lookahead) {
  int64_t requested = 0;  // Whole rows that a band shares with the one above are asked for once.
  for_each_band(sweep, array, size, tiles, [&](const Band& band) {
    const int64_t begin = std::max<int64_t>(band.left, 0);
    const int64_t end = std::min(band.left + 4 * (band.tiles.size() - 1) + size, array.w.size);
    const auto offset = [&](int64_t row) {
      return band.first_row_offset + row * array.row_step() + begin * array.pitch;
    };
    if (band.rows.size() <= 0 || begin >= end) return;
    if (end - begin == array.w.size) {
      Range rows = band.rows;
      while (rows.size() > 1 && offset(rows.begin) < requested) ++rows.begin;
      lookahead.add(data + offset(rows.begin), rows.size() * array.w.size, array.pitch, channels);
      requested = offset(rows.end);
      return;
    }
    for (int64_t row = band.rows.begin; row < band.rows.end; ++row) {
      lookahead.add(data + offset(row), end - begin, array.pitch, channels);
    }
  });
}

// Where a block of channels starts in each of the nine taps.
using Taps = std::array<int64_t, 9>;

Taps taps_of(const Sweep& sweep, int64_t group, Range depth, Range columns) {
  const int64_t corner =
      depth.begin * sweep.target_channels() + group * sweep.columns + columns.begin;
  Taps taps;
  sweep.for_each_tap(
      [corner, next = taps.begin()](int64_t tap) mutable { *next++ = tap + corner; });
  return taps;
}

// Fills `rows` and `columns` of `to`.
void transform_taps(const float* filter, const Taps taps, int64_t row_step, Range rows,
                    Range columns, const Matrices to) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const float* at = filter + (row - rows.begin) * row_step;
    for_each_vector(columns.size(), [&](int64_t c, int64_t lanes) FLUXLET_INLINE_LAMBDA {
      const auto get = [&](int j, Vec(&line)[3]) FLUXLET_INLINE_LAMBDA {
        FLUXLET_UNROLL
        for (int i = 0; i < 3; ++i) line[i] = load(at + taps[3 * i + j] + c, lanes);
        return true;
      };
      transform<3, 6, from_filter>(get, Writer{to.at(row, columns.begin + c), to.point_step});
    });
  }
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

void transform_source(const Sweep& sweep, Numbers source, Range tiles, Range channels,
                      const Matrices& to) {
  source.visit([&](auto* data) {
    transform_tiles<6, from_inputs>(sweep, Array::source(sweep), data + channels.begin, tiles, to);
  });
}

void transform_target(const Sweep& sweep, Numbers target, Range tiles, Range channels,
                      const Matrices& to) {
  target.visit([&](auto* data) {
    transform_tiles<4, from_gradients>(sweep, Array::target(sweep), data + channels.begin, tiles,
                                       to);
  });
}

void restore_target(const Sweep& sweep, const Matrices& from, Range tiles, Range channels,
                    Numbers target, Epilogue epilogue, bool accumulate) {
  target.visit(
      [&](auto* data) { restore_tiles(sweep, from, tiles, channels, data, epilogue, accumulate); });
}

void request_source(const Sweep& sweep, Numbers source, Range tiles, Range channels,
                    Lookahead& lookahead) {
  source.visit([&](auto* data) {
    request(sweep, Array::source(sweep), 6, data + channels.begin, tiles, channels.size(),
            lookahead);
  });
}

void request_target(const Sweep& sweep, Numbers target, Range tiles, Range channels,
                    Lookahead& lookahead) {
  target.visit([&](auto* data) {
    request(sweep, Array::target(sweep), 4, data + channels.begin, tiles, channels.size(),
            lookahead);
  });
}

void transform_filter(const Sweep& sweep, const float* filter, int64_t group, Range depth,
                      Range columns, const Matrices& to) {
  if (!sweep.transposed) {
    const Taps taps = taps_of(sweep, group, depth, columns);
    return transform_taps(filter, taps, sweep.target_channels(), {0, to.rows}, {0, to.columns}, to);
  }
  // One square of channels is turned at a time, so that its nine taps stay in the L1 cache.
  alignas(64) float turned[9 * 16 * 16];
  for (int64_t row = 0; row < to.rows; row += 16) {
    for (int64_t column = 0; column < to.columns; column += 16) {
      const Range rows{row, std::min(row + 16, to.rows)},
          lanes{column, std::min(column + 16, to.columns)};
      pack_filter(sweep, filter, group, rows + depth.begin, lanes + columns.begin, turned, 16);
      Taps taps;
      for (int64_t tap = 0; tap < 9; ++tap) taps[tap] = tap * rows.size() * 16;
      transform_taps(turned, taps, 16, rows, lanes, to);
    }
  }
}

void restore_filter(const Sweep& sweep, const Matrices& matrices, int64_t group, Range depth,
                    Range columns, float* filter) {
  const Matrices from = matrices;
  const Taps taps = taps_of(sweep, group, depth, columns);
  for_each_vector(columns.size(), [&](int64_t c, int64_t lanes) FLUXLET_INLINE_LAMBDA {
    for (int64_t row = 0; row < depth.size(); ++row) {
      float* at = filter + row * sweep.target_channels() + c;
      const auto put = [&](int i, int j, Vec sum)
                           FLUXLET_INLINE_LAMBDA { store(at + taps[3 * i + j], sum, lanes); };
      transform<6, 3, from_sums>(Reader{from.at(row, c), from.point_step}, put);
    }
  });
}

}  // namespace fluxlet::winograd

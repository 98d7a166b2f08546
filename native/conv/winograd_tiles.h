// Moving blocks of 4x4 tiles, and of 3x3 filters, into and out of Winograd's domain.
#pragma once

#include "conv/sweep.h"

namespace fluxlet::winograd {

constexpr int64_t kPoints = 36;

// A matrix for each of the 36 points, with rows padded to whole vectors.
struct Matrices {
  float* data;
  int64_t row_step, point_step;

  Matrices(float* memory, int64_t rows, int64_t columns)
      : data(memory),
        row_step(round_up(columns, kLanes)),
        point_step(floats(rows, columns) / kPoints) {}

  // An odd number of cache lines apart, a tile's 36 values fall into different sets of the cache.
  static int64_t floats(int64_t rows, int64_t columns) {
    return kPoints * 16 * (ceil_div(rows * round_up(columns, kLanes), 16) | 1);
  }
  float* operator[](int64_t point) const { return data + point * point_step; }
};

// Tiles are numbered by image, depth, row and column.
int64_t tile_count(const Sweep& sweep);

// The 3x3 slice of a three-dimensional sweep. Its results add up over `tap`.
Sweep at_depth_tap(Sweep sweep, int64_t tap);

// These three have a row for each tile, and a column for each of the array's `channels`.
void transform_source(const Sweep& sweep, const float* source, Range tiles, Range channels,
                      const Matrices& to);
void transform_target(const Sweep& sweep, const float* target, Range tiles, Range channels,
                      const Matrices& to);
void restore_target(const Sweep& sweep, const Matrices& from, Range tiles, Range channels,
                    float* target, Epilogue epilogue);

// These two have a row for each of `depth` and a column for each of `columns`, within `group`.
void transform_filter(const Sweep& sweep, const float* filter, int64_t group, Range depth,
                      Range columns, const Matrices& to);
void restore_filter(const Sweep& sweep, const Matrices& from, int64_t group, Range depth,
                    Range columns, float* filter);

}  // namespace fluxlet::winograd

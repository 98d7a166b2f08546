// Moving blocks of 4x4 tiles, and of 3x3 filters, into and out of Winograd's domain.
#pragma once

#include "conv/sweep.h"
#include "conv/winograd_product.h"
#include "simd/half.h"

namespace fluxlet::winograd {

// Tiles are numbered by image, depth, row and column.
int64_t tile_count(const Sweep& sweep);

// The 3x3 slice of a three-dimensional sweep. Its results add up over `tap`.
Sweep at_depth_tap(Sweep sweep, int64_t tap);

// These three have a row for each tile, and a column for each of the array's `channels`.
void transform_source(const Sweep& sweep, Numbers source, Range tiles, Range channels,
                      const Matrices& to);
void transform_target(const Sweep& sweep, Numbers target, Range tiles, Range channels,
                      const Matrices& to);
void restore_target(const Sweep& sweep, const Matrices& from, Range tiles, Range channels,
                    Numbers target, Epilogue epilogue, bool accumulate = false);

// Asks for what those three will touch.
void request_source(const Sweep& sweep, Numbers source, Range tiles, Range channels,
                    Lookahead& lookahead);
void request_target(const Sweep& sweep, Numbers target, Range tiles, Range channels,
                    Lookahead& lookahead);

// These two have a row for each of `depth` and a column for each of `columns`, within `group`.
void transform_filter(const Sweep& sweep, const float* filter, int64_t group, Range depth,
                      Range columns, const Matrices& to);
void restore_filter(const Sweep& sweep, const Matrices& from, int64_t group, Range depth,
                    Range columns, float* filter);

}  // namespace fluxlet::winograd

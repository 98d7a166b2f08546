// One description of y and of dx, so that each algorithm is written once for both:
//   target[pixel, j] = sum over taps and c of source[pixel's patch, tap, c] * filter[tap, c, j].
// y is one sweep. dx is one for each phase of the stride, over the taps that reach that phase.
#pragma once

#include <vector>

#include "gemm/product.h"
#include "simd/half.h"
#include "simd/lookahead.h"
#include "window.h"

namespace fluxlet {

// Data is (batch, depth, height, width, channels); a filter is (*kernel, in / groups, out).
struct Convolution {
  int64_t batch, in_channels, out_channels, groups;
  bool flip;
  Window axes;

  int64_t filter_size() const {
    return volume(axes, &Axis::kernel) * in_channels / groups * out_channels;
  }
  bool is_depthwise() const {
    return groups > 1 && groups == in_channels && groups == out_channels;
  }
};

// Evenly spaced positions on an axis that has `size` of them.
struct Line {
  int64_t size, first, step;
  int64_t operator[](int64_t index) const { return first + index * step; }
  bool holds(int64_t position) const { return uint64_t(position) < uint64_t(size); }
};

// For i < count and t < taps: target[i] reads source[i] + t * tap_step, with weight filter[t].
struct SweepAxis {
  int64_t count, taps, tap_step;
  Line source, target, filter;
};

struct Sweep {
  int64_t batch, groups;
  int64_t depth, columns;  // Channels of one group in the source, and in the target.
  bool transposed;         // Whether the filter is stored as [tap, j, c].
  std::array<SweepAxis, 3> axes;

  int64_t source_channels() const { return groups * depth; }
  int64_t target_channels() const { return groups * columns; }
  int64_t taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
  int64_t pixels() const { return batch * axes[0].count * axes[1].count * axes[2].count; }
  // In vector multiplications, roughly.
  int64_t work() const { return pixels() * taps() * source_channels() * ceil_div(columns, kLanes); }

  // Calls visit(offset) with the place of each tap's weights in the filter, in order.
  template <class Visit>
  void for_each_tap(Visit visit) const {
    const auto& [d, h, w] = axes;
    for (int64_t i = 0; i < d.taps; ++i) {
      for (int64_t j = 0; j < h.taps; ++j) {
        for (int64_t k = 0; k < w.taps; ++k) {
          const int64_t tap = (d.filter[i] * h.filter.size + h.filter[j]) * w.filter.size;
          visit((tap + w.filter[k]) * groups * depth * columns);
        }
      }
    }
  }
};

// The data may have any floating type.
struct Operands {
  Numbers source;
  const float* filter;
  Numbers target;
  Epilogue epilogue = {};
};

template <class T, class Weight = float>
struct OperandsOf {
  const T* source;
  const Weight* filter;
  T* target;
  Epilogue epilogue = {};

  operator Operands() const { return {source, filter, target, epilogue}; }
};

Sweep forward_sweep(const Convolution& conv);

// The first is the largest on every axis.
std::vector<Sweep> backward_sweeps(const Convolution& conv);
std::vector<SweepAxis> backward_phases(const Axis& axis, bool flip);

// panel[(tap * depth.size() + c) * step + j], for part of one group's channels.
void pack_filter(const Sweep& sweep, const float* filter, int64_t group, Range depth, Range columns,
                 float* panel, int64_t step);
void request_filter(const Sweep& sweep, const float* filter, int64_t group, Range depth,
                    Range columns, Lookahead& lookahead);

}  // namespace fluxlet

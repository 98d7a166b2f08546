#include "conv/sweep.h"

#include <numeric>

namespace fluxlet {
namespace {

Line filter_line(const Axis& axis, bool flip, int64_t first, int64_t step) {
  return flip ? Line{axis.kernel, axis.kernel - 1 - first, -step} : Line{axis.kernel, first, step};
}

SweepAxis forward_axis(const Axis& axis, bool flip) {
  const Line source{axis.input, -axis.before, axis.stride}, target{axis.output, 0, 1};
  return {axis.output, axis.kernel, axis.dilation, source, target, filter_line(axis, flip, 0, 1)};
}

// The inputs phase, phase + stride, ... are reached by evenly spaced taps, or by none.
SweepAxis backward_axis(const Axis& axis, bool flip, int64_t phase) {
  const int64_t common = std::gcd(axis.stride, axis.dilation), spacing = axis.stride / common;
  const auto reach = [&](int64_t tap) { return phase + axis.before - tap * axis.dilation; };
  int64_t last_tap = axis.kernel - 1;
  while (last_tap >= 0 && reach(last_tap) % axis.stride != 0) --last_tap;
  return {ceil_div(axis.input - phase, axis.stride),
          last_tap < 0 ? 0 : last_tap / spacing + 1,
          axis.dilation / common,
          {axis.output, reach(last_tap) / axis.stride, 1},
          {axis.input, phase, axis.stride},
          filter_line(axis, flip, last_tap, -spacing)};
}

// Where some channels of one tap lie in the filter's own order.
struct FilterBlock {
  Range rows, along;
  int64_t row_step, corner;

  FilterBlock(const Sweep& sweep, int64_t group, Range depth, Range columns)
      : rows(sweep.transposed ? columns : depth),
        along(sweep.transposed ? depth : columns),
        row_step(sweep.transposed ? sweep.source_channels() : sweep.target_channels()),
        corner(rows.begin * row_step + group * (row_step / sweep.groups) + along.begin) {}
};

}  // namespace

Sweep forward_sweep(const Convolution& conv) {
  Sweep sweep{
      conv.batch, conv.groups, conv.in_channels / conv.groups, conv.out_channels / conv.groups,
      false,      {}};
  for (int i = 0; i < 3; ++i) sweep.axes[i] = forward_axis(conv.axes[i], conv.flip);
  return sweep;
}

std::vector<SweepAxis> backward_phases(const Axis& axis, bool flip) {
  std::vector<SweepAxis> phases;
  for (int64_t phase = 0; phase < std::min(axis.stride, axis.input); ++phase) {
    phases.push_back(backward_axis(axis, flip, phase));
  }
  return phases;
}

std::vector<Sweep> backward_sweeps(const Convolution& conv) {
  const int64_t depth = conv.out_channels / conv.groups, columns = conv.in_channels / conv.groups;
  std::vector<Sweep> sweeps;
  for (const SweepAxis& d : backward_phases(conv.axes[0], conv.flip)) {
    for (const SweepAxis& h : backward_phases(conv.axes[1], conv.flip)) {
      for (const SweepAxis& w : backward_phases(conv.axes[2], conv.flip)) {
        sweeps.push_back({conv.batch, conv.groups, depth, columns, true, {d, h, w}});
      }
    }
  }
  return sweeps;
}

void pack_filter(const Sweep& sweep, const float* filter, int64_t group, Range depth, Range columns,
                 float* panel, int64_t step) {
  const FilterBlock block(sweep, group, depth, columns);
  const auto copy = sweep.transposed ? pack_transposed<float> : pack<float>;
  sweep.for_each_tap([&](int64_t tap) {
    copy(filter + block.corner + tap, block.row_step, depth.size(), columns.size(), panel, step);
    panel += depth.size() * step;
  });
}

void request_filter(const Sweep& sweep, const float* filter, int64_t group, Range depth,
                    Range columns, Lookahead& lookahead) {
  const FilterBlock block(sweep, group, depth, columns);
  sweep.for_each_tap([&](int64_t tap) {
    lookahead.add(filter + block.corner + tap, block.rows.size(), block.row_step,
                  block.along.size());
  });
}

}  // namespace fluxlet

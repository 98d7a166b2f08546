// The direct algorithms, among which the kernels direct_conv_y, _dx and _dw choose by shape.
#pragma once

#include "conv/sweep.h"

namespace fluxlet {

// An implicit matrix product, for any shape.
void sweep_as_product(Team& team, const std::vector<Sweep>& phases, const Operands& operands);
void filter_gradient_as_product(Team& team, const Convolution& conv, Numbers x, Numbers dy,
                                float* dw);

// With one channel in each group, the lanes of a vector run across groups.
void sweep_depthwise(Team& team, const std::vector<Sweep>& phases, const Operands& operands);
void filter_gradient_depthwise(Team& team, const Convolution& conv, Numbers x, Numbers dy,
                               float* dw);

// With few input channels, the lanes also run across the taps of a row.
bool is_narrow(const Convolution& conv);
void data_gradient_narrow(Team& team, const Convolution& conv, const Operands& operands);

// Small groups are handled side by side, since a pixel's cache lines hold several of them.
inline Pieces bundles_of_groups(const Sweep& sweep) {
  return Pieces::of_size(sweep.groups, 64 / std::max(sweep.depth, sweep.columns));
}

// The channels of one product, whose other extent is about `rows` with all taps.
inline Pieces channel_blocks(const Sweep& sweep, int64_t rows) {
  const int64_t size = std::min<int64_t>(rows / std::max<int64_t>(sweep.taps(), 1), rows / 2);
  return Pieces::of_size(sweep.depth, size < 8 ? size : round_up(size, 16), size < 8 ? 1 : 16);
}

// The source channels that `block` of every group in `groups` lies within.
inline Range channels_of(const Sweep& sweep, Range groups, Range block) {
  return {groups.begin * sweep.depth + block.begin, (groups.end - 1) * sweep.depth + block.end};
}

// For a phase of the stride that no tap reaches.
inline void clear_rows(Numbers target, Table rows, int64_t count, int64_t columns) {
  target.visit([&](auto* all) {
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t j = 0; j < columns; j += kLanes) store(all + rows[i] + j, Vec{}, columns - j);
    }
  });
}

}  // namespace fluxlet

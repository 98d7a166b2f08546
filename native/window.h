// A window that slides over three axes. Problems of lower rank have leading axes of size one.
#pragma once

#include <array>
#include <cstdint>

#include "kernel.h"

namespace fluxlet {

// Output i reads the inputs i * stride + tap * dilation - before. Those outside are padding.
struct Axis {
  int64_t input, output, kernel, stride, dilation, before;
};

using Window = std::array<Axis, 3>;

// From x to y, which are both (batch, one to three axes, channels). The options `window`, `stride`,
// `dilation` and `padding_before` have an entry for each of those axes.
Window read_window(const Call& call, const Shape& x, const Shape& y);

inline int64_t volume(const Window& window, int64_t Axis::* size) {
  return window[0].*size * window[1].*size * window[2].*size;
}

}  // namespace fluxlet

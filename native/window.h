// A window that slides over three axes. Problems of lower rank have leading axes of size one.
#pragma once

#include <array>
#include <cstdint>

namespace fluxlet {

// Output i reads the inputs i * stride + tap * dilation - before. Those outside are padding.
struct Axis {
  int64_t input, output, kernel, stride, dilation, before;
};

using Window = std::array<Axis, 3>;

inline Window read_window(const int64_t* ints) {
  Window window;
  for (Axis& axis : window) {
    axis = {ints[0], ints[1], ints[2], ints[3], ints[4], ints[5]};
    ints += 6;
  }
  return window;
}

inline int64_t volume(const Window& window, int64_t Axis::* size) {
  return window[0].*size * window[1].*size * window[2].*size;
}

}  // namespace fluxlet

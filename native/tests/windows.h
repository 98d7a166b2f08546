// Sliding windows, written the plain way.
#pragma once

#include <algorithm>

#include "tests/harness.h"
#include "window.h"

namespace fluxlet::testing {

inline Axis make_axis(int64_t input, int64_t kernel, int64_t stride = 1, int64_t dilation = 1,
                      int64_t before = 0, int64_t after = 0) {
  const int64_t output = (before + input + after - (kernel - 1) * dilation - 1) / stride + 1;
  return {input, output, kernel, stride, dilation, before};
}

// Of rank 1 to 3. Without dilation, every window holds some input.
inline Window random_window(int64_t most_dilation) {
  Window window{make_axis(1, 1), make_axis(1, 1), make_axis(1, 1)};
  for (int64_t i = between(0, 2), largest = 3 + 2 * i; i < 3; ++i) {
    const int64_t kernel = between(1, largest), dilation = between(1, most_dilation);
    const int64_t most_padding = kernel - 2 + most_dilation;
    const int64_t before = between(0, most_padding), after = between(0, most_padding);
    const int64_t least = std::max<int64_t>((kernel - 1) * dilation + 1 - before - after, 1);
    window[i] =
        make_axis(least + between(0, 2 * largest), kernel, between(1, 4), dilation, before, after);
  }
  return window;
}

// (batch, the window's three axes on one side, channels)
inline Shape shape_of(int64_t batch, const Window& window, int64_t Axis::* side, int64_t channels) {
  return {batch, window[0].*side, window[1].*side, window[2].*side, channels};
}

// Owns the numbers that a window's options point to.
class WindowOptions {
 public:
  explicit WindowOptions(const Window& window) {
    for (int i = 0; i < 3; ++i) {
      sizes_[i] = window[i].kernel, strides_[i] = window[i].stride;
      dilations_[i] = window[i].dilation, before_[i] = window[i].before;
    }
  }

  Options with(Options others) const {
    others.insert(others.end(), {{"window", Ints{sizes_, 3}},
                                 {"stride", Ints{strides_, 3}},
                                 {"dilation", Ints{dilations_, 3}},
                                 {"padding_before", Ints{before_, 3}}});
    return others;
  }

 private:
  int64_t sizes_[3], strides_[3], dilations_[3], before_[3];
};

// Calls visit(input pixel, output pixel, tap) for each tap that is not padding, in row-major order.
template <class Visit>
void for_each_pair(const Window& window, int64_t batch, Visit visit) {
  const int64_t outputs = volume(window, &Axis::output), taps = volume(window, &Axis::kernel);
  for (int64_t to = 0; to < batch * outputs; ++to) {
    for (int64_t tap = 0; tap < taps; ++tap) {
      int64_t from = to / outputs, outputs_left = outputs, taps_left = taps;
      bool inside = true;
      for (const Axis& axis : window) {
        outputs_left /= axis.output, taps_left /= axis.kernel;
        const int64_t position = to / outputs_left % axis.output * axis.stride +
                                 tap / taps_left % axis.kernel * axis.dilation - axis.before;
        inside &= position >= 0 && position < axis.input;
        from = from * axis.input + position;
      }
      if (inside) visit(from, to, tap);
    }
  }
}

}  // namespace fluxlet::testing

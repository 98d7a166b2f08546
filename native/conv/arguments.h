// The arguments of a convolution's three passes, whichever algorithm runs them.
// Options: `groups`, `flip` and those of a window.
#pragma once

#include "conv/sweep.h"
#include "kernel.h"

namespace fluxlet {

inline Convolution read_convolution(const Call& call, const Shape& x, const Shape& w,
                                    const Shape& y) {
  const Convolution conv = {x[0],
                            x[-1],
                            y[-1],
                            call.option<int64_t>("groups"),
                            call.option<bool>("flip"),
                            read_window(call, x, y)};
  require(conv.groups > 0 && conv.in_channels % conv.groups == 0 &&
              conv.out_channels % conv.groups == 0,
          "the groups must divide the channels");
  require(w.rank() == x.rank() && w.leading().leading().is(call.option<Ints>("window")) &&
              w[-2] == conv.in_channels / conv.groups && w[-1] == conv.out_channels,
          "the filter must be (*window, input channels / groups, output channels)");
  return conv;
}

template <class T, class Weight>
struct SweepArguments {
  Convolution conv;
  OperandsOf<T, Weight> operands;
};

// x, w, bias? -> y, with the option `relu`.
template <class T, class Weight = float>
SweepArguments<T, Weight> read_forward(const Call& call) {
  const Shape x = call.input_shape(0), w = call.input_shape(1), y = call.output_shape(0);
  const Epilogue epilogue = {call.optional_input<float>(2, {y[-1]}), call.option<bool>("relu")};
  return {read_convolution(call, x, w, y),
          {call.input<T>(0, x), call.input<Weight>(1, w), call.output<T>(0, y), epilogue}};
}

// dy, w -> dx
template <class T, class Weight = float>
SweepArguments<T, Weight> read_data_gradient(const Call& call) {
  const Shape y = call.input_shape(0), w = call.input_shape(1), x = call.output_shape(0);
  return {read_convolution(call, x, w, y),
          {call.input<T>(0, y), call.input<Weight>(1, w), call.output<T>(0, x)}};
}

template <class T>
struct FilterGradientArguments {
  Convolution conv;
  const T *x, *dy;
  float* dw;
};

// x, dy -> dw
template <class T>
FilterGradientArguments<T> read_filter_gradient(const Call& call) {
  const Shape x = call.input_shape(0), y = call.input_shape(1), w = call.output_shape(0);
  return {read_convolution(call, x, w, y), call.input<T>(0, x), call.input<T>(1, y),
          call.output<float>(0, w)};
}

}  // namespace fluxlet

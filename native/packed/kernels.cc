// x, packed weights, bias?, residual? -> y = activation(product + bias + residual)
// The option is `activation`, and for a convolution also those of a window. The residual is best
// given in the memory of y. In bfloat16 two of the kernels also take the option `instructions`:
// with any but "none" the weights are strips, and otherwise panels.
#include "conv/tiled.h"
#include "conv/winograd_product.h"
#include "packed/packed.h"

namespace fluxlet::packed {
namespace {

template <class T>
Layer read_layer(const Call& call, int64_t batch, const Window& window) {
  const Shape x = call.input_shape(0), y = call.output_shape(0);
  T* target = call.output<T>(0, y);
  const T* residual = call.optional_input<T>(3, y);
  if (residual && residual != target) std::copy_n(residual, y.size(), target);
  return {forward_sweep({batch, x[-1], y[-1], 1, false, window}),
          call.input<T>(0, x),
          {target, y[-1], nullptr, call.optional_input<float>(2, {y[-1]}),
           activation_named(call.option<std::string_view>("activation"))},
          residual != nullptr};
}

template <class T>
Layer read_convolution(const Call& call) {
  const Shape x = call.input_shape(0);
  return read_layer<T>(call, x[0], read_window(call, x, call.output_shape(0)));
}

void with_panels(const Call& call, const Layer& layer) {
  const Shape shape = {ceil_div(layer.sweep.columns, kPanel), layer.depth(), kPanel};
  multiply_panels(call.team, layer, call.input<float>(1, shape));
}

void with_strips(const Call& call, const Layer& layer, const bf16::Operand& patches) {
  const Shape shape = {
      bf16::squares(layer.sweep.columns), bf16::squares(layer.depth()), 2, kLanes, kLanes, 2};
  const BFloat16* weights = call.input<BFloat16>(1, shape);
  // Squares are read as whole vectors. XLA aligns the arrays that it makes.
  const bool aligned = reinterpret_cast<uintptr_t>(weights) % alignof(bf16::Square) == 0;
  const Scratch<BFloat16> copy(aligned ? 0 : shape.size());
  if (!aligned) std::copy_n(weights, shape.size(), copy.data());
  multiply_strips(call.team, bf16::required_instructions(call), layer, patches,
                  reinterpret_cast<const bf16::Square*>(aligned ? weights : copy.data()));
}

FLUXLET_KERNEL(packed_dense, float, BFloat16, Float16) {
  const Shape x = call.input_shape(0), y = call.output_shape(0);
  require(y.leading().is(x.leading().sizes()), "x and y must differ only in their last axis");
  const int64_t rows = x.leading().size();
  const Axis point = {1, 1, 1, 1, 1, 0}, line = {rows, rows, 1, 1, 1, 0};
  const Layer layer = read_layer<T>(call, 1, {point, point, line});
  if (!bf16::instructions_for<T>(call)) return with_panels(call, layer);
  with_strips(call, layer, {layer.source.as<BFloat16>(), true, {x[-1]}});
}

FLUXLET_KERNEL(packed_conv, float, BFloat16, Float16) {
  const Layer layer = read_convolution<T>(call);
  if (!bf16::instructions_for<T>(call)) return with_panels(call, layer);
  const bf16::Matrices matrices(layer.sweep);
  with_strips(call, layer, matrices.patches(layer.source.as<BFloat16>(), true));
}

FLUXLET_KERNEL(packed_winograd, float, BFloat16, Float16) {
  const Layer layer = read_convolution<T>(call);
  const auto is_three_taps = [](const SweepAxis& axis) {
    return axis.taps == 3 && axis.tap_step == 1 && axis.source.step == 1;
  };
  const Sweep& sweep = layer.sweep;
  require(sweep.taps() == 9 && is_three_taps(sweep.axes[1]) && is_three_taps(sweep.axes[2]),
          "the window must be 3x3, with stride and dilation 1");
  require(layer.result.activation <= Activation::kRelu, "the only activation it has is ReLU");
  const Shape shape = {winograd::kPoints, ceil_div(sweep.columns, kLanes), sweep.depth, kLanes};
  multiply_points(call.team, layer, call.input<float>(1, shape));
}

}  // namespace
}  // namespace fluxlet::packed

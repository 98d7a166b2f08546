// The three passes of a convolution on the bfloat16 tiles.
#include "conv/tiled.h"

#include "bf16/product.h"
#include "conv/arguments.h"

namespace fluxlet::bf16 {
namespace {

void run(const Call& call, const Sweep& sweep, const OperandsOf<BFloat16, BFloat16>& operands) {
  const Matrices m(sweep);
  if (m.depth == 0) {  // A phase of the stride that no tap reaches.
    for (int64_t i = 0; i < m.pixels; ++i) {
      std::fill_n(operands.target + m.target_rows()[i], sweep.columns, BFloat16{});
    }
    return;
  }
  const Activation activation = operands.epilogue.relu ? Activation::kRelu : Activation::kIdentity;
  const Result target = {operands.target, 0, m.target_rows(), operands.epilogue.bias, activation};
  multiply(call.team, required_instructions(call),
           {m.pixels, m.depth, sweep.columns, m.patches(operands.source, true),
            m.filter(operands.filter), target});
}

FLUXLET_KERNEL(tiled_conv_y, BFloat16) {
  const auto [conv, operands] = read_forward<T, T>(call);
  run(call, forward_sweep(conv), operands);
}

FLUXLET_KERNEL(tiled_conv_dx, BFloat16) {
  const auto [conv, operands] = read_data_gradient<T, T>(call);
  for (const Sweep& phase : backward_sweeps(conv)) run(call, phase, operands);
}

FLUXLET_KERNEL(tiled_conv_dw, BFloat16) {
  const auto [conv, x, dy, dw] = read_filter_gradient<T>(call);
  const Matrices m(forward_sweep(conv));
  multiply(call.team, required_instructions(call),
           {m.depth, m.pixels, conv.out_channels, m.patches(x, false),
            Operand{dy, false, {conv.out_channels}}, Result{dw, 0, m.filter_rows()}});
}

}  // namespace
}  // namespace fluxlet::bf16

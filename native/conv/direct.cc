#include "conv/direct.h"

namespace fluxlet {

FLUXLET_KERNEL(direct_conv_y) {
  const Convolution conv = Convolution::read(call.ints);
  const auto sweep = conv.is_depthwise() ? sweep_depthwise : sweep_as_product;
  sweep(call.team, {forward_sweep(conv)}, read_operands(call, conv));
}

FLUXLET_KERNEL(direct_conv_dx) {
  const Convolution conv = Convolution::read(call.ints);
  if (is_narrow(conv)) return data_gradient_narrow(call.team, conv, read_operands(call, conv));
  const auto sweep = conv.is_depthwise() ? sweep_depthwise : sweep_as_product;
  sweep(call.team, backward_sweeps(conv), read_operands(call, conv));
}

FLUXLET_KERNEL(direct_conv_dw) {
  const Convolution conv = Convolution::read(call.ints);
  const auto sum = conv.is_depthwise() ? filter_gradient_depthwise : filter_gradient_as_product;
  sum(call.team, conv, call.input(0), call.input(1), call.output(0));
}

}  // namespace fluxlet

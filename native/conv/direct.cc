#include "conv/direct.h"

#include "conv/arguments.h"

namespace fluxlet {

// The filter and its gradient are float.
FLUXLET_KERNEL(direct_conv_y, float, BFloat16, Float16) {
  const auto [conv, operands] = read_forward<T>(call);
  const auto sweep = conv.is_depthwise() ? sweep_depthwise : sweep_as_product;
  sweep(call.team, {forward_sweep(conv)}, operands);
}

FLUXLET_KERNEL(direct_conv_dx, float, BFloat16, Float16) {
  const auto [conv, operands] = read_data_gradient<T>(call);
  if (is_narrow(conv)) return data_gradient_narrow(call.team, conv, operands);
  const auto sweep = conv.is_depthwise() ? sweep_depthwise : sweep_as_product;
  sweep(call.team, backward_sweeps(conv), operands);
}

FLUXLET_KERNEL(direct_conv_dw, float, BFloat16, Float16) {
  const auto [conv, x, dy, dw] = read_filter_gradient<T>(call);
  const auto sum = conv.is_depthwise() ? filter_gradient_depthwise : filter_gradient_as_product;
  sum(call.team, conv, x, dy, dw);
}

}  // namespace fluxlet

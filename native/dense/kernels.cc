// The dense layer. Its data gradient is the forward pass with the weight transposed.
#include "dense/matmul.h"
#include "kernel.h"

namespace fluxlet {

// x, w, bias? -> y, slopes?
// Options: `transposed` (w is stored as (outputs, inputs)), `activation`, and whether to give
// `slopes`. The bias is float. In bfloat16 both kernels also take the option `instructions`.
template <class T, class Weight>
static void dense(const Call& call) {
  const bool transposed = call.option<bool>("transposed");
  const Shape x = call.input_shape(0);
  const int64_t inputs = x[-1], outputs = call.input_shape(1)[transposed ? 0 : 1];
  const Shape w = transposed ? Shape{outputs, inputs} : Shape{inputs, outputs};
  const Shape y = x.with(-1, outputs);
  Matmul m = {x.leading().size(),
              inputs,
              outputs,
              call.input<T>(0, x),
              false,
              call.input<Weight>(1, w),
              transposed,
              {call.output<T>(0, y), outputs}};
  m.c.bias = call.optional_input<float>(2, {outputs});
  m.c.activation = activation_named(call.option<std::string_view>("activation"));
  // `_type_of_slopes` in ops/kernels/dense.py says why.
  using Slope = std::conditional_t<std::is_same_v<T, float>, float, Float16>;
  m.c.slopes = call.option<bool>("slopes") ? call.output<Slope>(1, y) : nullptr;
  m.instructions = bf16::instructions_for<T>(call);
  multiply_past_zero_rows(call.team, m);
}

FLUXLET_KERNEL(dense, float, BFloat16, Float16) { dense<T, T>(call); }

// The same with a float weight.
FLUXLET_KERNEL(dense_mixed, BFloat16, Float16) { dense<T, float>(call); }

// x, dy -> dw, dbias
FLUXLET_KERNEL(dense_grad_weight, float, BFloat16, Float16) {
  const Shape x = call.input_shape(0);
  const int64_t inputs = x[-1], outputs = call.input_shape(1)[-1];
  const T* dy = call.input<T>(1, x.with(-1, outputs));
  float* dw = call.output<float>(0, {inputs, outputs});
  Matmul m = {inputs, x.leading().size(), outputs, call.input<T>(0, x), true, dy,
              false,  {dw, outputs}};
  m.b_sums = call.output<float>(1, {outputs});
  m.instructions = bf16::instructions_for<T>(call);
  multiply_past_zero_rows(call.team, m);
}

}  // namespace fluxlet

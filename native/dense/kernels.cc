// The dense layer. Its data gradient is the forward pass with the weight transposed.
#include "dense/matmul.h"
#include "kernel.h"

namespace fluxlet {

// x, w, bias? -> y, slopes?
// ints: rows, inputs, outputs, whether w is stored (outputs, inputs), activation, whether slopes.
FLUXLET_KERNEL(dense) {
  const int64_t* n = call.ints;
  Matmul m = {n[0], n[1], n[2], call.input(0), false, call.input(1), n[3] != 0, call.output(0)};
  m.bias = call.input(2);
  m.activation = Activation(n[4]);
  m.slopes = n[5] ? call.output(1) : nullptr;
  multiply(call.team, m);
}

// x, dy -> dw, dbias. ints: rows, inputs, outputs.
FLUXLET_KERNEL(dense_grad_weight) {
  const int64_t* n = call.ints;
  Matmul m = {n[1], n[0], n[2], call.input(0), true, call.input(1), false, call.output(0)};
  m.b_sums = call.output(1);
  multiply(call.team, m);
}

}  // namespace fluxlet

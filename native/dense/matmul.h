// Whole matrix products, on all threads.
#pragma once

#include <cstdint>
#include <string_view>

#include "parallel/team.h"

namespace fluxlet {

enum class Activation { kIdentity, kRelu, kGeluErf, kGeluTanh, kSwish };

// "identity", or a key of `FUSABLE` in ops/activations.py. Any other name is an ArgumentError.
Activation activation_named(std::string_view name);

// c = activation(a b + bias), with a of rows x depth and b of depth x columns. An operand that is
// `transposed` is stored with its axes exchanged; at most one is.
struct Matmul {
  int64_t rows, depth, columns;
  const float* a;
  bool a_transposed;
  const float* b;
  bool b_transposed;
  float* c;
  const float* bias = nullptr;
  Activation activation = Activation::kIdentity;
  float* slopes = nullptr;  // If given, gets the derivative of a smooth activation, shaped like c.
  float* b_sums = nullptr;  // Gets the sum of b's rows; given if, and only if, `a_transposed`.
};

// Takes whichever of the routes below suits the shape.
void multiply(Team& team, const Matmul& m);

void multiply_in_blocks(Team& team, const Matmul& m);

// For an `a` that is not transposed and has few rows: reads b once, in the order it is stored.
// Applies neither the bias nor the activation.
void multiply_streaming(Team& team, const Matmul& m);

// Applies m.activation in place to `count` numbers of c, from `offset` on.
void activate(const Matmul& m, int64_t offset, int64_t count);

}  // namespace fluxlet

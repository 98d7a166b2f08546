// Products whose weights were packed beforehand. ops/kernels/packed/layouts.py packs them.
#pragma once

#include "bf16/tiles.h"
#include "conv/sweep.h"
#include "gemm/result.h"

namespace fluxlet::packed {

// The activation of the sum of the product, the bias and, if `accumulate`, what `result` holds.
// The sweep has one group. A dense layer is one with a single tap, along a line of rows.
struct Layer {
  Sweep sweep;
  Numbers source;
  Result result;
  bool accumulate;

  int64_t depth() const { return sweep.taps() * sweep.depth; }

  // Copies a block of the result into `sums`, for a product to add to.
  void widen_result(Range rows, Range columns, float* sums, int64_t sums_step) const {
    result.numbers.visit([&](const auto* held) {
      for (int64_t i = rows.begin; i < rows.end; ++i, sums += sums_step) {
        convert(held + i * result.step + columns.begin, columns.size(), sums);
      }
    });
  }
};

// With the float tile. Weight (k, j) is at panels[(j / kPanel * depth + k) * kPanel + j % kPanel].
void multiply_panels(Team& team, const Layer& layer, const float* panels);

// In bfloat16, with the weights as `bf16::pack` leaves a right operand.
void multiply_strips(Team& team, const bf16::Instructions& instructions, const Layer& layer,
                     const bf16::Operand& patches, const bf16::Square* strips);

// A 3x3 filter in Winograd's domain, as (points, strips of kLanes columns, depth, kLanes). The
// activation is ReLU or none.
void multiply_points(Team& team, const Layer& layer, const float* points);

}  // namespace fluxlet::packed

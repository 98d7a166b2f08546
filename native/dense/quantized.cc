// The dense layer with an int8 weight, which has a scale for each input and each output. A few rows
// stream the weight as it is. For more, each thread widens one block of it at a time.
#include "dense/streaming.h"
#include "gemm/product.h"
#include "kernel.h"
#include "parallel/scratch.h"
#include "parallel/share.h"
#include "simd/int8.h"

namespace fluxlet {
namespace {

// A block's sums, its rows of x and its widened weights stay in the L2 cache together.
constexpr int64_t kBlockRows = 256, kBlockColumns = 384;
constexpr int64_t kFloatDepth = 256, kTiledDepth = 512;
// Whole panels, and whole squares of the bfloat16 tiles.
constexpr int64_t kColumnUnit = std::max(kPanel, bf16::kSide);

struct Layer {
  int64_t rows, inputs, outputs;
  Numbers x;
  const int8_t* codes;
  bool transposed;
  const float *input_scales, *output_scales;
  Result y;
  const bf16::Instructions* instructions;
};

void multiply_few_rows(Team& team, const Layer& l) {
  Scratch<> scaled(l.rows * l.inputs), sums(l.rows * l.outputs);
  const auto scale = [&](const auto* from, const float* scales, int64_t size, float* to) {
    for (int64_t at = 0; at < l.rows * size; at += size) {
      for_each_vector(size, [&](int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
        store(to + at + j, load(from + at + j, lanes) * load(scales + j, lanes), lanes);
      });
    }
  };
  for (int64_t j = 0; j < std::min<int64_t>(l.outputs, 2048); j += 16) {
    __builtin_prefetch(l.output_scales + j, 0, 2);
  }
  l.x.visit([&](const auto* x) { scale(x, l.input_scales, l.inputs, scaled); });
  multiply_streaming(team, {l.rows, l.inputs, l.outputs, scaled, {}, l.transposed, sums}, l.codes);
  scale(sums.data(), l.output_scales, l.outputs, sums);
  l.y.finish(sums, l.outputs, {0, l.rows}, {0, l.outputs});
}

// A block of the weight with its scales, in the order it is stored, padded to whole vectors.
template <class T>
void widen(const Layer& l, Range inputs, Range outputs, T* to, int64_t step) {
  constexpr int64_t kLinesAhead = 12;
  const Range lines = l.transposed ? outputs : inputs, along = l.transposed ? inputs : outputs;
  const float* line_scales = l.transposed ? l.output_scales : l.input_scales;
  const float* scales = (l.transposed ? l.input_scales : l.output_scales) + along.begin;
  const int64_t length = l.transposed ? l.inputs : l.outputs;
  for (int64_t i = lines.begin; i < lines.end; ++i, to += step) {
    const int8_t* codes = l.codes + i * length + along.begin;
    const int8_t* ahead = codes + std::min(kLinesAhead, lines.end - 1 - i) * length;
    for (int64_t j = 0; j < along.size(); j += 64) __builtin_prefetch(ahead + j);
    const Vec line_scale = splat(line_scales[i]);
    for_each_vector(along.size(), [&](int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
      store(to + j, load(codes + j, lanes) * (line_scale * load(scales + j, lanes)));
    });
  }
}

void sum_in_float(const Layer& l, Range rows, Range columns, float* sums, int64_t sums_step) {
  const Pieces depths = Pieces::of_size(l.inputs, kFloatDepth, kLanes);
  const int64_t step = round_up(depths.largest(), kLanes) + 16;
  const float* x = l.x.as<float>();
  Scratch<> panel(step * kPanel), unturned(l.transposed ? step * kPanel : 0);
  Scratch<> wide_x(x ? 0 : rows.size() * step);
  for (int64_t d = 0; d < depths.count(); ++d) {
    const Range depth = depths[d];
    const int64_t corner = rows.begin * l.inputs + depth.begin;
    if (!x) {
      l.x.visit([&](const auto* half) {
        pack(half + corner, l.inputs, rows.size(), depth.size(), wide_x, step);
      });
    }
    Product<Stride> p = {};
    p.rows = rows.size(), p.depth = depth.size(), p.accumulate = d > 0;
    p.a = x ? x + corner : wide_x.data(), p.a_rows = {x ? l.inputs : step}, p.a_depth = {1};
    p.b = panel, p.b_step = kPanel, p.c_rows = {sums_step};
    for (int64_t j = columns.begin; j < columns.end; j += kPanel) {
      p.columns = std::min(kPanel, columns.end - j), p.c = sums + (j - columns.begin);
      if (l.transposed) {
        widen(l, depth, {j, j + p.columns}, unturned.data(), step);
        pack_transposed(unturned.data(), step, p.depth, p.columns, panel, kPanel);
      } else {
        widen(l, depth, {j, j + p.columns}, panel.data(), kPanel);
      }
      multiply(p);
    }
  }
}

void sum_in_tiles(const Layer& l, Range rows, Range columns, float* sums, int64_t sums_step) {
  constexpr int64_t kSpan = 128;  // Columns that are widened at a time.
  const Pieces depths = Pieces::of_size(l.inputs, kTiledDepth, bf16::kSide);
  const int64_t most_steps = bf16::squares(depths.largest());
  const int64_t strips = bf16::squares(columns.size());
  const int64_t step = l.transposed ? most_steps * bf16::kSide : kSpan;
  Scratch<BFloat16> wide(most_steps * bf16::kSide * kSpan);
  Scratch<bf16::Square> packed(most_steps * strips);
  const bf16::Multiplier multiplier(*l.instructions);
  for (int64_t d = 0; d < depths.count(); ++d) {
    const Range depth = depths[d];
    const int64_t steps = bf16::squares(depth.size());
    for (int64_t j = 0; j < columns.size(); j += kSpan) {
      const Range span = {0, std::min(kSpan, columns.size() - j)};
      widen(l, depth, span + (columns.begin + j), wide.data(), step);
      bf16::pack({wide, l.transposed, {step}}, bf16::Side::kRight, span, {0, depth.size()},
                 packed + j / bf16::kSide * steps);
    }
    const BFloat16* x = l.x.as<BFloat16>() + rows.begin * l.inputs + depth.begin;
    multiplier.with_left({x, true, {l.inputs}}, rows.size(), depth.size(),
                         {nullptr, packed, steps, strips, sums, sums_step, d > 0});
  }
}

void multiply_many_rows(Team& team, const Layer& l) {
  const int64_t work = l.rows * l.inputs * ceil_div(l.outputs, kLanes);
  const int64_t threads = threads_for(team, work);
  const Pieces rows = Pieces::of_size(l.rows, kBlockRows, bf16::kSide);
  // A cut across the rows repeats the widening, so the columns even out the threads' shares.
  int64_t wanted = ceil_div(l.outputs, kBlockColumns);
  while (wanted * rows.count() < 8 * threads && wanted * rows.count() % threads != 0) ++wanted;
  const Pieces columns(l.outputs, wanted, kColumnUnit);
  share(team, work, rows.count() * columns.count(), [&](int64_t item) {
    const Range some_columns = columns[take_digit(item, columns.count())], some_rows = rows[item];
    const int64_t step = round_up(some_columns.size(), bf16::kSide) + 16;
    Scratch<> sums(round_up(some_rows.size(), bf16::kSide) * step);
    (l.instructions ? sum_in_tiles : sum_in_float)(l, some_rows, some_columns, sums, step);
    l.y.finish(sums, step, some_rows, some_columns);
  });
}

}  // namespace

// x, codes, input scales, output scales, bias? -> y
// Options: `transposed` (the codes are stored as (outputs, inputs)), `activation`, and in bfloat16
// `instructions`. The scales and the bias are float.
FLUXLET_KERNEL(quantized_dense, float, BFloat16, Float16) {
  const bool transposed = call.option<bool>("transposed");
  const Shape x = call.input_shape(0);
  const int64_t inputs = x[-1], outputs = call.input_shape(1)[transposed ? 0 : 1];
  Layer layer = {
      x.leading().size(),
      inputs,
      outputs,
      call.input<T>(0, x),
      call.input<int8_t>(1, transposed ? Shape{outputs, inputs} : Shape{inputs, outputs}),
      transposed,
      call.input<float>(2, {inputs}),
      call.input<float>(3, {outputs}),
      {call.output<T>(0, x.with(-1, outputs)), outputs},
      bf16::instructions_for<T>(call)};
  layer.y.bias = call.optional_input<float>(4, {outputs});
  layer.y.activation = activation_named(call.option<std::string_view>("activation"));
  (layer.rows <= kMostStreamedRows ? multiply_few_rows : multiply_many_rows)(call.team, layer);
}

}  // namespace fluxlet

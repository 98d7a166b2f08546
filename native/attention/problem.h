// The arguments that all attention kernels share.
//
// Inputs: q (N, T, heads, size), k (N, S, key heads, size), v (N, S, key heads, value size), then
// optionally mask and bias, which broadcast to (N, heads, T, S), and dropout seeds (N, heads, T).
// Options: `causal`, the `window` (0 for none), the hash `drop_below` which a weight is dropped,
// and the `keep_factor` of the others. In bfloat16, also `instructions`.
//
// The bias is float. Without bfloat16 instructions, half precision is widened a tile at a time.
#pragma once

#include <algorithm>
#include <cstdint>

#include "bf16/tiles.h"
#include "kernel.h"
#include "parallel/range.h"
#include "simd/sums.h"

namespace fluxlet::attention {

// An array that broadcasts to (N, heads, T, S): its step along a broadcast axis is 0.
template <class T>
struct Broadcast {
  const T* data = nullptr;
  int64_t example_step = 0, head_step = 0, query_step = 0, key_step = 0;

  // The input at `index`, which may be absent.
  Broadcast(const Call& call, int index, const Shape& scores) {
    if (!call.has_input(index)) return;
    const Shape given = call.input_shape(index);
    const auto size = [&](int axis) { return given[axis] == 1 ? 1 : scores[axis]; };
    const auto step = [&](int axis, int64_t dense) { return size(axis) == 1 ? 0 : dense; };
    data = call.input<T>(index, {size(0), size(1), size(2), size(3)});
    example_step = step(0, size(1) * size(2) * size(3));
    head_step = step(1, size(2) * size(3));
    query_step = step(2, size(3));
    key_step = step(3, 1);
  }
  int64_t offset(int64_t example, int64_t head, int64_t query, int64_t key) const {
    return example * example_step + head * head_step + query * query_step + key * key_step;
  }
};

struct Problem {
  int64_t examples, queries, keys, heads, key_heads, size, value_size;
  bool causal;
  int64_t window;
  uint32_t drop_below;
  float keep_factor, scale;
  Numbers q, k, v;
  Broadcast<uint8_t> mask;
  Broadcast<float> bias;
  const uint32_t* seeds;
  const bf16::Instructions* instructions;

  template <class T>
  static Problem read(const Call& call) {
    const Shape q = call.input_shape(0), v = call.input_shape(2);
    const int64_t examples = q[0], queries = q[1], heads = q[2], size = q[3];
    const int64_t keys = v[1], key_heads = v[2], value_size = v[3];
    require(key_heads > 0 && heads % key_heads == 0, "the key heads must divide the heads");
    const Shape scores = {examples, heads, queries, keys};
    return {examples,
            queries,
            keys,
            heads,
            key_heads,
            size,
            value_size,
            call.option<bool>("causal"),
            call.option<int64_t>("window"),
            uint32_t(call.option<int64_t>("drop_below")),
            float(call.option<double>("keep_factor")),
            float(1 / square_root(double(size))),
            call.input<T>(0, {examples, queries, heads, size}),
            call.input<T>(1, {examples, keys, key_heads, size}),
            call.input<T>(2, {examples, keys, key_heads, value_size}),
            {call, 3, scores},
            {call, 4, scores},
            call.optional_input<uint32_t>(5, scores.leading()),
            bf16::instructions_for<T>(call)};
  }

  Shape y_shape() const { return {examples, queries, heads, value_size}; }
  Shape statistics_shape() const { return {examples, heads, queries}; }

  int64_t group() const { return heads / key_heads; }
  int64_t work() const {
    return examples * heads * ceil_div(queries, kLanes) * keys * (size + value_size + 20);
  }

  // Rows of q or the output; of k or v; and of arrays that are (N, heads, T).
  int64_t query_row(int64_t example, int64_t head, int64_t query) const {
    return (example * queries + query) * heads + head;
  }
  int64_t key_row(int64_t example, int64_t head, int64_t key) const {
    return (example * keys + key) * key_heads + head / group();
  }
  int64_t statistic(int64_t example, int64_t head, int64_t query) const {
    return (example * heads + head) * queries + query;
  }

  // Causality and the window leave a query the keys from `first_key` up to `horizon`. Both are
  // measured from its own key: the last query's is the last.
  int64_t own_key(int64_t query) const { return query + keys - queries; }
  int64_t reach() const { return causal ? 1 : window ? window : queries; }
  int64_t horizon(int64_t query) const {
    return std::clamp<int64_t>(own_key(query) + reach(), 0, keys);
  }
  int64_t first_key(int64_t query) const {
    return window ? std::max<int64_t>(own_key(query) - window + 1, 0) : 0;
  }
};

// A query's weight for a key is exp(score - peak) * share; the share is 0 if it sees no key. One
// logarithm in place of the two would lose the share beside a bias of -1e9.
struct Outputs {
  Numbers y;
  float *peaks, *shares;
};

// `dot` for a row in half precision.
template <class T, ElementType kType>
FLUXLET_INLINE float dot(const T* a, const Half<kType>* b, int64_t size) {
  return row_sum(size, [&](int64_t j, int64_t lanes) FLUXLET_INLINE_LAMBDA {
    return load(a + j, lanes) * load(b + j, lanes);
  });
}
using fluxlet::dot;

// For so few queries that tiles would be mostly empty. Takes no dropout.
void attend_one_by_one(Team& team, const Problem& p, const Outputs& out);

}  // namespace fluxlet::attention

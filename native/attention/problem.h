// The arguments that all attention kernels share.
//
// Inputs: q (N, T, heads, size), k (N, S, key heads, size), v (N, S, key heads, value size), then
// optionally mask (bytes), bias, and dropout seeds (N, heads, T).
// ints: N, T, S, heads, key heads, size, value size, causal, the hash below which a weight is
// dropped, then the four steps of the mask and the four of the bias.
// reals: the factor of the weights that dropout keeps.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernel.h"
#include "parallel/range.h"
#include "simd/vec.h"

namespace fluxlet::attention {

// An array that broadcasts to (N, heads, T, S): its step along a broadcast axis is 0.
template <class T>
struct Broadcast {
  const T* data;
  int64_t example_step, head_step, query_step, key_step;

  Broadcast(const T* data, const int64_t* steps)
      : data(data),
        example_step(steps[0]),
        head_step(steps[1]),
        query_step(steps[2]),
        key_step(steps[3]) {}
  int64_t offset(int64_t example, int64_t head, int64_t query, int64_t key) const {
    return example * example_step + head * head_step + query * query_step + key * key_step;
  }
};

struct Problem {
  int64_t examples, queries, keys, heads, key_heads, size, value_size;
  bool causal;
  uint32_t drop_below;
  float keep_factor, scale;
  const float *q, *k, *v;
  Broadcast<uint8_t> mask;
  Broadcast<float> bias;
  const uint32_t* seeds;

  explicit Problem(const Call& call)
      : examples(call.ints[0]),
        queries(call.ints[1]),
        keys(call.ints[2]),
        heads(call.ints[3]),
        key_heads(call.ints[4]),
        size(call.ints[5]),
        value_size(call.ints[6]),
        causal(call.ints[7]),
        drop_below(call.ints[8]),
        keep_factor(call.reals[0]),
        scale(1 / std::sqrt(double(size))),
        q(call.input(0)),
        k(call.input(1)),
        v(call.input(2)),
        mask(call.input<uint8_t>(3), call.ints + 9),
        bias(call.input(4), call.ints + 13),
        seeds(call.input<uint32_t>(5)) {}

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

  // The number of keys that causality leaves to a query.
  int64_t horizon(int64_t query) const {
    return causal ? std::max<int64_t>(query + 1 + keys - queries, 0) : keys;
  }
};

// A query's weight for a key is exp(score - peak) * share; the share is 0 if it sees no key. One
// logarithm in place of the two would lose the share beside a bias of -1e9.
struct Outputs {
  float *y, *peaks, *shares;
};

// For so few queries that tiles would be mostly empty. Takes no dropout.
void attend_one_by_one(Team& team, const Problem& p, const Outputs& out);

}  // namespace fluxlet::attention

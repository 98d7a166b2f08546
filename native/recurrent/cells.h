// The arithmetic of one step for one vector of units. Gates are in PyTorch's order.
#pragma once

#include "simd/math.h"

namespace fluxlet::recurrent {

// A GRU has no c.
struct State {
  Vec h, c;
};

// `forward` finds the input's term of each gate in `gates`, and leaves the gate's value there. It
// returns one more vector for `backward` to use: its `memo`.
//
// `backward` finds the gradient of the new state in `d`, and leaves that of the old state, apart
// from what passes through the hidden weight. It leaves in `gates` and `dhidden` the gradients of
// the input's terms and of the hidden state's.
struct Lstm {
  static constexpr int kGates = 4;
  static constexpr bool kHasCell = true;

  static FLUXLET_INLINE Vec forward(Vec* gates, const Vec* hidden, State& state) {
    const Vec admit = gates[0] = sigmoid(gates[0] + hidden[0]);
    const Vec keep = gates[1] = sigmoid(gates[1] + hidden[1]);
    const Vec candidate = gates[2] = tanh(gates[2] + hidden[2]);
    const Vec emit = gates[3] = sigmoid(gates[3] + hidden[3]);
    state.c = keep * state.c + admit * candidate;
    state.h = emit * tanh(state.c);
    return state.c;
  }

  static FLUXLET_INLINE void backward(Vec* gates, Vec* dhidden, Vec c, Vec old_c, State& d) {
    const Vec admit = gates[0], keep = gates[1], candidate = gates[2], emit = gates[3];
    const Vec squashed = tanh(c), dc = d.c + d.h * emit * (1 - squashed * squashed);
    dhidden[0] = gates[0] = dc * candidate * admit * (1 - admit);
    dhidden[1] = gates[1] = dc * old_c * keep * (1 - keep);
    dhidden[2] = gates[2] = dc * admit * (1 - candidate * candidate);
    dhidden[3] = gates[3] = d.h * squashed * emit * (1 - emit);
    d = {Vec{}, dc * keep};
  }
};

struct Gru {
  static constexpr int kGates = 3;
  static constexpr bool kHasCell = false;

  static FLUXLET_INLINE Vec forward(Vec* gates, const Vec* hidden, State& state) {
    const Vec reset = gates[0] = sigmoid(gates[0] + hidden[0]);
    const Vec keep = gates[1] = sigmoid(gates[1] + hidden[1]);
    const Vec candidate = gates[2] = tanh(gates[2] + reset * hidden[2]);
    state.h = candidate + keep * (state.h - candidate);
    return hidden[2];
  }

  static FLUXLET_INLINE void backward(Vec* gates, Vec* dhidden, Vec recalled, Vec old_h, State& d) {
    const Vec reset = gates[0], keep = gates[1], candidate = gates[2];
    gates[2] = d.h * (1 - keep) * (1 - candidate * candidate);
    dhidden[2] = gates[2] * reset;
    dhidden[0] = gates[0] = dhidden[2] * recalled * (1 - reset);
    dhidden[1] = gates[1] = d.h * (old_h - candidate) * keep * (1 - keep);
    d.h *= keep;
  }
};

}  // namespace fluxlet::recurrent

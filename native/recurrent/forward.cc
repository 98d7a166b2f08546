// A gated recurrent layer over whole sequences, given the input's term of each gate.
//
// lengths?, terms, h, c?, hidden weight, hidden bias? -> y, last h, last c, gates?, memos?
// ints: those of Sizes, then whether to keep gates and memos. The gates may take the terms' place.
#include <algorithm>

#include "gemm/product.h"
#include "parallel/scratch.h"
#include "recurrent/cells.h"
#include "recurrent/schedule.h"

namespace fluxlet::recurrent {
namespace {

// A panel of the hidden weight holds every gate of one vector of units, and then their biases.
template <class Cell>
class Forward {
 public:
  explicit Forward(const Call& call)
      : call_(call),
        n_(call),
        panels_(ceil_div(n_.units, kLanes)),
        weight_(panels_ * (n_.units + 1) * kWidth),
        y_(call.output(0)),
        h_(call.output(1)),
        c_(Cell::kHasCell ? call.output(2) : nullptr),
        gates_(call.ints[3] ? call.output(2 + Cell::kHasCell) : nullptr),
        memos_(call.ints[3] ? call.output(3 + Cell::kHasCell) : nullptr) {}

  void run() {
    std::copy_n(call_.input(2), n_.examples * n_.units, h_);
    if (c_) std::copy_n(call_.input(3), n_.examples * n_.units, c_);
    const Pieces runs(panels_, call_.team.threads());
    share(call_.team, 8 * kGates * n_.units * panels_, runs.count(),
          [&](int64_t i) { pack_panels(runs[i]); });
    run_turns(call_.team, n_, kGates, n_.steps, panels_,
              [&](int64_t t, Range examples, Range panels) { step(t, examples, panels); });
  }

 private:
  static constexpr int64_t kGates = Cell::kGates, kWidth = kGates * kLanes;

  float* panel_at(int64_t panel) const { return weight_ + panel * (n_.units + 1) * kWidth; }

  void pack_panels(Range panels) const {
    const int64_t units = n_.units;
    for (int64_t k = 0; k < units + (call_.input(5) != nullptr); ++k) {
      const float* row = k < units ? call_.input(4) + k * kGates * units : call_.input(5);
      for (int64_t g = 0; g < kGates; ++g) {
        for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
          const Vec some = load(row + g * units + panel * kLanes, units - panel * kLanes);
          store(panel_at(panel) + k * kWidth + g * kLanes, some);
        }
      }
    }
  }

  // All products come first, so that each example's distant rows are then visited just once.
  void step(int64_t t, Range examples, Range panels) const {
    const int64_t units = n_.units, width = panels.size() * kWidth + 16;
    const int64_t h_step = t == 0 ? units : n_.steps * units;
    const float* old_h = (t == 0 ? call_.input(2) : y_ + (t - 1) * units) + examples.begin * h_step;
    Scratch<> hidden(examples.size() * width);
    for (int64_t i = 0; i < panels.size() && n_.any_live(examples, t); ++i) {
      const float* b = panel_at(panels.begin + i);
      const Epilogue bias = {call_.input(5) ? b + units * kWidth : nullptr};
      multiply(Product<Stride>{examples.size(),
                               units,
                               kWidth,
                               old_h,
                               {h_step},
                               {1},
                               b,
                               kWidth,
                               hidden + i * kWidth,
                               {width},
                               false,
                               bias});
    }
    for (int64_t example = examples.begin; example < examples.end; ++example) {
      const Vec* sums = reinterpret_cast<Vec*>(hidden + (example - examples.begin) * width);
      for (int64_t panel = panels.begin; panel < panels.end; ++panel, sums += kGates) {
        prefetch(t, std::min(example + kExamplesAhead, examples.end - 1), panel * kLanes);
        update(t, example, panel * kLanes, sums);
      }
    }
  }

  FLUXLET_INLINE void prefetch(int64_t t, int64_t example, int64_t unit) const {
    const int64_t row = (example * n_.steps + t) * n_.units;
    for (int g = 0; g < kGates; ++g) {
      __builtin_prefetch(call_.input(1) + row * kGates + g * n_.units + unit);
    }
    __builtin_prefetch(y_ + row + unit, 1);
    if (memos_) __builtin_prefetch(memos_ + row + unit, 1);
  }

  FLUXLET_INLINE void update(int64_t t, int64_t example, int64_t unit, const Vec* hidden) const {
    const int64_t units = n_.units, lanes = units - unit, row = (example * n_.steps + t) * units;
    const int64_t at = example * units + unit, first_gate = row * kGates + unit;
    Vec gates[kGates] = {}, memo = {};
    State state = {};
    if (n_.live(example, t)) {
      for (int g = 0; g < kGates; ++g)
        gates[g] = load(call_.input(1) + first_gate + g * units, lanes);
      state = {load(h_ + at, lanes), Cell::kHasCell ? load(c_ + at, lanes) : Vec{}};
      memo = Cell::forward(gates, hidden, state);
      store(h_ + at, state.h, lanes);
      if (Cell::kHasCell) store(c_ + at, state.c, lanes);
    }
    store(y_ + row + unit, state.h, lanes);
    if (!gates_) return;
    for (int g = 0; g < kGates; ++g) store(gates_ + first_gate + g * units, gates[g], lanes);
    store(memos_ + row + unit, memo, lanes);
  }

  const Call& call_;
  const Sizes n_;
  const int64_t panels_;
  const Scratch<> weight_;
  float *y_, *h_, *c_, *gates_, *memos_;
};

}  // namespace

FLUXLET_KERNEL(lstm) { Forward<Lstm>(call).run(); }
FLUXLET_KERNEL(gru) { Forward<Gru>(call).run(); }

}  // namespace fluxlet::recurrent

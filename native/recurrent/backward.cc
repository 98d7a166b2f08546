// The gradient of a gated recurrent layer's terms and first state. Those of its weights are single
// products over all steps, and are left to the dense kernels.
//
// lengths?, gates, memos, trail, its start, hidden weight, dy?, d last h?, d last c?
//   -> dterms, dh, and an LSTM's dc or a GRU's gradient of the hidden state's terms.
// The trail is what a step remembers of the one before: an LSTM's c or a GRU's h. dterms may take
// the gates' place.
#include <algorithm>

#include "gemm/product.h"
#include "parallel/scratch.h"
#include "recurrent/cells.h"
#include "recurrent/schedule.h"

namespace fluxlet::recurrent {
namespace {

template <class Cell, class T>
class Backward {
 public:
  explicit Backward(const Call& call)
      : team_(call.team),
        n_(call, kGates),
        depth_(kGates * n_.units),
        panels_(ceil_div(n_.units, kPanel)),
        gates_(call.input<float>(1, n_.sequence(kGates))),
        memos_(call.input<float>(2, n_.sequence())),
        trail_(call.input<float>(3, n_.sequence())),
        trail_start_(call.input<float>(4, n_.state())),
        hidden_weight_(call.input<T>(5, {n_.units, depth_})),
        dy_(call.optional_input<T>(6, n_.sequence())),
        last_dh_(call.optional_input<T>(7, n_.state())),
        last_dc_(call.optional_input<T>(8, n_.state())),
        weight_(panels_ * depth_ * kPanel),
        dterms_(call.output<float>(0, n_.sequence(kGates))),
        dh_(call.output<float>(1, n_.state())),
        dc_(Cell::kHasCell ? call.output<float>(2, n_.state()) : nullptr),
        dhidden_(Cell::kHasCell ? dterms_ : call.output<float>(2, n_.sequence(kGates))) {}

  void run() {
    start(last_dh_, dh_);
    if (dc_) start(last_dc_, dc_);
    share(team_, depth_ * n_.units / 2, panels_, [&](int64_t panel) {
      const Range units = units_of(panel);
      pack_transposed(hidden_weight_ + units.begin * depth_, depth_, depth_, units.size(),
                      weight_ + panel * depth_ * kPanel, kPanel);
    });
    // The last turn, at step -1, carries the gradient into the first state.
    run_turns(team_, n_, kGates, n_.steps + 1, panels_,
              [&](int64_t turn, Range examples, Range panels) {
                step(n_.steps - 1 - turn, examples, panels);
              });
  }

 private:
  static constexpr int64_t kGates = Cell::kGates;

  void start(const T* given, float* d) const {
    const int64_t size = n_.examples * n_.units;
    given ? std::copy_n(given, size, d) : std::fill_n(d, size, 0.f);
  }

  Range units_of(int64_t panel) const {
    return {panel * kPanel, std::min(n_.units, (panel + 1) * kPanel)};
  }

  void step(int64_t t, Range examples, Range panels) const {
    const bool has_later = t + 1 < n_.steps && n_.any_live(examples, t + 1);
    for (int64_t panel = panels.begin; has_later && panel < panels.end; ++panel) {
      const float* later = dhidden_ + (examples.begin * n_.steps + t + 1) * depth_;
      const float* b = weight_ + panel * depth_ * kPanel;
      float* dh = dh_ + examples.begin * n_.units + panel * kPanel;
      const int64_t columns = units_of(panel).size();
      const Stride step = {n_.steps * depth_};
      multiply(Product<Stride>{
          examples.size(), depth_, columns, later, step, {1}, b, kPanel, dh, {n_.units}, true});
    }
    const int64_t end = units_of(panels.end - 1).end;
    for (int64_t example = examples.begin; t >= 0 && example < examples.end; ++example) {
      for (int64_t unit = panels.begin * kPanel; unit < end; unit += kLanes) {
        prefetch(t, std::min(example + kExamplesAhead, examples.end - 1), unit);
        update(t, example, unit);
      }
    }
  }

  FLUXLET_INLINE void prefetch(int64_t t, int64_t example, int64_t unit) const {
    const int64_t row = (example * n_.steps + t) * n_.units;
    for (int g = 0; g < kGates; ++g) {
      __builtin_prefetch(gates_ + row * kGates + g * n_.units + unit);
    }
    __builtin_prefetch(memos_ + row + unit);
    if (t > 0) __builtin_prefetch(trail_ + row - n_.units + unit);
    if (dy_) __builtin_prefetch(dy_ + row + unit);
  }

  FLUXLET_INLINE void update(int64_t t, int64_t example, int64_t unit) const {
    const int64_t units = n_.units, lanes = units - unit, row = (example * n_.steps + t) * units;
    const int64_t at = example * units + unit, first_gate = row * kGates + unit;
    Vec gates[kGates] = {}, dhidden[kGates] = {};
    if (n_.live(example, t)) {
      for (int g = 0; g < kGates; ++g) gates[g] = load(gates_ + first_gate + g * units, lanes);
      State d = {load(dh_ + at, lanes), Cell::kHasCell ? load(dc_ + at, lanes) : Vec{}};
      if (dy_) d.h += load(dy_ + row + unit, lanes);
      const float* old = t == 0 ? trail_start_ + at : trail_ + row - units + unit;
      Cell::backward(gates, dhidden, load(memos_ + row + unit, lanes), load(old, lanes), d);
      store(dh_ + at, d.h, lanes);
      if (Cell::kHasCell) store(dc_ + at, d.c, lanes);
    }
    for (int g = 0; g < kGates; ++g) {
      store(dterms_ + first_gate + g * units, gates[g], lanes);
      if (!Cell::kHasCell) store(dhidden_ + first_gate + g * units, dhidden[g], lanes);
    }
  }

  Team& team_;
  const Sizes n_;
  const int64_t depth_, panels_;
  const float *gates_, *memos_, *trail_, *trail_start_;
  const T *hidden_weight_, *dy_, *last_dh_, *last_dc_;
  const Scratch<> weight_;  // Transposed.
  float *dterms_, *dh_, *dc_, *dhidden_;
};

}  // namespace

FLUXLET_KERNEL(lstm_grad, float) { Backward<Lstm, T>(call).run(); }
FLUXLET_KERNEL(gru_grad, float) { Backward<Gru, T>(call).run(); }

}  // namespace fluxlet::recurrent

// How the steps of a recurrent layer are shared among threads.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernel.h"
#include "parallel/range.h"
#include "parallel/share.h"
#include "simd/lookahead.h"

namespace fluxlet::recurrent {

// Sequences are (examples, steps, ...). Input 0 is lengths? (int32), and input 1 has a
// term of each gate for each unit.
struct Sizes {
  int64_t examples, steps, units;
  const int32_t* lengths;

  Sizes(const Call& call, int64_t gates)
      : examples(call.input_shape(1)[0]),
        steps(call.input_shape(1)[1]),
        units(call.input_shape(1)[2] / gates),
        lengths(call.optional_input<int32_t>(0, {examples})) {}

  Shape state() const { return {examples, units}; }
  Shape sequence(int64_t per_unit = 1) const { return {examples, steps, per_unit * units}; }

  // Asks for some units of each of `per_unit` parts of step t of a sequence, which may be absent.
  template <class T>
  void request(const T* sequence, int64_t per_unit, int64_t t, Range some, Range some_units,
               Lookahead& lookahead) const {
    if (!sequence || t < 0) return;
    const int64_t width = per_unit * units;
    const T* first = sequence + (some.begin * steps + t) * width + some_units.begin;
    for (int64_t part = 0; part < per_unit; ++part) {
      lookahead.add(first + part * units, some.size(), steps * width, some_units.size());
    }
  }

  bool live(int64_t example, int64_t step) const { return !lengths || step < lengths[example]; }
  bool any_live(Range some, int64_t step) const {
    for (int64_t example = some.begin; example < some.end; ++example) {
      if (live(example, step)) return true;
    }
    return false;
  }
};

// Examples' rows lie too far apart for the hardware to prefetch.
constexpr int64_t kExamplesAhead = 2;

// Calls step(turn, examples, panels) for each run of panels of the hidden weight and block of
// examples, turn after turn. Threads take examples through all turns and never meet, unless that
// would have each stream a weight larger than its cache for few examples: then they take panels,
// and meet each turn. A `narrow` weight takes half the room of floats.
template <class Step>
void run_turns(Team& team, const Sizes& n, int64_t gates, bool narrow, int64_t turns,
               int64_t panels, const Step& step) {
  constexpr int64_t kCachedWeight = 1 << 17, kBlockExamples = 48, kManyExamples = 24,
                    kWorthMeeting = 8'000;
  const int64_t weight = gates * n.units * n.units;
  const int64_t turn_work = n.examples * (weight + 100 * n.units) / kLanes;
  const int64_t threads = threads_for(team, turns * turn_work);
  const int64_t least_examples = weight > kCachedWeight << narrow ? kManyExamples : 4;
  const int64_t least_blocks = ceil_div(n.examples, kBlockExamples);
  if (n.examples >= least_examples * threads || turn_work < kWorthMeeting || threads == 1) {
    const Pieces blocks(n.examples, round_up(least_blocks, threads));
    return share(team, turns * turn_work, blocks.count(), [&](int64_t block) {
      for (int64_t turn = 0; turn < turns; ++turn) {
        step(turn, blocks[block], Range{0, panels});
      }
    });
  }
  const Pieces runs(panels, threads);
  const Pieces blocks(n.examples, std::max(least_blocks, threads / runs.count()));
  for (int64_t turn = 0; turn < turns; ++turn) {
    team.for_each(runs.count() * blocks.count(), [&](int64_t item) {
      const Range run = runs[take_digit(item, runs.count())];
      step(turn, blocks[item], run);
    });
  }
}

}  // namespace fluxlet::recurrent

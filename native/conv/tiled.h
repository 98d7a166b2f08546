// A convolution as the bfloat16 tiles read it, for one group of channels that come in whole runs.
// Packing reads the patches through tables, and a bit for each tap says which of them are padding.
#pragma once

#include "bf16/tiles.h"
#include "conv/boxes.h"
#include "parallel/scratch.h"

namespace fluxlet::bf16 {

constexpr int64_t kMostTaps = 64;

// A sweep's three arrays as matrices. Its depth runs through the channels of each tap in turn.
class Matrices {
 public:
  explicit Matrices(const Sweep& sweep)
      : pixels(sweep.pixels()),
        depth(sweep.taps() * sweep.depth),
        sweep_(sweep),
        sources_(pixels),
        targets_(pixels),
        taps_(depth / kSide),
        weights_(depth),
        present_(pixels) {
    require(sweep.groups == 1 && sweep.depth % kSide == 0 && sweep.taps() <= kMostTaps,
            "the tiles do not serve this convolution");
    list_sources();
    list_weights();
    list_present();
    const auto& [d, h, w] = sweep.axes;
    const Box all = {{Range{0, sweep.batch}, {0, d.count}, {0, h.count}, {0, w.count}}};
    target_pixels(sweep, all).list(targets_);
  }

  const int64_t pixels, depth;

  // A line for each pixel.
  Operand patches(const BFloat16* source, bool along_depth) const {
    return {source, along_depth, {0, sources_}, {0, taps_}, present_, sweep_.depth / kSide};
  }
  Operand filter(const BFloat16* w) const {
    if (sweep_.transposed) return {w, true, {sweep_.depth}, {0, weights_}};
    return {w, false, {0, weights_}};
  }
  Table filter_rows() const { return weights_; }
  Table target_rows() const { return targets_; }

 private:
  void list_sources() {
    Lattice corners{}, taps{0, {0, 0, 0, sweep_.depth / kSide}, {0, 0, 0, kSide}};
    int64_t pitch = sweep_.depth;
    for (int i = 2; i >= 0; --i) {
      const SweepAxis& axis = sweep_.axes[i];
      corners.first += axis.source.first * pitch;
      corners.counts[i + 1] = axis.count, corners.steps[i + 1] = axis.source.step * pitch;
      taps.counts[i] = axis.taps, taps.steps[i] = axis.tap_step * pitch;
      pitch *= axis.source.size;
    }
    corners.counts[0] = sweep_.batch, corners.steps[0] = pitch;
    corners.list(sources_);
    taps.list(taps_);
  }

  // Where each row of the filter starts, or each run if it is transposed.
  void list_weights() {
    const int64_t unit = sweep_.transposed ? kSide : 1;
    const int64_t step = sweep_.transposed ? 1 : sweep_.columns;
    sweep_.for_each_tap([&, next = weights_.data()](int64_t tap) mutable {
      for (int64_t c = 0; c < sweep_.depth; c += unit) *next++ = tap + c * step;
    });
  }

  // A bit for each tap along one axis that is inside the source, `spacing` bits apart.
  static uint64_t inside(const SweepAxis& axis, int64_t index, int64_t spacing) {
    uint64_t bits = 0;
    for (int64_t tap = 0; tap < axis.taps; ++tap) {
      const bool holds = axis.source.holds(axis.source[index] + tap * axis.tap_step);
      bits |= uint64_t{holds} << tap * spacing;
    }
    return bits;
  }

  // Multiplying the axes' bits repeats each pattern at every bit of the one before.
  void list_present() {
    const auto& [d, h, w] = sweep_.axes;
    if (sweep_.taps() == 0) return;
    uint64_t* next = present_;
    for (int64_t i = 0; i < d.count; ++i) {
      for (int64_t j = 0; j < h.count; ++j) {
        const uint64_t rows = inside(d, i, h.taps * w.taps) * inside(h, j, w.taps);
        for (int64_t k = 0; k < w.count; ++k) *next++ = rows * inside(w, k, 1);
      }
    }
    for (const int64_t image = next - present_; next < present_ + pixels; next += image) {
      std::copy_n(present_.data(), image, next);
    }
  }

  const Sweep sweep_;
  const Scratch<int64_t> sources_, targets_, taps_, weights_;
  const Scratch<uint64_t> present_;
};

inline const Instructions& required_instructions(const Call& call) {
  const Instructions* instructions = instructions_for<BFloat16>(call);
  require(instructions, "it needs bfloat16 instructions");
  return *instructions;
}

}  // namespace fluxlet::bf16

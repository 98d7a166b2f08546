// An item is a box of pixels times one panel. While a block of the panel is multiplied the next is
// fetched, since at a small batch every weight comes from main memory.
#include <optional>

#include "conv/patches.h"
#include "packed/packed.h"
#include "parallel/runs.h"
#include "parallel/share.h"

namespace fluxlet::packed {
namespace {

// Two blocks of a panel and a box's inputs and outputs share the L2 cache.
constexpr int64_t kBlockDepth = 768, kInputFloats = 96 * 1024, kFewPixels = 132, kManyPixels = 252;
constexpr int64_t kItemsPerThread = 6, kLeastPixels = 24;

Boxes choose_boxes(const Sweep& sweep, int64_t panels, int64_t threads) {
  int64_t pixels =
      std::clamp(pixels_in_cache(sweep, sweep.depth, kInputFloats), kFewPixels, kManyPixels);
  const int64_t wanted = threads == 1 ? 1 : ceil_div(kItemsPerThread * threads, panels);
  pixels = std::min(pixels, std::max(ceil_div(sweep.pixels(), wanted), kLeastPixels));
  return Boxes(sweep, pixels);
}

// What all the panels need of one box, whose pixels are consecutive rows of the result.
class Rows {
 public:
  Rows(const Layer& layer, const Box& box)
      : layer_(layer),
        rows_(Range{0, box.pixels()} + target_pixels(layer.sweep, box).first / layer.result.step),
        floats_(layer.result.numbers.as<float>()),
        step_(floats_ ? layer.result.step : kPanel),
        room_(floats_ ? 0 : rows_.size() * step_),
        offsets_(rows_.size()),
        patches_(layer.sweep, box, layer.source, {0, layer.sweep.depth}, layer.sweep.depth) {
    for (int64_t i = 0; i < rows_.size(); ++i) offsets_[i] = i * step_;
  }

  void multiply_by(const float* panel, const float* next_panel, Range columns) const {
    const Result& result = layer_.result;
    const Pieces blocks = Pieces::of_size(layer_.depth(), kBlockDepth);
    const bool tiles_finish = floats_ && result.activation <= Activation::kRelu;
    const Epilogue epilogue = {result.bias, result.activation == Activation::kRelu};
    float* sums = floats_ ? floats_ + rows_.begin * step_ + columns.begin : room_.data();
    if (layer_.accumulate && !floats_) layer_.widen_result(rows_, columns, sums, step_);
    for (int64_t b = 0; b < blocks.count(); ++b) {
      const Range block = blocks[b];
      const bool last = b + 1 == blocks.count();
      multiply_and_fetch(
          {rows_.size(), block.size(), columns.size(), patches_.data(), patches_.pixels(),
           patches_.taps() + block.begin, panel + block.begin * kPanel, kPanel, sums, offsets_,
           b > 0 || layer_.accumulate,
           last && tiles_finish ? epilogue.from_column(columns.begin) : Epilogue{}},
          last ? next_panel : panel + block.end * kPanel);
    }
    if (!tiles_finish) result.finish(sums, step_, rows_, columns);
  }

 private:
  const Layer& layer_;
  const Range rows_;
  float* const floats_;  // Null in half precision, whose sums are taken in `room_`.
  const int64_t step_;
  const Scratch<> room_;
  const Scratch<int64_t> offsets_;
  const Patches patches_;
};

}  // namespace

void multiply_panels(Team& team, const Layer& layer, const float* panels) {
  const Sweep& sweep = layer.sweep;
  const int64_t count = ceil_div(sweep.columns, kPanel), size = layer.depth() * kPanel;
  const int64_t threads = threads_for(team, sweep.work());
  const Boxes boxes = choose_boxes(sweep, count, threads);
  Runs runs(boxes.count() * count, threads);
  team.for_each(runs.count(), [&](int64_t run) {
    std::optional<Rows> rows;
    int64_t box = -1;
    runs.work(run, [&](int64_t item, int64_t next) {
      const int64_t panel = take_digit(item, count), column = panel * kPanel;
      if (item != box) rows.emplace(layer, boxes[box = item]);
      rows->multiply_by(panels + panel * size, panels + next % count * size,
                        {column, std::min(column + kPanel, sweep.columns)});
    });
  });
}

}  // namespace fluxlet::packed

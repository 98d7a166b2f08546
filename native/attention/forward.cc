// Attention with a running softmax: each tile of scores is used and forgotten.
#include <algorithm>
#include <cfloat>

#include "attention/tile.h"
#include "parallel/share.h"
#include "simd/math.h"

namespace fluxlet::attention {
namespace {

class RunningSoftmax {
 public:
  // The first peak is finite because hidden scores are -inf, and -inf minus -inf would be NaN.
  explicit RunningSoftmax(const QueryBlock& block)
      : width_(block.width), value_size_(block.p.value_size), mixed_(block.room_for(value_size_)) {
    std::fill_n(peaks_, width_, -FLT_MAX);
    std::fill_n(totals_, width_, 0.f);
    std::fill_n(mixed_.data(), block.room_for(value_size_), 0.f);
  }

  // Turns scores into weights, and shrinks the sums so far to match any new peak.
  void absorb(float* tile, int64_t keys) {
    const int64_t width = width_;
    for (int64_t j = 0; j < width; j += kLanes) {
      const Vec peak = column_peaks(tile + j, keys, load(peaks_ + j));
      const Vec shrink = exp(load(peaks_ + j) - peak);
      Vec total = {};
      for (float* at = tile + j; at < tile + keys * width; at += width) {
        const Vec weight = exp(load(at) - peak);
        store(at, weight);
        total += weight;
      }
      store(peaks_ + j, peak);
      store(totals_ + j, load(totals_ + j) * shrink + total);
      float* mixed = mixed_ + j;
      for (int64_t i = 0; i < value_size_ * width; i += width) {
        store(mixed + i, load(mixed + i) * shrink);
      }
    }
  }

  // The weighted sum of the values so far, transposed.
  float* mixed() const { return mixed_; }

  void finish(const QueryBlock& block, const Outputs& out) const {
    float* shares = out.shares + block.first_statistic();
    const int64_t count = block.queries.size();
    for (int64_t i = 0; i < count; ++i) shares[i] = totals_[i] == 0 ? 0 : 1 / totals_[i];
    std::copy_n(peaks_, count, out.peaks + block.first_statistic());
    block.write(mixed_, value_size_, shares, out.y, false);
  }

 private:
  FLUXLET_INLINE Vec column_peaks(const float* column, int64_t keys, Vec even) const {
    Vec odd = even;
    for (int64_t s = 0; s < keys; s += 2) {
      even = larger(load(column + s * width_), even);
      odd = larger(load(column + std::min(s + 1, keys - 1) * width_), odd);
    }
    return larger(even, odd);
  }

  int64_t width_, value_size_;
  alignas(Vec) float peaks_[kTileQueries], totals_[kTileQueries];
  Scratch<> mixed_;
};

void attend(const QueryBlock& block, const Outputs& out) {
  const Problem& p = block.p;
  RunningSoftmax softmax(block);
  Scratch<> tile(kTileSize);
  for (int64_t index = 0; index < block.key_blocks(); ++index) {
    const Range keys = block.keys(index);
    if (!block.score(keys, tile)) continue;
    softmax.absorb(tile, keys.size());
    if (p.seeds) block.drop(keys, tile);
    block.gather(p.v, p.value_size, keys, tile, softmax.mixed());
  }
  softmax.finish(block, out);
}

}  // namespace

// The inputs of problem.h -> y, peaks, shares
FLUXLET_KERNEL(attention, float, BFloat16, Float16) {
  const Problem p = Problem::read<T>(call);
  const Outputs out = {call.output<T>(0, p.y_shape()), call.output<float>(1, p.statistics_shape()),
                       call.output<float>(2, p.statistics_shape())};
  if (p.queries <= kLanes / 4 && !p.seeds) return attend_one_by_one(call.team, p, out);
  const int64_t blocks = ceil_div(p.queries, kTileQueries);
  // Neighbouring blocks read the same keys, so a thread takes a run of them.
  const Pieces runs(p.examples * p.heads * blocks, 16 * call.team.threads());
  share(call.team, p.work(), runs.count(), [&](int64_t run) {
    for (auto [item, end] = runs[run]; item < end; ++item) {
      int64_t example = item;
      // Under causality the last queries have the most work, which should not come last.
      const int64_t block = blocks - 1 - take_digit(example, blocks);
      const int64_t head = take_digit(example, p.heads);
      attend(QueryBlock(p, example, head, block), out);
    }
  });
}

}  // namespace fluxlet::attention

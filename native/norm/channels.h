// Passes over an array whose last axis is channels, with numbers or sums for each channel.
//
// The array is read straight through, in periods that hold whole rows and whole vectors, and what
// belongs to a channel is repeated over a period. So any number of channels fills every lane.
#pragma once

#include <array>
#include <numeric>

#include "kernel.h"
#include "parallel/range.h"
#include "parallel/scratch.h"
#include "parallel/share.h"
#include "simd/half.h"

namespace fluxlet {

// The hardware's own prefetching starts afresh on every page.
FLUXLET_INLINE void fetch_ahead(const void* at) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(at) + 2048));
}
template <class T>
FLUXLET_INLINE Vec read(const T* from, int64_t lanes) {
  return fetch_ahead(from), load(from, lanes);
}
template <class T>
FLUXLET_INLINE void write(T* to, Vec value, int64_t lanes) {
  fetch_ahead(to), store(to, value, lanes);
}

struct Channels {
  Team& team;
  int64_t size, count, period;

  // A period is long enough for one addition to a sum to finish before the next needs it.
  Channels(Team& team, const Shape& shape)
      : team(team),
        size(shape.size()),
        count(shape[-1]),
        period(std::min(round_up(128, std::lcm(count, int64_t{16})), size)) {}

  int64_t rows() const { return size / count; }

  // Calls visit(offset in the array, offset in the period, lanes) for each vector.
  template <class Visit>
  void for_each(Visit visit) const {
    const Pieces pieces(size, 8 * threads_for(team, work()), period);
    share(team, work(), pieces.count(), [&](int64_t item) { walk(pieces[item], visit); });
  }

  // Adds up, for each channel, the kSums vectors that `visit` returns. totals[s * count + channel]
  // has the same bits on any number of threads.
  template <size_t kSums, class Visit>
  void sum(double* totals, Visit visit) const {
    // Sums move from float to double after this many terms.
    constexpr int64_t kTerms = 256;
    const int64_t width = kSums * count, step = round_up(period, kLanes);
    const Pieces parts(size, std::min<int64_t>(size / (32 * period), 32), period);
    Scratch<double> partial(parts.count() * width);
    share(team, work(), parts.count(), [&](int64_t item) {
      Scratch<> room(kSums * step);
      Scratch<double> wide(width);
      std::fill_n(wide.data(), width, 0.0);
      const Range part = parts[item];
      for (int64_t begin = part.begin; begin < part.end; begin += kTerms * period) {
        std::fill_n(room.data(), kSums * step, 0.0f);
        walk({begin, std::min(begin + kTerms * period, part.end)},
             [visit, step, sums = room.data()](int64_t i, int64_t j, int64_t lanes)
                 FLUXLET_INLINE_LAMBDA {
                   const std::array<Vec, kSums> terms = visit(i, j, lanes);
                   FLUXLET_UNROLL
                   for (size_t s = 0; s < kSums; ++s) {
                     store(sums + s * step + j, load(sums + s * step + j) + terms[s], lanes);
                   }
                 });
        for (size_t s = 0; s < kSums; ++s) {
          for (int64_t row = 0; row < period; row += count)
            add(room + s * step + row, count, wide + s * count);
        }
      }
      std::copy_n(wide.data(), width, partial + item * width);
    });
    std::fill_n(totals, width, 0.0);
    for (int64_t part = 0; part < parts.count(); ++part) add(partial + part * width, width, totals);
  }

 private:
  int64_t work() const { return 8 * size / kLanes; }

  template <class Visit>
  void walk(Range range, const Visit visit) const {
    for (int64_t start = range.begin, length = period; start < range.end; start += length) {
      for_each_vector(std::min(length, range.end - start),
                      [&](int64_t j, int64_t lanes)
                          FLUXLET_INLINE_LAMBDA { visit(start + j, j, lanes); });
    }
  }

  template <class Number>
  static void add(const Number* terms, int64_t length, double* totals) {
    for (int64_t i = 0; i < length; ++i) totals[i] += terms[i];
  }
};

// of_channel(channel) over one period, padded to a whole vector.
class Repeated : public Scratch<> {
 public:
  template <class OfChannel>
  Repeated(const Channels& channels, OfChannel of_channel)
      : Scratch(round_up(channels.period, kLanes)) {
    float* numbers = data();
    for (int64_t c = 0; c < channels.count; ++c) numbers[c] = of_channel(c);
    for (int64_t j = channels.count; j < round_up(channels.period, kLanes); ++j) {
      numbers[j] = numbers[j - channels.count];
    }
  }
};

}  // namespace fluxlet

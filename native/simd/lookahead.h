// Fetching what the next block will need, a little at a time, while this block is multiplied.
// Copies and transforms are too short for the hardware to get ahead of them, and would otherwise
// wait for memory while the multipliers stand idle.
#pragma once

#include <algorithm>
#include <cstdint>

#include "simd/vec.h"

namespace fluxlet {

class Lookahead {
 public:
  // `runs` runs of `count` numbers, `step` apart. Requests past a fixed number are dropped.
  template <class T>
  void add(const T* first, int64_t runs, int64_t step, int64_t count) {
    if (runs <= 0 || count_ == kMostRequests) return;
    if (step == count) count *= runs, runs = 1;
    constexpr int64_t kSize = sizeof(T);
    requests_[count_++] = {reinterpret_cast<const char*>(first), runs, step * kSize, count * kSize};
    lines_ += runs * ((count * kSize + kLine - 1) / kLine);
  }

  // Plans to be through after this many calls of `advance`.
  void spread_over(int64_t calls) { lines_per_call_ = lines_ / std::max<int64_t>(calls, 1) + 1; }

  FLUXLET_INLINE void advance() {
    for (int64_t lines = lines_per_call_; lines > 0; --lines) {
      if (__builtin_expect(left_ <= 0, 0) && !start_run()) return;
      __builtin_prefetch(next_, 0, 2);
      left_ -= kLine;
      if (left_ > 0) next_ += kLine;
    }
  }

 private:
  static constexpr int64_t kLine = 64, kMostRequests = 128;
  struct Request {
    const char* first;
    int64_t runs, step, bytes;
  };

  FLUXLET_INLINE bool start_run() {
    if (current_ == count_) return lines_per_call_ = 0, false;
    const Request& request = requests_[current_];
    next_ = request.first + run_ * request.step, left_ = request.bytes;
    if (++run_ == request.runs) run_ = 0, ++current_;
    return true;
  }

  Request requests_[kMostRequests];
  int64_t count_ = 0, lines_ = 0, lines_per_call_ = 0, current_ = 0, run_ = 0, left_ = 0;
  const char* next_ = nullptr;
};

}  // namespace fluxlet

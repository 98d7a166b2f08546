// A parallel loop in which a thread knows its next item, and so can fetch for it ahead of time.
#pragma once

#include <atomic>
#include <vector>

#include "parallel/range.h"

namespace fluxlet {

// Each thread starts at the front of its own run of items. When that is used up it takes from the
// backs of the others, so a thread that starts late costs little.
class Runs {
 public:
  Runs(int64_t items, int64_t threads) : pieces_(items, threads), claims_(pieces_.count()) {}

  int64_t count() const { return pieces_.count(); }

  // Calls visit(item, the item that will probably follow). Call it once for each run.
  template <class Visit>
  void work(int64_t own, Visit visit) {
    for (int64_t i = 0; i < count(); ++i) {
      const int64_t run = (own + i) % count();
      const Range items = pieces_[run];
      for (int64_t front = items.begin; claims_[run].all++ < items.size();) {
        const int64_t item = i == 0 ? front++ : items.end - ++claims_[run].from_back;
        visit(item, std::clamp(item + (i == 0 ? 1 : -1), items.begin, items.end - 1));
      }
    }
  }

 private:
  struct alignas(64) Claims {
    std::atomic<int64_t> all{0}, from_back{0};
  };

  const Pieces pieces_;
  std::vector<Claims> claims_;
};

}  // namespace fluxlet

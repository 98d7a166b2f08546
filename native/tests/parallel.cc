#include <atomic>
#include <new>
#include <stdexcept>
#include <thread>

#include "parallel/scratch.h"
#include "tests/harness.h"

namespace fluxlet::testing {
namespace {

// Loops of many lengths on one team, each of which must visit every item once.
bool visits_each_item_once(ThreadPool& pool, bool keeps_helpers = false) {
  Team team(pool);
  if (keeps_helpers) team.keep_helpers();
  for (int64_t count = 0; count < 100; ++count) {
    std::vector<int> visits(count);
    team.for_each(count, [&](int64_t item) { ++visits[item]; });
    if (visits != std::vector<int>(count, 1)) return false;
  }
  return true;
}

FLUXLET_TEST(teams_finish_when_their_callers_fill_the_pool) {
  for (const int64_t threads : {1, 2, 8}) {
    std::atomic<int64_t> finished{0}, right{0};
    for (int64_t caller = 0; caller < 2 * threads; ++caller) {
      pool_of(threads).schedule(
          [&] { right += visits_each_item_once(pool_of(threads)), ++finished; });
    }
    while (finished < 2 * threads) std::this_thread::yield();
    expect(right == 2 * threads, "an item was lost or repeated");
  }
}

FLUXLET_TEST(helpers_pass_from_team_to_team_whoever_calls) {
  std::atomic<int64_t> wrong{0};
  const auto call = [&](int64_t threads) {
    for (int i = 0; i < 20; ++i) wrong += !visits_each_item_once(pool_of(threads), i % 5 != 0);
  };
  std::thread other(call, 8);
  call(2);
  other.join();
  expect(wrong == 0, "an item was lost or repeated");
}

FLUXLET_TEST(running_out_of_memory_on_any_thread_reaches_the_caller) {
  for (const int64_t threads : {1, 2, 8}) {
    bool thrown = false;
    try {
      Team(pool_of(threads)).for_each(64, [](int64_t item) {
        Scratch<> room(item == 40 ? INT64_MAX : 1000);
      });
    } catch (const std::bad_alloc&) {
      thrown = true;
    }
    expect(thrown, "no exception");
    expect(visits_each_item_once(pool_of(threads)), "the pool did not recover");
  }
}

}  // namespace
}  // namespace fluxlet::testing

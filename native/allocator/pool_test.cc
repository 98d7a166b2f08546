// The pool without XLA, for the sanitizers.
#include "allocator/pool.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

namespace fluxlet {
namespace {

constexpr size_t kAlignment = 64, kMiB = 1 << 20;

void expect(bool condition, const char* what) {
  if (!condition) std::printf("failed: %s\n", what), std::exit(1);
}

// Allocates all of `sizes`, then frees them, as one run of a program does.
void run(BufferPool& pool, const std::vector<size_t>& sizes) {
  std::vector<void*> blocks;
  for (const size_t bytes : sizes) blocks.push_back(pool.allocate(kAlignment, bytes));
  for (void* block : blocks) pool.release(block);
}

void wait_until_empty(BufferPool& pool) {
  for (uint64_t request = 0; request <= BufferPool::kPatience; ++request) run(pool, {64});
  expect(pool.held_bytes() == 0, "blocks that nobody asks for are let go");
}

void holds_what_is_needed_again() {
  BufferPool pool;
  const std::vector<size_t> step{4 * kMiB, kMiB, kMiB, 100};
  run(pool, step);
  expect(pool.held_bytes() == 0, "what was needed once is not held");
  run(pool, step), run(pool, step);
  expect(pool.held_bytes() == 6 * kMiB, "the large blocks of a repeated step are held");
  run(pool, {9 * kMiB});
  expect(pool.held_bytes() == 0, "a new size makes room for itself");
  run(pool, step);
  expect(pool.held_bytes() == 6 * kMiB, "the step's blocks are held again");
  wait_until_empty(pool);
}

void programs_that_take_turns_hold(size_t held_mib, const std::vector<size_t>& programs_mib) {
  BufferPool pool;
  for (int round = 0; round < 8; ++round) {
    for (const size_t mib : programs_mib) {
      run(pool, {mib * kMiB});
      expect(round < 4 || pool.held_bytes() == held_mib * kMiB, "similar sizes share one block");
    }
  }
  wait_until_empty(pool);
}

// In a random order, with blocks that other code has allocated or frees.
void blocks_are_aligned_whole_and_separate() {
  struct Live {
    char* memory;
    size_t bytes;
    char mark;
  };
  BufferPool pool;
  std::mt19937 random(0);
  std::vector<Live> slots(8);
  size_t used = 0, most_used = 0;
  for (int turn = 0; turn < 2000; ++turn) {
    Live& live = slots[random() % slots.size()];
    const auto intact = std::count(live.memory, live.memory + live.bytes, live.mark);
    expect(size_t(intact) == live.bytes, "no block overlaps another");
    random() % 16 ? pool.release(live.memory) : std::free(live.memory);
    used -= live.bytes;
    const size_t bytes = (1 + random() % 6) * BufferPool::kSmallest / 2;
    const size_t alignment = kAlignment << random() % 4;
    void* memory =
        random() % 16 ? pool.allocate(alignment, bytes) : std::aligned_alloc(alignment, bytes);
    expect(memory && reinterpret_cast<uintptr_t>(memory) % alignment == 0, "blocks are aligned");
    live = {static_cast<char*>(memory), bytes, char(turn)};
    std::fill_n(live.memory, bytes, live.mark);
    most_used = std::max(most_used, used += bytes);
    // Twice the most in use, where each block may be twice as large as was asked for.
    expect(pool.held_bytes() <= 4 * most_used, "what is held stays bounded");
  }
  for (const Live& live : slots) pool.release(live.memory);
  wait_until_empty(pool);
}

}  // namespace
}  // namespace fluxlet

int main() {
  fluxlet::holds_what_is_needed_again();
  fluxlet::programs_that_take_turns_hold(4, {4, 3});
  fluxlet::programs_that_take_turns_hold(8, {4, 5, 6, 7, 8});
  fluxlet::programs_that_take_turns_hold(8 + 1, {8, 1, 5});
  fluxlet::programs_that_take_turns_hold(8 + 3 + 1, {1, 3, 5, 8});
  fluxlet::blocks_are_aligned_whole_and_separate();
}

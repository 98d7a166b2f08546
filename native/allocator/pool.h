// Large blocks that XLA has freed, held for its next run.
//
// XLA allocates a program's temporaries and results afresh for each run. glibc returns large blocks
// to the system, and faulting their pages in again can take as long as the run.
//
// A block is held only once its size has been freed and then requested again, so what a program
// needs once is never held. Held blocks never add up to more than twice the most that XLA has used.
// All are let go when a new program asks for a new size, and each when it has waited too long.
// Every block comes from malloc, so it does no harm if other code frees one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <unordered_map>

namespace fluxlet {

// Not safe for threads.
class BufferPool {
 public:
  // glibc reuses smaller blocks well enough.
  static constexpr size_t kSmallest = 64 << 10;
  // Requests, of any size, that a held block may wait: more than one step of a large model makes.
  static constexpr uint64_t kPatience = 2048;

  // Null if memory has run out.
  void* allocate(size_t alignment, size_t bytes);
  // Takes any block from malloc.
  void release(void* memory);

  size_t held_bytes() const { return held_bytes_; }

 private:
  struct Block {
    void* memory;
    size_t bytes;
    size_t requested;   // Less than `bytes` while it stands in for a smaller block.
    uint64_t freed_at;  // In requests.
  };
  using Blocks = std::deque<Block>;
  // What has happened to the blocks of one size.
  struct Demand {
    int64_t allocated = 0;  // From malloc, ever.
    int64_t dropped = 0;    // Freed without being held, and not requested again yet.
    int64_t wanted = 0;     // How many may be held.
    int64_t held = 0;
  };

  Block reuse(size_t alignment, size_t bytes);
  Block allocate_anew(size_t alignment, size_t bytes);
  Blocks::iterator drop(Blocks::iterator block);
  void drop_stale();

  std::unordered_map<size_t, Demand> demand_;
  std::unordered_map<void*, Block> in_use_;
  Blocks held_;  // The oldest first.
  size_t held_bytes_ = 0, used_bytes_ = 0, most_used_bytes_ = 0;
  uint64_t requests_ = 0;
};

}  // namespace fluxlet

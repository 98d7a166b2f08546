#include "allocator/pool.h"

#include <malloc.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

namespace fluxlet {
namespace {

// Below this, a block is not worth a walk through malloc's free lists.
constexpr size_t kLarge = 1 << 20;
constexpr uintptr_t kHugePage = 2 << 20;

void* aligned_block(size_t alignment, size_t bytes) {
  void* memory = nullptr;
  return posix_memalign(&memory, alignment, bytes) ? nullptr : memory;
}

// As NumPy does for its arrays. It makes the first touch of a block several times cheaper.
void prefer_huge_pages(void* memory, size_t bytes) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(memory);
  const uintptr_t begin = (start + kHugePage - 1) & -kHugePage, end = (start + bytes) & -kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

}  // namespace

void* BufferPool::allocate(size_t alignment, size_t bytes) {
  ++requests_;
  drop_stale();
  if (bytes < kSmallest) return aligned_block(alignment, bytes);
  Block block = reuse(alignment, bytes);
  if (!block.memory) block = allocate_anew(alignment, bytes);
  if (!block.memory) return nullptr;
  Block& entry = in_use_[block.memory];  // Not empty if other code has freed a block of ours.
  used_bytes_ += block.bytes - entry.bytes;
  entry = block;
  most_used_bytes_ = std::max(most_used_bytes_, used_bytes_);
  return block.memory;
}

void BufferPool::release(void* memory) {
  const auto entry = in_use_.extract(memory);
  if (!entry) return std::free(memory);
  Block block = entry.mapped();
  used_bytes_ -= block.bytes;
  if (block.requested < block.bytes) ++demand_[block.requested].dropped;
  Demand& demand = demand_[block.bytes];
  // If other code freed our block, this is another at the same address, and may be smaller.
  if (demand.held >= demand.wanted || malloc_usable_size(memory) < block.bytes) {
    ++demand.dropped;
    return std::free(memory);
  }
  block.freed_at = requests_;
  held_.push_back(block);
  ++demand.held, held_bytes_ += block.bytes;
  // Programs that take turns and cannot share differ by more than half each, so all of them fit.
  while (held_bytes_ > 2 * most_used_bytes_) drop(held_.begin());
}

// A size that is known to be freed soon may borrow a block up to twice as large, so that batches of
// several lengths share one. The latest block wins a tie, because it may still be in the cache.
BufferPool::Block BufferPool::reuse(size_t alignment, size_t bytes) {
  Demand& demand = demand_[bytes];
  const size_t largest = demand.dropped ? 2 * bytes : bytes;
  auto best = held_.end();
  for (auto block = held_.begin(); block != held_.end(); ++block) {
    const bool aligned = reinterpret_cast<uintptr_t>(block->memory) % alignment == 0;
    const size_t limit = best == held_.end() ? largest : best->bytes;
    if (aligned && block->bytes >= bytes && block->bytes <= limit) best = block;
  }
  if (best == held_.end()) return {};
  const Block block{best->memory, best->bytes, bytes, 0};
  held_.erase(best);
  --demand_[block.bytes].held, held_bytes_ -= block.bytes;
  if (bytes < block.bytes) --demand.dropped;
  return block;
}

BufferPool::Block BufferPool::allocate_anew(size_t alignment, size_t bytes) {
  Demand& demand = demand_[bytes];
  if (bytes >= kLarge) {
    // The new block can stand in for those of more than half its size. A new program drops all.
    for (auto block = held_.begin(); block != held_.end();) {
      const bool replaced = block->bytes < bytes && bytes <= 2 * block->bytes;
      block = replaced || demand.allocated == 0 ? drop(block) : std::next(block);
    }
    // What the compiler and a program's first run have freed would otherwise add to the peak.
    if (demand.allocated < 2) malloc_trim(0);
  }
  void* memory = aligned_block(alignment, bytes);
  while (!memory && !held_.empty()) drop(held_.begin()), memory = aligned_block(alignment, bytes);
  if (!memory) return {};
  prefer_huge_pages(memory, bytes);
  ++demand.allocated;
  if (demand.dropped) --demand.dropped, ++demand.wanted;
  return {memory, bytes, bytes, 0};
}

BufferPool::Blocks::iterator BufferPool::drop(Blocks::iterator block) {
  held_bytes_ -= block->bytes;
  Demand& demand = demand_[block->bytes];
  --demand.held, --demand.wanted, ++demand.dropped;
  std::free(block->memory);
  return held_.erase(block);
}

void BufferPool::drop_stale() {
  const size_t before = held_bytes_;
  while (!held_.empty() && requests_ - held_.front().freed_at > kPatience) drop(held_.begin());
  if (before - held_bytes_ >= kLarge) malloc_trim(0);
}

}  // namespace fluxlet

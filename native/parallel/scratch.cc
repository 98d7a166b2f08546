#include "parallel/scratch.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>
#include <vector>

namespace fluxlet {
namespace {

constexpr size_t kCacheLine = 64, kHugePage = size_t{2} << 20;

#if defined(__SANITIZE_ADDRESS__)
constexpr bool kExactSizes = true;  // A block left from a larger call would hide an overrun.
#else
constexpr bool kExactSizes = false;
#endif

class Block {
 public:
  void* reserve(size_t bytes) {
    if (memory_ && bytes <= bytes_ && !kExactSizes) return memory_.get();
    memory_.reset();
    // A huge page spreads evenly over the L2's sets, which scattered small pages do not.
    const bool huge = bytes >= kHugePage / 8 && !kExactSizes;
    bytes_ = huge ? (bytes + kHugePage - 1) / kHugePage * kHugePage : std::max<size_t>(bytes, 1);
    void* memory = nullptr;
    if (posix_memalign(&memory, huge ? kHugePage : kCacheLine, bytes_)) throw std::bad_alloc();
#if defined(MADV_HUGEPAGE)
    if (huge) madvise(memory, bytes_, MADV_HUGEPAGE);
#endif
    memory_.reset(memory);
    return memory;
  }

 private:
  std::unique_ptr<void, void (*)(void*)> memory_{nullptr, std::free};
  size_t bytes_ = 0;
};

thread_local std::vector<Block> blocks;
thread_local size_t blocks_in_use = 0;

}  // namespace

void* push_scratch(int64_t count, size_t element_size) {
  if (count < 0 || size_t(count) > PTRDIFF_MAX / element_size) throw std::bad_alloc();
  if (blocks_in_use == blocks.size()) blocks.emplace_back();
  void* memory = blocks[blocks_in_use].reserve(count * element_size);
  ++blocks_in_use;
  return memory;
}

void pop_scratch() { --blocks_in_use; }

}  // namespace fluxlet

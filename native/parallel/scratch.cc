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

struct Release {
  size_t mapped_bytes;  // Zero for memory from the heap.
  void operator()(void* memory) const {
    mapped_bytes ? void(munmap(memory, mapped_bytes)) : std::free(memory);
  }
};

class Block {
 public:
  void* reserve(size_t bytes) {
    if (memory_ && bytes <= bytes_ && !kExactSizes) return start_;
    memory_.reset();
    bytes >= kHugePage / 8 && !kExactSizes ? map(bytes) : allocate(bytes);
    return start_;
  }

 private:
  void allocate(size_t bytes) {
    bytes_ = std::max<size_t>(bytes, 1);
    if (posix_memalign(&start_, kCacheLine, bytes_)) throw std::bad_alloc();
    memory_ = {start_, Release{0}};
  }

  // A huge page spreads evenly over the L2's sets, which scattered small pages do not. On the heap
  // a lasting block would sit above XLA's temporaries, and keep their room from being reused.
  void map(size_t bytes) {
    bytes_ = (bytes + kHugePage - 1) / kHugePage * kHugePage;
    size_t room = bytes_ + kHugePage;
    start_ = mmap(nullptr, room, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start_ == MAP_FAILED) throw std::bad_alloc();
    memory_ = {start_, Release{room}};
    std::align(kHugePage, bytes_, start_, room);
#if defined(MADV_HUGEPAGE)
    madvise(start_, bytes_, MADV_HUGEPAGE);
#endif
  }

  std::unique_ptr<void, Release> memory_{nullptr, Release{0}};
  void* start_ = nullptr;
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

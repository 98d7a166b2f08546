// Keeping XLA's temporaries in the same memory from step to step.
//
// XLA allocates them as one aligned block for each run. glibc looks for a little more than such a
// block needs and lets small blocks settle beside it, so the room that one step leaves is often
// just too small for the next, and a heap that keeps freed memory ends up holding them twice. Here
// the largest block that jaxlib frees is held, whole, for its next request.
#include <cstdlib>

#include "simd/cpu.h"

FLUXLET_EXPORT void fluxlet_reuse_large_blocks();

#if defined(__GLIBC__) && defined(__LP64__)
#include <malloc.h>

#include <mutex>
#include <utility>

#include "ffi/imports.h"

namespace {

constexpr size_t kLarge = 8 << 20;
// A block that this many requests in a row were too small for is of more use on the heap.
constexpr int kPatience = 16;

std::mutex mutex;
void* held = nullptr;
int passed_over = 0;

int allocate(void** memory, size_t alignment, size_t bytes) {
  if (bytes >= kLarge) {
    const std::lock_guard lock(mutex);
    const size_t room = malloc_usable_size(held);
    const bool aligned = reinterpret_cast<size_t>(held) % alignment == 0;
    if (room >= bytes && room - bytes <= room / 8 && aligned) {
      *memory = std::exchange(held, nullptr), passed_over = 0;
      return 0;
    }
    if (room < bytes || ++passed_over > kPatience)
      std::free(std::exchange(held, nullptr)), passed_over = 0;
  }
  return posix_memalign(memory, alignment, bytes);
}

// Every block still comes from malloc, so it does no harm if one is freed elsewhere.
void release(void* memory) {
  if (const size_t bytes = malloc_usable_size(memory); bytes >= kLarge) {
    const std::lock_guard lock(mutex);
    if (bytes > malloc_usable_size(held)) std::swap(memory, held);
  }
  std::free(memory);
}

}  // namespace

void fluxlet_reuse_large_blocks() {
  if (fluxlet::redirect_import("/jaxlib/", "posix_memalign", reinterpret_cast<void*>(allocate))) {
    fluxlet::redirect_import("/jaxlib/", "free", reinterpret_cast<void*>(release));
  }
}
#else
void fluxlet_reuse_large_blocks() {}
#endif

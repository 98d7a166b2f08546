// Sending jaxlib's aligned allocations, which are XLA's CPU buffers, through a BufferPool.
// XLA has no setting for its CPU allocator, so two entries of jaxlib's import table are replaced.
#include <malloc.h>
#include <pthread.h>

#include <cerrno>
#include <cstdlib>
#include <mutex>
#include <new>

#include "allocator/imports.h"
#include "allocator/pool.h"

namespace fluxlet {
namespace {

std::mutex mutex;
BufferPool& pool = *new BufferPool;  // Never destroyed: jaxlib frees while the process exits.

int allocate(void** memory, size_t alignment, size_t bytes) try {
  const std::lock_guard lock(mutex);
  *memory = pool.allocate(alignment, bytes);
  return *memory ? 0 : ENOMEM;
} catch (const std::bad_alloc&) {
  return ENOMEM;
}

void release(void* memory) try {
  if (malloc_usable_size(memory) < BufferPool::kSmallest) return std::free(memory);
  const std::lock_guard lock(mutex);
  pool.release(memory);
} catch (const std::bad_alloc&) {
  std::free(memory);
}

}  // namespace

// Returns whether jaxlib imports both functions in the way that we know.
extern "C" __attribute__((visibility("default"))) bool fluxlet_keep_buffers() {
  const auto unlock = [] { mutex.unlock(); };
  static const bool keeps =
      pthread_atfork([] { mutex.lock(); }, unlock, unlock) == 0 &&
      redirect_import("/jaxlib/", "free", reinterpret_cast<void*>(release)) &&
      redirect_import("/jaxlib/", "posix_memalign", reinterpret_cast<void*>(allocate));
  return keeps;
}

}  // namespace fluxlet

// Working memory that a thread keeps from one kernel call to the next.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fluxlet {

// Throws std::bad_alloc. Each thread has a stack of grow-only blocks, aligned to cache lines.
void* push_scratch(int64_t count, size_t element_size);
void pop_scratch();

// `count` uninitialised elements, for local variables only. Other threads may use the memory.
template <class T = float>
class Scratch {
 public:
  explicit Scratch(int64_t count) : data_(static_cast<T*>(push_scratch(count, sizeof(T)))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { pop_scratch(); }

  T* data() const { return data_; }
  operator T*() const { return data_; }

 private:
  T* data_;
};

}  // namespace fluxlet

// Adding tokens to a key-value cache. XLA would widen and narrow all of one in half precision.
#include <algorithm>

#include "kernel.h"
#include "simd/half.h"

namespace fluxlet {

// store (N, capacity, heads, size), new (N, T, heads, size), start -> the store, in its own memory
// The start is moved to where all of `new` fits.
FLUXLET_KERNEL(write_to_cache, BFloat16, Float16) {
  const Shape shape = call.input_shape(0);
  const int64_t capacity = shape[1], count = call.input_shape(1)[1], size = shape[2] * shape[3];
  require(count <= capacity, "the new tokens must fit the cache");
  T* store = call.output<T>(0, shape);
  require(store == call.input<T>(0, shape), "the cache must be written in place");
  const T* tokens = call.input<T>(1, shape.with(1, count));
  const int64_t start = std::clamp<int64_t>(*call.input<int32_t>(2, {}), 0, capacity - count);
  for (int64_t example = 0; example < shape[0]; ++example) {
    std::copy_n(tokens + example * count * size, count * size,
                store + (example * capacity + start) * size);
  }
}

}  // namespace fluxlet

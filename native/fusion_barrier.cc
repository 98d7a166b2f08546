#include "kernel.h"
#include "simd/half.h"

namespace fluxlet {

// Does nothing: its output is its input's memory. XLA cannot fuse across the call, so it computes
// that array once, instead of again in each operation that reads it.
FLUXLET_KERNEL(keep, float, BFloat16, Float16) { static_cast<void>(call); }

}  // namespace fluxlet

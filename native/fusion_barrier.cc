#include "kernel.h"
#include "simd/half.h"

namespace fluxlet {

// Its output is its input's memory. XLA cannot see through the call, so it computes that array
// once.
FLUXLET_KERNEL(keep, float, BFloat16, Float16) { static_cast<void>(call); }

}  // namespace fluxlet

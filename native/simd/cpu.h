// What the processor can run. Always compiled for the baseline.
#pragma once

#define FLUXLET_EXPORT extern "C" __attribute__((visibility("default")))

// `name` is "avx512", "avx2", "neon" or "baseline".
FLUXLET_EXPORT bool fluxlet_cpu_supports(const char* name);

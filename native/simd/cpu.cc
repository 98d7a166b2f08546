#include "simd/cpu.h"

#include <string_view>

bool fluxlet_cpu_supports(const char* name) {
  const std::string_view isa = name;
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with these two also has F16C, which Clang cannot ask about.
  if (isa == "avx2") return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (isa == "avx512") {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  }
#elif defined(__aarch64__)
  if (isa == "neon") return true;
#endif
  return isa == "baseline";
}

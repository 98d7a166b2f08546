// The processors' bfloat16 instructions. They are written as assembly, so that the compiler needs
// no flag that would let it use them anywhere else.
#include "bf16/strip_products.h"
#include "simd/cpu.h"

#if defined(FLUXLET_X86_BF16) && defined(__AVX512F__) && defined(__linux__)
#define FLUXLET_WITH_X86
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(FLUXLET_ARM_BF16) && defined(FLUXLET_NEON) && defined(__linux__)
#define FLUXLET_WITH_ARM
#include <sys/auxv.h>
#endif

namespace fluxlet::bf16 {
namespace {

#if defined(FLUXLET_WITH_X86)

struct Amx {
  template <int kTile>
  FLUXLET_INLINE void clear() {
    asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
  }
  template <int kTile>
  FLUXLET_INLINE void read(const void* from, int64_t step = sizeof(Vec)) {
    asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(from), "r"(step), "i"(kTile) : "memory");
  }
  // Leaves the L1 cache to the other operand.
  template <int kTile>
  FLUXLET_INLINE void read_once(const void* from) {
    asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" ::"r"(from), "r"(sizeof(Vec)), "i"(kTile)
                 : "memory");
  }
  template <int kTile>
  FLUXLET_INLINE void write(void* to, int64_t step) {
    asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(to), "r"(step), "i"(kTile) : "memory");
  }
  template <int kSums, int kLeft, int kRight>
  FLUXLET_INLINE void add_product() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kLeft), "i"(kRight));
  }

  static void configure() {
    static constexpr struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } kShapes;
    asm volatile("ldtilecfg %0" ::"m"(kShapes));
  }
  static void release() { asm volatile("tilerelease"); }
};

// Linux lets a process use AMX only once it has asked, which holds for all its threads.
bool has_amx() {
  static const bool permitted = [] {
    constexpr unsigned kBFloat16AndTiles = 1 << 22 | 1 << 24;
    constexpr long kRequestPermission = 0x1023, kTileData = 18;
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) &&
           (d & kBFloat16AndTiles) == kBFloat16AndTiles &&
           syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  }();
  return permitted;
}

// In a virtual machine `cpuid` takes many microseconds.
bool has_avx512_bf16() {
  unsigned a, b, c, d;
  static const bool present = __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 1 << 5);
  return present;
}

FLUXLET_INLINE Vec dot_with_avx512(Vec sum, Vec a, Vec b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

void round_with_avx512(const float* from, int64_t count, BFloat16* to) {
  for (int64_t i = 0; i < count; i += kSide) {
    Vec both;
    asm("vcvtne2ps2bf16 %1, %2, %0"
        : "=v"(both)
        : "v"(load(from + i)), "v"(load(from + i + kLanes)));
    std::memcpy(static_cast<void*>(to + i), &both, sizeof both);
  }
}

#elif defined(FLUXLET_WITH_ARM)

bool has_bfdot() {
  constexpr unsigned long kBFloat16 = 1 << 14;
  return getauxval(AT_HWCAP2) & kBFloat16;
}

FLUXLET_INLINE Vec dot_with_neon(Vec sum, Vec a, Vec b) {
  asm(".arch_extension bf16\nbfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
}

#endif

bool always() { return true; }

void round_in_software(const float* from, int64_t count, BFloat16* to) { convert(from, count, to); }

constexpr Instructions kAll[] = {
#if defined(FLUXLET_WITH_X86)
    {"amx", [] { return has_avx512_bf16() && has_amx(); }, multiply_with_matrices<Amx>,
     round_with_avx512, Amx::configure, Amx::release, true},
    {"avx512_bf16", has_avx512_bf16, multiply_with_vectors<dot_with_avx512>, round_with_avx512},
#elif defined(FLUXLET_WITH_ARM)
    {"bfdot", has_bfdot, multiply_with_vectors<dot_with_neon>, round_in_software},
#endif
    {"software_matrices", always, multiply_with_matrices<MatricesInSoftware>, round_in_software},
    {"software_vectors", always, multiply_with_vectors<dot_in_software>, round_in_software},
};

const Instructions* find_usable(std::string_view name) {
  for (const Instructions& instructions : kAll) {
    if (instructions.name == name && instructions.usable()) return &instructions;
  }
  return nullptr;
}

}  // namespace

const Instructions* instructions_named(std::string_view name) {
  const Instructions* found = find_usable(name);
  if (found || name == "none") return found;
  throw ArgumentError("the instructions " + std::string(name) + " cannot run here");
}

FLUXLET_EXPORT bool fluxlet_bf16_runs(const char* name) {
  return find_usable(name) || name == std::string_view("none");
}

// On Intel's processors `vdpbf16ps` is no faster than the multiplications of floats that it saves.
FLUXLET_EXPORT bool fluxlet_bf16_pays([[maybe_unused]] const char* name) {
#if defined(FLUXLET_WITH_X86)
  __builtin_cpu_init();
  if (name == std::string_view("avx512_bf16")) return !__builtin_cpu_is("intel");
#endif
  return true;
}

}  // namespace fluxlet::bf16

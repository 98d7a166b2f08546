// A quick product, which finds instructions that a hypervisor or an emulator offers but gets wrong.
#include <vector>

#include "dense/matmul.h"
#include "simd/cpu.h"

namespace fluxlet {
namespace {

class OneThread : public ThreadPool {
 public:
  int64_t threads() const override { return 1; }
  void schedule(std::function<void()> task) override { task(); }
};

// Small integers, so that every right way to multiply them gives the same bits.
int number(int64_t index) { return index * index % 31 - 15; }

bool multiplies_correctly(const bf16::Instructions* instructions) {
  constexpr int64_t kRows = 35, kDepth = 67, kColumns = 69;
  std::vector<BFloat16> both(kDepth * kColumns);
  for (size_t i = 0; i < both.size(); ++i) both[i] = BFloat16(number(i));
  std::vector<float> c(kRows * kColumns);
  Matmul m = {kRows, kDepth,      kColumns, both.data(),
              false, both.data(), false,    {c.data(), kColumns}};
  m.instructions = instructions;
  OneThread pool;
  Team team(pool);
  multiply(team, m);
  for (int64_t at = 0; at < kRows * kColumns; ++at) {
    int sum = 0;
    for (int64_t k = 0; k < kDepth; ++k) {
      sum += number(at / kColumns * kDepth + k) * number(k * kColumns + at % kColumns);
    }
    if (c[at] != sum) return false;
  }
  return true;
}

}  // namespace

// With the bfloat16 instructions of this name, or with "none" on the library's float tile.
FLUXLET_EXPORT bool fluxlet_multiplies_correctly(const char* instructions) {
  try {
    return multiplies_correctly(bf16::instructions_named(instructions));
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace fluxlet

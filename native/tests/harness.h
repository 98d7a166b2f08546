// A small harness for running the kernels without XLA, under sanitizers and emulators.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "kernel.h"

namespace fluxlet::testing {

using Floats = std::vector<float>;
using Doubles = std::vector<double>;

// Seeded afresh for each test. `between` includes both ends.
int64_t between(int64_t low, int64_t high);
Floats normal(int64_t count);

// Runs a kernel with 1, 2 and 8 threads, requires the same bits from each, and returns its outputs.
std::vector<Floats> run(std::string_view kernel, const std::vector<const void*>& inputs,
                        const std::vector<int64_t>& output_sizes, const std::vector<int64_t>& ints,
                        const Doubles& reals = {});

// A pool of real threads that lives as long as the program; `threads` is 1, 2 or 8.
ThreadPool& pool_of(int64_t threads);

void expect(bool condition, std::string_view what);
// The largest error must be within 2e-5 of the largest expected value.
void expect_close(const Floats& actual, const Doubles& expected, std::string_view what);

bool register_test(const char* name, void (*body)());

#define FLUXLET_TEST(name)                                          \
  static void name();                                               \
  static const bool name##_registered = register_test(#name, name); \
  static void name()

}  // namespace fluxlet::testing

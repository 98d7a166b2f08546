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

using Options = std::vector<Option>;

// Numbers with a shape, as a kernel's argument. The default is one that is absent.
class Given {
 public:
  Given() = default;
  template <class T>
  Given(const std::vector<T>& numbers, const Shape& shape)
      : type_(kElementType<T>),
        shape_(shape),
        data_(const_cast<T*>(numbers.data())),
        present_(true) {
    require(int64_t(numbers.size()) == shape.size(), "a test's array does not fill its shape");
  }

  // The bits of half-precision numbers.
  Given(const std::vector<uint16_t>& bits, ElementType type, const Shape& shape)
      : type_(type), shape_(shape), data_(const_cast<uint16_t*>(bits.data())), present_(true) {}

  Given only_if(bool present) const { return present ? *this : Given(); }
  Buffer buffer() const { return {present_, type_, shape_.sizes(), data_}; }

 private:
  ElementType type_ = ElementType::kOther;
  Shape shape_ = {};
  void* data_ = nullptr;
  bool present_ = false;
};

// Runs a kernel with 1, 2 and 8 threads, requires the same bits from each, and returns its outputs.
std::vector<Floats> run(std::string_view kernel, const std::vector<Given>& inputs,
                        const std::vector<Shape>& outputs, const Options& options = {});

// Runs it once, on outputs that the test provides.
void run_into(std::string_view kernel, int64_t threads, const std::vector<Given>& inputs,
              const std::vector<Given>& outputs, const Options& options = {});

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

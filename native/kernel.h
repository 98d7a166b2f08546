// How a kernel is declared and called. XLA and the stand-alone tests both come through here.
#pragma once

#include <cstdint>
#include <string_view>

#include "parallel/team.h"

namespace fluxlet {

// Arrays are dense and row-major, and an optional array that is absent is null. Python has checked
// every size, and calls no kernel on an empty problem.
struct Call {
  Team& team;
  const void* const* inputs;
  void* const* outputs;
  const int64_t* ints;
  const double* reals;

  template <class T = float>
  const T* input(int index) const {
    return static_cast<const T*>(inputs[index]);
  }
  template <class T = float>
  T* output(int index) const {
    return static_cast<T*>(outputs[index]);
  }
};

using Kernel = void (*)(const Call&);

bool register_kernel(std::string_view name, Kernel kernel);

// Throws std::out_of_range for an unknown name.
Kernel find_kernel(std::string_view name);

// Starts the definition of a kernel, whose body sees `call`.
#define FLUXLET_KERNEL(name)                                                   \
  static void name##_kernel(const Call& call);                                 \
  static const bool name##_registered = register_kernel(#name, name##_kernel); \
  static void name##_kernel(const Call& call)

}  // namespace fluxlet

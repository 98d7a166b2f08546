#include "kernel.h"

#include <unordered_map>

namespace fluxlet {
namespace {

std::unordered_map<std::string_view, Kernel>& kernels() {
  static std::unordered_map<std::string_view, Kernel> by_name;
  return by_name;
}

}  // namespace

bool register_kernel(std::string_view name, Kernel kernel) {
  return kernels().emplace(name, kernel).second;
}

Kernel find_kernel(std::string_view name) { return kernels().at(name); }

}  // namespace fluxlet

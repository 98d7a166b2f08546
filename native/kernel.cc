#include "kernel.h"

#include <unordered_map>

namespace fluxlet {
namespace {

using Kernel = void (*)(const Call&);
using ByElementType = std::array<Kernel, size_t(ElementType::kOther)>;

std::unordered_map<std::string_view, ByElementType>& kernels() {
  static std::unordered_map<std::string_view, ByElementType> by_name;
  return by_name;
}

ElementType element_type_of(const Arguments& arguments) {
  for (const std::vector<Buffer>* side : {&arguments.inputs, &arguments.outputs}) {
    for (const Buffer& array : *side) {
      if (array.type == ElementType::kBFloat16 || array.type == ElementType::kFloat16) {
        return array.type;
      }
    }
  }
  return ElementType::kFloat32;
}

}  // namespace

std::string Call::describe(Side side, int index) {
  return (side == Side::kInput ? "input " : "output ") + std::to_string(index);
}

const Buffer& Call::find(Side side, int index) const {
  const std::vector<Buffer>& arrays = side == Side::kInput ? arguments_.inputs : arguments_.outputs;
  if (size_t(index) < arrays.size() && arrays[index].present) return arrays[index];
  throw ArgumentError(describe(side, index) + " is missing");
}

const Option& Call::find(std::string_view name) const {
  for (const Option& option : arguments_.options) {
    if (option.name == name) return option;
  }
  throw ArgumentError("the option " + std::string(name) + " is missing");
}

void* Call::checked(Side side, int index, ElementType type, const Shape& shape) const {
  const Buffer& array = find(side, index);
  if (array.type == type && shape.is(array.sizes)) return array.data;
  throw ArgumentError(describe(side, index) + " must be " + name_of(type) + shape.text() +
                      ", but is " + name_of(array.type) + Shape(array.sizes).text());
}

void Call::refuse_type_of(std::string_view option) {
  throw ArgumentError("the option " + std::string(option) + " has the wrong type");
}

bool register_kernel(std::string_view name, ElementType type, Kernel kernel) {
  kernels()[name][size_t(type)] = kernel;
  return true;
}

void run_kernel(std::string_view name, Team& team, const Arguments& arguments) {
  const auto found = kernels().find(name);
  require(found != kernels().end(), "there is no such kernel");
  const ElementType type = element_type_of(arguments);
  const Kernel kernel = found->second[size_t(type)];
  if (!kernel) throw ArgumentError(std::string("it was not built for ") + name_of(type));
  kernel(Call(team, arguments));
}

}  // namespace fluxlet

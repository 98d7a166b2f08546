#include "array.h"

#include <algorithm>

namespace fluxlet {

const char* name_of(ElementType type) {
  constexpr const char* kNames[] = {"bool",    "int8",     "int32",   "uint32",
                                    "float32", "bfloat16", "float16", "another type"};
  return kNames[int(type)];
}

Shape::Shape(Ints sizes) : rank_(sizes.count) {
  if (rank_ > kMostAxes) throw ArgumentError("an array has " + std::to_string(rank_) + " axes");
  std::copy_n(sizes.data, rank_, sizes_.begin());
}

int64_t Shape::size() const {
  int64_t product = 1;
  for (int64_t axis = 0; axis < rank_; ++axis) product *= sizes_[axis];
  return product;
}

Shape Shape::with(int64_t axis, int64_t size) const {
  Shape changed = *this;
  changed.sizes_[position(axis)] = size;
  return changed;
}

bool Shape::is(Ints sizes) const {
  return sizes.count == rank_ && std::equal(sizes.data, sizes.data + rank_, sizes_.begin());
}

std::string Shape::text() const {
  std::string text = "[";
  for (int64_t axis = 0; axis < rank_; ++axis) {
    text += (axis ? "," : "") + std::to_string(sizes_[axis]);
  }
  return text + "]";
}

int64_t Shape::position(int64_t axis) const {
  if (axis < -rank_ || axis >= rank_) {
    throw ArgumentError("the shape " + text() + " has no axis " + std::to_string(axis));
  }
  return axis < 0 ? axis + rank_ : axis;
}

}  // namespace fluxlet

// The element types and shapes of the arrays that kernels are given.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>

namespace fluxlet {

// A kernel was given arrays or options other than those it asks for.
struct ArgumentError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

enum class ElementType { kBool, kInt8, kInt32, kUint32, kFloat32, kBFloat16, kFloat16, kOther };

const char* name_of(ElementType type);

// Each C++ type that stands for an element type has an overload. Booleans are bytes of 0 or 1.
constexpr ElementType element_type(const uint8_t*) { return ElementType::kBool; }
constexpr ElementType element_type(const int8_t*) { return ElementType::kInt8; }
constexpr ElementType element_type(const int32_t*) { return ElementType::kInt32; }
constexpr ElementType element_type(const uint32_t*) { return ElementType::kUint32; }
constexpr ElementType element_type(const float*) { return ElementType::kFloat32; }

template <class T>
constexpr ElementType kElementType = element_type(static_cast<const T*>(nullptr));

// Integers that the caller owns.
struct Ints {
  const int64_t* data;
  int64_t count;
};

// The sizes of a dense, row-major array. Negative axes count from the end, and an axis that does
// not exist is an ArgumentError.
class Shape {
 public:
  // `MOST_AXES` in ops/kernels/cpu/library.py is the same number.
  static constexpr int64_t kMostAxes = 16;

  Shape(std::initializer_list<int64_t> sizes) : Shape(Ints{sizes.begin(), int64_t(sizes.size())}) {}
  explicit Shape(Ints sizes);

  Ints sizes() const { return {sizes_.data(), rank_}; }
  int64_t rank() const { return rank_; }
  int64_t operator[](int64_t axis) const { return sizes_[position(axis)]; }
  int64_t size() const;

  // The shape with another size on one axis; and the axes before the last.
  Shape with(int64_t axis, int64_t size) const;
  Shape leading() const { return Shape(Ints{sizes_.data(), position(-1)}); }

  bool is(Ints sizes) const;
  std::string text() const;

 private:
  int64_t position(int64_t axis) const;

  std::array<int64_t, kMostAxes> sizes_ = {};
  int64_t rank_;
};

// An array as the caller hands it over. Kernels reach it through `Call`, which checks it.
struct Buffer {
  bool present = false;
  ElementType type = ElementType::kOther;
  Ints sizes = {};
  void* data = nullptr;
};

}  // namespace fluxlet

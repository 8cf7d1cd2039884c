// NumPy arrays in and out. Whatever a kernel could misread raises an exception here.
#pragma once

#include <pybind11/numpy.h>

#include <string>

#include "kernels.h"

namespace glueq {

namespace py = pybind11;

using Shape = std::vector<Index>;

constexpr Index kAnySize = -1;

inline void require(bool holds, const std::string& otherwise) {
  if (!holds) throw py::value_error(otherwise);
}

inline std::string describe(const Shape& shape) {
  std::string text;
  for (Index size : shape) {
    text += (text.empty() ? "" : ", ") + (size == kAnySize ? "any" : std::to_string(size));
  }
  return "[" + text + "]";
}

inline Shape shape_of(const py::array& array) {
  return {array.shape(), array.shape() + array.ndim()};
}

template <class Element>
void check_type_and_shape(const py::array& array, const Shape& expected, const std::string& name) {
  if (!py::isinstance<py::array_t<Element, 0>>(array)) {
    throw py::type_error(name + " must be " + std::string(py::str(py::dtype::of<Element>())) +
                         ", not " + std::string(py::str(array.dtype())));
  }
  const Shape shape = shape_of(array);
  const auto fits = [](Index size, Index wanted) {
    return wanted == kAnySize ? size > 0 : size == wanted;
  };
  if (!std::equal(shape.begin(), shape.end(), expected.begin(), expected.end(), fits)) {
    throw py::value_error(name + " must have the shape " + describe(expected) + ", not " +
                          describe(shape));
  }
}

// Whether the axes from `first_axis` on lie in memory in order, with no gaps.
inline bool is_contiguous(const py::array& array, Index first_axis = 0) {
  Index stride = array.itemsize();
  for (Index axis = array.ndim() - 1; axis >= first_axis; axis--) {
    if (array.shape(axis) > 1 && array.strides(axis) != stride) return false;
    stride *= array.shape(axis);
  }
  return true;
}

inline const float* floats(const py::array& array, const Shape& shape, const std::string& name) {
  check_type_and_shape<float>(array, shape, name);
  const bool is_aligned = reinterpret_cast<uintptr_t>(array.data()) % alignof(float) == 0;
  require(is_contiguous(array) && is_aligned, name + " must be contiguous and aligned");
  return static_cast<const float*>(array.data());
}

inline float* writable_floats(const py::array& array, const Shape& shape, const std::string& name) {
  require(array.writeable(), name + " must be writable");
  return const_cast<float*>(floats(array, shape, name));
}

// Unlike NumPy's own, it starts on a cache line.
inline py::array_t<float> new_floats(const Shape& shape) {
  Index size = 1;
  for (Index each : shape) size *= each;
  auto buffer = std::make_unique<Buffer>(size);
  const py::capsule owner(buffer.get(), [](void* each) { delete static_cast<Buffer*>(each); });
  return py::array_t<float>(shape, buffer.release()->get(), owner);
}

}  // namespace glueq

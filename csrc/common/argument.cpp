#include "common/argument.h"

#include <algorithm>

namespace hycore {

std::ostream& operator<<(std::ostream& out, Shape shape) {
  out << '[';
  for (size_t i = 0; i < shape.size(); ++i) {
    out << (i ? ", " : "") << (shape[i] == kAny ? "any" : std::to_string(shape[i]));
  }
  return out << ']';
}

const char* name_of(Dtype dtype) {
  switch (dtype) {
    case Dtype::BFloat16:
      return "bfloat16";
    case Dtype::Half:
      return "float16";
    case Dtype::Float:
      return "float32";
    case Dtype::Double:
      return "float64";
    case Dtype::Int:
      return "int32";
    case Dtype::Long:
      return "int64";
    case Dtype::Byte:
      return "uint8";
    case Dtype::Bool:
      return "bool";
    case kFP8:
      return "float8_e4m3fn";
    default:
      return torch::headeronly::toString(dtype);
  }
}

Argument::Argument(const char* name, const Tensor* tensor, bool for_kernel)
    : name_(name), present_(tensor != nullptr), for_kernel_(for_kernel) {
  if (!present_) return;
  data_ = tensor->data_ptr();
  dtype_ = tensor->scalar_type();
  shape_ = tensor->sizes();
  strides_ = tensor->strides();
}

Argument& Argument::of(std::initializer_list<Dtype> dtypes) {
  if (!present_ || std::ranges::count(dtypes, dtype_)) return *this;
  std::string choices;
  for (auto choice = dtypes.begin(); choice != dtypes.end(); ++choice) {
    if (std::find(dtypes.begin(), choice, *choice) != choice) continue;
    choices += (choices.empty() ? "" : " or ") + std::string(name_of(*choice));
  }
  require(false, name_, " must be ", choices, ", got ", name_of(dtype_));
  return *this;
}

Argument& Argument::activations() { return for_kernel_ ? of({Dtype::BFloat16, Dtype::Half}) : floats(); }

Argument& Argument::floats() {
  return of({Dtype::BFloat16, Dtype::Half, Dtype::Float, for_kernel_ ? Dtype::Float : Dtype::Double});
}

Argument& Argument::integers() { return of({Dtype::Int, Dtype::Long}); }

Argument& Argument::one_scale() { return of({Dtype::Float}).shaped_as_one_of({{}, {1}}); }

bool Argument::has_shape(Shape shape) const {
  return std::ranges::equal(shape, shape_,
                            [](int64_t want, int64_t got) { return want == kAny || want == got; });
}

Argument& Argument::shaped(Shape shape) { return shaped_as_one_of({shape}); }

Argument& Argument::shaped_as_one_of(std::initializer_list<Shape> shapes) {
  if (!present_ || std::ranges::any_of(shapes, [&](Shape shape) { return has_shape(shape); })) return *this;
  std::ostringstream choices;
  for (const Shape& shape : shapes) choices << (&shape == shapes.begin() ? "" : " or ") << shape;
  require(false, name_, " must have shape ", choices.str(), ", got ", shape_);
  return *this;
}

// Taken from the shortest stride up, each axis must step clear of all that the earlier ones span.
Argument& Argument::writable() {
  if (numel() == 0) return *this;
  for (int axis = 0; axis < dim(); ++axis) {
    int64_t span = 1;
    for (int inner = 0; inner < dim(); ++inner) {
      if (std::pair(stride(inner), inner) < std::pair(stride(axis), axis))
        span += (size(inner) - 1) * stride(inner);
    }
    require(size(axis) == 1 || stride(axis) >= span, name_,
            " is written to, so its elements must not overlap; its strides are ", strides_);
  }
  return *this;
}

Argument& Argument::contiguous() {
  if (!layout_matters()) return *this;
  int64_t dense = 1;
  for (int axis = dim() - 1; axis >= 0; dense *= size(axis--)) {
    require(size(axis) == 1 || stride(axis) == dense, name_, " must be contiguous, got strides ", strides_);
  }
  return *this;
}

Argument& Argument::dense_rows() {
  if (!layout_matters()) return *this;
  require(shape_.back() == 1 || strides_.back() == 1, name_, " must have a dense last axis, got strides ",
          strides_);
  return *this;
}

Argument& Argument::aligned_rows() {
  if (!dense_rows().layout_matters()) return *this;
  uint64_t offsets = reinterpret_cast<uintptr_t>(data_);
  for (int axis = 0; axis + 1 < dim(); ++axis) offsets |= stride(axis) * size_of(type());
  require(offsets % 16 == 0, name_, " must have rows aligned to 16 bytes, got address ", data_,
          " and strides ", strides_);
  return *this;
}

int64_t Argument::numel() const {
  int64_t count = present_;
  for (int64_t length : shape_) count *= length;
  return count;
}

Bytes Argument::bytes() const {
  int64_t span = numel() > 0;
  for (int axis = 0; span && axis < dim(); ++axis) span += (size(axis) - 1) * stride(axis);
  const uintptr_t begin = reinterpret_cast<uintptr_t>(data_);
  return {begin, begin + span * (dtype_ == Dtype::Long ? 8 : dtype_ == Dtype::Bool ? 1 : size_of(type()))};
}

Dtype dtype_of(Type type) {
  switch (type) {
    case Type::kBF16:
      return Dtype::BFloat16;
    case Type::kFP16:
      return Dtype::Half;
    case Type::kFP8:
      return kFP8;
    default:
      return Dtype::Float;
  }
}

Type Argument::type() const {
  switch (dtype_) {
    case Dtype::BFloat16:
      return Type::kBF16;
    case Dtype::Half:
      return Type::kFP16;
    case Dtype::Byte:
    case kFP8:
      return Type::kFP8;
    default:
      return Type::kFP32;
  }
}

}  // namespace hycore

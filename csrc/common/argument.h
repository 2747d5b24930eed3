// A named tensor argument, and the checks that bindings make on one.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <initializer_list>
#include <optional>
#include <sstream>
#include <stdexcept>

#include "common/history.h"
#include "common/types.h"

namespace hycore {

using Tensor = torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;
using Dtype = torch::headeronly::ScalarType;
using Shape = torch::headeronly::IntHeaderOnlyArrayRef;

constexpr int64_t kAny = -1;  // an axis of any length
constexpr Dtype kFP8 = Dtype::Float8_e4m3fn;

std::ostream& operator<<(std::ostream& out, Shape shape);
const char* name_of(Dtype dtype);
Dtype dtype_of(Type type);

// Raises ValueError unless `condition` holds. The message starts with the name of the argument at fault.
template <class... Words>
void require(bool condition, const Words&... words) {
  if (condition) [[likely]]
    return;
  std::ostringstream message;
  (message << ... << words);
  throw std::invalid_argument(message.str());
}

// Checks chain, and an absent argument passes them all.
class Argument {
 public:
  Argument(const char* name, const Tensor* tensor, bool for_kernel);

  Argument& of(std::initializer_list<Dtype> dtypes);
  Argument& activations();  // 16-bit floats; the reference also takes FP32 and FP64
  Argument& floats();       // the same, or FP32
  Argument& integers();
  Argument& one_scale();  // a single FP32 value
  Argument& shaped(Shape shape);
  Argument& shaped_as_one_of(std::initializer_list<Shape> shapes);
  Argument& writable();

  // Demands on the layout, which only the kernels make.
  Argument& contiguous();
  Argument& dense_rows();
  Argument& aligned_rows();  // dense, and each starts on a 16-byte boundary

  explicit operator bool() const { return present_; }
  bool has_shape(Shape shape) const;
  int dim() const { return shape_.size(); }
  Shape shape() const { return shape_; }
  int64_t size(int axis) const { return shape_[axis]; }
  int64_t numel() const;
  Dtype dtype() const { return dtype_; }
  const char* name() const { return name_; }

  // In elements. Zero for an axis that is never stepped along, whose recorded stride is arbitrary.
  int64_t stride(int axis) const { return present_ && shape_[axis] > 1 ? strides_[axis] : 0; }

  template <class T = void>
  T* data() const {
    return static_cast<T*>(data_);
  }
  Bytes bytes() const;  // from its first element to its last
  Type type() const;
  Matrix matrix() const { return {data_, stride(0), type()}; }
  Indices indices() const { return {data_, dim() == 1 ? stride(0) : 1, dtype_ == Dtype::Long}; }

 private:
  bool layout_matters() const { return present_ && for_kernel_ && numel() > 0; }

  const char* name_;
  bool present_, for_kernel_;
  void* data_ = nullptr;
  Dtype dtype_ = Dtype::Float;
  Shape shape_, strides_;
};

}  // namespace hycore

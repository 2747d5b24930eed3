#include "common/operator.h"

#include <array>

// Weak, because only CUDA builds of torch have it, and only they can get as far as calling it.
extern "C" __attribute__((weak, visibility("default"))) AOTITorchError
aoti_torch_get_current_cuda_stream(int32_t device, void** stream);

namespace hycore {

Call::Call(const Tensor& first, bool may_launch) : first_(first) {
  if (!may_launch || !first.is_cuda()) return;
  gpu_ = describe_gpu(first.get_device_index());
  if (!gpu_.hopper) return;
  if (!aoti_torch_get_current_cuda_stream)
    throw std::runtime_error("hycore: torch's CUDA library is not loaded");
  guard_.emplace(gpu_.index);
  TORCH_ERROR_CODE_CHECK(
      aoti_torch_get_current_cuda_stream(gpu_.index, reinterpret_cast<void**>(&gpu_.stream)));
}

Argument Call::operator()(const char* name, const Tensor& tensor) const {
  auto place = [](const Tensor& t) { return std::pair(t.is_cpu(), t.get_device_index()); };
  if (place(tensor) != place(first_)) {
    auto where = [](const Tensor& t) {
      return t.is_cpu() ? "the CPU" : "GPU " + std::to_string(t.get_device_index());
    };
    require(false, name, " must be on ", where(first_), " like the first argument, but is on ",
            where(tensor));
  }
  return {name, &tensor, launches()};
}

Argument Call::operator()(const char* name, const MaybeTensor& tensor) const {
  return tensor ? (*this)(name, *tensor) : Argument(name, nullptr, launches());
}

Tensor Call::empty(Shape shape, Dtype dtype) const {
  std::array<int64_t, 4> strides;
  int64_t dense = 1;
  for (int axis = shape.size() - 1; axis >= 0; dense *= std::max<int64_t>(shape[axis--], 1))
    strides.at(axis) = dense;
  // `from` translates the dtype to the numbering of the running torch.
  const auto code = torch::stable::detail::to<int32_t>(torch::stable::detail::from(dtype));
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(shape.size(), shape.data(), strides.data(), code,
                               aoti_torch_device_type_cuda(), gpu_.index, &handle) != AOTI_TORCH_SUCCESS) {
    std::ostringstream message;
    message << "hycore: CUDA out of memory while allocating " << shape << " of " << name_of(dtype);
    throw std::runtime_error(message.str());
  }
  return Tensor(handle);
}

}  // namespace hycore

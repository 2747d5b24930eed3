// Registers a binding with torch's dispatcher, through the stable ABI.
//
// A binding is one function, `Outputs binding(Call&, arguments...)`. It checks its arguments, returns early
// unless `call.launches()`, and otherwise allocates and launches. So the reference path, which lives in
// Python, is guarded by the same checks as the kernels.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>

#include <string>
#include <tuple>

#include "common/argument.h"
#include "common/gpu.h"

namespace hycore {

class Call {
 public:
  // `first` is the operator's first argument, which decides the device.
  Call(const Tensor& first, bool may_launch);

  bool launches() const { return gpu_.hopper; }
  const Gpu& gpu() const { return gpu_; }

  // Names an argument, and checks that it is on the call's device.
  Argument operator()(const char* name, const Tensor& tensor) const;
  Argument operator()(const char* name, const MaybeTensor& tensor) const;

  // A contiguous tensor from torch's allocator.
  Tensor empty(Shape shape, Dtype dtype);

  // Memory from the same allocator, which is kept until the call returns. One piece for each call.
  void* scratch(size_t bytes);

  // Whether the call's first kernel may read all of these before its predecessor has finished.
  template <class... Arguments>
  bool settled(const Arguments&... arguments) const {
    return (history_.settled(arguments.bytes()) && ...);
  }
  History& history() { return history_; }

  // Leaves a call to the operator's Python implementation, for a shape that no kernel takes.
  void decline() { gpu_.hopper = false; }

 private:
  const int device_;  // the GPU's index, or -1 for the CPU
  Gpu gpu_{};
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  MaybeTensor scratch_;
  History history_;
};

template <auto binding>
struct Operator;

template <class Outputs, class... Args, Outputs (*binding)(Call&, Args...)>
struct Operator<binding> {
  // Defines `name`, `_check_name` (the checks alone) and `_portable_name` (implemented in Python).
  static void define(torch::stable::detail::StableLibrary& library, const std::string& name,
                     const std::string& arguments, const std::string& returns) {
    using torch::stable::detail::StableLibrary;
    static StableLibrary cuda(StableLibrary::Kind::IMPL, "hycore", "CUDA", __FILE__, __LINE__);
    static StableLibrary any(StableLibrary::Kind::IMPL, "hycore", "CompositeExplicitAutograd", __FILE__,
                             __LINE__);
    portable_name() = "hycore::_portable_" + name;
    library.def((name + arguments + " -> " + returns).c_str());
    library.def(("_portable_" + name + arguments + " -> " + returns).c_str());
    library.def(("_check_" + name + arguments + " -> ()").c_str());
    cuda.impl(name.c_str(), run);
    any.impl(("_check_" + name).c_str(), check);
  }

 private:
  // In a function, since operators are defined while static objects are still being constructed.
  static std::string& portable_name() {
    static std::string name;
    return name;
  }

  static auto unbox(StableIValue* stack) {
    return torch::stable::detail::unbox_to_tuple<std::decay_t<Args>...>(stack);
  }
  static Outputs invoke(Call& call, const auto& args) {
    return std::apply([&](const auto&... values) { return binding(call, values...); }, args);
  }

  static void check(StableIValue* stack, uint64_t, uint64_t) {
    auto args = unbox(stack);
    Call call(std::get<0>(args), false);
    invoke(call, args);
  }

  static void run(StableIValue* stack, uint64_t, uint64_t) {
    auto args = unbox(stack);
    Call call(std::get<0>(args), true);
    Outputs outputs = invoke(call, args);
    if (call.launches()) {
      call.history().close();
      return torch::stable::detail::box_from_tuple(stack, std::move(outputs));
    }
    torch::stable::detail::box_from_tuple(stack, std::move(args));
    TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(portable_name().c_str(), "", stack, TORCH_ABI_VERSION));
  }
};

}  // namespace hycore

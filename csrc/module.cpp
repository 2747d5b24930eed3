// The Python module. Importing it registers the operators; it exports only facts that need no GPU.
#include <pybind11/pybind11.h>

namespace py = pybind11;

PYBIND11_MODULE(_C, module) {
  module.def("build_info", [] {
    using namespace py::literals;
    return py::dict("architecture"_a = "sm_90a", "cuda"_a = HYCORE_CUDA_VERSION,
                    "cutlass"_a = HYCORE_CUTLASS_VERSION,
                    "torch ABI"_a = "stable, " HYCORE_TORCH_ABI " and later");
  });
}

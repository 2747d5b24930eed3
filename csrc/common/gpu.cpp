#include "common/gpu.h"

#include <stdexcept>
#include <string>
#include <vector>

namespace hycore {

void check_cuda(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  std::string message = std::string("hycore: CUDA failed while ") + doing + ": " + cudaGetErrorString(status);
  if (status == cudaErrorInsufficientDriver) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    message += ". The kernels were built for CUDA " + std::to_string(CUDART_VERSION / 1000) +
               ", and the driver supports CUDA " + std::to_string(driver / 1000);
  }
  throw std::runtime_error(message);
}

Gpu describe_gpu(int index) {
  static const std::vector<Gpu> gpus = [] {
    int count = 0;
    check_cuda(cudaGetDeviceCount(&count), "looking for GPUs");
    std::vector<Gpu> found;
    for (int i = 0; i < count && i < kMaxDevices; ++i) {
      auto read = [i](cudaDeviceAttr attribute) {
        int value = 0;
        check_cuda(cudaDeviceGetAttribute(&value, attribute, i), "reading a GPU's properties");
        return value;
      };
      bool hopper =
          read(cudaDevAttrComputeCapabilityMajor) == 9 && read(cudaDevAttrComputeCapabilityMinor) == 0;
      found.push_back({i, read(cudaDevAttrMultiProcessorCount), hopper, nullptr});
    }
    return found;
  }();
  return gpus.at(index);
}

}  // namespace hycore

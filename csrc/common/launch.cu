#include "common/launch.cuh"

#include <mutex>

namespace hycore {
namespace {

struct Config : cudaLaunchConfig_t {
  Config(const Grid& grid, cudaStream_t stream)
      : cudaLaunchConfig_t{grid.blocks, dim3(grid.threads), size_t(grid.shared_bytes),
                           stream,      attributes,         grid.cluster > 1 ? 2u : 1u} {
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[0].val.programmaticStreamSerializationAllowed = true;
    attributes[1].id = cudaLaunchAttributeClusterDimension;
    attributes[1].val.clusterDim = {unsigned(grid.cluster), 1, 1};
  }
  cudaLaunchAttribute attributes[2];
};

__global__ void occupancy_probe() {}

}  // namespace

void detail::lift_limits(const void* kernel) {
  cudaFuncAttributes facts;
  check_cuda(cudaFuncGetAttributes(&facts, kernel), "loading a kernel");
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  kMaxSharedBytes - facts.sharedSizeBytes),
             "allowing a kernel its shared memory");
  // An SM must drain before it can divide its memory differently, which would stop kernels from
  // overlapping.
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                  cudaSharedmemCarveoutMaxShared),
             "dividing shared memory from L1");
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, true),
             "allowing large clusters");
}

void detail::launch(const void* kernel, const Grid& grid, cudaStream_t stream, void** arguments) {
  const Config config(grid, stream);
  check_cuda(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

int resident_clusters(const Gpu& gpu, int size) {
  static std::once_flag asked[kMaxDevices];
  static int counts[kMaxDevices][kMaxCluster + 1];
  std::call_once(asked[gpu.index], [&] {
    const void* probe = reinterpret_cast<const void*>(occupancy_probe);
    detail::lift_limits(probe);
    counts[gpu.index][1] = gpu.sms;
    for (int n = 2; n <= kMaxCluster; ++n) {
      const Config config({dim3(n), 32, kMaxSharedBytes, n}, nullptr);
      if (cudaOccupancyMaxActiveClusters(&counts[gpu.index][n], probe, &config) != cudaSuccess) {
        cudaGetLastError();  // a partition of a GPU may have no room for the larger sizes
        counts[gpu.index][n] = 0;
      }
    }
  });
  return counts[gpu.index][size];
}

}  // namespace hycore

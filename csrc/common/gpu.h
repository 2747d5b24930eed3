// The GPU and stream that a call runs on.
#pragma once

#include <cuda_runtime_api.h>

namespace hycore {

constexpr int kMaxDevices = 64;
constexpr int kMaxGridHeight = 65535;
constexpr int kMaxSharedBytes = 227 * 1024;  // of one block
constexpr int kSmSharedBytes = 228 * 1024;   // of one SM
constexpr int kSystemSharedBytes = 1024;     // what the system takes of that for each block

struct Gpu {
  int index;
  int sms;
  bool hopper;
  cudaStream_t stream;
};

// The facts about a device, which are read once. The stream is left null.
Gpu describe_gpu(int index);

// Throws if `status` is an error, and clears it so that later calls are not blamed.
void check_cuda(cudaError_t status, const char* doing);

}  // namespace hycore

#include "common/tensor_map.h"

#include <stdexcept>
#include <string>

#include "common/gpu.h"

namespace hycore {

CUtensorMap tile_map(const void* data, Type type, int64_t columns, std::initializer_list<Axis> outer) {
  // Asking the runtime for the driver's function spares the library a link to libcuda.
  static const auto encode = [] {
    void* function = nullptr;
    check_cuda(
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
        "looking up the driver's TMA support");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();

  const int size = size_of(type);
  cuuint64_t lengths[5] = {cuuint64_t(columns)}, strides[4];
  cuuint32_t box[5] = {cuuint32_t(kSwizzleBytes / size)}, steps[5] = {1, 1, 1, 1, 1};
  int rank = 1;
  for (const Axis& axis : outer) {
    strides[rank - 1] = axis.stride * size;
    lengths[rank] = axis.length;
    box[rank++] = axis.box;
  }
  const auto element = size == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                       : size == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                   : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  CUtensorMap map;
  auto attempt = [&] {
    return encode(&map, element, rank, const_cast<void*>(data), lengths, strides, box, steps,
                  CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = attempt();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {  // a thread that has made no CUDA call yet
    int device;
    check_cuda(cudaGetDevice(&device), "finding the current GPU");
    check_cuda(cudaSetDevice(device), "binding the GPU to this thread");
    status = attempt();
  }
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("hycore: the driver refused a TMA descriptor, with error " +
                             std::to_string(status));
  }
  return map;
}

}  // namespace hycore

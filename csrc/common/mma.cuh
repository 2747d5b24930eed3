// A single warp's product, 16 rows by 8 columns by 16 deep with FP32 sums, and the moves that feed it.
//
// With g = lane / 4 and t = lane % 4, a lane's sums are rows g and g + 8 of columns 2 t and 2 t + 1.
#pragma once

#include "common/numerics.cuh"

namespace hycore {

// Four matrices of 8 rows by 16 bytes. Each lane gives the address of one row.
template <bool kTransposed>
__device__ uint4 load_matrices(uint32_t address) {
  uint4 m;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(address)
                 : "memory");
  }
  return m;
}

__device__ inline void store_matrices(uint32_t address, uint4 m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(m.x),
               "r"(m.y), "r"(m.z), "r"(m.w)
               : "memory");
}

__device__ inline uint32_t transposed(uint32_t matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

// Two FP8 values as FP16, which holds them exactly.
__device__ inline uint32_t widen(uint16_t fp8_pair) {
  const __half2_raw pair = __nv_cvt_fp8x2_to_halfraw2(fp8_pair, __NV_E4M3);
  return pair.x | uint32_t(pair.y) << 16;
}

__device__ inline uint4 widen_eight(uint32_t low, uint32_t high) {
  return {widen(low), widen(low >> 16), widen(high), widen(high >> 16)};
}

template <class T>
__device__ void mma(float (&sums)[4], uint4 rows, uint2 columns) {
#define HYCORE_MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(rows.x), "r"(rows.y), "r"(rows.z), "r"(rows.w), "r"(columns.x), "r"(columns.y))
  if constexpr (std::is_same_v<T, bf16>) HYCORE_MMA("bf16");
  if constexpr (std::is_same_v<T, fp16>) HYCORE_MMA("f16");
#undef HYCORE_MMA
}

}  // namespace hycore

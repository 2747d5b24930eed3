// Tiles in shared memory, and a single warp's product of them: 16 rows by 8 tokens by 32 bytes of depth.
//
// A tile is 128 bytes wide. Its 16-byte chunks are swizzled, as TMA writes them, so that a column of eight
// lies in distinct banks.
#pragma once

#include "common/numerics.cuh"
#include "common/tensor_map.h"

namespace hycore {

constexpr int kTileAlignment = 8 * kSwizzleBytes;

// The offset of a byte within a tile.
__device__ inline uint32_t swizzled(int row, int byte) { return row * kSwizzleBytes + (byte ^ (row % 8 * 16)); }

// Four matrices of 8 rows by 16 bytes. Each lane gives the address of one row.
__device__ inline uint4 load_matrices(uint32_t address) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(address) : "memory");
  return m;
}

template <class T>
__device__ void mma(float (&sums)[4], uint4 rows, uint2 tokens) {
#define HYCORE_MMA(shape, type)                                                                                          \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                                       \
      : "r"(rows.x), "r"(rows.y), "r"(rows.z), "r"(rows.w), "r"(tokens.x), "r"(tokens.y))
  if constexpr (std::is_same_v<T, bf16>) HYCORE_MMA("m16n8k16", "bf16");
  if constexpr (std::is_same_v<T, fp16>) HYCORE_MMA("m16n8k16", "f16");
  if constexpr (std::is_same_v<T, fp8>) HYCORE_MMA("m16n8k32", "e4m3");
#undef HYCORE_MMA
}

}  // namespace hycore

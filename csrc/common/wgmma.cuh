// Warpgroup products on CuTe's atoms, with FP32 sums: 64 rows of weights by kN tokens by 32 bytes of depth.
//
// Tiles in shared memory are 128 bytes wide and swizzled, as `tile_map` writes them. Of the sums, warp w
// holds rows 16 w to 16 w + 15, and a lane's sum 4 c + 2 h + j is row 8 h + lane / 4 of those, for token 8 c
// + 2 (lane % 4) + j. So a narrower product uses a prefix of the same registers.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include <cute/arch/mma_sm90.hpp>
#include <cute/layout.hpp>

#include <utility>

#include "common/numerics.cuh"
#include "common/tensor_map.h"

namespace hycore {

constexpr int kWarpgroup = 128;
constexpr int kMmaRows = 64;
constexpr int kMmaBytes = 32;
constexpr int kTileAlignment = 8 * kSwizzleBytes;

// The offset of a byte within a tile.
__device__ inline uint32_t swizzled(unsigned row, unsigned byte) {
  return row * kSwizzleBytes + (byte ^ (row % 8 * 16));
}

__device__ inline void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Counts toward the others' `sync_threads`, without waiting.
__device__ inline void arrive_threads(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ inline void sync_warpgroup(int group) { sync_threads(group + 1, kWarpgroup); }

// Which way the depth of a product runs in a tile. Only 16-bit types can take it down the rows.
enum class Depth { kAcross, kDown };

// A tile in shared memory, as WGMMA addresses it.
class TileDescriptor {
 public:
  __device__ explicit TileDescriptor(uint32_t address) : start_((address & 0x3ffff) / 16) {}

  // Another tile, or for multiples of 32 below 128, a step along the depth.
  __device__ TileDescriptor operator+(uint32_t bytes) const {
    TileDescriptor other = *this;
    other.start_ += bytes / 16;
    return other;
  }

  // For `Depth::kDown`: the rows go on in a tile so many bytes further.
  __device__ TileDescriptor continued_at(uint32_t bytes) const {
    TileDescriptor other = *this;
    other.start_ += bytes / 16 << 16;
    return other;
  }

  __device__ uint64_t bits() const {
    constexpr uint32_t kSwizzle128 = 1u << 30, kGroupStride = kTileAlignment / 16;
    uint64_t bits;
    asm("mov.b64 %0, {%1, %2};" : "=l"(bits) : "r"(start_), "n"(kSwizzle128 | kGroupStride));
    return bits;
  }

 private:
  uint32_t start_;
};

namespace detail {

template <class T>
using CuteType =
    std::conditional_t<std::is_same_v<T, bf16>, cute::bfloat16_t,
                       std::conditional_t<std::is_same_v<T, fp16>, cute::half_t, cute::float_e4m3_t>>;

template <class T, int kN>
using MmaShape = cute::Shape<cute::Int<kMmaRows>, cute::Int<kN>, cute::Int<kMmaBytes / sizeof(T)>>;

template <class Atom, size_t... kIndex, class... Operands>
__device__ void issue(std::index_sequence<kIndex...>, float* sums, bool accumulate, Operands... operands) {
  static_assert(std::extent_v<typename Atom::CRegisters> == sizeof...(kIndex));
  Atom::fma(operands..., sums[kIndex]..., cute::SM90::GMMA::ScaleOut(accumulate));
}

}  // namespace detail

// Both operands in shared memory.
template <class T, int kN>
__device__ void wgmma(float* sums, TileDescriptor weights, TileDescriptor tokens, bool accumulate) {
  using E = detail::CuteType<T>;
  using Atom = decltype(cute::SM90::GMMA::ss_op_selector<E, E, float, detail::MmaShape<T, kN>>());
  detail::issue<Atom>(std::make_index_sequence<kN / 2>{}, sums, accumulate, weights.bits(), tokens.bits());
}

// Weights in registers.
template <class T, int kN, Depth kDepth = Depth::kAcross>
__device__ void wgmma(float* sums, const uint32_t (&weights)[4], TileDescriptor tokens, bool accumulate) {
  using E = detail::CuteType<T>;
  using cute::SM90::GMMA::Major;
  constexpr Major kMajor = kDepth == Depth::kDown ? Major::MN : Major::K;
  using Atom =
      decltype(cute::SM90::GMMA::rs_op_selector<E, E, float, detail::MmaShape<T, kN>, Major::K, kMajor>());
  detail::issue<Atom>(std::make_index_sequence<kN / 2>{}, sums, accumulate, weights[0], weights[1],
                      weights[2], weights[3], tokens.bits());
}

// Stops the compiler from moving its own uses of the sums across this point.
template <int kCount>
__device__ void pin(float* sums) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(sums[i]);
}

// The same for operands in registers.
template <int kSteps>
__device__ void pin(uint32_t (&operands)[kSteps][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kSteps; ++i) cute::warpgroup_fence_operand(operands[i / 4][i % 4]);
}

}  // namespace hycore

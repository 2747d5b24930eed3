// A stable counting sort of picks by expert, run by one cluster.
//
// Each warp owns a range of picks and a histogram in shared memory. A pick's row is the sum of four counts:
// earlier experts' picks, then its own expert's picks in earlier blocks, in earlier warps and in earlier
// lanes. Blocks exchange their totals through distributed shared memory, so the sort needs no scratch in
// global memory and nothing zeroed beforehand. Skipped picks go to a last bin, after all the experts.
#pragma once

#include <algorithm>

#include "common/launch.cuh"
#include "common/numerics.cuh"
#include "dispatch/dispatch.h"

namespace hycore {

class Sorter {
 public:
  static constexpr int kMinWarps = 8, kMaxWarps = 32;

  // One cluster of at least `warps` warps, or as many as there can be. Small sorts skip the exchange.
  static Grid grid(const DispatchParams& p, int warps, const Gpu& gpu) {
    int blocks = warps <= knob("SOLO", 16)
                     ? 1
                     : std::min(ceil_div(warps, kMinWarps),
                                warps <= 8 * kMaxWarps ? knob("MIDC", 8) : knob("MAXC", kMaxCluster));
    while (blocks > 1 && resident_clusters(gpu, blocks) == 0) --blocks;
    const int each = std::clamp(ceil_div(warps, blocks), kMinWarps, kMaxWarps);
    return {blocks, 32 * each, (each + blocks + 1) * (p.experts + 1) * int(sizeof(int)), blocks};
  }

  // Touches only shared memory, so it can run before the previous kernel has finished.
  __device__ explicit Sorter(const DispatchParams& p) : p_(p), bins_(p.experts + 1), warps_(blockDim.x / 32) {
    extern __shared__ int sorter_shared[];
    counts_ = sorter_shared;                // [warps][bins]
    totals_ = counts_ + warps_ * bins_;     // [blocks][bins]
    starts_ = totals_ + gridDim.x * bins_;  // [bins]
    own_ = counts_ + warp_index() * bins_;
    for (int bin = lane_index(); bin < bins_; bin += 32) own_[bin] = 0;
    __syncwarp();
    if (gridDim.x > 1) cluster_arrive_relaxed(), cluster_wait();  // a block must be running to be written to
  }

  __device__ int warp() const { return blockIdx.x * warps_ + warp_index(); }

  __device__ int bin_of(int64_t id) const {
    if (p_.expert_map.data) id = uint64_t(id) < p_.mapped_ids ? load_index(p_.expert_map, id) : -1;
    return uint64_t(id) < p_.experts - p_.shared_experts ? id : p_.experts;
  }

  __device__ void count(int bin) const { atomicAdd(own_ + bin, 1); }

  // Turns the counts into first rows. The whole cluster calls this, between `count` and `place`.
  __device__ void scan() const {
    __syncthreads();
    for (int bin = threadIdx.x; bin < bins_; bin += blockDim.x) {
      const int total = scan_warps(bin);
      if (gridDim.x == 1) {
        totals_[bin] = total;
      } else {
        for (int rank = 0; rank < gridDim.x; ++rank)
          *in_block(totals_ + blockIdx.x * bins_ + bin, rank) = total;
      }
    }
    if (gridDim.x > 1) cluster_arrive(), cluster_wait();

    int2 carry = {};  // rows, and blocks of rows
    for (int base = 0; base < bins_; base += blockDim.x) {
      const int bin = base + threadIdx.x;
      int rows = 0, in_earlier_blocks = 0;
#pragma unroll 4
      for (int rank = 0; rank < gridDim.x && bin < bins_; ++rank) {
        if (rank == blockIdx.x) in_earlier_blocks = rows;
        rows += totals_[rank * bins_ + bin];
      }
      const int blocks = p_.list.blocks && bin < p_.experts ? ceil_div(rows, p_.list.max_rows) : 0;
      const int2 first = scan_threads({rows, blocks}, carry);
      if (bin < bins_) starts_[bin] = first.x + in_earlier_blocks;
      if (bin < bins_ && blockIdx.x == 0) {
        if (p_.offsets) p_.offsets[bin] = first.x;
        list_blocks(bin, first, rows, blocks);
      }
      __syncthreads();
    }
    if (blockIdx.x == 0) {
      for (int i = carry.y + threadIdx.x; i < p_.list.capacity; i += blockDim.x) p_.list.blocks[i] = {};
      for (int i = threadIdx.x; i < p_.list.counter_count; i += blockDim.x) p_.list.counters[i] = 0;
    }
  }

  // Places up to 32 consecutive picks, one in each live lane. A warp places its picks in order.
  __device__ void place(int pick, int bin, bool live) const {
    unsigned peers = __ballot_sync(kAllLanes, live);
#pragma unroll
    for (int bit = 1; bit <= kMaxExperts; bit *= 2) {
      const unsigned set = __ballot_sync(kAllLanes, bin & bit);
      peers &= bin & bit ? set : ~set;
    }
    const int before = __popc(peers & ((1u << lane_index()) - 1));
    const int row = live ? starts_[bin] + own_[bin] + before : 0;
    __syncwarp();
    if (live) {
      if (before == 0) own_[bin] += __popc(peers);
      p_.order[row] = pick;
      p_.inverse[pick] = bin < p_.experts ? row : -1;
    }
    __syncwarp();
  }

 private:
  // Replaces each warp's count by the sum of those before it, and returns the block's total.
  __device__ int scan_warps(int bin) const {
    int total = 0;
    for (int base = 0; base < warps_; base += kMinWarps) {
      int counts[kMinWarps];
#pragma unroll
      for (int i = 0; i < kMinWarps; ++i)
        counts[i] = base + i < warps_ ? counts_[(base + i) * bins_ + bin] : 0;
#pragma unroll
      for (int i = 0; i < kMinWarps; total += counts[i++]) {
        if (base + i < warps_) counts_[(base + i) * bins_ + bin] = total;
      }
    }
    return total;
  }

  // An exclusive prefix sum over the block's threads, which starts from `carry` and adds the total to it.
  __device__ int2 scan_threads(int2 own, int2& carry) const {
    __shared__ int2 warp_sums[kMaxWarps];
    const int lane = lane_index(), warp = warp_index();
    int2 sum = own;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const int x = __shfl_up_sync(kAllLanes, sum.x, step), y = __shfl_up_sync(kAllLanes, sum.y, step);
      if (lane >= step) sum.x += x, sum.y += y;
    }
    if (lane == 31) warp_sums[warp] = sum;
    __syncthreads();
    const int2 other = lane < warps_ ? warp_sums[lane] : int2{};
    auto below = [&](int limit, int value) { return __reduce_add_sync(kAllLanes, lane < limit ? value : 0); };
    const int2 first = {carry.x + below(warp, other.x) + sum.x - own.x,
                        carry.y + below(warp, other.y) + sum.y - own.y};
    carry.x += below(32, other.x), carry.y += below(32, other.y);
    return first;
  }

  __device__ void list_blocks(int expert, int2 first, int rows, int blocks) const {
    if (blocks == 0) return;
    const int size = blocks == 1 ? rows : min(round_up(ceil_div(rows, blocks), 16), p_.list.max_rows);
    for (int i = 0; i < blocks; ++i) {
      p_.list.blocks[first.y + i] = {expert, first.x + i * size, min(size, rows - i * size)};
    }
  }

  const DispatchParams& p_;
  const int bins_, warps_;
  int *counts_, *totals_, *starts_, *own_;
};

}  // namespace hycore

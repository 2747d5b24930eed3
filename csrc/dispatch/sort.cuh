// A stable counting sort of picks by expert, run by one cluster.
//
// Each warp owns a range of picks and a histogram in shared memory. A pick's row is the sum of four counts:
// earlier experts' picks, then its own expert's picks in earlier blocks, in earlier warps and in earlier
// lanes. Blocks read each other's totals through distributed shared memory, so the sort needs no scratch in
// global memory and nothing zeroed beforehand. Skipped picks go to a last bin, after all the experts.
//
// A cluster sits behind one port of the crossbar, which scattered stores soon fill. So a block with many
// picks first lines them up in shared memory, where each expert's become one run of adjacent stores.
//
// Every thread calls the constructor, `count` for each of its picks, `scan`, `place` and `finish`, in that
// order.
#pragma once

#include <algorithm>

#include "common/launch.cuh"
#include "dispatch/expert_of.cuh"

namespace hycore {

class Sorter {
 public:
  static constexpr int kMinWarps = 8, kMaxWarps = 16;

  // One cluster of at least `warps` warps, or of as many as there can be.
  static Grid grid(const DispatchParams& p, int warps, const Gpu& gpu) {
    int blocks = warps <= kMaxWarps ? 1 : std::min(ceil_div(warps, kMinWarps), kMaxCluster);
    while (blocks > 1 && resident_clusters(gpu, blocks) == 0) --blocks;
    const int each = ceil_div(warps, blocks) <= kMinWarps ? kMinWarps : kMaxWarps;
    return {blocks, 32 * each, (p.experts + 1) * int(each * sizeof(Cell) + 2 * sizeof(int)), blocks};
  }

  // The shared memory, beyond the grid's, that lining up a block's picks takes.
  static int64_t line_up_bytes(int64_t picks) { return picks * sizeof(int2); }

  // Touches only shared memory, so it can run before the previous kernel has finished.
  __device__ explicit Sorter(const DispatchParams& p, bool lines_up = false)
      : p_(p), lines_up_(lines_up), bins_(p.experts + 1), warps_(blockDim.x / 32), warp_(warp_index()) {
    extern __shared__ Cell sorter_cells[];
    cells_ = sorter_cells;                                      // [warps][bins]
    totals_ = reinterpret_cast<int*>(cells_ + warps_ * bins_);  // [bins]
    shifts_ = totals_ + bins_;                                  // [bins]: from a place in the line to the row
    line_ = reinterpret_cast<int2*>(shifts_ + bins_);           // rows and picks
    for (int bin = lane_index(); bin < bins_; bin += 32) cell(warp_, bin) = {};
    __syncwarp();
  }

  __device__ int warp() const { return blockIdx.x * warps_ + warp_; }

  __device__ void count(int bin) const { atomicAdd(&cell(warp_, bin).count, 1); }

  // Turns each warp's counts into its first rows. A thread takes a bin at a time.
  __device__ void scan() const { warps_ == kMinWarps ? scan<kMinWarps>() : scan<kMaxWarps>(); }

  // Places up to 32 consecutive picks, one in each live lane. A warp places its picks in order.
  __device__ void place(int pick, int bin, bool live) const {
    Cell& own = cell(warp_, live ? bin : 0);
    if (live) atomicOr(&own.lanes, 1u << lane_index());
    __syncwarp();
    const Cell seen = own;
    const int before = __popc(seen.lanes & ((1u << lane_index()) - 1)), row = seen.count + before;
    __syncwarp();
    if (live) {
      if (before == 0) own = {seen.count + __popc(seen.lanes), 0};
      if (lines_up_) {
        line_[row - shifts_[bin]] = {row, pick};
      } else {
        p_.order[row] = pick;
      }
      p_.inverse[pick] = bin < p_.experts ? row : -1;
    }
    __syncwarp();
  }

  __device__ void finish(int block_picks = 0) const {
    if (lines_up_) {
      __syncthreads();
      for (int i = threadIdx.x; i < block_picks; i += blockDim.x) p_.order[line_[i].x] = line_[i].y;
    }
    if (gridDim.x > 1) cluster_wait();  // a block's shared memory must outlive its readers
  }

 private:
  struct alignas(8) Cell {
    int count;
    unsigned lanes;  // those that are placing a pick of this bin right now
  };

  __device__ Cell& cell(int warp, int bin) const { return cells_[warp * bins_ + bin]; }

  template <int kWarps>
  __device__ void scan() const {
    __shared__ int3 warp_sums[kMaxWarps];
    const int lane = lane_index();
    __syncthreads();
    if (gridDim.x > 1) {
      for (int bin = threadIdx.x; bin < bins_; bin += 32 * kWarps) {
        int total = 0;
#pragma unroll
        for (int warp = 0; warp < kWarps; ++warp) total += cell(warp, bin).count;
        totals_[bin] = total;
      }
      cluster_share();
    }

    int3 carry = {};  // rows, blocks of rows, and this block's own picks
    for (int base = 0; base < bins_; base += 32 * kWarps) {
      const int bin = base + threadIdx.x, busy_warps = min(ceil_div(bins_ - base, 32), kWarps);
      int counts[kWarps], own = 0, rows = 0, in_earlier_blocks = 0;
      if (bin < bins_) {
#pragma unroll
        for (int warp = 0; warp < kWarps; ++warp) own += counts[warp] = cell(warp, bin).count;
        rows = gridDim.x > 1 ? gather_totals(bin, in_earlier_blocks) : own;
      }
      const int blocks = p_.list.blocks && bin < p_.experts ? ceil_div(unsigned(rows), p_.list.max_rows) : 0;
      int3 sum = {};
      if (warp_ < busy_warps) {
        sum = {prefix_sum(rows), prefix_sum(blocks), lines_up_ ? prefix_sum(own) : 0};
        if (lane == 31) warp_sums[warp_] = sum;
      }
      __syncthreads();

      const int3 other = lane < busy_warps ? warp_sums[lane] : int3{};
      auto sum_below = [&](int limit) {
        auto total = [&](int value) { return __reduce_add_sync(kAllLanes, lane < limit ? value : 0); };
        return int3{carry.x + total(other.x), carry.y + total(other.y),
                    lines_up_ ? carry.z + total(other.z) : 0};
      };
      const int3 earlier = sum_below(warp_);
      carry = sum_below(32);
      if (bin < bins_) {
        const int first_row = earlier.x + sum.x - rows;
        int next = first_row + in_earlier_blocks;
        if (lines_up_) shifts_[bin] = next - (earlier.z + sum.z - own);
#pragma unroll
        for (int warp = 0; warp < kWarps; next += counts[warp++]) cell(warp, bin).count = next;
        if (blockIdx.x == 0) {
          p_.offsets[bin] = first_row;
          list_blocks(p_.list.blocks + earlier.y + sum.y - blocks, blocks, {bin, first_row, rows});
        }
      }
      __syncthreads();
    }
    if (gridDim.x > 1) cluster_arrive();
    if (p_.list.blocks && blockIdx.x == 0) {
#pragma unroll 1
      for (int i = carry.y + threadIdx.x; i < p_.list.capacity; i += 32 * kWarps) p_.list.blocks[i] = {};
      if (threadIdx.x < 2) p_.list.counters[threadIdx.x] = 0;
    }
  }

  // The bin's total over the cluster.
  __device__ int gather_totals(int bin, int& in_earlier_blocks) const {
    int totals[kMaxCluster], sum = 0;
#pragma unroll
    for (int rank = 0; rank < kMaxCluster; ++rank)
      totals[rank] = rank < gridDim.x ? load_from_block(totals_ + bin, rank) : 0;
#pragma unroll
    for (int rank = 0; rank < kMaxCluster; sum += totals[rank++]) {
      if (rank == blockIdx.x) in_earlier_blocks = sum;
    }
    return sum;
  }

  __device__ void list_blocks(RowBlock* out, int blocks, RowBlock all) const {
    const int size = blocks <= 1 ? all.rows : min(round_up(ceil_div(all.rows, blocks), 16), p_.list.max_rows);
#pragma unroll 1
    for (int i = 0; i < blocks; ++i)
      out[i] = {all.expert, all.first_row + i * size, min(size, all.rows - i * size)};
  }

  const DispatchParams& p_;
  const bool lines_up_;
  const int bins_, warps_, warp_;
  Cell* cells_;
  int *totals_, *shifts_;
  int2* line_;
};

}  // namespace hycore

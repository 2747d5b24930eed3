// One warp's stream of keys and values, in runs of 16, through a ring of its own.
//
// A run that lies within one page comes by TMA. With other page sizes, the lanes copy the rows of a single
// head. Either way a key without a page reads as zeros, and so do the values past the end: nothing in unused
// cache can reach the sums.
#pragma once

#include "common/wgmma.cuh"
#include "paged_attention/cache.cuh"

namespace hycore::attention {

template <int kRowBytes, int kHeads, int kStages>
class KeyRing {
 public:
  // Keys, then values, head after head, in swizzled tiles of 128 bytes of each row.
  static constexpr int kTileBytes = kRunKeys * kSwizzleBytes,
                       kHeadBytes = ceil_div(kRowBytes, kSwizzleBytes) * kTileBytes,
                       kRunBytes = kHeads * kHeadBytes;
  using Memory = char[kStages][2][kRunBytes];
  using Barriers = uint64_t[kStages];

  __device__ KeyRing(const AttentionParams& p, Memory& memory, Barriers& barriers)
      : p_(p), memory_(memory), address_(uniform(shared_address(memory))), full_(barriers) {
    if (lane_index() < kStages) full_[lane_index()].init(p.whole_runs ? 1 : 32);
    if (threadIdx.x < 2 && p.whole_runs) prefetch_tensor_map(p.maps[threadIdx.x]);
  }

  // The warp's runs start at `first_key`, `stride` keys apart. This looks up their pages, and needs no
  // length.
  __device__ void open(int request, int kv_head, int first_key, int stride) {
    table_ = {p_, request};
    kv_head_ = kv_head, key_ = ahead_ = first_key, stride_ = stride;
    pages_ = look_up(first_key), looked_up_ = 0;
    next_pages_ = look_up(first_key + runs_in_batch() * stride);
  }

  // For the time before the previous kernel has finished.
  __device__ void prefetch(int end_key) const {
    const int page = page_of(p_, pages_);
#pragma unroll 1
    for (int i = 0; p_.whole_runs && i < kStages && key_ + i * stride_ < end_key; ++i) {
      const TmaCoordinates at = run_at(key_ + i * stride_, __shfl_sync(kAllLanes, page, i));
      if (elected()) tma_prefetch(p_.maps[0], at), tma_prefetch(p_.maps[1], at);
    }
  }

  __device__ void fill(int end_key) {
    end_key_ = end_key;
    fence_async_proxy();
    __syncwarp();
    RingCursor at = at_;
#pragma unroll 1
    for (int i = 0; i < kStages && ahead_ < end_key; ++i, at.advance(kStages)) fetch(at.slot);
  }

  // Calls `visit(first key, keys, values)` for each run, with the addresses of its tiles.
  template <class Visit>
  __device__ void for_each_run(Visit visit) {
#pragma unroll 1
    for (; key_ < end_key_; key_ += stride_, at_.advance(kStages)) {
      full_[at_.slot].wait(at_.parity);
      if (key_ + kRunKeys > end_key_) clear_tail();
      visit(key_, stage(at_.slot), stage(at_.slot) + kRunBytes);
      __syncwarp();
      if (ahead_ < end_key_) fetch(at_.slot);
    }
  }

 private:
  __device__ uint32_t stage(int slot) const { return address_ + slot * 2 * kRunBytes; }

  // Pages are looked up a batch ahead: a lane for each of 32 runs, or for each key of two.
  __device__ int runs_in_batch() const { return p_.whole_runs ? 32 : 32 / kRunKeys; }

  __device__ uint2 look_up(int first) const {
    const int lane = lane_index();
    return table_.look_up(
        p_, first + (p_.whole_runs ? lane * stride_ : lane / kRunKeys * stride_ + lane % kRunKeys));
  }

  __device__ TmaCoordinates run_at(int key, int page) const {
    return {0, key % p_.page_size, 0, kv_head_, page};
  }

  __device__ void fetch(int slot) {
    if (kHeads > 1 || p_.whole_runs) [[likely]] {
      const TmaCoordinates at = run_at(ahead_, __shfl_sync(kAllLanes, page_of(p_, pages_), looked_up_));
      if (elected()) {
        full_[slot].arrive_expecting(2 * kRunBytes);
        tma_load(stage(slot), p_.maps[0], full_[slot], at, Eviction::kFirst);
        tma_load(stage(slot) + kRunBytes, p_.maps[1], full_[slot], at, Eviction::kFirst);
      }
    } else {
      copy_rows(slot);
    }
    ahead_ += stride_;
    if (++looked_up_ == runs_in_batch()) [[unlikely]] {
      pages_ = next_pages_, looked_up_ = 0;
      next_pages_ = look_up(ahead_ + runs_in_batch() * stride_);
    }
  }

  // A team of lanes copies a row.
  __device__ void copy_rows(int slot) const {
    constexpr int kTeam = kRowBytes < kSwizzleBytes ? 4 : 8;
    const int lane = lane_index();
    const int64_t own = key_offset(p_, page_of(p_, pages_), ahead_ + lane % kRunKeys, end_key_, kv_head_);
#pragma unroll 1
    for (int row = lane / kTeam; row < kRunKeys; row += 32 / kTeam) {
      const int64_t offset = __shfl_sync(kAllLanes, own, looked_up_ * kRunKeys + row),
                    from = max(offset, int64_t{0}) + lane % kTeam * 16;
      const uint32_t to = stage(slot) + swizzled(row, lane % kTeam * 16);
#pragma unroll
      for (int i = 0; i < kRunBytes / kTileBytes; ++i) {
        copy_async(to + i * kTileBytes, static_cast<const char*>(p_.k) + from + i * kSwizzleBytes,
                   offset >= 0);
        copy_async(to + i * kTileBytes + kRunBytes, static_cast<const char*>(p_.v) + from + i * kSwizzleBytes,
                   offset >= 0);
      }
    }
    full_[slot].arrive_after_copies();
  }

  __device__ void clear_tail() const {
#pragma unroll
    for (int chunk = 0; chunk < kRunBytes / 16; chunk += 32) {
      if (key_ + (chunk / 8 + lane_index() / 8) % kRunKeys >= end_key_)
        reinterpret_cast<uint4*>(memory_[at_.slot][1])[chunk + lane_index()] = {};
    }
    __syncwarp();
  }

  const AttentionParams& p_;
  Memory& memory_;
  const uint32_t address_;
  Barrier full_;
  RingCursor at_;
  PageList table_;
  int kv_head_, key_, ahead_, stride_, end_key_;
  uint2 pages_, next_pages_;
  int looked_up_;  // runs of `pages_` that have been fetched
};

}  // namespace hycore::attention

// A block's attention over some of a segment's keys. Its warps take runs of keys in turns, and then add up.
#pragma once

#include <algorithm>

#include "paged_attention/key_ring.cuh"
#include "paged_attention/warp_attention.cuh"

namespace hycore::attention {

template <class Cache, int kDim_, int kTiles, int kMostWarps, int kHeads_ = 1>
struct BlockAttention {
  static constexpr int kDim = kDim_, kHeads = kHeads_, kRows = 8 * kTiles, kRowBytes = kDim * sizeof(Cache);
  // Two blocks fit on an SM, or one for a pair of heads. Short rows cost more instructions for each byte, and
  // may get more warps.
  static constexpr int kOnEachSm = 2 / kHeads;
  static constexpr int kWarps = kRowBytes <= 128 ? kMostWarps : 4, kThreads = 32 * kWarps;
  static constexpr int kStages = kHeads > 1 ? 2 : kWarps == 4 && kRowBytes <= 128 ? 6 : 3;
  static constexpr int kStepKeys = kWarps * kRunKeys;

  // For two neighbouring KV heads at once, if the rows are short.
  using Paired =
      std::conditional_t<kRowBytes <= 128, BlockAttention<Cache, kDim, kTiles, 8, 2>, BlockAttention>;
  using Ring = KeyRing<kRowBytes, kHeads, kStages>;
  using Result = Partial<kRows * kHeads, kDim>;

  union WarpMemory {
    typename Ring::Memory ring;
    Result result;
  };
  struct alignas(kTileAlignment) Memory {
    WarpMemory warps[kWarps];
    typename Ring::Barriers barriers[kWarps];
  };
  static_assert(sizeof(WarpMemory) % kTileAlignment == 0);

  static __device__ Ring ring_in(const AttentionParams& p, Memory& memory) {
    const int warp = warp_index();
    return {p, memory.warps[warp].ring, memory.barriers[warp]};
  }

  // The block takes every `step_stride`-th step of `kStepKeys` keys, from `first_step`.
  static __device__ void open(Ring& ring, int request, int kv_head, int first_step, int step_stride) {
    ring.open(request, kv_head, first_step * kStepKeys + warp_index() * kRunKeys, step_stride * kStepKeys);
  }

  static __device__ int quads(const AttentionParams& p, const Segment& segment) {
    return min(segment.rows_left(p), kRows) * kHeads * Result::kRowQuads;
  }

  static __device__ void finish(const AttentionParams& p, const Segment& segment, int quad,
                                const Average& sum) {
    store_quad<kDim, kHeads>(p, segment, quad, sum);
  }

  // Takes the kernel's turn, having prefetched its first keys if it `may_prefetch`. Calls `store(quad, sum)`,
  // and the memory is in use until then.
  template <class Store>
  static __device__ void run(const AttentionParams& p, Memory& memory, Ring& ring, const Segment& segment,
                             int end_key, bool may_prefetch, Store store) {
    WarpAttention<Cache, kDim, kTiles, kHeads> warp(p, segment);
    // All the quads that a thread joins belong to one head.
    static_assert(kThreads % (kHeads * Result::kRowQuads) == 0);
    const float v_scale = scale_of(p.v_scale, segment.kv_head + threadIdx.x / Result::kRowQuads % kHeads);
    end_key = min(end_key, segment.keys_seen(p, kRows - 1));
    if (may_prefetch) ring.prefetch(end_key);
    take_turn();
    warp.request_queries();
    ring.fill(end_key);
    warp.start();
    ring.for_each_run([&](int key, uint32_t keys, uint32_t values) { warp.add(key, keys, values); });
    warp.leave(memory.warps[threadIdx.x / 32].result);
    __syncthreads();
    join<kWarps>(
        0, quads(p, segment), kWarps, [&](int part, int quad) { return memory.warps[part].result.get(quad); },
        [&](int quad, Average sum) {
          sum.value = {sum.value.x * v_scale, sum.value.y * v_scale, sum.value.z * v_scale,
                       sum.value.w * v_scale};
          store(quad, sum);
        });
  }
};

// Calls `f` with the `BlockAttention` for this cache.
template <int kTiles, int kMostWarps, class F>
auto with_block(const AttentionParams& p, F f) {
  return with_cache(
      p, [&]<class Cache, int kDim>() { return f(BlockAttention<Cache, kDim, kTiles, kMostWarps>{}); });
}

}  // namespace hycore::attention

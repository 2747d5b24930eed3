// The warpgroup that finds a block's tiles, and fills the ring. Each thread locates one row of every slot.
#pragma once

#include "common/mma.cuh"
#include "paged_attention/cache.cuh"
#include "paged_attention/segment.cuh"
#include "paged_attention/tile_ring.cuh"

namespace hycore::attention {

// Request r has the places from `first row / kTileRows + r` on. That takes no prefix sum, and leaves at most
// one of them empty.
HYCORE_HOST_DEVICE inline int tile_places(const AttentionParams& p) {
  return ceil_div(p.tokens * p.group.value, kTileRows) + p.requests - 1;
}

template <class Key, class Cache, int kDim>
class TileProducer {
 public:
  __device__ TileProducer(const AttentionParams& p, TileRing<kDim> ring) : p_(p), ring_(ring) {}

  // Places are dealt to the blocks forth and back, the last one first, which balances a causal triangle.
  __device__ void run(const Divisor& kv_heads) {
    for (int round = 0;; ++round) {
      const int ticket = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
      const int place = tile_places(p_) - 1 - ticket / kv_heads;
      if (place < 0) break;
      const int index = owner(place), within = place - first_place(index);
      const Request request(p_, index);
      if (uniform(within >= 0 && within < ceil_div(request.rows(p_), kTileRows)))
        feed({request, ticket % kv_heads, within * kTileRows}, PageList(p_, index));
    }
    await_copies<0>();
    publish_older(), publish_older();
    const int slot = acquire();
    if (own_row() == 0) ring_.next_facts().steps = 0;
    ring_.full[slot].arrive();
  }

 private:
  static constexpr bool kWidens = std::is_same_v<Cache, fp8>;

  struct InFlight {
    int slot = -1;
    bool narrow = false;
  };

  static __device__ int own_row() { return threadIdx.x % kWarpgroup; }

  __device__ int first_place(int request) const {
    return clamped(p_.query_offsets, request, p_.tokens) * p_.group.value / kTileRows + request;
  }

  // A search in which each lane looks at one candidate.
  __device__ int owner(int place) const {
    int first = 0;
    for (int span = p_.requests; span > 1;) {
      span = ceil_div(span, 32);
      const int candidate = first + lane_index() * span;
      const bool begun = candidate < p_.requests && first_place(candidate) <= place;
      first += (31 - __clz(__ballot_sync(kAllLanes, begun) | 1)) * span;
    }
    return first;
  }

  __device__ void feed(const Segment& tile, const PageList& pages) {
    const int end_key = uniform(tile.keys_seen(p_, min(tile.rows_left(p_), kTileRows) - 1));
    const int steps = max(ceil_div(end_key, kTileKeys), 1);
    uint2 entry = pages.look_up(p_, own_row());
    post_queries(tile, steps);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const int key = step * kTileKeys + own_row();
      const int64_t offset = key_offset(p_, page_of(p_, entry), key, end_key, tile.kv_head);
      entry = pages.look_up(p_, key + kTileKeys);
      std::is_same_v<Key, fp8> ? copy_bytes(acquire(), p_.k, offset) : post_cached(p_.k, offset);
      post_cached(p_.v, offset);
    }
  }

  // Two slots are in flight, so taking a third publishes the older one.
  __device__ int acquire(bool narrow = false) {
    await_copies<1>();
    publish_older();
    const RingCursor at = ring_.next_slot();
    ring_.empty[at.slot].wait(at.parity ^ 1);
    newer_ = {at.slot, narrow};
    return at.slot;
  }

  __device__ void post_queries(const Segment& tile, int steps) {
    const int row = own_row(), token = tile.token(p_, row), head = tile.head(p_, row, 0);
    const bool present = row < tile.rows_left(p_);
    const float q_scale = present ? scale_of(p_.q_scale, head, token) : 0.f,
                k_scale = scale_of(p_.k_scale, tile.kv_head), v_scale = scale_of(p_.v_scale, tile.kv_head);
    const int64_t offset = present ? (token * p_.q.stride + head * p_.q_head) * size_of(p_.q.type) : -1;
    const int slot = acquire();
    p_.q.type == Type::kFP8 ? copy_bytes(slot, p_.q.data, offset)
                            : copy_rows<8, 2 * kDim, 16>(slot, p_.q.data, offset);
    TileFacts& facts = ring_.next_facts();
    facts.rows[row] = {q_scale * k_scale * score_scale(kDim), tile.keys_seen(p_, row),
                       present ? token * p_.kv_heads * p_.group.value + head : -1};
    if (row == 0) facts.steps = steps, facts.v_scale = v_scale;
  }

  __device__ void copy_bytes(int slot, const void* source, int64_t offset) const {
    copy_rows<kDim / 16, kDim, 16>(slot, source, offset);
  }

  // FP8 lands with gaps, to be widened into.
  __device__ void post_cached(const void* cache, int64_t offset) {
    copy_rows<4 * sizeof(Cache), kDim * sizeof(Cache), 32 / sizeof(Cache)>(acquire(kWidens), cache, offset);
  }

  // A team of lanes copies a row's part of a panel, to chunks `kPitch` bytes apart. This is where the lane's
  // chunk of its `i`-th row goes.
  template <int kTeam, int kPitch>
  __device__ uint32_t chunk_at(int slot, int i, int panel) const {
    constexpr int kTeams = 32 / kTeam;
    const uint32_t first =
        swizzled(own_row() / 32 * 32 + lane_index() / kTeam, lane_index() % kTeam * kPitch);
    return ring_.address(slot) + (first ^ i * kTeams % 8 * 16) + i * kTeams * kSwizzleBytes +
           panel * kPanelBytes;
  }

  // A row whose offset is negative becomes zeros.
  template <int kTeam, int kRowBytes, int kPitch>
  __device__ void copy_rows(int slot, const void* source, int64_t own_offset) const {
#pragma unroll
    for (int i = 0; i < kTeam; ++i) {
      const int64_t offset = __shfl_sync(kAllLanes, own_offset, i * (32 / kTeam) + lane_index() / kTeam);
      const char* from =
          static_cast<const char*>(source) + lane_index() % kTeam * 16 + (offset >= 0 ? offset : 0);
#pragma unroll
      for (int panel = 0; panel < kRowBytes / (16 * kTeam); ++panel)
        copy_async(chunk_at<kTeam, kPitch>(slot, i, panel), from + panel * 16 * kTeam, offset >= 0);
    }
    commit_copies();
  }

  // A lane widens only what it copied itself, so it waits for no other.
  __device__ void widen_slot(int slot) const {
#pragma unroll
    for (int panel = 0; panel < kDim / kPanelChannels; ++panel) {
      uint4 narrow[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) narrow[i] = load_shared(chunk_at<4, 32>(slot, i, panel));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        store_shared(chunk_at<4, 32>(slot, i, panel), widen_eight(narrow[i].x, narrow[i].y));
        store_shared(chunk_at<4, 32>(slot, i, panel) ^ 16, widen_eight(narrow[i].z, narrow[i].w));
      }
    }
  }

  __device__ void publish_older() {
    if (older_.slot >= 0) {
      if (kWidens && older_.narrow) widen_slot(older_.slot);
      fence_async_proxy();
      ring_.full[older_.slot].arrive();
    }
    older_ = newer_, newer_ = {};
  }

  const AttentionParams& p_;
  TileRing<kDim> ring_;
  InFlight older_, newer_;
};

}  // namespace hycore::attention

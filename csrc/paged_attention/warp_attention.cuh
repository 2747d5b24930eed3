// One warp's attention to runs of 16 keys, from `kTiles` tiles of eight query rows for each of `kHeads` KV
// heads.
//
// Keys take the 16 rows of the product and query rows its 8 columns, so the scores and the result both come
// out transposed, and a lane works for query rows 2 t and 2 t + 1 of each tile. An FP8 cache is widened to
// FP16 in registers.
#pragma once

#include "common/wgmma.cuh"
#include "paged_attention/query.cuh"
#include "paged_attention/segment.cuh"

namespace hycore::attention {

template <class Cache, int kDim, int kTiles, int kHeads>
class WarpAttention {
 public:
  // Reads only the scale of the keys.
  __device__ WarpAttention(const AttentionParams& p, const Segment& segment) : p_(p) {
#pragma unroll
    for (int n = 0; n < kAllTiles; ++n) locate_queries(tiles_[n], segment, n % kTiles * 8, n / kTiles);
  }

  __device__ void request_queries() {
#pragma unroll
    for (Tile& tile : tiles_) {
      if (!tile.source) continue;
      p_.q.type == Type::kFP8 ? load_slices<fp8>(tile) : load_slices<fp16>(tile);
      tile.scales[0] = tile.source_scale ? *tile.source_scale : 1.f;
    }
  }

  // Is the first to need them.
  __device__ void start() {
#pragma unroll
    for (Tile& tile : tiles_) convert_queries(tile);
  }

  __device__ void add(int first_key, uint32_t keys, uint32_t values) {
    float scores[kAllTiles][kChains][4] = {};
#pragma unroll
    for (int chunk = 0; chunk < kHeads * kChunks; ++chunk) {
      const int head = chunk % kHeads, i = chunk / kHeads;
      auto multiply = [&](int slice, uint4 k) {
#pragma unroll
        for (int n = head * kTiles; n < (head + 1) * kTiles; ++n)
          mma<Math>(scores[n][slice % kChains], k, tiles_[n].queries[slice]);
      };
      const uint4 k = load_matrices<false>(keys + chunk_at(head, i));
      if constexpr (kFP8) {
        multiply(2 * i, {widen(k.x), widen(k.y), widen(k.x >> 16), widen(k.y >> 16)});
        multiply(2 * i + 1, {widen(k.z), widen(k.w), widen(k.z >> 16), widen(k.w >> 16)});
      } else {
        multiply(i, k);
      }
    }

    uint2 weights[kAllTiles];
#pragma unroll
    for (int n = 0; n < kAllTiles; ++n) weights[n] = weigh(tiles_[n], scores[n], first_key);

#pragma unroll
    for (int chunk = 0; chunk < kHeads * kChunks; ++chunk) {
      const int head = chunk % kHeads, i = chunk / kHeads;
      auto multiply = [&](int slice, uint4 v) {
#pragma unroll
        for (int n = head * kTiles; n < (head + 1) * kTiles; ++n)
          mma<Math>(tiles_[n].sums[slice], v, weights[n]);
      };
      const uint4 v = load_matrices<true>(values + chunk_at(head, i));
      if constexpr (kFP8) {  // a word holds two channels of two keys: part the even channel from the odd
        auto parted = [](uint32_t low_keys, uint32_t high_keys) {
          return widen_eight(__byte_perm(low_keys, 0, 0x3120), __byte_perm(high_keys, 0, 0x3120));
        };
        multiply(2 * i, parted(v.x, v.y));
        multiply(2 * i + 1, parted(v.z, v.w));
      } else {
        multiply(i, {v.x, v.z, v.y, v.w});
      }
    }
  }

  __device__ void leave(Partial<8 * kTiles * kHeads, kDim>& result) {
    const int g = lane_index() / 4;
#pragma unroll
    for (int r = 0; r < 2 * kAllTiles; ++r) {
      Tile& tile = tiles_[r / 2];
      const int j = r % 2, row = (r / 2 % kTiles * 8 + lane_index() % 4 * 2 + j) * kHeads + r / 2 / kTiles;
      float* values = reinterpret_cast<float*>(result.values[row]);
#pragma unroll
      for (int i = 0; i < 2 * kSlices; ++i)
        values[i / 2 * 16 + (kFP8 ? 2 * g + i % 2 : g + i % 2 * 8)] = tile.sums[i / 2][j + i % 2 * 2];
#pragma unroll
      for (int step = 4; step < 32; step *= 2)
        tile.weights[j] += __shfl_xor_sync(kAllLanes, tile.weights[j], step);
      if (g == 0) result.weights[row] = {tile.weights[j], tile.tops[j]};
    }
  }

 private:
  static constexpr bool kFP8 = std::is_same_v<Cache, fp8>;
  using Math = MathFor<Cache>;
  static constexpr int kRowBytes = kDim * sizeof(Cache), kChunks = kRowBytes / 32, kSlices = kDim / 16;
  static constexpr int kAllTiles = kHeads * kTiles;
  static constexpr int kChains = kAllTiles == 1 ? 2 : 1;  // of dependent products, for latency

  // This lane's address, within a run, for loading the i-th 32 bytes of all the rows of a head.
  static __device__ uint32_t chunk_at(int head, int i) {
    return (head * ceil_div(kChunks, 4) + i / 4) * kRunKeys * kSwizzleBytes +
           swizzled(lane_index() % 16, lane_index() / 16 * 16 + i % 4 * 32);
  }

  struct Tile {
    const char* source;  // null for a row that no query fills
    const float* source_scale;
    float k_scale;
    uint2 queries[kSlices] = {};
    float scales[2] = {};
    int last_keys[2];
    float sums[kSlices][4] = {}, weights[2] = {}, tops[2] = {Average::kLowest, Average::kLowest};
  };

  // A sum may take its terms in any order, so the channels follow those of the keys as they are loaded.
  template <class Q>
  __device__ void load_slices(Tile& tile) const {
    using Pair = std::conditional_t<sizeof(Q) == 1, uint16_t, uint32_t>;
    const Pair* pairs = reinterpret_cast<const Pair*>(tile.source);
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      if constexpr (!kFP8) {
        tile.queries[i] = {pairs[8 * i], pairs[8 * i + 4]};
      } else if constexpr (sizeof(Q) == 1) {
        tile.queries[i].x = *reinterpret_cast<const uint32_t*>(pairs + 8 * i);
      } else {
        tile.queries[i] = *reinterpret_cast<const uint2*>(pairs + 8 * i);
      }
    }
  }

  __device__ void locate_queries(Tile& tile, const Segment& segment, int first_row, int neighbour) const {
    const int row = first_row + lane_index() / 4, token = segment.token(p_, row),
              head = segment.head(p_, row, neighbour);
    tile.k_scale = scale_of(p_.k_scale, segment.kv_head + neighbour);
    const int64_t first = token * p_.q.stride + head * p_.q_head + lane_index() % 4 * (kFP8 ? 4 : 2);
    tile.source = row < segment.rows_left(p_)
                      ? static_cast<const char*>(p_.q.data) + first * size_of(p_.q.type)
                      : nullptr;
    tile.source_scale = scale_at(p_.q_scale, token, head);
#pragma unroll
    for (int j = 0; j < 2; ++j)
      tile.last_keys[j] = segment.keys_seen(p_, first_row + lane_index() % 4 * 2 + j) - 1 - lane_index() / 4;
  }

  __device__ void convert_queries(Tile& tile) const {
    if (kFP8 && p_.q.type == Type::kFP8) {
#pragma unroll
      for (uint2& q : tile.queries) q.y = q.x >> 16;
    }
    float scale = tile.scales[0] * tile.k_scale * score_scale(kDim);
    if (kFP8 || p_.q.type == Type::kFP8) scale *= convert_query<Math>(tile.queries, p_.q.type);
#pragma unroll
    for (int j = 0; j < 2; ++j)
      tile.scales[j] = __shfl_sync(kAllLanes, scale, 4 * (lane_index() % 4 * 2 + j));
  }

  // The online softmax. Lanes compare their tops only when a score has outgrown one, which soon becomes rare.
  static __device__ uint2 weigh(Tile& tile, const float (&products)[kChains][4], int first_key) {
    float s[4];
    bool outgrown = false;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float product = kChains > 1 ? products[0][i] + products[kChains - 1][i] : products[0][i];
      s[i] = first_key + i / 2 * 8 <= tile.last_keys[i % 2] ? product * tile.scales[i % 2] : -INFINITY;
      outgrown |= Average::outgrows(s[i], tile.tops[i % 2]);
    }
    if (__any_sync(kAllLanes, outgrown)) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        float top = fmaxf(s[j], s[j + 2]);
#pragma unroll
        for (int step = 4; step < 32; step *= 2) top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, step));
        const float shrink = Average::raise(tile.tops[j], top);
        tile.weights[j] *= shrink;
#pragma unroll
        for (auto& sums : tile.sums) sums[j] *= shrink, sums[j + 2] *= shrink;
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) tile.weights[i % 2] += s[i] = exp2_fast(s[i] - tile.tops[i % 2]);
    return {transposed(pack<Math>(s[0], s[1])), transposed(pack<Math>(s[2], s[3]))};
  }

  const AttentionParams& p_;
  Tile tiles_[kAllTiles];
};

}  // namespace hycore::attention

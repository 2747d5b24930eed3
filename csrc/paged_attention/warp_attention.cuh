// One warp's attention over every fourth run of 16 keys, through a ring of its own.
//
// Keys take the 16 rows of the product and query rows its 8 columns, so the scores and the result both come
// out transposed, and a lane works for query rows 2 t and 2 t + 1. An FP8 cache is widened to FP16 in
// registers.
#pragma once

#include "common/mma.cuh"
#include "paged_attention/segment.cuh"

namespace hycore::attention {

template <class Cache, int kDim>
class WarpAttention {
 public:
  static constexpr int kStages = 3;
  static constexpr int kRowBytes = kDim * sizeof(Cache),
                       kPitch = kRowBytes + 16;  // padded to spread over banks
  static constexpr int kTileBytes = kWarpKeys * kPitch, kRingBytes = kStages * 2 * kTileBytes;

  // What the warp leaves at the start of its ring.
  struct Result {
    float values[kRows][kDim + 4];
    float weights[kRows], tops[kRows];
  };
  static_assert(sizeof(Result) <= kRingBytes);

  __device__ WarpAttention(const AttentionParams& p, char* ring)
      : p_(p), ring_(ring), ring_address_(uniform(shared_address(ring))) {}

  __device__ void run(int request_index, const Request& request, const Rows& rows, int first_step,
                      int last_step) {
    const int first_key = first_step * kStepKeys + warp_index() * kWarpKeys;
    table_row_ = request_index * p_.table_stride, head_offset_ = rows.kv_head * p_.head_stride;
    end_key_ = min(last_step * kStepKeys, request.length);

    int64_t pages[kStages + 1];
#pragma unroll
    for (int i = 0; i <= kStages; ++i) pages[i] = page_of(first_key + i * kStepKeys);
#pragma unroll
    for (int i = 0; i < kStages; ++i) fetch(i, first_key + i * kStepKeys, pages[i]);
    load_queries(request, rows);

    RingCursor at;
    int64_t next_page = pages[kStages];
    for (int key = first_key; key < end_key_; key += kStepKeys, at.advance(kStages)) {
      await_copies<kStages - 1>();
      __syncwarp();
      const uint32_t tile =
          ring_address_ + at.slot * 2 * kTileBytes + lane_index() % 16 * kPitch + lane_index() / 16 * 16;
      add_values(tile + kTileBytes, weigh(score(tile), key));
      __syncwarp();
      fetch(at.slot, key + kStages * kStepKeys, next_page);
      next_page = page_of(key + (kStages + 1) * kStepKeys);
    }
    await_copies<0>();
    __syncwarp();
    leave_result();
  }

 private:
  static constexpr bool kFP8 = std::is_same_v<Cache, fp8>;
  using Math = std::conditional_t<kFP8, fp16, Cache>;
  static constexpr int kSlices = kDim / 16;
  static constexpr float kSlack = 6.f;  // how far a score may pass `top` before the sums are rescaled

  // A lane looks up key `first + lane % 16`. The table is never read for keys past the end.
  __device__ int64_t page_of(int first) const {
    const int key = first + lane_index() % kWarpKeys;
    return key < end_key_ ? load_index(p_.page_table, table_row_ + unsigned(key) / p_.page_size) : -1;
  }

  // Keys without a page read as zeros, so that nothing in unused cache can reach the sums.
  __device__ void fetch(int slot, int first, int64_t page) const {
    constexpr int kTeam = kRowBytes < 128 ? 4 : 8, kTeams = 32 / kTeam;  // a team of lanes copies a row
    const int lane = lane_index();
    if (first < end_key_) {
      const unsigned in_page = unsigned(first + lane % kWarpKeys) % p_.page_size;
      const int64_t own =
          uint64_t(page) < p_.pages
              ? (page * p_.page_stride + in_page * p_.token_stride + head_offset_) * int64_t{sizeof(Cache)}
              : -1;
      const uint32_t to = ring_address_ + slot * 2 * kTileBytes + lane / kTeam * kPitch + lane % kTeam * 16;
#pragma unroll
      for (int row = 0; row < kWarpKeys; row += kTeams) {
        const int64_t offset = __shfl_sync(kAllLanes, own, row + lane / kTeam),
                      from = (offset < 0 ? 0 : offset) + lane % kTeam * 16;
#pragma unroll
        for (int byte = 0; byte < kRowBytes; byte += kTeam * 16) {
          copy_async(to + row * kPitch + byte, static_cast<const char*>(p_.k) + from + byte, offset >= 0);
          copy_async(to + row * kPitch + byte + kTileBytes, static_cast<const char*>(p_.v) + from + byte,
                     offset >= 0);
        }
      }
    }
    commit_copies();
  }

  // Each row is scaled by a power of two, so that FP16 can hold it whatever its type.
  __device__ void load_queries(const Request& request, const Rows& rows) {
    const int row = lane_index() / 4, t = lane_index() % 4, token = rows.token(p_, row),
              head = rows.head(p_, row);
    float x[4 * kSlices] = {}, scale = 0.f;
    if (rows.has(row)) {
      // A sum may take its terms in any order, so the channels follow those of the keys as they are loaded.
      auto channel = [&](int pair) {
        return pair / 2 * 16 + (kFP8 ? 4 * t + pair % 2 * 2 : 2 * t + pair % 2 * 8);
      };
      const int64_t first = token * p_.q.stride + head * p_.q_head;
      uint32_t pairs[2 * kSlices];
      if (p_.q.type == Type::kFP8) {
#pragma unroll
        for (int i = 0; i < 2 * kSlices; ++i)
          pairs[i] = widen(
              *reinterpret_cast<const uint16_t*>(static_cast<const fp8*>(p_.q.data) + first + channel(i)));
      } else {
#pragma unroll
        for (int i = 0; i < 2 * kSlices; ++i)
          pairs[i] =
              *reinterpret_cast<const uint32_t*>(static_cast<const fp16*>(p_.q.data) + first + channel(i));
      }
      scale = scale_of(p_.q_scale, token, head) * scale_of(p_.k_scale, 0, rows.kv_head) *
              (M_LOG2Ef * rsqrtf(kDim));
#pragma unroll
      for (int i = 0; i < 2 * kSlices; ++i)
        p_.q.type == Type::kBF16 ? unpack<bf16>(pairs[i], x + 2 * i) : unpack<fp16>(pairs[i], x + 2 * i);
    }
    const int exponent = min(max(__float_as_int(max_across<4>(largest_magnitude(x))) >> 23, 32), 240) - 14;
    const float up = __int_as_float((254 - exponent) << 23), down = __int_as_float(exponent << 23);
#pragma unroll
    for (int i = 0; i < kSlices; ++i)
      queries_[i] = {pack<Math>(x[4 * i] * up, x[4 * i + 1] * up),
                     pack<Math>(x[4 * i + 2] * up, x[4 * i + 3] * up)};

    const int last_key = request.length - request.tokens + (token - request.first_token);
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      scales_[j] = __shfl_sync(kAllLanes, scale * down, 4 * (2 * t + j));
      last_keys_[j] = __shfl_sync(kAllLanes, last_key, 4 * (2 * t + j));
    }
  }

  __device__ float4 score(uint32_t tile) const {
    float sums[2][4] = {};  // two chains, for latency
#pragma unroll
    for (int i = 0; i < kRowBytes / 32; ++i) {
      const uint4 k = load_matrices<false>(tile + 32 * i);
      if constexpr (kFP8) {
        mma<Math>(sums[0], {widen(k.x), widen(k.y), widen(k.x >> 16), widen(k.y >> 16)}, queries_[2 * i]);
        mma<Math>(sums[1], {widen(k.z), widen(k.w), widen(k.z >> 16), widen(k.w >> 16)}, queries_[2 * i + 1]);
      } else {
        mma<Math>(sums[i % 2], k, queries_[i]);
      }
    }
    return {sums[0][0] + sums[1][0], sums[0][1] + sums[1][1], sums[0][2] + sums[1][2],
            sums[0][3] + sums[1][3]};
  }

  // The online softmax. Lanes compare their tops only when a score has outgrown one, which soon becomes rare.
  __device__ uint2 weigh(float4 products, int first_key) {
    float s[4] = {products.x, products.y, products.z, products.w};
    bool outgrown = false;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      s[i] =
          first_key + lane_index() / 4 + i / 2 * 8 <= last_keys_[i % 2] ? s[i] * scales_[i % 2] : -INFINITY;
      outgrown |= s[i] > tops_[i % 2] + kSlack;
    }
    if (__any_sync(kAllLanes, outgrown)) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        float top = fmaxf(s[j], s[j + 2]);
#pragma unroll
        for (int step = 4; step < 32; step *= 2) top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, step));
        top = top > tops_[j] + kSlack ? top
                                      : tops_[j];  // so that no row's rounding depends on another's scores
        const float shrink = exp2_fast(tops_[j] - top);
        tops_[j] = top, weights_[j] *= shrink;
#pragma unroll
        for (auto& sums : sums_) sums[j] *= shrink, sums[j + 2] *= shrink;
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) weights_[i % 2] += s[i] = exp2_fast(s[i] - tops_[i % 2]);
    return {transposed(pack<Math>(s[0], s[1])), transposed(pack<Math>(s[2], s[3]))};
  }

  __device__ void add_values(uint32_t tile, uint2 weights) {
#pragma unroll
    for (int i = 0; i < kRowBytes / 32; ++i) {
      const uint4 v = load_matrices<true>(tile + 32 * i);
      if constexpr (kFP8) {  // a word holds two channels of two keys: part the even channel from the odd
        auto parted = [](uint32_t low_keys, uint32_t high_keys) {
          const uint32_t a = __byte_perm(low_keys, 0, 0x3120), b = __byte_perm(high_keys, 0, 0x3120);
          return uint4{widen(a), widen(a >> 16), widen(b), widen(b >> 16)};
        };
        mma<Math>(sums_[2 * i], parted(v.x, v.y), weights);
        mma<Math>(sums_[2 * i + 1], parted(v.z, v.w), weights);
      } else {
        mma<Math>(sums_[i], {v.x, v.z, v.y, v.w}, weights);
      }
    }
  }

  __device__ void leave_result() {
    Result& result = *reinterpret_cast<Result*>(ring_);
    const int g = lane_index() / 4;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int row = lane_index() % 4 * 2 + j;
#pragma unroll
      for (int i = 0; i < 2 * kSlices; ++i)
        result.values[row][i / 2 * 16 + (kFP8 ? 2 * g + i % 2 : g + i % 2 * 8)] = sums_[i / 2][j + i % 2 * 2];
#pragma unroll
      for (int step = 4; step < 32; step *= 2) weights_[j] += __shfl_xor_sync(kAllLanes, weights_[j], step);
      if (g == 0) result.weights[row] = weights_[j], result.tops[row] = tops_[j];
    }
  }

  const AttentionParams& p_;
  char* const ring_;
  const uint32_t ring_address_;
  int64_t table_row_, head_offset_;
  int end_key_;
  uint2 queries_[kSlices];
  float scales_[2];
  int last_keys_[2];
  float sums_[kSlices][4] = {}, weights_[2] = {}, tops_[2] = {Average{}.top, Average{}.top};
};

}  // namespace hycore::attention

// A segment is a few query rows that share a KV head (a row is one head of one new token), against all the
// keys of their request. Several warps and blocks each take some of the keys, and their results are then
// joined.
#pragma once

#include "common/numerics.cuh"
#include "paged_attention/paged_attention.h"

namespace hycore::attention {

__device__ inline int clamped(const Indices& indices, int i, int limit) {
  return min(max(load_index(indices, i), int64_t{0}), int64_t{limit});
}

__device__ inline const float* scale_at(const HeadScale& scale, int token, int head) {
  return scale.data ? scale.data + token * scale.per_token + head / scale.heads_per_scale * scale.per_head
                    : nullptr;
}

__device__ inline float scale_of(const HeadScale& scale, int head, int token = 0) {
  return scale.data ? *scale_at(scale, token, head) : 1.f;
}

// Scores are in base 2.
__device__ inline float score_scale(int head_dim) { return M_LOG2Ef * rsqrtf(head_dim); }

// Whatever the indices hold, a request stays within the queries and within its row of the table.
struct Request {
  __device__ Request(const AttentionParams& p, int index)
      : first_token(clamped(p.query_offsets, index, p.tokens)),
        tokens(max(clamped(p.query_offsets, index + 1, p.tokens) - first_token, 0)),
        length(clamped(p.seq_lens, index, p.max_length)) {}

  __device__ int rows(const AttentionParams& p) const { return tokens * p.group.value; }

  int first_token, tokens, length;
};

struct Segment {
  Request request;
  int kv_head, first_row;

  __device__ int rows_left(const AttentionParams& p) const { return request.rows(p) - first_row; }
  __device__ int token(const AttentionParams& p, int row) const {
    return request.first_token + (first_row + row) / p.group;
  }
  __device__ int keys_seen(const AttentionParams& p, int row) const {
    return request.length - request.tokens + (first_row + row) / p.group + 1;
  }
  // `neighbour` counts KV heads on from the segment's own.
  __device__ int head(const AttentionParams& p, int row, int neighbour) const {
    return (kv_head + neighbour) * p.group.value + (first_row + row) % p.group;
  }
};

// Attention over some of the keys, for four channels of a row: a numerator and a denominator that are both
// scaled by 2^-top.
struct Average {
  static constexpr float kLowest = -1e30f;

  // A score may pass the top by this much before the sums are rescaled.
  static __device__ bool outgrows(float score, float top) { return score > top + 6.f; }

  // Returns what the sums shrink by. Only its own scores move a row's top, or else its rounding would depend
  // on other rows.
  static __device__ float raise(float& top, float score) {
    const float old = top;
    if (outgrows(score, top)) top = score;
    return exp2_fast(old - top);
  }

  float4 value = {};
  float weight = 0.f, top = kLowest;
};

// The same for a whole segment. Quads count through its rows, four channels at a time. The rows of
// neighbouring KV heads alternate.
template <int kRows, int kDim>
struct alignas(16) Partial {
  static constexpr int kRowQuads = kDim / 4;

  float4 values[kRows][kRowQuads + 1];  // padded to spread over the banks
  float2 weights[kRows];                // and tops

  template <class Load>
  __device__ Average get(unsigned quad, Load load) const {
    const float2 pair = load(&weights[quad / kRowQuads]);
    return {load(&values[quad / kRowQuads][quad % kRowQuads]), pair.x, pair.y};
  }
  __device__ Average get(unsigned quad) const {
    return get(quad, [](const auto* at) { return *at; });
  }
  __device__ void set(unsigned quad, const Average& sum) {
    values[quad / kRowQuads][quad % kRowQuads] = sum.value;
    if (quad % kRowQuads == 0) weights[quad / kRowQuads] = {sum.weight, sum.top};
  }
};

// Joins `load(part, quad)` over up to `32 kBatch` parts, for the quads from `begin` to `end`, and calls
// `store(quad, sum)`. A team of lanes takes a quad, with all its loads in flight at once.
template <int kBatch, class Load, class Store>
__device__ void join(int begin, int end, int parts, Load load, Store store) {
  const int shift = 32 - __clz((parts - 1) / kBatch), team = 1 << shift, member = threadIdx.x & (team - 1);
#pragma unroll 1
  for (int first = begin + (threadIdx.x / 32 * 32 >> shift); first < end; first += blockDim.x >> shift) {
    const int quad = first + (lane_index() >> shift);
    Average batch[kBatch], sum;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (quad < end && member + i * team < parts) batch[i] = load(member + i * team, quad);
    }
#pragma unroll
    for (const Average& part : batch) sum.top = fmaxf(sum.top, part.top);
#pragma unroll 1
    for (int step = 1; step < team; step *= 2)
      sum.top = fmaxf(sum.top, __shfl_xor_sync(kAllLanes, sum.top, step));

    auto add = [&](float4 value, float weight, float factor) {
      sum.value = {sum.value.x + value.x * factor, sum.value.y + value.y * factor,
                   sum.value.z + value.z * factor, sum.value.w + value.w * factor};
      sum.weight += weight * factor;
    };
#pragma unroll
    for (const Average& part : batch) add(part.value, part.weight, exp2_fast(part.top - sum.top));
#pragma unroll 1
    for (int step = 1; step < team; step *= 2) {
      auto theirs = [&](float x) { return __shfl_xor_sync(kAllLanes, x, step); };
      add({theirs(sum.value.x), theirs(sum.value.y), theirs(sum.value.z), theirs(sum.value.w)},
          theirs(sum.weight), 1.f);
    }
    if (quad < end && member == 0) store(quad, sum);
  }
}

// Stores a finished quad. A row that saw no key is zero.
template <int kDim, int kHeads>
__device__ void store_quad(const AttentionParams& p, const Segment& segment, unsigned quad,
                           const Average& sum) {
  const int row = quad / (kDim / 4) / kHeads, neighbour = quad / (kDim / 4) % kHeads;
  const float factor = sum.weight == 0.f ? 0.f : reciprocal(sum.weight);
  const float values[4] = {sum.value.x, sum.value.y, sum.value.z, sum.value.w};
  void* to = static_cast<uint16_t*>(p.out.data) + segment.token(p, row) * p.out.stride +
             int64_t(segment.head(p, row, neighbour)) * kDim + quad % (kDim / 4) * 4;
  p.out.type == Type::kBF16 ? store_as<bf16, 4>(to, values, factor) : store_as<fp16, 4>(to, values, factor);
}

// Tokens before the first request and after the last are padding, and get zeros.
__device__ inline void clear_padding(const AttentionParams& p, int block, int blocks,
                                     int threads = blockDim.x) {
  const int first = clamped(p.query_offsets, 0, p.tokens),
            last = max(clamped(p.query_offsets, p.requests, p.tokens), first);
#pragma unroll 1
  for (int i = block; i < p.tokens - (last - first); i += blocks) {
    uint4* row = reinterpret_cast<uint4*>(static_cast<uint16_t*>(p.out.data) +
                                          (i < first ? i : i + last - first) * p.out.stride);
#pragma unroll 1
    for (int chunk = threadIdx.x; chunk < p.out.stride / 8; chunk += threads) row[chunk] = {};
  }
}

}  // namespace hycore::attention

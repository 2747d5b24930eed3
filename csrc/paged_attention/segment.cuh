// How a batch is cut into equal shares of work, on the GPU, so that one graph serves all lengths.
//
// A segment is up to eight query rows that share a KV head (a row is one head of one new token), against all
// the keys of their request, in steps of 64. Laid end to end, the steps of all segments are shared equally
// among the blocks. A segment that spans blocks leaves a partial result in each.
#pragma once

#include "common/numerics.cuh"
#include "paged_attention/paged_attention.h"

namespace hycore::attention {

constexpr int kWarps = 4, kThreads = 32 * kWarps;
constexpr int kRows = 8, kWarpKeys = 16, kStepKeys = kWarps * kWarpKeys;

__device__ inline int clamped(const Indices& indices, int i, int limit) {
  return min(max(load_index(indices, i), int64_t{0}), int64_t{limit});
}

// Whatever the indices hold, a request stays within the queries and within its row of the table.
struct Request {
  __device__ Request(const AttentionParams& p, int index)
      : first_token(clamped(p.query_offsets, index, p.tokens)),
        tokens(max(clamped(p.query_offsets, index + 1, p.tokens) - first_token, 0)),
        length(clamped(p.seq_lens, index, p.max_length)),
        row_tiles(ceil_div(tokens * p.group, kRows)),
        steps(max(ceil_div(length, kStepKeys), 1)) {}

  __device__ int64_t cost(const AttentionParams& p) const { return int64_t(p.kv_heads * row_tiles) * steps; }

  int first_token, tokens, length, row_tiles, steps;
};

// Which queries a segment's rows are.
struct Rows {
  int first_token, kv_head, first, count;  // the last two count the request's rows for this KV head

  __device__ int token(const AttentionParams& p, int row) const {
    return first_token + unsigned(first + row) / p.group;
  }
  __device__ int head(const AttentionParams& p, int row) const {
    return kv_head * p.group + unsigned(first + row) % p.group;
  }
  __device__ bool has(int row) const { return first + row < count; }
};

// The segment that runs on from a block into the next, if any.
struct Overhang {
  Rows rows;
  int first_block, blocks;
};

// Attention over some of the keys, as a numerator and a denominator that are both scaled by 2^-top.
struct Average {
  float4 value = {};
  float weight = 0.f, top = -1e30f;

  __device__ void add(float4 other, float other_weight, float other_top) {
    const float new_top = fmaxf(top, other_top), own = exp2_fast(top - new_top),
                theirs = exp2_fast(other_top - new_top);
    value = {value.x * own + other.x * theirs, value.y * own + other.y * theirs,
             value.z * own + other.z * theirs, value.w * own + other.w * theirs};
    weight = weight * own + other_weight * theirs;
    top = new_top;
  }
};

// A block has two partial results: of the segment that began before it, and of the one that begins in it.
struct Scratch {
  float4* values;   // [blocks][2][kRows][head_dim / 4]
  float2* weights;  // [blocks][2][kRows]: weight and top
  Overhang* overhangs;

  static __device__ int row_of(int block, bool begins_here, int row) {
    return (2 * block + begins_here) * kRows + row;
  }
};

__device__ inline float scale_of(const HeadScale& scale, int token, int head) {
  return scale.data
             ? scale.data[token * scale.per_token + unsigned(head) / scale.heads_per_scale * scale.per_head]
             : 1.f;
}

// Stores four channels of a finished row. A row that saw no key is zero.
__device__ inline void store_row(const AttentionParams& p, const Rows& rows, int row, int channel,
                                 const Average& sum) {
  const float factor =
      sum.weight == 0.f ? 0.f : scale_of(p.v_scale, 0, rows.kv_head) * reciprocal(sum.weight);
  const float values[4] = {sum.value.x, sum.value.y, sum.value.z, sum.value.w};
  void* to = static_cast<uint16_t*>(p.out.data) + rows.token(p, row) * p.out.stride +
             int64_t(rows.head(p, row)) * p.head_dim + channel;
  p.out.type == Type::kBF16 ? store_as<bf16, 4>(to, values, factor) : store_as<fp16, 4>(to, values, factor);
}

// A block's steps `begin` to `end`, and the request that holds the first, whose own steps start at `start`.
// Each warp finds this for itself, a lane to a request.
struct Share {
  __device__ explicit Share(const AttentionParams& p) {
    auto cost = [&](int index) { return index < p.requests ? Request(p, index).cost(p) : 0; };
    int64_t total = 0;
    for (int index = lane_index(); index < p.requests; index += 32) total += cost(index);
    total = __shfl_sync(kAllLanes, prefix_sum(total), 31);
    size = max(ceil_div(total, gridDim.x), int64_t{1});
    begin = blockIdx.x * size, end = min(begin + size, total);

    for (request = 0, start = 0; begin < end; request += 32) {
      const int64_t own = cost(request + lane_index()), through = start + prefix_sum(own);
      const int before = __popc(__ballot_sync(kAllLanes, through <= begin));
      start = __shfl_sync(kAllLanes, before < 32 ? through - own : through, min(before, 31));
      if (before == 32) continue;
      request += before;
      break;
    }
  }

  int64_t size, begin, end, start;
  int request;
};

}  // namespace hycore::attention

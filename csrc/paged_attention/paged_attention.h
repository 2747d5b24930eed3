#pragma once

#include <cstddef>

#include "common/gpu.h"
#include "common/tensor_map.h"

namespace hycore {

// The FP8 scale of a head is `data[token * per_token + head / heads_per_scale * per_head]`, or 1 if absent.
struct HeadScale {
  const float* data;
  int64_t per_token, per_head;
  Divisor heads_per_scale = 1;
};

constexpr int kRunKeys = 16;
constexpr int kMaxDecodeTokens = 8;  // for each request, on average
constexpr int kMaxSegmentRows = 24;  // what the registers of a decoding warp hold

struct AttentionParams {
  CUtensorMap maps[2];  // of the keys and the values, if `whole_runs`
  int tokens, requests, kv_heads, head_dim;
  Divisor group;  // so many query heads share a KV head

  Matrix q, out;  // a row for each token; `out` is dense
  int64_t q_head;
  HeadScale q_scale, k_scale, v_scale;

  const void *k, *v;
  Type cache_type;
  int64_t page_bytes, token_bytes, head_bytes;  // the strides of both caches
  int pages;
  Divisor page_size;
  bool whole_runs;    // no run of keys straddles two pages
  int run_heads = 1;  // neighbouring KV heads that are read together

  Indices page_table;
  int64_t table_stride;
  int max_length;  // what a row of the table can hold
  Indices seq_lens, query_offsets;
  bool fp8_scores;  // prompts multiply their FP8 queries and keys as they are
  bool settled;     // all but the queries, their scales and the cache

  int mean_rows() const { return requests ? ceil_div(tokens, requests) * group.value : 0; }
};

namespace attention {

// For prompts.
bool suits_tiles(const AttentionParams& params, const Gpu& gpu);
size_t tiles_scratch_bytes(const AttentionParams& params, const Gpu& gpu);
void attend_in_tiles(const AttentionParams& params, void* scratch, const Gpu& gpu);

// One launch, for a table so narrow that no request can take long.
bool suits_clusters(const AttentionParams& params, const Gpu& gpu);
void attend_in_clusters(const AttentionParams& params, const Gpu& gpu);

// Two launches, for any lengths.
int heads_in_a_share(const AttentionParams& params, const Gpu& gpu);
size_t shares_scratch_bytes(const AttentionParams& params, const Gpu& gpu);
void attend_in_shares(const AttentionParams& params, void* scratch, const Gpu& gpu);

}  // namespace attention
}  // namespace hycore

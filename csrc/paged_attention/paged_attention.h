#pragma once

#include <cstddef>

#include "common/gpu.h"
#include "common/types.h"

namespace hycore {

// The FP8 scale of a head is `data[token * per_token + head / heads_per_scale * per_head]`, or 1 if absent.
struct HeadScale {
  const float* data;
  int64_t per_token, per_head;
  int heads_per_scale;
};

// All strides are in elements.
struct AttentionParams {
  int tokens, requests, kv_heads, group, head_dim;  // `group` query heads share a KV head

  Matrix q, out;  // a row for each token; `out` is dense
  int64_t q_head;
  HeadScale q_scale, k_scale, v_scale;

  const void *k, *v;
  Type cache_type;
  int64_t page_stride, token_stride, head_stride;  // of both caches
  int pages, page_size;

  Indices page_table;
  int64_t table_stride;
  int max_length;  // what a row of the table can hold
  Indices seq_lens, query_offsets;
};

size_t paged_attention_scratch_bytes(const AttentionParams& params, const Gpu& gpu);

void paged_attention(const AttentionParams& params, void* scratch, const Gpu& gpu);

}  // namespace hycore

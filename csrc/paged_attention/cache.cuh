// Finding keys in the paged cache.
#pragma once

#include "common/numerics.cuh"
#include "paged_attention/paged_attention.h"

namespace hycore::attention {

// A request's row of the page table.
class PageList {
 public:
  PageList() = default;
  __device__ PageList(const AttentionParams& p, int request)
      : row_(static_cast<const char*>(p.page_table.data) +
             (request * p.table_stride << (2 + p.page_table.wide))) {}

  // An entry stays as it was read, in two words, so that nothing waits for it.
  __device__ uint2 look_up(const AttentionParams& p, unsigned key) const {
    const unsigned* entry =
        reinterpret_cast<const unsigned*>(offset_by(row_, key / p.page_size, 4 << p.page_table.wide));
    return {key < p.max_length ? entry[0] : 0, key < p.max_length && p.page_table.wide ? entry[1] : 0};
  }

 private:
  const char* row_;
};

// An entry outside the cache names the page just past it.
__device__ inline int page_of(const AttentionParams& p, uint2 entry) {
  return entry.y ? p.pages : min(entry.x, p.pages);
}

// In bytes from the start of either cache, or -1 for a key that reads as zeros.
__device__ inline int64_t key_offset(const AttentionParams& p, int page, int key, int end_key, int kv_head) {
  return page < p.pages && key < end_key
             ? page * p.page_bytes + key % p.page_size * p.token_bytes + kv_head * p.head_bytes
             : -1;
}

// Calls `f<Cache, kDim>()` with the cache's element type and head size.
template <class F>
auto with_cache(const AttentionParams& p, F f) {
  auto with_dim = [&]<class Cache>(Cache) {
    return p.head_dim == 64 ? f.template operator()<Cache, 64>() : f.template operator()<Cache, 128>();
  };
  return p.cache_type == Type::kFP8 ? with_dim(fp8{}) : with_half_type(p.cache_type, with_dim);
}

}  // namespace hycore::attention

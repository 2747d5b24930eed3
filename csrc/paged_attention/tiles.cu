// Attention for prompts. Blocks are persistent, take tiles of 128 query rows that share a KV head, and walk
// through their keys 128 at a time. One warpgroup copies rows from their pages, and two multiply.
//
// Widening an FP8 cache in the block costs up to a third of the speed. So where many tiles read each key, a
// launch before this one widens the keys once, into a cache with one page for each request.
#include <algorithm>

#include "common/launch.cuh"
#include "paged_attention/tile_consumer.cuh"
#include "paged_attention/tile_producer.cuh"

namespace hycore::attention {
namespace {

constexpr int kThreads = (kTileGroups + 1) * kWarpgroup, kWidenThreads = 256;
constexpr int kProducerRegisters = 56, kConsumerRegisters = 224;
constexpr int kReadersToWiden = 4;      // tiles
constexpr int kWideningsPerLaunch = 8;  // a block widens so many slots in the time that a launch costs
constexpr double kMaxWidenedBytes = 256 << 20;

// Keys are multiplied as `Key`. If that is FP8 and the cache is not, they fill the first half of each row.
template <class Key, class Cache, int kDim>
__global__ void __launch_bounds__(kThreads, 1)
    tile_kernel(const __grid_constant__ AttentionParams p, const Divisor kv_heads) {
  extern __shared__ __align__(kTileAlignment) char bytes[];
  TileRing<kDim> ring(*reinterpret_cast<TileMemory<kDim>*>(bytes));
  if (threadIdx.x < kSlots)
    ring.full[threadIdx.x].init(kWarpgroup), ring.empty[threadIdx.x].init(kTileGroups * kWarpgroup);
  __syncthreads();
  take_turn();
  if (warp_index() < 4 * kTileGroups) {
    grow_registers<kConsumerRegisters>();
    clear_padding(p, blockIdx.x, gridDim.x, kTileGroups * kWarpgroup);
    TileConsumer<Key, MathFor<Cache>, kDim>(p, ring).run();
  } else {
    shrink_registers<kProducerRegisters>();
    TileProducer<Key, Cache, kDim>(p, ring).run(kv_heads);
  }
}

// A thread takes eight channels of a key and of its value.
__global__ void __launch_bounds__(kWidenThreads)
    widen_kernel(const __grid_constant__ AttentionParams p, uint4* keys, uint4* values, int* table) {
  const unsigned at = blockIdx.x * kWidenThreads + threadIdx.x, chunks = p.head_dim / 8;
  const unsigned head = at / chunks, token = head / p.kv_heads, request = token / p.max_length,
                 key = token % p.max_length;
  take_turn();
  if (request >= p.requests) return;
  if (key == 0) table[request] = request;
  const int page = page_of(p, PageList(p, request).look_up(p, key));
  if (key >= Request(p, request).length) return;
  const int64_t offset = key_offset(p, page, key, p.max_length, head % p.kv_heads);
  auto load = [&](const void* cache) {
    return offset < 0 ? uint2{}
                      : reinterpret_cast<const uint2*>(static_cast<const char*>(cache) + offset)[at % chunks];
  };
  const uint2 k = load(p.k), v = load(p.v);
  if (p.fp8_scores) {
    reinterpret_cast<uint2*>(keys + head * chunks)[at % chunks] = k;
  } else {
    keys[at] = widen_eight(k.x, k.y);
  }
  values[at] = widen_eight(v.x, v.y);
}

// Of each of the two copies, or 0 if none is made.
int64_t widened_bytes(const AttentionParams& p, const Gpu& gpu) {
  const double bytes = 2. * p.requests * p.max_length * p.kv_heads * p.head_dim;
  const double most_steps = 1. * ceil_div(tile_places(p) * p.kv_heads, gpu.sms) * p.max_length / kTileKeys;
  const bool pays = p.cache_type == Type::kFP8 && p.mean_rows() > kReadersToWiden * kTileRows &&
                    most_steps * (p.fp8_scores ? 1 : 2) > kWideningsPerLaunch;
  return pays && 2 * bytes <= kMaxWidenedBytes ? bytes : 0;
}

AttentionParams widened(AttentionParams p, char* scratch, const Gpu& gpu) {
  const int64_t bytes = widened_bytes(p, gpu);
  uint4 *keys = reinterpret_cast<uint4*>(scratch), *values = reinterpret_cast<uint4*>(scratch + bytes);
  int* table = reinterpret_cast<int*>(scratch + 2 * bytes);
  launch<widen_kernel>({unsigned(ceil_div(bytes / 16, kWidenThreads)), kWidenThreads}, gpu, p, keys, values,
                       table);
  p.k = keys, p.v = values, p.cache_type = Type::kFP16;
  p.head_bytes = 2 * p.head_dim, p.token_bytes = p.kv_heads * p.head_bytes, p.page_bytes = bytes / p.requests;
  p.pages = p.requests, p.page_size = p.max_length;
  p.page_table = {table, 1}, p.table_stride = 1;
  return p;
}

}  // namespace

// A step of a tile takes as long as one of a segment, but tiles do not split their keys among the SMs.
bool suits_tiles(const AttentionParams& p, const Gpu& gpu) {
  return p.tokens > int64_t{kMaxDecodeTokens} * p.requests && p.mean_rows() > kMaxSegmentRows &&
         ceil_div(p.mean_rows(), kMaxSegmentRows) * p.requests * p.kv_heads >= gpu.sms;
}

size_t tiles_scratch_bytes(const AttentionParams& p, const Gpu& gpu) {
  const int64_t bytes = widened_bytes(p, gpu);
  return bytes ? 2 * bytes + p.requests * sizeof(int) : 0;
}

void attend_in_tiles(const AttentionParams& params, void* scratch, const Gpu& gpu) {
  const AttentionParams p =
      widened_bytes(params, gpu) ? widened(params, static_cast<char*>(scratch), gpu) : params;
  with_cache(p, [&]<class Cache, int kDim>() {
    const Grid grid{std::min(tile_places(p) * p.kv_heads, gpu.sms), kThreads, sizeof(TileMemory<kDim>)};
    if constexpr (!std::is_same_v<Cache, bf16>) {
      if (p.fp8_scores) return launch<tile_kernel<fp8, Cache, kDim>>(grid, gpu, p, Divisor(p.kv_heads));
    }
    launch<tile_kernel<MathFor<Cache>, Cache, kDim>>(grid, gpu, p, Divisor(p.kv_heads));
  });
}

}  // namespace hycore::attention

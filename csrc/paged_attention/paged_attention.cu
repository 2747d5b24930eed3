// Attention from a few new tokens of each request to a paged cache, in two launches.
//
// The first gives each block an equal share of the keys (see segment.cuh), which its four warps take in turns
// and then add up. The second joins the segments that spanned blocks: each block that a segment ran on from
// joins an equal part of its channels, so one long request is merged by the whole GPU. No block waits for
// another.
#include <algorithm>

#include "common/launch.cuh"
#include "paged_attention/warp_attention.cuh"

namespace hycore {
namespace attention {
namespace {

template <class Cache, int kDim>
constexpr int kSharedBytes = kWarps * WarpAttention<Cache, kDim>::kRingBytes;

template <class Cache, int kDim>
constexpr int kBlocksPerSm = std::min(kSmSharedBytes / (kSharedBytes<Cache, kDim> + kSystemSharedBytes), 3);

template <class Cache, int kDim>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm<Cache, kDim>)
    attend_kernel(const __grid_constant__ AttentionParams p, const Scratch scratch) {
  using Warp = WarpAttention<Cache, kDim>;
  extern __shared__ __align__(16) char rings[];
  take_turn();
  if (threadIdx.x == 0) scratch.overhangs[blockIdx.x].blocks = 0;

  Share share(p);
  for (int64_t at = share.begin; at < share.end;) {
    const Request request(p, share.request);
    if (at >= share.start + request.cost(p)) {
      share.start += request.cost(p), ++share.request;
      continue;
    }
    const int segment = (at - share.start) / request.steps;
    const int64_t segment_start = share.start + int64_t(segment) * request.steps;
    const int first_step = uniform(int(at - segment_start)),
              last_step = uniform(int(min(int64_t{request.steps}, share.end - segment_start)));
    const Rows rows{request.first_token, segment / request.row_tiles, segment % request.row_tiles * kRows,
                    request.tokens * p.group};
    Warp(p, rings + warp_index() * Warp::kRingBytes).run(share.request, request, rows, first_step, last_step);
    __syncthreads();

#pragma unroll 1
    for (int i = threadIdx.x; i < kRows * kDim / 4; i += kThreads) {
      const int row = i / (kDim / 4), channel = i % (kDim / 4) * 4;
      if (!rows.has(row)) break;
      Average sum;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        const auto& result = *reinterpret_cast<const typename Warp::Result*>(rings + warp * Warp::kRingBytes);
        sum.add(*reinterpret_cast<const float4*>(&result.values[row][channel]), result.weights[row],
                result.tops[row]);
      }
      if (first_step == 0 && last_step == request.steps) {
        store_row(p, rows, row, channel, sum);
      } else {
        const int place = Scratch::row_of(blockIdx.x, first_step == 0, row);
        scratch.values[(place * kDim + channel) / 4] = sum.value;
        if (channel == 0) scratch.weights[place] = {sum.weight, sum.top};
      }
    }
    if (last_step < request.steps && threadIdx.x == 0) {
      const int first_block = segment_start / share.size,
                last_block = (segment_start + request.steps - 1) / share.size;
      scratch.overhangs[blockIdx.x] = {rows, first_block, last_block - first_block + 1};
    }
    __syncthreads();
    at = segment_start + last_step;
  }
}

// Tokens before the first request and after the last are padding, and get zeros.
__device__ void clear_padding(const AttentionParams& p) {
  const int first = clamped(p.query_offsets, 0, p.tokens),
            last = max(clamped(p.query_offsets, p.requests, p.tokens), first);
  for (int i = blockIdx.x; i < p.tokens - (last - first); i += gridDim.x) {
    uint4* row = reinterpret_cast<uint4*>(static_cast<uint16_t*>(p.out.data) +
                                          (i < first ? i : i + last - first) * p.out.stride);
    for (int chunk = threadIdx.x; chunk < p.out.stride / 8; chunk += kThreads) row[chunk] = {};
  }
}

__global__ void __launch_bounds__(kThreads)
    join_kernel(const __grid_constant__ AttentionParams p, const Scratch scratch) {
  constexpr int kBatch = 4;  // loads in flight for each lane
  take_turn();
  const Overhang overhang = scratch.overhangs[blockIdx.x];
  clear_padding(p);
  if (overhang.blocks == 0) return;

  // A team of lanes joins four channels of a row.
  const int row_quads = p.head_dim / 4, each = ceil_div(kRows * row_quads, overhang.blocks - 1);
  const int begin = (blockIdx.x - overhang.first_block) * each, end = min(begin + each, kRows * row_quads);
  int team = 1;
  while (team < 32 && team * kBatch < overhang.blocks) team *= 2;
  for (int base = begin; base < end; base += kThreads / team) {
    const int quad = base + threadIdx.x / team, row = quad / row_quads, member = threadIdx.x % team;
    const bool live = quad < end && overhang.rows.has(row);
    Average sum;
    for (int first = member; live && first < overhang.blocks; first += kBatch * team) {
      float4 values[kBatch];
      float2 weights[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int part = min(first + i * team, overhang.blocks - 1),
                  place = Scratch::row_of(overhang.first_block + part, part == 0, row);
        values[i] = scratch.values[place * row_quads + quad % row_quads], weights[i] = scratch.weights[place];
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * team < overhang.blocks) sum.add(values[i], weights[i].x, weights[i].y);
      }
    }
    for (int step = 1; step < team; step *= 2) {
      auto theirs = [&](float x) { return __shfl_xor_sync(kAllLanes, x, step); };
      sum.add({theirs(sum.value.x), theirs(sum.value.y), theirs(sum.value.z), theirs(sum.value.w)},
              theirs(sum.weight), theirs(sum.top));
    }
    if (live && member == 0) store_row(p, overhang.rows, row, quad % row_quads * 4, sum);
  }
}

// Calls `f` with the cache's type and the head size.
template <class F>
auto with_format(const AttentionParams& p, F f) {
  auto with_dim = [&](auto cache) {
    return p.head_dim == 64 ? f(cache, std::integral_constant<int, 64>{})
                            : f(cache, std::integral_constant<int, 128>{});
  };
  return p.cache_type == Type::kFP8 ? with_dim(fp8{}) : with_half_type(p.cache_type, with_dim);
}

int blocks_for(const AttentionParams& p, const Gpu& gpu) {
  return gpu.sms * with_format(p, []<class Cache, int kDim>(Cache, std::integral_constant<int, kDim>) {
           return kBlocksPerSm<Cache, kDim>;
         });
}

}  // namespace
}  // namespace attention

size_t paged_attention_scratch_bytes(const AttentionParams& p, const Gpu& gpu) {
  using namespace attention;
  return blocks_for(p, gpu) * (2 * kRows * (p.head_dim * sizeof(float) + sizeof(float2)) + sizeof(Overhang));
}

void paged_attention(const AttentionParams& p, void* memory, const Gpu& gpu) {
  using namespace attention;
  const int blocks = blocks_for(p, gpu), rows = blocks * 2 * kRows;
  Scratch scratch{static_cast<float4*>(memory)};
  scratch.weights = reinterpret_cast<float2*>(scratch.values + rows * p.head_dim / 4);
  scratch.overhangs = reinterpret_cast<Overhang*>(scratch.weights + rows);
  with_format(p, [&]<class Cache, int kDim>(Cache, std::integral_constant<int, kDim>) {
    launch<attend_kernel<Cache, kDim>>({blocks, kThreads, kSharedBytes<Cache, kDim>}, gpu, p, scratch);
  });
  launch<join_kernel>({blocks, kThreads}, gpu, p, scratch);
}

}  // namespace hycore

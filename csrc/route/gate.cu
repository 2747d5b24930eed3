// The gate product on tensor cores, with FP32 accuracy.
//
// A block multiplies 64 experts for each warpgroup by kTokens tokens, over its share of the depth; the blocks
// of a cluster share out the depth and add their sums in rank order through distributed shared memory. The
// last warp feeds a ring of TMA stages, whose memory then holds the sums. With many tokens a block has all
// the experts, and its warps go on to select. With few, experts are spread over blocks so that more SMs pull
// on the weights, and the logits go to memory.
//
// Products of 16-bit numbers are exact in FP32. Other weights are split, in registers, into three 16-bit
// terms.
#include <algorithm>

#include "common/launch.cuh"
#include "common/wgmma.cuh"
#include "route/select.cuh"

namespace hycore {
namespace {

constexpr int kMaxStages = 8;
constexpr int kSumBatch = 8;  // loads from other blocks in flight
constexpr int kDepth = 64;    // of a stage

// Split weights need twice the sums, and so get the registers of a smaller block.
HYCORE_HOST_DEVICE constexpr int max_warpgroups(bool split) { return split ? 3 : 4; }
HYCORE_HOST_DEVICE constexpr int max_tokens(bool split) { return split ? 64 : 128; }

struct GateParams {
  CUtensorMap x, weight;
  Selection selection;
  float* logits;  // absent: select here
  int steps, splits, warpgroups, stages;
};

// The sums of a block are [tokens][pitch]. The padding spreads a warp's stores over all banks.
HYCORE_HOST_DEVICE constexpr int pitch_of(int warpgroups) { return warpgroups * kMmaRows + 4; }

// Lower terms are summed apart, and scaled up so that FP16 can hold them.
constexpr float kLowTermScale = 2048.f;

// Multiplies one 128-byte tile of W weights by the matching X tokens.
template <class X, class W, int kTokens>
__device__ void multiply_split(float* high, float* low, const char* weights, TileDescriptor tokens) {
  constexpr int kSlices = kSwizzleBytes / sizeof(W) / 16;
  const int row = threadIdx.x % kWarpgroup / 32 * 16 + lane_index() / 4;
#pragma unroll
  for (int first = 0; first < kSlices; first += 2) {
    uint32_t terms[2][3][4];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int column = (first + i / 4) * 16 + i % 4 / 2 * 8 + lane_index() % 4 * 2;
      const char* at = weights + swizzled(row + i % 2 * 8, column * sizeof(W));
      float2 rest;
      if constexpr (std::is_same_v<W, float>) {
        rest = *reinterpret_cast<const float2*>(at);
      } else {
        rest = unpack<W>(*reinterpret_cast<const uint32_t*>(at));
      }
#pragma unroll
      for (int term = 0; term < 3; ++term) {
        const float2 taken = unpack<X>(terms[i / 4][term][i % 4] = pack<X>(rest.x, rest.y));
        const float boost = term == 0 ? kLowTermScale : 1.f;
        rest = {(rest.x - taken.x) * boost, (rest.y - taken.y) * boost};
      }
    }
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < 6; ++i) {
      wgmma<X, kTokens>(i % 3 ? low : high, terms[i / 3][i % 3], tokens + (first + i / 3) * kMmaBytes, true);
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
  }
}

template <class X, class W, int kTokens>
__global__ void __launch_bounds__(max_warpgroups(!std::is_same_v<X, W>) * kWarpgroup + 32)
    gate_kernel(const __grid_constant__ GateParams p) {
  constexpr int kWeightTiles = sizeof(W) / sizeof(X), kTileDepth = kDepth / kWeightTiles;
  extern __shared__ __align__(kTileAlignment) char ring[];
  __shared__ uint64_t barriers[2][kMaxStages];
  const Barrier full(barriers[0]), empty = full[kMaxStages];
  const uint32_t ring_address = uniform(shared_address(ring));

  const Selection& s = p.selection;
  const int warp = warp_index(), lane = lane_index(), warps = blockDim.x / 32;
  const int rank = blockIdx.x % p.splits, experts = p.warpgroups * kMmaRows;
  const int first_token = blockIdx.x / p.splits * kTokens, first_expert = blockIdx.y * experts;
  const int first_step = p.steps * rank / p.splits, last_step = p.steps * (rank + 1) / p.splits;
  const int tile_bytes = experts * kSwizzleBytes,
            stage_bytes = kWeightTiles * tile_bytes + kTokens * kSwizzleBytes;

  if (warp == warps - 1) {
    if (lane < p.stages) full[lane].init(1), empty[lane].init(4 * p.warpgroups);
    fence_async_proxy();
    if (lane == 0) prefetch_tensor_map(p.x), prefetch_tensor_map(p.weight);
    for (int tile = first_step * kWeightTiles + lane; tile < last_step * kWeightTiles && first_token == 0;
         tile += 32) {
      tma_prefetch(p.weight, tile * kTileDepth, first_expert);
    }
  }
  __syncthreads();
  take_turn();

  float sums[kTokens / 2] = {};
  RingCursor at;
  if (warp == warps - 1) {
    for (int step = first_step; step < last_step; ++step, at.advance(p.stages)) {
      const uint32_t stage = ring_address + at.slot * stage_bytes;
      if (step - first_step >= p.stages) empty[at.slot].wait(at.parity ^ 1);
      if (!elected()) continue;
      full[at.slot].arrive_expecting(stage_bytes);
      tma_load(stage + kWeightTiles * tile_bytes, p.x, full[at.slot], step * kDepth, first_token);
#pragma unroll
      for (int i = 0; i < kWeightTiles; ++i) {
        tma_load(stage + i * tile_bytes, p.weight, full[at.slot], step * kDepth + i * kTileDepth,
                 first_expert);
      }
    }
    __syncwarp();
  } else if (warp / 4 < p.warpgroups) {
    [[maybe_unused]] float low[kTokens / 2] = {};
    [[maybe_unused]] int previous = -1;
    pin<kTokens / 2>(sums);
    if constexpr (!std::is_same_v<X, W>) pin<kTokens / 2>(low);
    for (int step = first_step; step < last_step; ++step, at.advance(p.stages)) {
      const int weights = at.slot * stage_bytes + warp / 4 * kMmaRows * kSwizzleBytes;
      const TileDescriptor start(ring_address),
          tokens = start + (at.slot * stage_bytes + kWeightTiles * tile_bytes);
      full[at.slot].wait(at.parity);
      if constexpr (std::is_same_v<X, W>) {
        cute::warpgroup_arrive();
#pragma unroll
        for (int byte = 0; byte < kSwizzleBytes; byte += kMmaBytes) {
          wgmma<X, kTokens>(sums, start + weights + byte, tokens + byte, true);
        }
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        if (previous >= 0) empty[previous].arrive_as_warp();
        previous = at.slot;
      } else {
#pragma unroll
        for (int i = 0; i < kWeightTiles; ++i) {
          multiply_split<X, W, kTokens>(sums, low, ring + weights + i * tile_bytes,
                                        tokens + i * kTileDepth * sizeof(X));
        }
        empty[at.slot].arrive_as_warp();
      }
    }
    cute::warpgroup_wait<0>();
    pin<kTokens / 2>(sums);
    if constexpr (!std::is_same_v<X, W>) {
      pin<kTokens / 2>(low);
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) sums[i] += low[i] * (1.f / kLowTermScale);
    }
  }
  __syncthreads();

  float* block_sums = reinterpret_cast<float*>(ring);
  const int pitch = pitch_of(p.warpgroups);
  if (warp / 4 < p.warpgroups) {
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      block_sums[(i / 4 * 8 + lane % 4 * 2 + i % 2) * pitch + warp * 16 + i % 4 / 2 * 8 + lane / 4] = sums[i];
    }
  }
  cluster_share();

  // Each block completes the sums of its own share of the tokens, which no other block reads.
  const int tokens = min(kTokens, s.tokens - first_token), quads = experts / 4;
  const int begin = tokens * rank / p.splits, end = tokens * (rank + 1) / p.splits;
  for (int i = begin * quads + threadIdx.x; i < end * quads; i += blockDim.x) {
    const int token = i / quads, expert = i % quads * 4;
    float4* own = reinterpret_cast<float4*>(block_sums + token * pitch + expert);
    float4 total = {};
#pragma unroll 1
    for (int first = 0; first < p.splits; first += kSumBatch) {
      float4 parts[kSumBatch];
#pragma unroll
      for (int r = 0; r < kSumBatch; ++r)
        parts[r] = first + r < p.splits ? load_from_block(own, first + r) : float4{};
#pragma unroll
      for (const float4& part : parts)
        total.x += part.x, total.y += part.y, total.z += part.z, total.w += part.w;
    }
    if (!p.logits) {
      *own = total;
    } else if (first_expert + expert < s.experts) {
      *reinterpret_cast<float4*>(p.logits + (first_token + token) * logits_pitch(s) + first_expert + expert) =
          total;
    }
  }
  cluster_arrive();

  if (!p.logits) {
    __syncthreads();
    const Matrix logits{block_sums, pitch, Type::kFP32};
    for (int token = begin + warp; token < end; token += warps) {
      select_experts<max_warpgroups(!std::is_same_v<X, W>) * kMmaRows / 32>(s, first_token + token, logits,
                                                                            token);
    }
  }
  cluster_wait();  // a block's shared memory must outlive its readers
}

struct Tiling {
  int tokens, warpgroups, splits;
  bool selects;
};

Tiling choose_tiling(const Gate& gate, const Selection& s, const Gpu& gpu) {
  const int expert_tiles = ceil_div(s.experts, kMmaRows);
  const bool split = gate.weight.type != gate.x.type;
  auto splits = [&](int clusters) {
    int count = std::min(kMaxCluster, ceil_div(gate.hidden, kDepth));
    while (count > 1 && resident_clusters(gpu, count) < clusters) --count;
    return count;
  };
  // The smallest tile that still lets the depth be split eight ways.
  for (int tokens : {16, 64}) {
    const int clusters = ceil_div(s.tokens, tokens) * expert_tiles;
    if (clusters * 8 <= gpu.sms) return {tokens, 1, splits(clusters), expert_tiles == 1};
  }
  const int passes = ceil_div(expert_tiles, max_warpgroups(split));
  const int tokens = ceil_div(s.tokens, 64) * passes <= gpu.sms / 2 ? 64 : max_tokens(split);
  return {tokens, ceil_div(expert_tiles, passes), splits(ceil_div(s.tokens, tokens) * passes), passes == 1};
}

// Splitting an FP32 gate for the tensor cores takes longer than a launch.
bool prefers_dots(const Gate& gate, const Selection& s, const Gpu& gpu) {
  return gate.weight.type == Type::kFP32 && dot_gate_is_one_wave(gate, s, gpu);
}

template <class X, class W>
void launch_gate(int tokens, const Grid& grid, const GateParams& p, const Gpu& gpu) {
  if constexpr (std::is_same_v<X, W>) {
    if (tokens == 128) return launch<gate_kernel<X, W, 128>>(grid, gpu, p);
  }
  tokens == 64 ? launch<gate_kernel<X, W, 64>>(grid, gpu, p) : launch<gate_kernel<X, W, 16>>(grid, gpu, p);
}

}  // namespace

size_t route_scratch_bytes(const Gate& gate, const Selection& s, const Gpu& gpu) {
  return choose_tiling(gate, s, gpu).selects && !prefers_dots(gate, s, gpu)
             ? 0
             : s.tokens * logits_pitch(s) * sizeof(float);
}

void route(const Gate& gate, float* logits, const Selection& s, const DispatchParams* plan, const Gpu& gpu) {
  if (prefers_dots(gate, s, gpu)) {
    dot_gate({.in = gate.x, .rows = s.tokens, .columns = gate.hidden}, gate, s, logits, {}, gpu);
    return grouped_topk({logits, logits_pitch(s), Type::kFP32}, s, plan, gpu);
  }
  const Tiling tiling = choose_tiling(gate, s, gpu);
  const int experts = tiling.warpgroups * kMmaRows, steps = ceil_div(gate.hidden, kDepth);
  const int stage_bytes =
      kDepth * (experts * size_of(gate.weight.type) + tiling.tokens * size_of(gate.x.type));
  const int stages = std::clamp(ceil_div(steps, tiling.splits), 2,
                                std::min(kMaxStages, (kMaxSharedBytes - kTileAlignment) / stage_bytes));
  const GateParams p{
      .x = tile_map(gate.x.data, gate.x.type, gate.hidden, {{s.tokens, gate.x.stride, tiling.tokens}}),
      .weight = tile_map(gate.weight.data, gate.weight.type, gate.hidden,
                         {{s.experts, gate.weight.stride, experts}}),
      .selection = s,
      .logits = tiling.selects ? nullptr : logits,
      .steps = steps,
      .splits = tiling.splits,
      .warpgroups = tiling.warpgroups,
      .stages = stages,
  };
  const Grid grid{
      .blocks = dim3(ceil_div(s.tokens, tiling.tokens) * tiling.splits, ceil_div(s.experts, experts)),
      .threads = (tiling.selects ? max_warpgroups(gate.weight.type != gate.x.type) : tiling.warpgroups) *
                     kWarpgroup +
                 32,  // spare warps help select
      .shared_bytes =
          std::max<int>(stages * stage_bytes, tiling.tokens * pitch_of(tiling.warpgroups) * sizeof(float)),
      .cluster = tiling.splits,
  };
  with_half_type(gate.x.type, [&]<class X>(X) {
    if (gate.weight.type == Type::kFP32) return launch_gate<X, float>(tiling.tokens, grid, p, gpu);
    if (gate.weight.type == Type::kBF16) return launch_gate<X, bf16>(tiling.tokens, grid, p, gpu);
    launch_gate<X, X>(tiling.tokens, grid, p, gpu);
  });

  if (!tiling.selects) return grouped_topk({logits, logits_pitch(s), Type::kFP32}, s, plan, gpu);
  if (plan) dispatch(*plan, gpu);
}

}  // namespace hycore

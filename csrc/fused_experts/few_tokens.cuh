// One projection for a handful of picks, as matrix-vector products. It is bound by latency as much as by
// bandwidth, so it depends on nothing but the ids, and every SM streams an equal share of the weights from
// the start. Picks of the same expert read its weights again, from L2. A block finishes whole units of weight
// rows:
//
//   gate and up   a unit is 8 channels of one pick, summed over the depth
//   down          a unit is up to 16 output columns, summed over the depth and over each token's picks
//
// A unit is cut into items of 16 rows by 128 bytes, which are dealt round the warps. The activations are cut
// into the same steps of 128 bytes, and staged as the rows of one tall tile. One WGMMA then multiplies four
// items by eight steps, and each warp keeps the one column that matches its item. Each warpgroup has three
// such stages in flight, and the warps add up their sums only at the end. Both kernels fit on an SM together,
// so `down` has filled its ring by the time that `up` ends.
#pragma once

#include "common/wgmma.cuh"
#include "dispatch/expert_of.cuh"
#include "fused_experts/few_tokens.h"
#include "route/select.cuh"

namespace hycore::few_tokens {

constexpr int kMaxTokens = 4, kMaxPicks = 32;
constexpr int kGroups = 3, kWarps = 4 * kGroups, kThreads = 32 * kWarps, kInFlight = 3;
constexpr int kUnitRows = 16, kItemBytes = kUnitRows * kSwizzleBytes;

struct Params {
  CUtensorMap map;
  DispatchParams picks;
  Matrix pick_weights;
  Ranking ranking;
  ExpertWeights weights;
  int channels, depth, steps;
  int unit_channels;
  float per_divisor;  // 1 / units of a pick for gate and up, or else 1 / steps

  Matrix in;  // a row for each token, or for down, for each listed pick
  int in_rows;
  int pitch;                 // steps from one staged row to the next
  ActivationScale in_scale;  // absent for FP8: find `groups` scales for each row
  int groups;
  Matrix out;  // a row for each listed pick, or for down, for each token
  ActivationScale out_scale;

  int weight_groups;  // scales along a row of weights

  // Behind `Shared` lie the staged activations, their scales [in_rows][groups], the weights' scales
  // [units][picks, for down][weight_groups][kUnitRows], and the sums [units][kWarps][tokens, for
  // down][kUnitRows].
  int in_scales_offset, weight_scales_offset, sums_offset;
};

struct alignas(16) Pick {
  int expert, token;
  float weight;  // for down
};

struct alignas(kTileAlignment) Shared {
  char ring[kInFlight][kWarps][kItemBytes];
  uint64_t barriers[kGroups][kInFlight];
  Choice chosen[kMaxPicks];
  Pick picks[kMaxPicks];         // without the skipped ones
  float out_factors[kMaxPicks];  // 1 / the static scale of each pick's hidden activations
  int count;
};

// A warp for each token.
template <bool kGated>
__device__ void choose_picks(const Params& p, Shared& shared, int token) {
  const Selection& s = p.ranking.selection;
  const Matrix logits{const_cast<float*>(p.ranking.logits), logits_pitch(s), Type::kFP32};
  const Choice choice = s.experts <= 64    ? choose_experts<2>(s, token, logits, token)
                        : s.experts <= 192 ? choose_experts<6>(s, token, logits, token)
                                           : choose_experts<kMaxRanked / 32>(s, token, logits, token);
  if (lane_index() < s.top_k)
    shared.chosen[token * s.top_k + lane_index()] = {choice.id, kGated ? 0.f : choice.weight};
}

// Run by one warp, a lane for each pick.
template <bool kGated>
__device__ void list_picks(const Params& p, Shared& shared) {
  const DispatchParams& d = p.picks;
  const int lane = lane_index(), token = small_quotient(lane, reciprocal(d.picks_per_token())),
            j = lane - token * d.picks_per_token();
  Pick pick{d.experts, token, 1.f};
  if (token < d.tokens && j < d.top_k && p.ranking.logits) {
    const Choice choice = shared.chosen[token * d.top_k + j];
    pick.expert = expert_of(d, choice.id);
    if (!kGated) pick.weight = choice.weight;
  } else if (token < d.tokens && j < d.top_k) {
    if (!kGated) pick.weight = load_float(p.pick_weights, token, j);
    pick.expert = expert_of(d, load_index(d.ids, token * d.top_k + j));
  } else if (token < d.tokens) {
    pick.expert = d.experts - d.picks_per_token() + j;
  }
  const unsigned live = __ballot_sync(kAllLanes, pick.expert < d.experts);
  if (pick.expert < d.experts) shared.picks[__popc(live & ((1u << lane) - 1))] = pick;
  if (lane == 0) shared.count = __popc(live);
}

// The last `kStagers` threads stage the activations.
template <int kStagers>
__device__ int stager_index() {
  return threadIdx.x - (kThreads - kStagers);
}

// Calls `visit(chunk, row, byte)` for each 16 bytes of the staged tile, with all lanes of a warp together.
template <int kStagers, class Visit>
__device__ void for_each_chunk(const Params& p, Visit visit) {
#pragma unroll 1
  for (int chunk = stager_index<kStagers>(); chunk < round_up(p.in_rows * p.pitch * 8, 32);
       chunk += kStagers) {
    const int row = small_quotient(chunk / 8, reciprocal(p.pitch));
    visit(swizzled(chunk / 8, chunk % 8 * 16), row, (chunk - row * p.pitch * 8) * 16);
  }
}

// Past the end of a row, and past the first `rows`, both ways of staging write zeros.
template <class T, int kStagers>
__device__ void stage_copy(const Params& p, int rows, char* staged) {
  for_each_chunk<kStagers>(p, [&](uint32_t offset, int row, int byte) {
    const bool present = row < rows && byte < p.depth * sizeof(T);
    copy_async(shared_address(staged) + offset,
               static_cast<const char*>(p.in.data) + (present ? row * p.in.stride * sizeof(T) + byte : 0),
               present);
  });
}

template <class In, int kStagers>
__device__ void stage_quantized(const Params& p, int rows, char* staged, float* scales) {
  auto for_each_loaded = [&](auto visit) {
    for_each_chunk<kStagers>(p, [&](uint32_t offset, int row, int column) {
      const bool present = row < rows && column < p.depth;
      const uint4* from =
          reinterpret_cast<const uint4*>(static_cast<const In*>(p.in.data) + row * p.in.stride + column);
      float x[16];
      unpack<In>(present ? from[0] : uint4{}, x);
      unpack<In>(present ? from[1] : uint4{}, x + 8);
      visit(x, present, staged + offset, scales + row * p.groups + min(column / kScaleBlock, p.groups - 1));
    });
  };
  const float given = p.in_scale.data ? *p.in_scale.data : 0.f;
  if (!p.in_scale.data) {
    for_each_loaded([&](const float (&x)[16], bool present, char*, float* scale) {
      const float found = fp8_scale(max_across<kScaleBlock / 16>(largest_magnitude(x)));
      if (present && lane_index() % 8 == 0) atomicMax(reinterpret_cast<int*>(scale), __float_as_int(found));
    });
    sync_threads(kGroups + 1, kStagers);
  }
  for_each_loaded([&](const float (&x)[16], bool present, char* to, float* scale) {
    store_as<fp8, 16>(to, x, present ? reciprocal(p.in_scale.data ? given : *scale) : 0.f);
  });
  if (p.in_scale.data && stager_index<kStagers>() < p.in_rows) scales[stager_index<kStagers>()] = given;
}

template <class T, int kStagers>
__device__ void stage_activations(const Params& p, int rows, char* staged, float* scales) {
  if (std::is_same_v<T, fp8> && p.in.type != Type::kFP8) {
    p.in.type == Type::kBF16 ? stage_quantized<bf16, kStagers>(p, rows, staged, scales)
                             : stage_quantized<fp16, kStagers>(p, rows, staged, scales);
  } else {
    stage_copy<T, kStagers>(p, rows, staged);
  }
}

// Steps through one warp's items. A unit is padded to a multiple of four, so a warpgroup moves as one.
template <bool kGated>
struct Cursor {
  int unit, index;  // and `index` counts within the unit

  struct Item {
    int pick, channel, step;
  };

  __device__ Item item(const Params& p) const {
    const int pick = small_quotient(kGated ? unit : index, p.per_divisor);
    if (kGated) return {pick, unit * p.unit_channels - pick * p.channels, index};
    return {pick, unit * p.unit_channels, index - pick * p.steps};
  }

  __device__ void advance(int by, int padded_items) {
#pragma unroll 1
    for (index += by; index >= padded_items; index -= padded_items) ++unit;
  }
};

template <bool kGated>
__device__ void stage_weight_scales(const Params& p, const Shared& shared, float* scales, int first_unit,
                                    int units) {
  const int picks = kGated ? 1 : shared.count, row = threadIdx.x % kUnitRows;
#pragma unroll 1
  for (int i = threadIdx.x / kUnitRows; i < units * picks * p.weight_groups; i += kThreads / kUnitRows) {
    const int pair = small_quotient(i, reciprocal(p.weight_groups)),
              unit = small_quotient(pair, reciprocal(picks));
    const auto first = Cursor<kGated>{first_unit + unit, 0}.item(p);
    const int expert = shared.picks[kGated ? first.pick : pair - unit * picks].expert;
    const int channel = kGated ? first.channel + row % 8 : min(first.channel + row, p.channels - 1);
    copy_word_async(shared_address(scales + i * kUnitRows + row),
                    p.weights.scale_at(expert, kGated ? row / 8 : 0, channel, i - pair * p.weight_groups));
  }
}

// Adds up the warps' sums for the block's units, and stores the result.
template <bool kGated>
__device__ void finish(const Params& p, const Shared& shared, const float* warp_sums, int first_unit,
                       int units) {
  constexpr int kSums = (kGated ? 1 : kMaxTokens) * kUnitRows, kOutputs = kGated ? kUnitRows / 2 : kSums;
  for (int i = threadIdx.x; i < units * kOutputs; i += kThreads) {
    const int unit = i / kOutputs, output = i % kOutputs;
    auto total = [&](int index) {
      float sum = 0.f;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) sum += warp_sums[(unit * kWarps + warp) * kSums + index];
      return sum;
    };
    const auto first = Cursor<kGated>{first_unit + unit, 0}.item(p);
    if constexpr (kGated) {
      const float gate = total(output);
      store_float(p.out, first.pick, first.channel + output,
                  gate * sigmoid(gate) * total(output + 8) * shared.out_factors[first.pick]);
    } else {
      const int token = output / kUnitRows, row = output % kUnitRows;
      if (token < p.picks.tokens && row < p.unit_channels && first.channel + row < p.channels) {
        store_float(p.out, token, first.channel + row, total(output));
      }
    }
  }
}

template <class T, bool kGated>
__global__ void __launch_bounds__(kThreads, 2) few_tokens_kernel(const __grid_constant__ Params p) {
  constexpr bool kFP8 = std::is_same_v<T, fp8>;
  extern __shared__ __align__(kTileAlignment) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  char* staged = memory + sizeof(Shared);
  float* in_scales = reinterpret_cast<float*>(memory + p.in_scales_offset);
  float* weight_scales = reinterpret_cast<float*>(memory + p.weight_scales_offset);
  float* warp_sums = reinterpret_cast<float*>(memory + p.sums_offset);
  const int warp = warp_index(), lane = lane_index();
  const Barrier full(shared.barriers[warp / 4]);
  const uint32_t ring = uniform(shared_address(memory));

  if (threadIdx.x == 0) prefetch_tensor_map(p.map);
  if (warp % 4 == 0 && lane < kInFlight) full[lane].init(4);
  fence_async_proxy();
  for (int i = threadIdx.x; i < p.in_rows * p.groups; i += kThreads) in_scales[i] = 0.f;
  __syncthreads();
  // The picks and the weights are older than `up`, so `down` need not wait for them.
  kGated ? await_predecessor() : see_older_kernels();
  if (kGated && !p.ranking.logits) release_successor();
  // Tokens should not queue behind the weights. But only a selection is long enough to hide rounding them.
  const bool stages_first = kGated && (!kFP8 || p.ranking.logits);
  if (warp < p.picks.tokens && p.ranking.logits) {
    choose_picks<kGated>(p, shared, warp);
  } else if (stages_first && warp >= kMaxTokens) {
    stage_activations<T, kThreads - 32 * kMaxTokens>(p, p.in_rows, staged, in_scales);
  }
  p.ranking.logits&& p.picks.tokens > 1 ? __syncthreads() : __syncwarp();
  if (warp == 0) list_picks<kGated>(p, shared);
  __syncthreads();

  const int picks = shared.count, items = kGated ? p.steps : picks * p.steps,
            padded_items = max(round_up(items, 4), 4);
  const int units = kGated ? picks * p.channels / (kUnitRows / 2) : ceil_div(p.channels, p.unit_channels);
  const float per_block = reciprocal(gridDim.x);
  const int first_unit = uniform(small_quotient(units * blockIdx.x, per_block));
  const int last_unit = uniform(small_quotient(units * (blockIdx.x + 1), per_block));
  Cursor<kGated> at{first_unit, 0};
  at.advance(warp, padded_items);
  Cursor<kGated> ahead = at;

  auto fetch = [&](int slot) {
    if (ahead.unit < last_unit && ahead.index < items) {
      const auto item = ahead.item(p);
      const TmaCoordinates where{int(item.step * (kSwizzleBytes / sizeof(T))), item.channel, 0, 0,
                                 shared.picks[item.pick].expert};
      if (elected()) {
        full[slot].arrive_expecting(kGated ? kItemBytes : p.unit_channels * kSwizzleBytes);
        tma_load(ring + (slot * kWarps + warp) * kItemBytes, p.map, full[slot], where, Eviction::kFirst);
      }
    } else if (elected()) {
      full[slot].arrive();
    }
    ahead.advance(kWarps, padded_items);
  };
#pragma unroll 1
  for (int slot = 0; slot < kInFlight; ++slot) fetch(slot);
  if (kGated) release_successor();  // any sooner, and `down` would select while `up` does, and slow it
  // The ring cannot turn until `up` ends. Meanwhile each pick's first item can reach L2, and its page the
  // TLB.
#pragma unroll 1
  for (int pick = warp; !kGated && pick < picks; pick += kWarps) {
    const TmaCoordinates first{0, first_unit * p.unit_channels, 0, 0, shared.picks[pick].expert};
    if (elected()) tma_prefetch(p.map, first);
  }

  if (kFP8) stage_weight_scales<kGated>(p, shared, weight_scales, first_unit, last_unit - first_unit);

  // The static scale of the hidden activations: `up` divides by it, and `down` multiplies.
  const ActivationScale& hidden = kGated ? p.out_scale : p.in_scale;
  const bool scales_pick = kFP8 && hidden.data && threadIdx.x < picks;
  const float hidden_scale =
      scales_pick ? hidden.data[shared.picks[threadIdx.x].expert * hidden.per_expert] : 1.f;
  if (!kGated) take_turn();
  if (!stages_first) stage_activations<T, kThreads>(p, kGated ? p.in_rows : picks, staged, in_scales);
  if (kGated && threadIdx.x < picks) shared.out_factors[threadIdx.x] = reciprocal(hidden_scale);
  if (!kGated && scales_pick) in_scales[threadIdx.x] = hidden_scale;
  commit_copies();
  await_copies<0>();
  fence_async_proxy();
  __syncthreads();

  RingCursor stage;
  for (int unit = first_unit; unit < last_unit; ++unit) {
    float2 sums = {};  // of rows `lane / 4` and eight further on; for down, those of token `lane % 4`
    for (; at.unit == unit; at.advance(kWarps, padded_items), stage.advance(kInFlight)) {
      const auto item = at.item(p);
      const int listed = kGated || at.index < items ? item.pick : 0;
      const Pick pick = shared.picks[listed];
      const unsigned step =
          kGated ? uniform(pick.token) * p.pitch + at.index : at.index;  // of the staged tile
      const TileDescriptor weights = TileDescriptor(ring) + (stage.slot * kWarps + warp / 4 * 4) * kItemBytes;
      const TileDescriptor vectors = TileDescriptor(ring) + (sizeof(Shared) + step / 8 * kTileAlignment);
      float products[4];
      full[stage.slot].wait(stage.parity);
      cute::warpgroup_arrive();
#pragma unroll
      for (int byte = 0; byte < kSwizzleBytes; byte += kMmaBytes)
        wgmma<T, 8>(products, weights + byte, vectors + byte, byte > 0);
      cute::warpgroup_commit_batch();

      float2 factors = {pick.weight, pick.weight};
      if constexpr (kFP8) {
        const int row = kGated ? pick.token : listed;
        const int pair = kGated ? unit - first_unit : (unit - first_unit) * picks + listed;
        const float factor = pick.weight * in_scales[row * p.groups + min(item.step, p.groups - 1)];
        const float* scales = weight_scales +
                              (pair * p.weight_groups + min(item.step, p.weight_groups - 1)) * kUnitRows +
                              lane / 4;
        factors = {factor * scales[0], factor * scales[8]};
      }
      cute::warpgroup_wait<0>();
      pin<4>(products);
      sync_warpgroup(warp / 4);
      fetch(stage.slot);

      const float x = __shfl_sync(kAllLanes, step % 2 ? products[1] : products[0], step % 8 / 2, 4);
      const float y = __shfl_sync(kAllLanes, step % 2 ? products[3] : products[2], step % 8 / 2, 4);
      if (at.index < items && (kGated || pick.token == lane % 4))
        sums.x += x * factors.x, sums.y += y * factors.y;
    }
    float* to = warp_sums + ((unit - first_unit) * kWarps + warp) * (kGated ? 1 : kMaxTokens) * kUnitRows;
    if (!kGated || lane % 4 == 0)
      to[lane % 4 * kUnitRows + lane / 4] = sums.x, to[lane % 4 * kUnitRows + lane / 4 + 8] = sums.y;
  }
  __syncthreads();
  finish<kGated>(p, shared, warp_sums, first_unit, last_unit - first_unit);
}

}  // namespace hycore::few_tokens

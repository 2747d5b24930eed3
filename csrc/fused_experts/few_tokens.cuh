// One projection of the experts that a few tokens hit. It is bound by latency as much as by bandwidth, so it
// depends on nothing but the ids, and every SM streams an equal share of the weights from the start.
//
// Tokens take the eight columns of `mma.sync`, and every expert that is hit is multiplied by all of them;
// columns whose token did not pick the expert are dropped. A block finishes whole units of 16 weight rows:
//
//   gate and up   a unit is 8 channels of one expert, summed over the depth
//   down          a unit is up to 16 output columns, summed over the depth and over the experts, weights and all
//
// A unit's items (16 rows by 128 bytes) are dealt round the warps. Each warp keeps three in flight to a ring of
// its own, and the warps meet only to add up a unit. Both kernels fit on an SM together, so `down` has filled
// its rings by the time that `up` ends.
#pragma once

#include "common/numerics.cuh"
#include "common/tile.cuh"
#include "dispatch/expert_of.cuh"
#include "fused_experts/fused_experts.h"

namespace hycore::few_tokens {

constexpr int kTokens = 8, kMaxRows = 128;  // a row is a pick: `token * picks_per_token + j`
constexpr int kWarps = 12, kThreads = 32 * kWarps, kInFlight = 3;
constexpr int kUnitRows = 16;

struct Params {
  DispatchParams picks;
  Matrix pick_weights;
  ExpertWeights weights;
  int channels, depth, steps;
  int unit_channels;
  float per_divisor;  // 1 / units of an expert for gate and up, or else 1 / steps

  Matrix in;  // a row for each token, or for down, for each pick
  int in_rows;
  ActivationScale in_scale;  // absent for FP8: find `groups` scales for each row
  int groups;
  Matrix out;  // a row for each pick, or for down, for each token
  ActivationScale out_scale;
  int debug;  // TUNING

  // The staged activations: [in_rows][pitch] and then [in_rows][groups] scales. The pitch spreads rows over banks.
  HYCORE_HOST_DEVICE int pitch() const { return steps * kSwizzleBytes + 16; }
  HYCORE_HOST_DEVICE int staged_bytes() const { return in_rows * (pitch() + groups * sizeof(float)); }
};

// The experts that are hit, in order of id. An expert's place among them is its slot.
struct Hits {
  static constexpr int kWords = ceil_div(kMaxExperts + kMaxTopK, 64);

  unsigned long long bitmap[kWords];
  int experts[kMaxRows];        // by slot
  int8_t rows[kMaxRows][kTokens];    // by slot: each token's first pick of the expert, or -1
  float factors[kMaxRows];           // by row: the routing weight for down, or else 1 / the output's scale

  __device__ void clear() {
    if (threadIdx.x < kWords) bitmap[threadIdx.x] = 0;
    if (threadIdx.x < sizeof(rows) / 4) reinterpret_cast<int*>(rows)[threadIdx.x] = -1;
  }

  // Warp t brings the picks of token t, with -1 in the other lanes. Returns the number of slots.
  __device__ int gather(int expert, int row, bool first_of_its_kind) {
    if (expert >= 0) atomicOr(reinterpret_cast<unsigned*>(bitmap) + expert / 32, 1u << expert % 32);
    __syncthreads();
    const unsigned long long word = lane_index() < kWords ? bitmap[lane_index()] : 0;
    const int in_word = __popcll(word), token = warp_index();
    if (token < kTokens) {
      const int before = prefix_sum(in_word) - in_word, at = max(expert, 0);
      const int slot = __shfl_sync(kAllLanes, before, at / 64) + __popcll(bitmap[at / 64] & ((1ull << at % 64) - 1));
      if (expert >= 0 && first_of_its_kind) {
        atomicExch(&experts[slot], expert);  // every token that picked it writes the same
        rows[slot][token] = row;
      }
    }
    const int slots = __reduce_add_sync(kAllLanes, in_word);
    __syncthreads();
    return slots;
  }
};

struct alignas(16) Shared {
  char ring[kWarps][kInFlight][kUnitRows * kSwizzleBytes];
  float ring_scales[kWarps][kInFlight][kUnitRows];
  float partial[kWarps][kUnitRows][kTokens];
  Hits hits;
};

// Copies the activations to shared memory, padded with zeros to whole steps.
__device__ inline void stage_copy(const Params& p, char* staged) {
  const int chunks = p.steps * kSwizzleBytes / 16, size = size_of(p.in.type);
  for (int i = threadIdx.x; i < p.in_rows * chunks; i += kThreads) {
    const int row = small_quotient(i, reciprocal(chunks)), byte = (i - row * chunks) * 16;
    const bool present = byte < p.depth * size;
    copy_async(shared_address(staged + row * p.pitch() + byte),
               static_cast<const char*>(p.in.data) + row * p.in.stride * size + (present ? byte : 0), present);
  }
  commit_copies();
}

// The same for 16-bit activations that meet FP8 weights. Sixteen lanes take a group of 128 values.
template <class In>
__device__ void stage_quantized(const Params& p, char* staged, float* scales) {
  constexpr int kBatch = 3;
  const int chunks = p.steps * kSwizzleBytes / 8, total = p.in_rows * chunks;
  auto for_each_chunk = [&](auto visit) {
    for (int base = 32 * warp_index(); base < total; base += kBatch * kThreads) {
      uint4 loaded[kBatch];
      int rows[kBatch], columns[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const int i = base + b * kThreads + lane_index();
        rows[b] = small_quotient(i, reciprocal(chunks)), columns[b] = (i - rows[b] * chunks) * 8;
        const In* from = static_cast<const In*>(p.in.data) + rows[b] * p.in.stride + columns[b];
        loaded[b] = i < total && columns[b] < p.depth ? *reinterpret_cast<const uint4*>(from) : uint4{};
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if (base + b * kThreads >= total) break;
        float x[8];
        unpack<In>(loaded[b], x);
        float* scale = scales + rows[b] * p.groups + (p.groups > 1 ? columns[b] / kScaleBlock : 0);
        visit(x, rows[b] < p.in_rows, staged + rows[b] * p.pitch() + columns[b], scale);
      }
    }
  };

  const float given = p.in_scale.data ? *p.in_scale.data : 0.f;
  if (!p.in_scale.data) {
    for_each_chunk([&](const float(&x)[8], bool live, char*, float* scale) {
      const float found = fp8_scale(max_across<kScaleBlock / 8>(largest_magnitude(x)));
      if (live && lane_index() % 16 == 0) atomicMax(reinterpret_cast<int*>(scale), __float_as_int(found));
    });
    __syncthreads();
  }
  for_each_chunk([&](const float(&x)[8], bool live, char* to, float* scale) {
    if (live) store_as<fp8, 8>(to, x, reciprocal(p.in_scale.data ? given : *scale));
  });
}

// Steps through one warp's items.
template <bool kGated>
struct Cursor {
  int unit, index;  // and `index` counts within the unit

  struct Item {
    int slot, channel, step;
  };

  __device__ Item item(const Params& p) const {
    const int slot = small_quotient(kGated ? unit : index, p.per_divisor);
    if (kGated) return {slot, unit * p.unit_channels - slot * p.channels, index};
    return {slot, unit * p.unit_channels, index - slot * p.steps};
  }

  __device__ void advance(int by, int unit_items) {
#pragma unroll 1
    for (index += by; index >= unit_items; index -= unit_items) ++unit;
  }
};

template <class T, bool kGated>
__global__ void __launch_bounds__(kThreads, 2) few_tokens_kernel(const __grid_constant__ Params p) {
  constexpr bool kFP8 = std::is_same_v<T, fp8>;
  extern __shared__ __align__(kSwizzleBytes) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  Hits& hits = shared.hits;
  char* staged = memory + sizeof(Shared);
  float* in_scales = reinterpret_cast<float*>(staged + p.in_rows * p.pitch());
  const int warp = warp_index(), lane = lane_index();

  hits.clear();
  for (int i = threadIdx.x; i < p.in_rows * p.groups; i += kThreads) in_scales[i] = 0.f;
  __syncthreads();
  auto stage = [&] {
    if (!kFP8 || p.in.type == Type::kFP8) return stage_copy(p, staged);
    p.in.type == Type::kBF16 ? stage_quantized<bf16>(p, staged, in_scales) : stage_quantized<fp16>(p, staged, in_scales);
  };

  // The ids and the weights are older than `up`, so `down` need not wait for them.
  if (kGated) await_predecessor();
  if (kGated && !(p.debug & 4)) release_successor();
  const DispatchParams& picks = p.picks;
  const int row = warp * picks.picks_per_token() + lane;
  const bool picking = warp < picks.tokens && lane < picks.picks_per_token(), routed = picking && lane < picks.top_k;
  const int64_t id = routed ? load_index(picks.ids, warp * picks.top_k + lane) : -1;
  const float weight = routed && !kGated ? load_float(p.pick_weights, warp, lane) : 1.f;
  if (kGated) stage();

  int expert = routed ? expert_of(picks, id) : picking ? picks.experts - picks.picks_per_token() + lane : -1;
  if (expert == picks.experts) expert = -1;
  const unsigned same = warp < picks.tokens ? __match_any_sync(kAllLanes, expert) : 0;
  const bool leads = expert >= 0 && lane == __ffs(same) - 1;
  const int slots = hits.gather(expert, row, leads);

  const int unit_items = max(kGated ? p.steps : slots * p.steps, 1);
  const int units = kGated ? slots * (p.channels / p.unit_channels) : ceil_div(p.channels, p.unit_channels);
  const int first_unit = units * blockIdx.x / gridDim.x, last_unit = units * (blockIdx.x + 1) / gridDim.x;
  const uint32_t ring = uniform(shared_address(shared.ring[warp]));
  Cursor<kGated> ahead{slots ? first_unit : last_unit, 0};
  ahead.advance(warp, unit_items);
  Cursor<kGated> at = ahead;

  // Eight lanes copy a row; a lane's rows are `lane / 8` and those 4, 8 and 12 further on.
  const ExpertWeights& w = p.weights;
  const int64_t row_bytes = w.row_stride * sizeof(T), half_bytes = (kGated ? p.channels : 8) * row_bytes;
  auto fetch = [&](int buffer) {
    if (ahead.unit < last_unit) {
      const auto item = ahead.item(p);
      const int expert = hits.experts[item.slot], byte = item.step * kSwizzleBytes + lane % 8 * 16;
      const int rows = kGated ? kUnitRows : min(p.unit_channels, p.channels - item.channel);
      const bool present = byte < p.depth * sizeof(T);
      const char* from = static_cast<const char*>(w.data) + expert * w.expert_stride * sizeof(T) +
                         (item.channel + lane / 8) * row_bytes + (present ? byte : 0);
#pragma unroll
      for (int r = 0; r < kUnitRows; r += 4) {
        const uint32_t to = ring + buffer * sizeof(shared.ring[0][0]) + r / 8 * kTileAlignment + swizzled(r % 8 + lane / 8, lane % 8 * 16);
        if (kGated || r + lane / 8 < rows) copy_async(to, from + r / 8 * half_bytes + r % 8 * row_bytes, present);
      }
      if (kFP8 && lane < rows) {
        const float* scale = w.scale_at(expert, kGated ? lane / 8 : 0, item.channel + (kGated ? lane % 8 : lane));
        copy_float_async(shared_address(&shared.ring_scales[warp][buffer][lane]), scale + (w.block_scaled ? item.step : 0));
      }
      ahead.advance(kWarps, unit_items);
    }
    commit_copies();
  };
#pragma unroll 1
  for (int buffer = 0; buffer < kInFlight; ++buffer) fetch(buffer);

  if (kFP8 && p.in_scale.data && (kGated ? threadIdx.x < p.in_rows : leads)) {
    in_scales[kGated ? threadIdx.x : row] = p.in_scale.data[kGated ? 0 : expert * p.in_scale.per_expert];
  }
  if constexpr (kGated) {
    if (leads) hits.factors[row] = p.out_scale.data ? reciprocal(p.out_scale.data[expert * p.out_scale.per_expert]) : 1.f;
    await_copies<kInFlight>();
  } else {
    float total = 0.f;  // a repeated expert runs once, with the sum of its weights
    for (int j = 0; j < picks.picks_per_token(); ++j) {
      const float other = __shfl_sync(kAllLanes, weight, j);
      if (same >> j & 1) total += other;
    }
    if (leads) hits.factors[row] = total;
    take_turn();
    stage();
    await_copies<0>();
  }
  __syncthreads();

  // A lane's sums are rows `lane / 4` and eight further on, for tokens `2 (lane % 4)` and the next.
  int buffer = 0;
  for (int unit = first_unit; unit < last_unit; ++unit) {
    if (kGated && (p.debug & 4) && unit >= last_unit - 2) release_successor();
    float sums[4] = {};
    for (; at.unit == unit; at.advance(kWarps, unit_items), buffer = buffer + 1 == kInFlight ? 0 : buffer + 1) {
      const auto item = at.item(p);
      auto row_of = [&](int token) { return kGated ? (token < p.in_rows ? token : -1) : hits.rows[item.slot][token]; };
      const uint32_t weights = ring + buffer * sizeof(shared.ring[0][0]);
      const uint32_t tokens = shared_address(staged) + max(row_of(lane % 8), 0) * p.pitch() + item.step * kSwizzleBytes;
      await_copies<kInFlight - 1>();
      __syncwarp();

      float product[2][4] = {};  // two chains, for latency
#pragma unroll
      for (int byte = 0; byte < kSwizzleBytes; byte += 64) {
        const uint4 b = load_matrices(tokens + byte + lane / 8 * 16);
        mma<T>(product[0], load_matrices(weights + swizzled(lane % 16, byte + lane / 16 * 16)), {b.x, b.y});
        mma<T>(product[1], load_matrices(weights + swizzled(lane % 16, byte + 32 + lane / 16 * 16)), {b.z, b.w});
      }
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const int row = row_of(lane % 4 * 2 + j);
        if (row < 0) continue;
        float factor = kGated ? 1.f : hits.factors[row];
        if (kFP8) factor *= in_scales[row * p.groups + (p.groups > 1 ? item.step : 0)];
#pragma unroll
        for (int i = j; i < 4; i += 2) {
          const float scale = kFP8 ? factor * shared.ring_scales[warp][buffer][i / 2 * 8 + lane / 4] : factor;
          sums[i] += (product[0][i] + product[1][i]) * scale;
        }
      }
      __syncwarp();
      fetch(buffer);
    }

    if (unit > first_unit) __syncthreads();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      *reinterpret_cast<float2*>(&shared.partial[warp][half * 8 + lane / 4][lane % 4 * 2]) = {sums[2 * half], sums[2 * half + 1]};
    }
    __syncthreads();

    const int r = threadIdx.x / kTokens, token = threadIdx.x % kTokens;
    if (r >= p.unit_channels) continue;
    auto total = [&](int r) {
      float sum = 0.f;
#pragma unroll
      for (const auto& partial : shared.partial) sum += partial[r][token];
      return sum;
    };
    const auto first = Cursor<kGated>{unit, 0}.item(p);
    if constexpr (kGated) {
      const int row = hits.rows[first.slot][token];
      const float gate = total(r), up = total(r + 8);
      if (row >= 0) store_float(p.out, row, first.channel + r, gate * sigmoid(gate) * up * hits.factors[row]);
    } else if (token < picks.tokens && first.channel + r < p.channels) {
      store_float(p.out, token, first.channel + r, total(r));
    }
  }
}

}  // namespace hycore::few_tokens

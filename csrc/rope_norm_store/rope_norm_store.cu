// QK-norm, RoPE, quantisation and the cache write, in one pass through registers.
//
// A lane holds 16 channels of a head, chosen so that both halves of every rotary pair are among them; a head
// of 128 takes 8 lanes. A warp takes the same run of heads from as many tokens as fill it, so it is all Q,
// all K or all V and never diverges, and a lane loads its angles and gains once for the run. Runs are single
// heads when tokens are few, and latency is what counts. No shared memory; warps never wait for one another.
#include "rope_norm_store/rope_norm_store.h"

#include <algorithm>

#include "common/launch.cuh"
#include "common/numerics.cuh"

namespace hycore {
namespace {

constexpr int kThreads = 128;
constexpr int kChannels = kRopeChannelsPerLane;

struct Split {
  int lanes_log2;  // lanes for a head
  int q_runs, kv_runs;
  int early_blocks;  // those that may be resident before the previous kernel has finished
};

// Four groups of four values, stored in FP32 or as T.
template <class T>
__device__ void load_quads(const Matrix& from, int64_t row, const int (&at)[4], float (&values)[kChannels]) {
  if (from.type == Type::kFP32) {
    const float* data = static_cast<const float*>(from.data) + row * from.stride;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 quad = *reinterpret_cast<const float4*>(data + at[i]);
      values[4 * i] = quad.x, values[4 * i + 1] = quad.y, values[4 * i + 2] = quad.z,
                 values[4 * i + 3] = quad.w;
    }
  } else {
    const T* data = static_cast<const T*>(from.data) + row * from.stride;
#pragma unroll
    for (int i = 0; i < 4; ++i) unpack<T>(*reinterpret_cast<const uint2*>(data + at[i]), values + 4 * i);
  }
}

// Applies the gains and returns 1 / RMS, which commutes with the rest and so is applied last.
__device__ float norm(float (&x)[kChannels], const float (&gains)[kChannels], const RopeParams& p,
                      int lanes) {
  float squares[2] = {};
#pragma unroll
  for (int i = 0; i < kChannels; ++i) {
    squares[i % 2] += x[i] * x[i];
    x[i] *= gains[i];
  }
  return rsqrtf(sum_across(squares[0] + squares[1], lanes) * reciprocal(p.head_dim) + p.eps);
}

// `angles` holds the cosines of the lane's eight pairs, then their sines.
template <bool kInterleaved>
__device__ void rotate(float (&x)[kChannels], const float (&angles)[kChannels]) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    float &a = x[kInterleaved ? 2 * i : i], &b = x[kInterleaved ? 2 * i + 1 : i + 8];
    const float turned = a * angles[i] - b * angles[i + 8];
    b = b * angles[i] + a * angles[i + 8];
    a = turned;
  }
}

template <class T, bool kInterleaved, int kRun>
__global__ void __launch_bounds__(kThreads)
    rope_norm_store_kernel(const __grid_constant__ RopeParams p, const Split split) {
  const int lanes = 1 << split.lanes_log2, lane = threadIdx.x & (lanes - 1);
  const unsigned warp = blockIdx.x * (kThreads / 32) + warp_index(), runs = split.q_runs + 2 * split.kv_runs;
  const int token = (warp / runs << (5 - split.lanes_log2)) + (lane_index() >> split.lanes_log2);
  int run = warp % runs, kind = RopeParams::kQ;
  if (run >= split.q_runs) run -= split.q_runs, kind = RopeParams::kK;
  if (kind == RopeParams::kK && run >= split.kv_runs) run -= split.kv_runs, kind = RopeParams::kV;
  const RopeParams::Heads& heads = p.heads[kind];
  const int first = run * kRun, count = min(kRun, heads.count - first);

  // The lane's channels are two chunks of eight: half the rotary width apart, or adjacent beyond it.
  const int pairs = p.rotary_dim / 2;
  const bool live = token < p.tokens && lane * kChannels < p.head_dim, turns = lane * 8 < pairs;
  const int low = turns ? lane * 8 : lane * kChannels, high = low + (turns ? pairs : 8);
  const T* in = static_cast<const T*>(heads.in) + token * heads.in_token + first * heads.in_head;
  int scale_index[kRun];
#pragma unroll
  for (int h = 0; h < kRun; ++h) {
    if (live && h < count && blockIdx.x < split.early_blocks) {
      prefetch_l2(in + h * heads.in_head + lane * kChannels);
    }
    scale_index[h] =
        heads.scale && heads.heads_per_scale < heads.count ? (first + h) / heads.heads_per_scale : 0;
  }
  take_turn();

  const bool rotates = live && turns && kind != RopeParams::kV;
  uint4 chunks[kRun][2] = {};
  float scales[kRun];
#pragma unroll
  for (int h = 0; h < kRun; ++h) {
    if (live && h < count) {
      chunks[h][0] = *reinterpret_cast<const uint4*>(in + h * heads.in_head + low);
      chunks[h][1] = *reinterpret_cast<const uint4*>(in + h * heads.in_head + high);
    }
    scales[h] = heads.scale && h < count ? heads.scale[scale_index[h]] : 1.f;
  }
  const int64_t position = rotates ? load_index(p.positions, token) : 0;
  const bool has_slot = kind != RopeParams::kQ && token < p.slot_count;
  const int64_t slot = has_slot && p.slots.data ? load_index(p.slots, token) : token;

  float gains[kChannels] = {}, angles[kChannels];
  if (heads.gain.data && live) load_quads<T>(heads.gain, 0, {low, low + 4, high, high + 4}, gains);
  if (rotates && uint64_t(position) < p.max_positions) {
    const int a = kInterleaved ? low / 2 : low, b = kInterleaved ? high / 2 : low + 4;
    load_quads<T>(p.table, position, {a, b, pairs + a, pairs + b}, angles);
  } else {
#pragma unroll
    for (float& angle : angles) angle = NAN;
  }

  bool writes = live;
  int64_t out = first * heads.out_head;
  if (kind == RopeParams::kQ) {
    out += token * heads.out_token;
  } else {
    writes &= has_slot && uint64_t(slot) < p.cache_slots && slot != p.padding_slot;
    const unsigned page = unsigned(slot) / p.page_size, offset = unsigned(slot) - page * p.page_size;
    out += page * heads.out_page + offset * heads.out_token;
  }

#pragma unroll
  for (int h = 0; h < kRun; ++h, out += heads.out_head) {
    if (h == count) break;
    float x[kChannels], factor = 1.f;
    unpack<T>(chunks[h][0], x);
    unpack<T>(chunks[h][1], x + 8);
    if (heads.gain.data && p.norm_first) factor = norm(x, gains, p, lanes);
    if (rotates) rotate<kInterleaved>(x, angles);
    if (heads.gain.data && !p.norm_first) factor = norm(x, gains, p, lanes);

    if (kind == RopeParams::kQ && p.q_scales) {
      float largest[2] = {};
#pragma unroll
      for (int i = 0; i < kChannels; ++i) largest[i % 2] = fmaxf(largest[i % 2], fabsf(x[i]));
      scales[h] = fp8_scale(max_across(fmaxf(largest[0], largest[1]), lanes) * factor);
      if (live && lane == 0) p.q_scales[token * p.q_scales_token + (first + h) * p.q_scales_head] = scales[h];
    }
    if (!writes) continue;
    if (heads.fp8) {
      factor *= reciprocal(scales[h]);
      store_as<fp8, 8>(static_cast<fp8*>(heads.out) + out + low, x, factor);
      store_as<fp8, 8>(static_cast<fp8*>(heads.out) + out + high, x + 8, factor);
    } else {
      store_as<T, 8>(static_cast<T*>(heads.out) + out + low, x, factor);
      store_as<T, 8>(static_cast<T*>(heads.out) + out + high, x + 8, factor);
    }
  }
}

template <int kRun>
void launch_runs(const RopeParams& p, int lanes, const Gpu& gpu) {
  const Split split{
      .lanes_log2 = __builtin_ctz(lanes),
      .q_runs = ceil_div(p.heads[RopeParams::kQ].count, kRun),
      .kv_runs = ceil_div(p.heads[RopeParams::kK].count, kRun),
      .early_blocks = knob("EARLY", 4) * gpu.sms,
  };
  const int warps = ceil_div(p.tokens, 32 / lanes) * (split.q_runs + 2 * split.kv_runs);
  const Grid grid{ceil_div(warps, kThreads / 32), kThreads};
  with_half_type(p.type, [&]<class T>(T) {
    p.interleaved ? launch<rope_norm_store_kernel<T, true, kRun>>(grid, gpu, p, split)
                  : launch<rope_norm_store_kernel<T, false, kRun>>(grid, gpu, p, split);
  });
}

}  // namespace

void rope_norm_store(const RopeParams& p, const Gpu& gpu) {
  const int lanes = ceil_pow2(p.head_dim / kChannels);
  const int64_t threads =
      int64_t(p.tokens) * lanes * (p.heads[RopeParams::kQ].count + 2 * p.heads[RopeParams::kK].count);
  const int run = knob("RUN", threads <= 512 * gpu.sms ? 1 : 4);
  run == 1   ? launch_runs<1>(p, lanes, gpu)
  : run == 2 ? launch_runs<2>(p, lanes, gpu)
             : launch_runs<4>(p, lanes, gpu);
}

}  // namespace hycore

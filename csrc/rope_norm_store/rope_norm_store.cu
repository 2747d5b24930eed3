// QK-norm, RoPE, quantisation and the cache write, in one pass through registers.
//
// A lane holds 16 channels of a head, chosen so that both halves of every rotary pair are among them; a head
// of 128 takes 8 lanes. A block takes the same run of heads from as many tokens as fill it, so it is all Q,
// all K or all V and never diverges. Each lane folds its angles and gains into a 2 x 2 matrix for each pair,
// once for the run, and keeps the next few heads in flight to shared memory that no other lane touches (16 KB
// a block). Nothing waits for another warp. With few tokens the runs are single heads, since latency is what
// counts.
#include "rope_norm_store/rope_norm_store.h"

#include <algorithm>

#include "common/launch.cuh"
#include "common/numerics.cuh"

namespace hycore {
namespace {

constexpr int kThreads = 128, kBlocksPerSm = 5;
constexpr int kChannels = kRopeChannelsPerLane, kPairs = kChannels / 2;
constexpr int kInFlight = 4, kPrefetched = 2, kLongestRun = 8;  // heads

struct Split {
  int run, q_runs, kv_runs;
  int lead;          // tokens between those in work and those that are prefetched for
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

// The gains, and then the rotation, of a lane's eight pairs.
template <bool kInterleaved>
class Rotation {
 public:
  // `angles` holds the cosines, then the sines.
  __device__ void set(const float (&gains)[kChannels], const float (&angles)[kChannels]) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float a = gains[first(i)], b = gains[second(i)], cos = angles[i], sin = angles[kPairs + i];
      matrices_[i] = {a * cos, b * sin, a * sin, b * cos};
    }
  }

  __device__ void apply(float (&x)[kChannels]) const {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float a = x[first(i)], b = x[second(i)];
      x[first(i)] = a * matrices_[i].x - b * matrices_[i].y;
      x[second(i)] = a * matrices_[i].z + b * matrices_[i].w;
    }
  }

 private:
  static __device__ int first(int pair) { return kInterleaved ? 2 * pair : pair; }
  static __device__ int second(int pair) { return kInterleaved ? 2 * pair + 1 : kPairs + pair; }

  float4 matrices_[kPairs];
};

template <int kLanes>
__device__ float inverse_rms(const float (&x)[kChannels], float per_channel, float eps) {
  float squares[2] = {};
#pragma unroll
  for (int i = 0; i < kChannels; ++i) squares[i % 2] += x[i] * x[i];
  return rsqrtf(sum_across<kLanes>(squares[0] + squares[1]) * per_channel + eps);
}

template <class T, bool kInterleaved, int kLanes>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    rope_norm_store_kernel(const __grid_constant__ RopeParams p, const Split split) {
  __shared__ uint4 inbox[kInFlight][2][kThreads];
  const int token = (blockIdx.z * gridDim.x + blockIdx.x) * (kThreads / kLanes) + threadIdx.x / kLanes,
            lane = threadIdx.x % kLanes;
  if (uniform(token) >= p.tokens) return;
  int run = blockIdx.y, kind = RopeParams::kQ;
  if (run >= split.q_runs) run -= split.q_runs, kind = RopeParams::kK;
  if (kind == RopeParams::kK && run >= split.kv_runs) run -= split.kv_runs, kind = RopeParams::kV;
  const RopeParams::Heads& heads = p.heads[kind];
  const int first = run * split.run, count = min(split.run, heads.count - first);

  // The lane's channels are two chunks of eight: half the rotary width apart, or adjacent beyond it.
  const int pairs = p.rotary_dim / 2;
  const bool live = token < p.tokens && lane * kChannels < p.head_dim, turns = lane * kPairs < pairs;
  const int low = turns ? lane * 8 : lane * kChannels, apart = turns ? pairs : 8, high = low + apart;
  const int64_t in_head = live ? heads.in_head : 0;
  const T* in = static_cast<const T*>(heads.in) + (live ? token * heads.in_token + first * in_head + low : 0);
  if ((blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x < split.early_blocks) {
#pragma unroll
    for (int h = 0; h < kPrefetched; ++h) {
      if (h < count) prefetch_l2(in + h * in_head + (live && turns ? low : 0));
    }
  }
  await_unless(p.reads_early);
  if (!p.reads_early || p.releases_early) release_successor();

  const bool rotates = live && turns && kind != RopeParams::kV,
             has_slot = kind != RopeParams::kQ && token < p.slot_count;
  // V needs no angles, so its blocks fetch them into L2 for tokens whose blocks have yet to start.
  const bool looks_ahead = kind == RopeParams::kV && run == 0 && turns && token < p.tokens - split.lead;
  const int64_t position =
      rotates || looks_ahead ? load_index(p.positions, looks_ahead ? token + split.lead : token) : 0;
  const int64_t slot = has_slot && p.slots.data ? load_index(p.slots, token) : token;
  auto fetch = [&](int h) {
    if (h < count) {
      const uint32_t to = shared_address(&inbox[h % kInFlight][0][threadIdx.x]);
      copy_async(to, in, live);
      copy_async(to + sizeof(inbox[0][0]), in + apart, live);
      in += in_head;
    }
    commit_copies();
  };
#pragma unroll
  for (int h = 0; h < kInFlight && !p.reads_early; ++h) fetch(h);

  const bool scale_varies = heads.scale && heads.heads_per_scale < heads.count;
  const float given_scale = heads.scale ? *heads.scale : 1.f;
  const bool norms_first = heads.gain.data && p.norm_first, norms_last = heads.gain.data && !p.norm_first;
  float gains[kChannels], angles[kChannels];
  auto load_gains = [&](int at) {
    hoist(at);  // or else the loop below keeps the addresses in registers that it cannot spare
    load_quads<T>(heads.gain, 0, {at, at + 4, at + apart, at + apart + 4}, gains);
  };
  Rotation<kInterleaved> rotation;
  if (kind != RopeParams::kV) {
#pragma unroll
    for (int i = 0; i < kChannels; ++i) gains[i] = 1.f, angles[i] = rotates ? NAN : i < kPairs;
    if (norms_first && live) load_gains(low);
    if (rotates && uint64_t(position) < p.max_positions) {
      const int a = kInterleaved ? low / 2 : low, b = kInterleaved ? high / 2 : low + 4;
      load_quads<T>(p.table, position, {a, b, pairs + a, pairs + b}, angles);
    }
  } else if (looks_ahead && uint64_t(position) < p.max_positions) {
    const int size = size_of(p.table.type);
    prefetch_l2(static_cast<const char*>(p.table.data) +
                (position * p.table.stride + lane * kChannels) * size);
  }

  bool writes = live;
  int64_t offset = first * heads.out_head + low;
  if (kind == RopeParams::kQ) {
    offset += token * heads.out_token;
  } else {
    writes &= has_slot && uint64_t(slot) < p.cache_slots && slot != p.padding_slot;
    const unsigned page = unsigned(slot) / p.page_size;
    offset += page * heads.out_page + (unsigned(slot) - page * p.page_size) * heads.out_token;
  }
  const bool to_fp8 = heads.fp8, finds_scale = kind == RopeParams::kQ && p.q_scales;
  const int out_bytes = to_fp8 ? 1 : sizeof(T);
  const int64_t out_head = heads.out_head * out_bytes;
  char* out = static_cast<char*>(heads.out) + offset * out_bytes;
  float* out_scale = p.q_scales + token * p.q_scales_token + first * p.q_scales_head;
  if (kind != RopeParams::kV) rotation.set(gains, angles);
  if (p.reads_early) {
    take_turn();
#pragma unroll 1
    for (int h = 0; h < kInFlight; ++h) fetch(h);
  }

#pragma unroll 1
  for (int h = 0; h < count; ++h, out += out_head, out_scale += p.q_scales_head) {
    float x[kChannels];
    await_copies<kInFlight - 1>();
    unpack<T>(inbox[h % kInFlight][0][threadIdx.x], x);
    unpack<T>(inbox[h % kInFlight][1][threadIdx.x], x + 8);

    float factor = 1.f;  // commutes with all the rest, and so is applied last
    if (kind != RopeParams::kV) {
      const float before = inverse_rms<kLanes>(x, p.per_channel, p.eps);
      if (norms_first) factor = before;
      rotation.apply(x);
    }
    fetch(h + kInFlight);
    if (norms_last) {
      factor = inverse_rms<kLanes>(x, p.per_channel, p.eps);
      if (live) {
        load_gains(low);
#pragma unroll
        for (int i = 0; i < kChannels; ++i) x[i] *= gains[i];
      }
    }

    if (to_fp8) {
      float scale = given_scale;
      if (finds_scale) {
        scale = fp8_scale(max_across<kLanes>(largest_magnitude(x)) * factor);
        if (live && lane == 0) *out_scale = scale;
      } else if (scale_varies) {
        scale = heads.scale[(first + h) / heads.heads_per_scale];
      }
      factor *= reciprocal(scale);
      if (writes) store_as<fp8, 8>(out, x, factor), store_as<fp8, 8>(out + apart, x + 8, factor);
    } else if (writes) {
      store_as<T, 8>(out, x, factor), store_as<T, 8>(out + apart * sizeof(T), x + 8, factor);
    }
  }
}

template <int kLanes>
void launch_with_lanes(const RopeParams& p, const Gpu& gpu) {
  // Runs grow once there are enough blocks to fill the GPU.
  const int q_heads = p.heads[RopeParams::kQ].count, kv_heads = p.heads[RopeParams::kK].count;
  const int token_groups = ceil_div(p.tokens, kThreads / kLanes);
  const int resident = kBlocksPerSm * gpu.sms;
  const int run =
      std::min(ceil_pow2(ceil_div(token_groups * (q_heads + 2 * kv_heads), resident)), kLongestRun);
  const int q_runs = ceil_div(q_heads, run), kv_runs = ceil_div(kv_heads, run), runs = q_runs + 2 * kv_runs;
  // Blocks start slab by slab, and within a slab run by run. Many slabs have a token's runs read together.
  // One has the long runs start first, which matters more while unequal runs make only a few waves.
  const int few_waves = q_heads % run || kv_heads % run ? 3 : 1;
  const int slabs =
      token_groups * runs <= few_waves * resident ? 1 : std::min(ceil_div(token_groups, 8), kMaxGridHeight);
  const int lead = slabs == 1 ? p.tokens : ceil_div(resident, runs) * (kThreads / kLanes);
  const Split split{run, q_runs, kv_runs, lead, resident};
  const Grid grid{dim3(ceil_div(token_groups, slabs), runs, slabs), kThreads};
  with_half_type(p.type, [&]<class T>(T) {
    p.interleaved ? launch<rope_norm_store_kernel<T, true, kLanes>>(grid, gpu, p, split)
                  : launch<rope_norm_store_kernel<T, false, kLanes>>(grid, gpu, p, split);
  });
}

}  // namespace

void rope_norm_store(const RopeParams& p, const Gpu& gpu) {
  const int lanes = p.head_dim / kChannels;
  const auto launcher = lanes <= 4   ? launch_with_lanes<4>
                        : lanes <= 8 ? launch_with_lanes<8>
                                     : launch_with_lanes<16>;
  launcher(p, gpu);
}

}  // namespace hycore

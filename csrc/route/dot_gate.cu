// A small gate product as plain dot products, with the norm in front. Each block prepares as many tokens as
// it can hold, and takes two experts.
#include <algorithm>

#include "common/launch.cuh"
#include "route/route.h"
#include "rows/row.cuh"

namespace hycore {
namespace {

constexpr int kThreads = Team::kMaxThreads, kWarps = Team::kMaxWarps;
constexpr int kMaxChunks = 2, kMaxTokens = 4, kExperts = 2;
constexpr int kPieceBytes = 8192;

template <class X>
__device__ void load_eight(const Matrix& weight, int row, int column, float (&to)[8]) {
  const uint4* from = reinterpret_cast<const uint4*>(static_cast<const char*>(weight.data) +
                                                     (row * weight.stride + column) * size_of(weight.type));
  const uint4 words[2] = {from[0], weight.type == Type::kFP32 ? from[1] : uint4{}};
  memcpy(to, words, sizeof(to));
  if (weight.type == Type::kBF16) unpack<bf16>(words[0], to);
  if (weight.type == Type::kFP16) unpack<X>(words[0], to);
}

template <class X, int kChunks>
__global__ void __launch_bounds__(kThreads, 3 - kChunks)
    dot_gate_kernel(const __grid_constant__ RowParams p, const Matrix weight,
                    const __grid_constant__ Selection s, float* const logits, const Upcoming upcoming,
                    const int team_size) {
  __shared__ float warp_sums[kWarps][kExperts];
  const Team team(team_size);
  const int first = blockIdx.x * kExperts, lane = lane_index(), odd = lane % 2;
  const int token = blockIdx.y * (kThreads / team_size) + team.index;
  if (s.bias && threadIdx.x == 0) prefetch_l2(s.bias + first);
  await_unless(p.settled);
  Row<X, kChunks> row(p, team, token, token < p.rows, blockIdx.x == 0);
  float weights[kChunks][kExperts][8] = {};
#pragma unroll
  for (int i = 0; i < kChunks * kExperts; ++i) {
    const int column = row.column(i / kExperts), expert = min(first + i % kExperts, s.experts - 1);
    if (column < p.columns) load_eight<X>(weight, expert, column, weights[i / kExperts][i % kExperts]);
  }
  float* logit = logits + token * logits_pitch(s) + first + odd;
  hoist(logit);
#pragma unroll 1
  for (int at = (warp_index() * gridDim.x + blockIdx.x) * kPieceBytes; at < upcoming.bytes;
       at += kWarps * gridDim.x * kPieceBytes) {
    if (elected()) prefetch_l2(upcoming.data + at, min(upcoming.bytes - at, kPieceBytes));
  }
  take_turn();

  row.read();
  float sums[kExperts] = {};
  row.for_each_value([&](const float (&x)[8], int i) {
#pragma unroll
    for (int j = 0; j < 8; ++j) sums[0] += x[j] * weights[i][0][j], sums[1] += x[j] * weights[i][1][j];
  });
  // Even lanes go on with the first expert, and odd lanes with the second.
  auto across_pairs = [](float x) {
#pragma unroll
    for (int step = 2; step < 32; step *= 2) x += __shfl_xor_sync(kAllLanes, x, step);
    return x;
  };
  const float sum =
      across_pairs((odd ? sums[1] : sums[0]) + __shfl_xor_sync(kAllLanes, odd ? sums[0] : sums[1], 1));
  if (lane < kExperts) warp_sums[threadIdx.x / 32][odd] = sum;
  __syncthreads();
  if (team.member >= 32) return;
  const float total =
      across_pairs(lane / 2 * 32 < team_size ? warp_sums[threadIdx.x / 32 + lane / 2][odd] : 0.f);
  if (lane < kExperts && token < p.rows && first + odd < s.experts) *logit = total;
}

int team_for(const Gate& gate, const Selection& s) {
  return std::max({kThreads / ceil_pow2(s.tokens), ceil_pow2(ceil_div(gate.hidden, 8 * kMaxChunks)), 32});
}

dim3 blocks_for(const Gate& gate, const Selection& s) {
  return dim3(ceil_div(s.experts, kExperts), ceil_div(s.tokens, kThreads / team_for(gate, s)));
}

}  // namespace

bool dot_gate_takes(const Gate& gate, const Selection& s) {
  return s.tokens <= kMaxTokens && s.tokens * team_for(gate, s) <= kThreads;
}

bool dot_gate_is_one_wave(const Gate& gate, const Selection& s, const Gpu& gpu) {
  if (team_for(gate, s) > kThreads) return false;
  const dim3 blocks = blocks_for(gate, s);
  return int64_t{blocks.x} * blocks.y <= gpu.sms;
}

void dot_gate(const RowParams& rows, const Gate& gate, const Selection& s, float* logits, Upcoming upcoming,
              const Gpu& gpu) {
  const int team = team_for(gate, s);
  with_half_type(rows.in.type, [&]<class X>(X) {
    with_first_fit<1, kMaxChunks>(ceil_div(gate.hidden, 8 * team), [&](auto chunks) {
      launch<dot_gate_kernel<X, chunks()>>({blocks_for(gate, s), kThreads}, gpu, rows, gate.weight, s, logits,
                                           upcoming, team);
    });
  });
}

}  // namespace hycore

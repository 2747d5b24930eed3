// One warp chooses one token's experts, entirely in registers. Lane l holds experts l, l + 32, and so on.
#pragma once

#include "common/numerics.cuh"
#include "route/route.h"

namespace hycore {

// Merits are compared as unsigned keys, which the warp can reduce in one instruction. NaN ranks as -inf, and
// key 0, below every number, marks an expert that cannot be chosen.
__device__ inline uint32_t key_of(float merit) {
  const uint32_t bits = __float_as_uint(fmaxf(merit, -INFINITY) + 0.f);  // adding zero turns -0 into +0
  return bits ^ (int32_t(bits) >> 31 | 0x80000000);
}

__device__ inline float merit_of(uint32_t key) {
  return __uint_as_float(key ^ (~(int32_t(key) >> 31) | 0x80000000));
}

struct Best {
  uint32_t key;
  int index;
};

// Finds the warp's largest key, the one of lowest index among equals, and strikes it out.
template <int kPerLane>
__device__ Best take_best(uint32_t (&keys)[kPerLane]) {
  uint32_t own = keys[0];
  int slot = 0;
#pragma unroll
  for (int j = 1; j < kPerLane; ++j) own = max(own, keys[j]);
  const uint32_t key = __reduce_max_sync(kAllLanes, own);
#pragma unroll
  for (int j = kPerLane - 1; j >= 0; --j) slot = keys[j] == own ? j : slot;  // hidden behind the reduction
  const int index = __reduce_min_sync(kAllLanes, own == key ? 32 * slot + lane_index() : INT32_MAX);
#pragma unroll
  for (int j = 0; j < kPerLane; ++j) keys[j] = index == 32 * j + lane_index() ? 0 : keys[j];
  return {key, index};
}

// Strikes out the experts of all but the best groups.
template <int kPerLane>
__device__ void keep_best_groups(const Selection& s, uint32_t (&keys)[kPerLane]) {
  const unsigned size = s.experts / s.groups;
  auto in_group = [&](int j, int group) { return 32 * j + lane_index() - group * size < size; };

  uint32_t group_key[1] = {};  // lane g ranks group g
#pragma unroll 2
  for (int group = 0; group < s.groups; ++group) {
    uint32_t top_two[2] = {};
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) {
      const uint32_t key = in_group(j, group) ? keys[j] : 0;
      top_two[1] = max(top_two[1], min(top_two[0], key));
      top_two[0] = max(top_two[0], key);
    }
    uint32_t key = take_best(top_two).key;
    if (s.bias && size > 1) key = key_of(merit_of(key) + merit_of(take_best(top_two).key));
    if (lane_index() == group) group_key[0] = key;
  }
  for (int i = 0; i < s.kept_groups; ++i) take_best(group_key);

  const uint32_t dropped = __ballot_sync(kAllLanes, group_key[0] != 0);
  const float per_expert = reciprocal(size);
#pragma unroll
  for (int j = 0; j < kPerLane; ++j) {
    const int group = (32 * j + lane_index() + 0.5f) * per_expert;
    if (dropped >> (group % 32) & 1) keys[j] = 0;
  }
}

// Writes the picks of `token`, whose logits are row `row` of `logits`. Lane j gets back the id of pick j.
template <int kPerLane>
__device__ int select_experts(const Selection& s, int token, const Matrix& logits, int row) {
  const int lane = lane_index();
  auto expert = [&](int j) { return min(32 * j + lane, s.experts - 1); };  // spare slots repeat the last
  auto is_real = [&](int j) { return 32 * j + lane < s.experts; };

  float values[kPerLane];
  if (logits.type == Type::kFP32) {
#pragma unroll
    for (int j = 0; j < kPerLane; ++j)
      values[j] = static_cast<const float*>(logits.data)[row * logits.stride + expert(j)];
  } else {
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) values[j] = load_half(logits, row * logits.stride + expert(j));
  }
  const bool padding = s.padding && s.padding[token];
  float bias[kPerLane];
#pragma unroll
  for (int j = 0; j < kPerLane; ++j) bias[j] = s.bias ? s.bias[expert(j)] : 0.f;

  // Both scores are a function of one exponential: exp(x - shift) / sum, or 1 / (1 + exp(-x)).
  float sign = -1.f, shift = 0.f, inverse_sum = 0.f;
  if (s.softmax) {
    float largest = values[0], sum = 0.f;
#pragma unroll
    for (int j = 1; j < kPerLane; ++j) largest = fmaxf(largest, values[j]);
    sign = 1.f, shift = merit_of(__reduce_max_sync(kAllLanes, key_of(largest)));
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) sum += is_real(j) ? expf(values[j] - shift) : 0.f;
    inverse_sum = reciprocal(sum_across(sum));
  }
  auto score = [&](float logit) {
    const float power = expf(sign * logit - shift);
    return s.softmax ? __fmul_rn(power, inverse_sum) : reciprocal(1.f + power);
  };

  uint32_t keys[kPerLane];
#pragma unroll
  for (int j = 0; j < kPerLane; ++j) {
    const uint32_t key = key_of(score(values[j]) + bias[j]);
    keys[j] = is_real(j) ? key : 0;
  }
  if (s.kept_groups < s.groups) keep_best_groups(s, keys);

  int id = 0;
#pragma unroll 1
  for (int pick = 0; pick < s.top_k; ++pick) {
    const int best = take_best(keys).index;
    if (lane == pick) id = best;
  }

  float weight = score(load_float(logits, row, id));
  if (s.renormalize) {
    const float total = sum_across(lane < s.top_k ? weight : 0.f, s.top_k);
    weight *=
        reciprocal(s.softmax ? fmaxf(total, 1e-12f) : total + 1e-20f);  // the guards of ERNIE and of Hy3
  }
  if (padding) id = -1;
  if (lane < s.top_k) {
    s.weights[token * s.top_k + lane] = padding ? 0.f : weight * s.scale;
    s.ids[token * s.top_k + lane] = id;
  }
  return id;
}

}  // namespace hycore

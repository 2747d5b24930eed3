#pragma once

#include <cstddef>

#include "common/gpu.h"
#include "common/types.h"
#include "dispatch/dispatch.h"

namespace hycore {

constexpr int kScaleBlock = 128;

// One projection of every expert, and for FP8 its scales. All strides are in elements.
// The scale of a weight is `scale[expert * per_expert + half * per_half + row * per_row]`, where `half` tells
// gate from up. With block scales, `row` counts blocks and each block of columns has the next scale.
struct ExpertWeights {
  const void* data;
  int64_t expert_stride, row_stride;
  Type type;
  const float* scale;
  int per_expert, per_half, per_row;
};

struct ExpertsParams {
  Matrix x, weights, out;
  DispatchParams picks;  // without its outputs
  int hidden, width;
  ExpertWeights gate_up, down;
  bool block_scaled;
  const float* input_scale;   // static, if present
  const float* hidden_scale;  // static, if present
  int hidden_scale_stride;    // between experts
};

size_t fused_experts_scratch_bytes(const ExpertsParams& params, const Gpu& gpu);

void fused_experts(const ExpertsParams& params, void* scratch, const Gpu& gpu);

}  // namespace hycore

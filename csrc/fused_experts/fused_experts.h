#pragma once

#include <cstddef>

#include "common/gpu.h"
#include "common/types.h"
#include "dispatch/dispatch.h"

namespace hycore {

constexpr int kScaleBlock = 128;

// One projection of every expert, and for FP8 its scales. All strides are in elements.
struct ExpertWeights {
  const void* data;
  int64_t expert_stride, row_stride;
  Type type;
  bool block_scaled;
  const float* scale;
  int per_expert, per_half, per_row;

  // `half` tells gate from up. Under block scales, the next 128 columns have the next scale.
  HYCORE_HOST_DEVICE const float* scale_at(int expert, int half, unsigned row) const {
    return scale + int64_t(expert) * per_expert + (half * per_half + (block_scaled ? row / kScaleBlock : row) * per_row);
  }
};

// The FP8 scale of an activation is `data[expert * per_expert + row * per_row + group * per_group]`.
struct ActivationScale {
  const float* data;
  int per_expert, per_row, per_group;
};

struct ExpertsParams {
  Matrix x, weights, out;
  DispatchParams picks;  // without its outputs
  int hidden, width;
  ExpertWeights gate_up, down;
  ActivationScale input_scale, hidden_scale;  // static, if present

  // The SwiGLU output can be stored in FP8 only if its scale is known beforehand.
  Type hidden_type() const { return hidden_scale.data ? Type::kFP8 : x.type; }
};

size_t fused_experts_scratch_bytes(const ExpertsParams& params);

void fused_experts(const ExpertsParams& params, void* scratch, const Gpu& gpu);

}  // namespace hycore

#pragma once

#include "fused_experts/fused_experts.h"

namespace hycore {

// Blocks of at most this many rows go to the kernel that is shaped for streaming weights.
constexpr int kMaxDecodeRows = 64;
constexpr int kMaxPrefillRows = 192;

// One grouped product: for each block of rows, its activations times its expert's weights.
struct Projection {
  bool gated;  // weights hold gate and up rows, and the output is their SwiGLU
  ExpertWeights weights;
  int experts, channels, depth;

  Matrix in;
  const int* order;  // if present, row r reads `in[order[r] / picks_per_token]`
  int picks_per_token;
  ActivationScale in_scale;

  Matrix out;
  ActivationScale out_scale;  // static, for FP8

  BlockList list;
  int* tickets;      // the count of tiles drawn, which starts at zero
  bool list_is_old;  // complete before the previous kernel began, so weights can load while that one runs
  // The gated product counts each block's finished channels. The next kernel, the other product, then starts
  // on finished blocks while the last ones are still in the making.
  bool hands_over;
  bool likely_dense;  // the list probably has one block for each expert
};

void project(const Projection& projection, const Gpu& gpu);

}  // namespace hycore

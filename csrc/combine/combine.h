#pragma once

#include "common/gpu.h"
#include "common/types.h"

namespace hycore {

struct CombineParams {
  Matrix rows;
  // So many of the last rows are scratch in whole 128-byte lines, read once: L2 need not write them back.
  int discarded_rows;
  int row_count, columns;
  int tokens, top_k;
  int shared_experts;  // picks that follow each token's `top_k`, and have weight 1
  const int* inverse;  // [tokens, top_k + shared_experts]
  bool picks_are_old;  // `inverse` and `weights` were complete before the previous kernel began
  Matrix weights;      // [tokens, top_k]
  Matrix out;
};

void combine(const CombineParams& params, const Gpu& gpu);

}  // namespace hycore

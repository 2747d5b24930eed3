#pragma once

#include "common/gpu.h"
#include "common/types.h"

namespace hycore {

// Turns 16-bit rows into dense FP8 rows.
struct QuantizeParams {
  Matrix in;
  int rows, columns;
  const int* live_rows;  // if present, only so many rows hold anything
  void* out;
  const float* given_scale;
  float* found_scales;  // without a given scale: one for each row, or for each 128 columns of it
  bool per_group;
  bool overlaps;  // needs nothing from the previous kernel, and so runs beside it
};

void quantize(const QuantizeParams& params, const Gpu& gpu);

}  // namespace hycore

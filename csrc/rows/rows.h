#pragma once

#include "common/gpu.h"
#include "common/types.h"

namespace hycore {

constexpr int kMaxRowColumns = 32768;

// Where FP8 rows go, and how they are scaled. With no `data`, a kernel may still make them for its own use.
struct Quantized {
  void* data;  // dense
  const float* given_scale;
  bool per_block;  // without a given scale: find one for each 128 columns, instead of one for the row
  float* scales;   // [rows, groups], if wanted

  HYCORE_HOST_DEVICE int groups(int columns) const { return per_block ? ceil_div(columns, kScaleBlock) : 1; }
};

// What becomes of each row of `in`:
//
//   [+ residual] -> total -> [RMSNorm] -> out -> [quantise] -> fp8
//   or else               -> [SwiGLU]  ->
//
// Each stage is rounded to the type of `in`, whether or not it is stored.
struct RowParams {
  Matrix in;
  int rows, columns;  // of the result
  bool gated;         // `in` has twice the columns: gate, then up
  Matrix residual;
  const void* gain;
  float eps;
  void *total, *out;  // dense
  Quantized fp8;
  bool settled;  // all that the kernel reads, but for `in` and `residual`

  bool changes_values() const { return gated || gain; }
  bool needs_whole_rows() const { return gain || (fp8.data && !fp8.given_scale && !fp8.per_block); }
};

struct RowLaunch {
  const int* live_rows;  // if present, only so many rows hold anything
  bool overlaps;         // needs nothing from the previous kernel, and so runs beside it
  bool releases_early;   // the next kernel is this call's, and reads only what is settled before its wait
};

void prepare_rows(const RowParams& params, const RowLaunch& how, const Gpu& gpu);

}  // namespace hycore

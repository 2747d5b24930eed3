#pragma once

#include <cstddef>

#include "common/arena.h"
#include "rows/rows.h"

namespace hycore {

// `out = rows @ weight.T`.
struct LinearParams {
  RowParams rows;  // without `out` and the FP8 outputs
  Matrix weight, out;
  int channels;
  const float* weight_scale;
  int scale_per_channel;
  bool block_scaled;    // the scales are [depth / 128, channels]
  bool releases_early;  // see `History::release_early`

  bool prepares_tokens() const { return rows.changes_values() || weight.type == Type::kFP8; }

  // Points `rows` at room for `height` prepared tokens and their scales.
  Matrix take_tokens(Arena& arena, int height) {
    const Matrix tokens = arena.take_matrix(height, rows.columns, weight.type);
    (tokens.type == Type::kFP8 ? rows.fp8.data : rows.out) = tokens.data;
    rows.fp8.per_block = block_scaled && !rows.fp8.given_scale;
    rows.fp8.scales = arena.take<float>(int64_t{height} * rows.fp8.groups(rows.columns));
    return tokens;
  }

  size_t token_bytes(int height) const {
    Arena arena(nullptr);
    LinearParams(*this).take_tokens(arena, height);
    return arena.bytes();
  }
};

// Whether the kernel takes this shape. For more tokens, cuBLAS is the faster.
bool linear_takes(const LinearParams& params);

// None, if the product is a single launch.
size_t linear_scratch_bytes(const LinearParams& params, const Gpu& gpu);

void linear(const LinearParams& params, void* scratch, const Gpu& gpu);

}  // namespace hycore

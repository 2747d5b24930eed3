#pragma once

#include "common/gpu.h"
#include "common/types.h"

namespace hycore {

constexpr int kMaxPicks = 1 << 30;

// A run of one expert's rows: the unit of work of a grouped product.
struct alignas(16) RowBlock {
  int expert, first_row, rows;
  int channels_done;  // starts at zero, for the product to count in
};

// Asks a dispatch to also cut each expert's rows into the fewest blocks, about equal in size.
struct BlockList {
  RowBlock* blocks;
  int capacity;  // entries past the last block get zero rows
  int max_rows;
  int* counters;  // two, zeroed along the way, for the two products that will share out the blocks
};

struct DispatchParams {
  Indices ids;  // [tokens, top_k]
  int tokens, top_k;
  int experts;         // shared ones included
  int shared_experts;  // each token also picks the last so many experts, after its own `top_k`
  Indices expert_map;
  int mapped_ids;
  int *order, *offsets, *inverse;
  BlockList list;

  HYCORE_HOST_DEVICE int picks_per_token() const { return top_k + shared_experts; }
};

void dispatch(const DispatchParams& params, const Gpu& gpu);

}  // namespace hycore

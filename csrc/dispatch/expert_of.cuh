#pragma once

#include "common/numerics.cuh"
#include "dispatch/dispatch.h"

namespace hycore {

// The local expert that an id names, or `p.experts` if it names none.
__device__ inline int expert_of(const DispatchParams& p, int64_t id) {
  if (p.expert_map.data) id = uint64_t(id) < p.mapped_ids ? load_index(p.expert_map, id) : -1;
  return uint64_t(id) < p.experts - p.shared_experts ? id : p.experts;
}

}  // namespace hycore

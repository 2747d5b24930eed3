// TMA descriptors.
#pragma once

#include <cuda.h>

#include <initializer_list>

#include "common/types.h"

namespace hycore {

constexpr int kSwizzleBytes = 128;  // the width of every tile in shared memory

struct Axis {
  int64_t length, stride;  // in elements
  int box;
};

// A map whose boxes are one swizzled tile: `kSwizzleBytes` of each of the rows that the `outer` axes span,
// the first of them fastest. Whatever lies outside the tensor reads as zero.
CUtensorMap tile_map(const void* data, Type type, int64_t columns, std::initializer_list<Axis> outer);

}  // namespace hycore

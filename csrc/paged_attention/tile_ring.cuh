// What the producers and the consumers of the prompt kernel share. For each tile the ring carries its
// queries, and then the keys and the values of each step.
#pragma once

#include "common/wgmma.cuh"

namespace hycore::attention {

constexpr int kTileRows = 128, kTileKeys = 128;
constexpr int kTileGroups = kTileRows / kMmaRows;  // of consumers
constexpr int kPanelChannels = kSwizzleBytes / 2, kPanelBytes = kTileKeys * kSwizzleBytes;
constexpr int kSlots = 6;

// All that consumers know of a tile. It is published with the queries.
struct TileFacts {
  struct Row {
    float scale;  // turns a product with a key into a score in base 2
    int keys_seen;
    int output;  // counts heads of the result; -1 where no query fills the row
  } rows[kTileRows];
  int steps;  // none: the work is done
  float v_scale;
};

template <int kDim>
struct TileMemory {
  // A slot has 128 rows, in swizzled panels of 128 bytes of each.
  alignas(kTileAlignment) char slots[kSlots][kDim / kPanelChannels][kPanelBytes];
  char results[kPanelBytes];
  TileFacts facts[2];
  uint64_t full[kSlots], empty[kSlots];
};

template <int kDim>
struct TileRing {
  __device__ explicit TileRing(TileMemory<kDim>& memory)
      : memory(memory),
        first(uniform(shared_address(memory.slots))),
        full(memory.full),
        empty(full[kSlots]) {}

  __device__ uint32_t address(int slot) const { return first + slot * sizeof(memory.slots[0]); }

  __device__ RingCursor next_slot() {
    const RingCursor taken = at;
    at.advance(kSlots);
    return taken;
  }

  // A tile takes at least half the ring. So once a producer has the slot for a tile's queries, the consumers
  // are done with the facts of the tile before the last.
  __device__ TileFacts& next_facts() { return memory.facts[tiles++ % 2]; }

  TileMemory<kDim>& memory;
  uint32_t first;
  Barrier full, empty;
  RingCursor at;
  unsigned tiles = 0;
};

}  // namespace hycore::attention

#pragma once

#include <cstddef>

#include "common/gpu.h"
#include "common/types.h"
#include "dispatch/dispatch.h"
#include "rows/rows.h"

namespace hycore {

constexpr int kMaxGroups = 32;

// How a token's logits become its picks, and where those go.
struct Selection {
  int tokens, experts, top_k;
  int groups, kept_groups;
  bool softmax, renormalize;
  float scale;
  const float* bias;
  const bool* padding;
  float* weights;  // [tokens, top_k]
  int* ids;        // [tokens, top_k]
};

struct Gate {
  Matrix x, weight;
  int hidden;
};

// Selects from logits. With `plan`, whose ids must be those of `selection`, it also dispatches.
void grouped_topk(const Matrix& logits, const Selection& selection, const DispatchParams* plan,
                  const Gpu& gpu);

// The logits pass through memory when no one block sees all the experts.
size_t route_scratch_bytes(const Gate& gate, const Selection& selection, const Gpu& gpu);

HYCORE_HOST_DEVICE inline int64_t logits_pitch(const Selection& selection) {
  return round_up(selection.experts, 4);
}

// The gate product, and then as `grouped_topk`. `logits` is [tokens, logits_pitch] scratch, if that is
// needed.
void route(const Gate& gate, float* logits, const Selection& selection, const DispatchParams* plan,
           const Gpu& gpu);

// Weights that will be needed whatever is chosen, and can move into L2 while the memory is idle.
struct Upcoming {
  const char* data;
  int bytes;  // a multiple of 16
};

// For a few tokens: the logits [tokens, logits_pitch] of `rows`, which are prepared in the same launch.
bool dot_gate_takes(const Gate& gate, const Selection& selection);  // with all the tokens in each block
bool dot_gate_is_one_wave(const Gate& gate, const Selection& selection, const Gpu& gpu);
void dot_gate(const RowParams& rows, const Gate& gate, const Selection& selection, float* logits,
              Upcoming upcoming, const Gpu& gpu);

}  // namespace hycore

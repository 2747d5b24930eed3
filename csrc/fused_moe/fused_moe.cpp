// The norm, the router and the experts as one sequence of launches, in which each does what it can for the
// next:
//
//   a few tokens   norm and gate -> select, gate and up -> select, down
//   more           norm and quantise -> gate -> select and sort -> the rest of the chain
#include "fused_moe/fused_moe.h"

#include <algorithm>

#include "fused_experts/chain.h"
#include "fused_experts/few_tokens.h"

namespace hycore {
namespace {

constexpr int64_t kWarmBytes = 8 << 20;  // about what arrives while the router runs

// The start of the shared experts' gate and up, if they are dense.
Upcoming shared_weights(const ExpertsParams& e) {
  const ExpertWeights& w = e.gate_up;
  const int64_t bytes = w.expert_stride * size_of(w.type), shared = e.picks.shared_experts;
  if (w.row_stride != e.hidden || w.expert_stride != 2ll * e.width * e.hidden) return {};
  return {static_cast<const char*>(w.data) + (e.picks.experts - shared) * bytes,
          int(std::min(shared * bytes, kWarmBytes))};
}

// Unless it `launches`, this only takes its scratch.
void run(MoeParams p, Arena& arena, const Gpu& gpu, bool launches) {
  Selection& s = p.selection;
  ExpertsParams& e = p.experts;
  if (p.rows.gain) {
    e.x = p.gate.x = arena.take_matrix(s.tokens, e.hidden, e.x.type);
    p.rows.out = e.x.data;
  }
  const bool dots = dot_gate_takes(p.gate, s), few = few_tokens::fits(e, gpu);
  float* logits = arena.take<float>(s.tokens * logits_pitch(s));
  s.weights = arena.take<float>(s.tokens * s.top_k), s.ids = arena.take<int>(s.tokens * s.top_k);
  e.weights = {s.weights, s.top_k, Type::kFP32}, e.picks.ids = {.data = s.ids, .stride = 1};

  auto choose = [&](const DispatchParams* plan) {
    if (dots) {
      dot_gate(p.rows, p.gate, s, logits, shared_weights(e), gpu);
      return grouped_topk({logits, logits_pitch(s), Type::kFP32}, s, plan, gpu);
    }
    if (p.rows.gain) prepare_rows(p.rows, {.releases_early = true}, gpu);
    route(p.gate, logits, s, plan, gpu);
  };

  if (few) {
    char* scratch = arena.take<char>(few_tokens::scratch_bytes(e));
    if (!launches) return;
    if (dots && s.experts <= few_tokens::kMaxRanked) {
      dot_gate(p.rows, p.gate, s, logits, shared_weights(e), gpu);
      return few_tokens::run(e, {s, logits}, scratch, gpu);
    }
    choose(nullptr);
    return few_tokens::run(e, {}, scratch, gpu);
  }
  Chain chain(e, arena);
  if (!launches) return;
  if (p.rows.gain && !dots) p.rows.fp8 = chain.hand_off_quantizing();
  choose(chain.hand_off_sort());
  chain.run(gpu);
}

}  // namespace

size_t fused_moe_scratch_bytes(const MoeParams& params, const Gpu& gpu) {
  Arena arena(nullptr);
  run(params, arena, gpu, false);
  return arena.bytes();
}

void fused_moe(const MoeParams& params, void* scratch, const Gpu& gpu) {
  Arena arena(scratch);
  run(params, arena, gpu, true);
}

}  // namespace hycore

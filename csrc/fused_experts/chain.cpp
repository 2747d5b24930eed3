#include "fused_experts/chain.h"

#include <algorithm>
#include <cmath>

#include "combine/combine.h"
#include "fused_experts/projection.h"

namespace hycore {
namespace {

constexpr int kMaxChunkTokens = 16384;
constexpr int kStillInL2 = 32 << 20;  // bytes, of those that a kernel wrote last

double mean_rows(const DispatchParams& picks, int tokens) {
  return double(tokens) * picks.top_k /
         (picks.expert_map.data ? picks.mapped_ids : picks.experts - picks.shared_experts);
}

// The most rows in a block: enough for nearly every expert to read its weights once, and otherwise as few as
// can be, since each takes room from the weights in the ring. Shared experts have a row for every token, and
// get at most a quarter as many blocks as the others.
int choose_max_rows(const DispatchParams& picks, int tokens) {
  const double mean = mean_rows(picks, tokens);
  const double shared =
      4.0 * tokens * picks.shared_experts / std::max(picks.experts - picks.shared_experts, 1);
  const double most = std::min<double>(tokens, std::max(mean + 4 * std::sqrt(mean) + 4, shared));
  for (int rows : {8, 16, 32, kMaxDecodeRows, 128}) {
    if (most <= rows) return rows;
  }
  return kMaxPrefillRows;
}

Matrix from(Matrix matrix, int64_t row) {
  matrix.data = static_cast<char*>(matrix.data) + row * matrix.stride * size_of(matrix.type);
  return matrix;
}

void quantize(const Projection& projection, int rows, Quantized to, const RowLaunch& how, const Gpu& gpu) {
  prepare_rows({.in = projection.in, .rows = rows, .columns = projection.depth, .fp8 = to}, how, gpu);
}

void read_quantized(Projection& projection, const Quantized& q) {
  projection.in = {q.data, projection.depth, Type::kFP8};
  projection.in_scale = q.given_scale ? ActivationScale{q.given_scale}
                                      : ActivationScale{q.scales, 0, q.groups(projection.depth), 1};
}

}  // namespace

Chain::Chain(const ExpertsParams& p, Arena& arena) : p_(p), quantizes_x_(p.gate_up.type == Type::kFP8) {
  const int tokens = p.picks.tokens;
  chunk_ = ceil_div(tokens, ceil_div(tokens, kMaxChunkTokens));
  const int64_t rows = int64_t(chunk_) * p.picks.picks_per_token();

  picks_ = p.picks;
  BlockList& list = picks_.list;
  list.max_rows = choose_max_rows(p.picks, chunk_);
  list.capacity = std::min(rows, p.picks.experts + rows / list.max_rows) + 1;
  list.counters = arena.take<int>(2);
  list.blocks = arena.take<RowBlock>(list.capacity);
  picks_.offsets = arena.take<int>(p.picks.experts + 1);
  picks_.order = arena.take<int>(rows);
  picks_.inverse = arena.take<int>(rows);

  hidden_ = arena.take_matrix(rows, p.width, p.hidden_scale.data ? Type::kFP8 : p.x.type);
  outputs_ = arena.take_matrix(rows, p.hidden, p.x.type);
  if (quantizes_x_) {
    x_fp8_ = take_quantized(arena, chunk_, p.hidden, p.input_scale.data);
    if (!p.hidden_scale.data) hidden_fp8_ = take_quantized(arena, rows, p.width, nullptr);
  }
}

Quantized Chain::take_quantized(Arena& arena, int64_t rows, int columns, const float* given_scale) const {
  Quantized q{arena.take<char>(rows * columns), given_scale, p_.down.block_scaled && !given_scale};
  if (!given_scale) q.scales = arena.take<float>(rows * q.groups(columns));
  return q;
}

const DispatchParams* Chain::hand_off_sort() {
  sorts_ = chunk_ < p_.picks.tokens;
  return sorts_ ? nullptr : &picks_;
}

Quantized Chain::hand_off_quantizing() {
  if (chunk_ < p_.picks.tokens) return {};
  quantizes_x_ = false;
  return x_fp8_;
}

void Chain::run(const Gpu& gpu) const {
  for (int first = 0; first < p_.picks.tokens; first += chunk_)
    run_chunk(first, std::min(chunk_, p_.picks.tokens - first), gpu);
}

void Chain::run_chunk(int first, int tokens, const Gpu& gpu) const {
  DispatchParams picks = picks_;
  picks.tokens = tokens;
  picks.ids.data =
      static_cast<const char*>(picks.ids.data) + int64_t(first) * picks.top_k * (picks.ids.wide ? 8 : 4);
  if (sorts_) dispatch(picks, gpu);

  const int rows = tokens * picks.picks_per_token();
  Projection up{
      .gated = true,
      .weights = p_.gate_up,
      .experts = picks.experts,
      .channels = p_.width,
      .depth = p_.hidden,
      .in = from(p_.x, first),
      .order = picks.order,
      .picks_per_token = picks.picks_per_token(),
      .out = hidden_,
      .out_scale = p_.hidden_scale,
      .list = picks.list,
      .tickets = picks.list.counters,
      // Decoding in FP8 is the one case that measures slower for it.
      .hands_over = !hidden_fp8_.data && (p_.down.type != Type::kFP8 || picks.list.max_rows > kMaxDecodeRows),
      .likely_dense = mean_rows(picks, tokens) >= 2 && picks.list.max_rows < kMaxPrefillRows,
  };
  if (quantizes_x_) quantize(up, tokens, x_fp8_, {.overlaps = true}, gpu);  // x is older than the sort
  if (x_fp8_.data) read_quantized(up, x_fp8_);
  project(up, gpu);

  Projection down{
      .weights = p_.down,
      .experts = picks.experts,
      .channels = p_.hidden,
      .depth = p_.width,
      .in = hidden_,
      .in_scale = p_.hidden_scale,
      .out = outputs_,
      .list = picks.list,
      .tickets = picks.list.counters + 1,
      .list_is_old = true,
      .hands_over = up.hands_over,
  };
  if (hidden_fp8_.data) {
    quantize(down, rows, hidden_fp8_, {.live_rows = picks.offsets + picks.experts}, gpu);
    read_quantized(down, hidden_fp8_);
  }
  project(down, gpu);

  const CombineParams sum{
      .rows = outputs_,
      .discarded_rows = std::min(rows, kStillInL2 / size_of(outputs_.type) / p_.hidden),
      .row_count = rows,
      .columns = p_.hidden,
      .tokens = tokens,
      .top_k = picks.top_k,
      .shared_experts = picks.shared_experts,
      .inverse = picks.inverse,
      .picks_are_old = true,
      .weights = from(p_.weights, first),
      .out = from(p_.out, first),
  };
  combine(sum, gpu);
}

}  // namespace hycore

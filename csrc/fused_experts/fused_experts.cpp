// The chain of launches behind `fused_experts`, and the scratch memory that links them:
//
//   sort -> [quantise x] -> gate and up -> [quantise hidden] -> down -> combine
//
// Long inputs go through it in chunks of tokens.
#include "fused_experts/fused_experts.h"

#include <algorithm>
#include <cmath>

#include "combine/combine.h"
#include "fused_experts/few_tokens.h"
#include "fused_experts/projection.h"
#include "fused_experts/quantize.h"

namespace hycore {
namespace {

constexpr int kMaxChunkTokens = 16384;
constexpr int64_t kMostlyInL2 = 64 << 20;  // bytes

double mean_rows(const DispatchParams& picks, int tokens) {
  return double(tokens) * picks.top_k /
         (picks.expert_map.data ? picks.mapped_ids : picks.experts - picks.shared_experts);
}

// The most rows in a block: enough for nearly every expert to read its weights once, and otherwise as few as
// can be, since each takes room from the weights in the ring.
int choose_max_rows(const DispatchParams& picks, int tokens) {
  const double mean = mean_rows(picks, tokens);
  const double most = std::min<double>(tokens, mean + 4 * std::sqrt(mean) + 4);
  for (int rows : {8, 16, 32, kMaxDecodeRows, 128}) {
    if (most <= rows) return rows;
  }
  return kMaxPrefillRows;
}

class Chain {
 public:
  // Lays out the scratch memory from `base`, which may be null to only measure it.
  Chain(const ExpertsParams& p, void* base) : p_(p), base_(reinterpret_cast<uintptr_t>(base)) {
    const int tokens = p.picks.tokens;
    chunk_ = ceil_div(tokens, ceil_div(tokens, kMaxChunkTokens));
    const int64_t rows = int64_t(chunk_) * p.picks.picks_per_token();

    picks_ = p.picks;
    BlockList& list = picks_.list;
    list.max_rows = choose_max_rows(p.picks, chunk_);
    list.capacity = std::min(rows, p.picks.experts + rows / list.max_rows) + 1;
    list.counters = take<int>(2);
    list.blocks = take<RowBlock>(list.capacity);
    picks_.offsets = take<int>(p.picks.experts + 1);
    picks_.order = take<int>(rows);
    picks_.inverse = take<int>(rows);

    hidden_ = take_matrix(rows, p.width, p.hidden_scale.data ? Type::kFP8 : p.x.type);
    outputs_ = take_matrix(rows, p.hidden, p.x.type);
    if (p.gate_up.type == Type::kFP8) {
      x_fp8_ = take_quantized(chunk_, p.hidden, p.input_scale.data);
      if (!p.hidden_scale.data) hidden_fp8_ = take_quantized(rows, p.width, nullptr);
    }
  }

  size_t bytes() const { return bytes_; }

  void run(const Gpu& gpu) const {
    for (int first = 0; first < p_.picks.tokens; first += chunk_) {
      run_chunk(first, std::min(chunk_, p_.picks.tokens - first), gpu);
    }
  }

 private:
  template <class T>
  T* take(size_t count) {
    const uintptr_t address = base_ + bytes_;
    bytes_ += round_up(count * sizeof(T), 256);
    return reinterpret_cast<T*>(address);
  }

  Matrix take_matrix(int64_t rows, int columns, Type type) {
    return {take<char>(rows * columns * size_of(type)), columns, type};
  }

  QuantizeParams take_quantized(int64_t rows, int columns, const float* given_scale) {
    const bool per_group = p_.down.block_scaled && !given_scale;
    return {
        .columns = columns,
        .out = take<char>(rows * columns),
        .given_scale = given_scale,
        .found_scales =
            take<float>(given_scale ? 0 : rows * (per_group ? ceil_div(columns, kScaleBlock) : 1)),
        .per_group = per_group,
    };
  }

  // Quantises the input of `projection`, and points it at the result.
  static void quantize_input(Projection& projection, QuantizeParams q, int rows, const int* live_rows,
                             const Gpu& gpu) {
    q.in = projection.in, q.rows = rows, q.live_rows = live_rows;
    q.overlaps = projection.gated;  // x is older than the sort
    quantize(q, gpu);
    projection.in = {q.out, q.columns, Type::kFP8};
    projection.in_scale =
        q.given_scale
            ? ActivationScale{q.given_scale}
            : ActivationScale{q.found_scales, 0, q.per_group ? ceil_div(q.columns, kScaleBlock) : 1, 1};
    projection.list_is_old = !q.overlaps;
  }

  static Matrix from(Matrix matrix, int64_t row) {
    matrix.data = static_cast<char*>(matrix.data) + row * matrix.stride * size_of(matrix.type);
    return matrix;
  }

  void run_chunk(int first, int tokens, const Gpu& gpu) const {
    DispatchParams picks = picks_;
    picks.tokens = tokens;
    picks.ids.data =
        static_cast<const char*>(picks.ids.data) + int64_t(first) * picks.top_k * (picks.ids.wide ? 8 : 4);
    dispatch(picks, gpu);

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
        .hands_over =
            !hidden_fp8_.columns && (p_.down.type != Type::kFP8 || picks.list.max_rows > kMaxDecodeRows),
        .likely_dense = mean_rows(picks, tokens) >= 2 && picks.list.max_rows < kMaxPrefillRows,
    };
    if (x_fp8_.columns) quantize_input(up, x_fp8_, tokens, nullptr, gpu);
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
    if (hidden_fp8_.columns) quantize_input(down, hidden_fp8_, rows, picks.offsets + picks.experts, gpu);
    project(down, gpu);

    const CombineParams sum{
        .rows = outputs_,
        .discards_rows = int64_t(rows) * p_.hidden * size_of(outputs_.type) <= kMostlyInL2,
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

  const ExpertsParams& p_;
  const uintptr_t base_;
  size_t bytes_ = 0;
  int chunk_;
  DispatchParams picks_;
  Matrix hidden_, outputs_;
  QuantizeParams x_fp8_{}, hidden_fp8_{};
};

}  // namespace

size_t fused_experts_scratch_bytes(const ExpertsParams& params, const Gpu& gpu) {
  return few_tokens::fits(params, gpu) ? few_tokens::scratch_bytes(params) : Chain(params, nullptr).bytes();
}

void fused_experts(const ExpertsParams& params, void* scratch, const Gpu& gpu) {
  few_tokens::fits(params, gpu) ? few_tokens::run(params, scratch, gpu) : Chain(params, scratch).run(gpu);
}

}  // namespace hycore

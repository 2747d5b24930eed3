#include "fused_experts/few_tokens.h"

#include "common/launch.cuh"
#include "fused_experts/few_tokens.cuh"

namespace hycore::few_tokens {
namespace {

Params describe(const ExpertsParams& e, const ExpertWeights& weights, int channels, int depth, int in_rows, const ActivationScale& in_scale) {
  const int steps = ceil_div(depth * size_of(weights.type), kSwizzleBytes);
  return {
      .picks = e.picks,
      .pick_weights = e.weights,
      .weights = weights,
      .channels = channels,
      .depth = depth,
      .steps = steps,
      .in_rows = in_rows,
      .in_scale = in_scale,
      .groups = weights.block_scaled && !in_scale.data ? steps : 1,
      .debug = knob("DEBUG", 0),  // TUNING
  };
}

int rows_of(const ExpertsParams& e) { return e.picks.tokens * e.picks.picks_per_token(); }
Params describe_up(const ExpertsParams& e) { return describe(e, e.gate_up, e.width, e.hidden, e.picks.tokens, e.input_scale); }
Params describe_down(const ExpertsParams& e) { return describe(e, e.down, e.hidden, e.width, rows_of(e), e.hidden_scale); }
int shared_bytes(const Params& p) { return sizeof(Shared) + p.staged_bytes(); }

template <class T>
void launch_both(const Params& up, const Params& down, const Gpu& gpu) {
  launch<few_tokens_kernel<T, true>>({gpu.sms, kThreads, shared_bytes(up)}, gpu, up);
  launch<few_tokens_kernel<T, false>>({gpu.sms, kThreads, shared_bytes(down)}, gpu, down);
}

}  // namespace

bool fits(const ExpertsParams& e) {
  if (e.picks.tokens > knob("FEW", kTokens) || e.picks.picks_per_token() > 32 || rows_of(e) > kMaxRows) return false;
  return shared_bytes(describe_up(e)) + shared_bytes(describe_down(e)) <= kSmSharedBytes - 2 * kSystemSharedBytes;
}

size_t scratch_bytes(const ExpertsParams& e) { return size_t(rows_of(e)) * e.width * size_of(e.hidden_type()); }

void run(const ExpertsParams& e, void* scratch, const Gpu& gpu) {
  Params up = describe_up(e), down = describe_down(e);
  up.in = e.x;
  up.out = down.in = {scratch, e.width, e.hidden_type()};
  up.out_scale = e.hidden_scale;
  up.unit_channels = kUnitRows / 2;
  up.per_divisor = float(up.unit_channels) / e.width;

  down.out = e.out;
  const int units_each = ceil_div(e.hidden, kUnitRows * gpu.sms);
  down.unit_channels = ceil_div(e.hidden, units_each * gpu.sms);  // fewer than 16, if that evens the shares
  down.per_divisor = 1.f / down.steps;

  if (e.gate_up.type == Type::kFP8) return launch_both<fp8>(up, down, gpu);
  with_half_type(e.x.type, [&]<class T>(T) { launch_both<T>(up, down, gpu); });
}

}  // namespace hycore::few_tokens

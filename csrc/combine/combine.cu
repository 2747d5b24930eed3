// The weighted sum of expert rows. A warp sums spans of 256 columns of one token, with eight or nine loads in
// flight for each lane: one span of all the picks, or with few picks, several spans.
#include "combine/combine.h"

#include "common/launch.cuh"
#include "common/numerics.cuh"

namespace hycore {
namespace {

constexpr int kWarps = 4;
constexpr int kSpanColumns = 32 * 8;
constexpr int kMaxBatch = 9;               // eight routed experts and a shared one
constexpr int64_t kResultInL2 = 20 << 20;  // bytes

// Rows that are read as `kStreamed` are the first to leave L2, so the result stays. A result that cannot stay
// is written back faster without that.
template <class T, int kBatch, int kSpans, bool kStreamed>
__global__ void __launch_bounds__(32 * kWarps, kSpans == 1 ? 8 : 6)
    combine_kernel(const __grid_constant__ CombineParams p, const int token_warps) {
  const int64_t warp = int64_t(blockIdx.x) * kWarps + warp_index(), token = warp / token_warps;
  const int lane = lane_index(), first_column = (warp - token * token_warps) * kSpans * kSpanColumns;
  const int picks = p.top_k + p.shared_experts;
  if (token >= p.tokens) return;
  p.picks_are_old ? see_older_kernels() : take_turn();
  auto column = [&](int span) { return first_column + span * kSpanColumns + lane * 8; };
  auto start_of = [&](unsigned row) { return static_cast<const T*>(p.rows.data) + row * p.rows.stride; };

  float totals[kSpans][8] = {};
  for (int first = 0; first < (kBatch == kMaxBatch ? picks : 1); first += kBatch) {
    const int pick = first + lane;
    const int own_row = lane < kBatch && pick < picks ? p.inverse[token * picks + pick] : -1;
    const float own_weight = lane < kBatch && pick < p.top_k ? load_float(p.weights, token, pick) : 1.f;
    if (p.picks_are_old) take_turn();
    uint4 chunks[kBatch][kSpans] = {};
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const unsigned row = __shfl_sync(kAllLanes, own_row, j);
#pragma unroll
      for (int span = 0; span < kSpans; ++span) {
        const uint4* from = reinterpret_cast<const uint4*>(start_of(row) + column(span));
        if (row < p.row_count && column(span) < p.columns)
          chunks[j][span] = kStreamed ? __ldcs(from) : __ldcg(from);
      }
    }
    const float weight = unsigned(own_row) < p.row_count ? own_weight : 0.f;
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const float factor = __shfl_sync(kAllLanes, weight, j);
#pragma unroll
      for (int span = 0; span < kSpans; ++span) {
        float values[8];
        unpack<T>(chunks[j][span], values);
#pragma unroll
        for (int i = 0; i < 8; ++i) totals[span][i] += factor * values[i];
      }
    }
    if (p.discarded_rows) {
      constexpr int kLines = 4 * kSpans;  // of a row; a lane takes each
      __syncwarp();
#pragma unroll
      for (int j = 0; j < kBatch; j += 32 / kLines) {
        const unsigned row = __shfl_sync(kAllLanes, own_row, j + lane / kLines);
        const int line = first_column + lane % kLines * 64;
        if (p.row_count - 1 - row < p.discarded_rows && line < p.columns) discard_l2(start_of(row) + line);
      }
    }
  }
#pragma unroll
  for (int span = 0; span < kSpans; ++span) {
    if (column(span) < p.columns)
      store_as<T, 8>(static_cast<T*>(p.out.data) + token * p.out.stride + column(span), totals[span]);
  }
}

template <int kBatch, int kSpans>
void launch_shape(const CombineParams& p, const Gpu& gpu) {
  const int token_warps = ceil_div(p.columns, kSpans * kSpanColumns);
  const Grid grid{unsigned(ceil_div(int64_t(p.tokens) * token_warps, kWarps)), 32 * kWarps};
  with_half_type(p.rows.type, [&]<class T>(T) {
    int64_t(p.tokens) * p.columns * sizeof(T) <= kResultInL2
        ? launch<combine_kernel<T, kBatch, kSpans, true>>(grid, gpu, p, token_warps)
        : launch<combine_kernel<T, kBatch, kSpans, false>>(grid, gpu, p, token_warps);
  });
}

}  // namespace

void combine(const CombineParams& p, const Gpu& gpu) {
  const int picks = p.top_k + p.shared_experts;
  const bool fills_gpu = int64_t(p.tokens) * p.columns >= 16 * kSpanColumns * gpu.sms;
  if (fills_gpu && picks <= 2) return launch_shape<2, 4>(p, gpu);
  if (fills_gpu && picks <= 4) return launch_shape<4, 2>(p, gpu);
  launch_shape<kMaxBatch, 1>(p, gpu);
}

}  // namespace hycore

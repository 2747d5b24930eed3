// Sorts ids that are already in memory. A warp's range stays in registers if it is one batch, or else is read
// twice.
#include "dispatch/sort.cuh"

namespace hycore {
namespace {

template <int kBatch>  // rounds of 32 picks
__global__ void __launch_bounds__(32 * Sorter::kMaxWarps)
    dispatch_kernel(const __grid_constant__ DispatchParams p, const int per_warp, const bool lines_up) {
  const Sorter sorter(p, kBatch > 1 && lines_up);
  const int picks = p.tokens * p.picks_per_token(), per_block = per_warp * (blockDim.x / 32);
  const int first = sorter.warp() * per_warp, last = min(first + per_warp, picks);
  take_turn();

  int bins[kBatch];
  auto pick = [&](int base, int round) { return base + 32 * round + lane_index(); };
  auto load = [&](int base) {
    int64_t ids[kBatch];
    int shared[kBatch];  // which of the shared experts, or negative
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int token = p.shared_experts ? unsigned(pick(base, i)) / p.picks_per_token() : 0;
      shared[i] = p.shared_experts ? pick(base, i) - token * p.picks_per_token() - p.top_k : -1;
      ids[i] = pick(base, i) < last && shared[i] < 0
                   ? load_index(p.ids, pick(base, i) - token * p.shared_experts)
                   : -1;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      bins[i] = shared[i] < 0 ? expert_of(p, ids[i]) : p.experts - p.shared_experts + shared[i];
  };

#pragma unroll 1
  for (int base = first; base < last; base += 32 * kBatch) {
    load(base);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (pick(base, i) < last) sorter.count(bins[i]);
    }
  }
  sorter.scan();
#pragma unroll 1
  for (int base = first; base < last; base += 32 * kBatch) {
    if (per_warp > 32 * kBatch) load(base);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (base + 32 * i < last) sorter.place(pick(base, i), bins[i], pick(base, i) < last);
    }
  }
  sorter.finish(min(per_block, picks - int(blockIdx.x) * per_block));
}

}  // namespace

void dispatch(const DispatchParams& p, const Gpu& gpu) {
  const int rounds = ceil_div(p.tokens * p.picks_per_token(), 32);
  Grid grid = Sorter::grid(p, rounds, gpu);
  const int each = ceil_div(rounds, grid.cluster * grid.threads / 32);
  const int64_t line_bytes = Sorter::line_up_bytes(int64_t(each) * grid.threads);
  const bool lines_up = each > 1 && grid.shared_bytes + line_bytes <= kMaxSharedBytes - kSystemSharedBytes;
  if (lines_up) grid.shared_bytes += line_bytes;
  const auto launcher = each <= 1   ? launch<dispatch_kernel<1>, DispatchParams, int, bool>
                        : each <= 4 ? launch<dispatch_kernel<4>, DispatchParams, int, bool>
                                    : launch<dispatch_kernel<8>, DispatchParams, int, bool>;
  launcher(grid, gpu, p, 32 * each, lines_up);
}

}  // namespace hycore

// Sorts ids that are already in memory. Each warp reads its range twice, the second time from L1.
#include "dispatch/sort.cuh"

namespace hycore {
namespace {

constexpr int kBatch = 4;  // loads in flight for each lane

__global__ void __launch_bounds__(32 * Sorter::kMaxWarps)
    dispatch_kernel(const __grid_constant__ DispatchParams p, const int per_warp) {
  const Sorter sorter(p);
  const int first = sorter.warp() * per_warp, last = min(first + per_warp, p.tokens * p.picks_per_token());
  take_turn();

  auto for_each_round = [&](auto visit) {
    for (int base = first; base < last; base += 32 * kBatch) {
      int64_t ids[kBatch];
      int shared[kBatch];  // which of the shared experts, or negative
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int pick = base + 32 * i + lane_index();
        const int token = p.shared_experts ? pick / p.picks_per_token() : 0;
        shared[i] = p.shared_experts ? pick - token * p.picks_per_token() - p.top_k : -1;
        ids[i] = pick < last && shared[i] < 0 ? load_index(p.ids, pick - token * p.shared_experts) : -1;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (base + 32 * i >= last) break;
        const int pick = base + 32 * i + lane_index();
        visit(pick, shared[i] < 0 ? sorter.bin_of(ids[i]) : p.experts - p.shared_experts + shared[i],
              pick < last);
      }
    }
  };
  for_each_round([&](int, int bin, bool live) {
    if (live) sorter.count(bin);
  });
  sorter.scan();
  for_each_round([&](int pick, int bin, bool live) { sorter.place(pick, bin, live); });
}

}  // namespace

void dispatch(const DispatchParams& p, const Gpu& gpu) {
  const int rounds = ceil_div(p.tokens * p.picks_per_token(), 32);
  const Grid grid = Sorter::grid(p, ceil_div(rounds, knob("ROUNDS", 1)), gpu);
  launch<dispatch_kernel>(grid, gpu, p, 32 * ceil_div(rounds, grid.cluster * grid.threads / 32));
}

}  // namespace hycore

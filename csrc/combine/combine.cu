// The weighted sum of expert rows. A warp sums 256 columns of one token, with eight rows in flight at a time.
#include "combine/combine.h"

#include "common/launch.cuh"
#include "common/numerics.cuh"

namespace hycore {
namespace {

constexpr int kWarps = 4;
constexpr int kWarpColumns = 32 * 8;
constexpr int kBatch = 9;  // eight routed experts and a shared one

template <class T>
__global__ void __launch_bounds__(32 * kWarps, 8)
    combine_kernel(const __grid_constant__ CombineParams p, const int spans) {
  const int64_t warp = int64_t(blockIdx.x) * kWarps + warp_index(), token = warp / spans;
  const int lane = lane_index(), column = (warp - token * spans) * kWarpColumns + lane * 8;
  const int picks = p.top_k + p.shared_experts;
  if (token >= p.tokens) return;
  p.picks_are_old ? see_older_kernels() : take_turn();

  float total[8] = {};
  for (int first = 0; first < picks; first += kBatch) {
    const int pick = first + lane;
    const int own_row = lane < kBatch && pick < picks ? p.inverse[token * picks + pick] : -1;
    const float own_weight = lane < kBatch && pick < p.top_k ? load_float(p.weights, token, pick) : 1.f;
    if (p.picks_are_old) take_turn();
    uint4 chunks[kBatch] = {};
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const unsigned row = __shfl_sync(kAllLanes, own_row, j);
      if (row < p.row_count && column < p.columns) {
        const uint4* from =
            reinterpret_cast<const uint4*>(static_cast<const T*>(p.rows.data) + row * p.rows.stride + column);
        chunks[j] = __ldcs(from);
      }
    }
    const float weight = unsigned(own_row) < p.row_count ? own_weight : 0.f;
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      float values[8];
      unpack<T>(chunks[j], values);
      const float factor = __shfl_sync(kAllLanes, weight, j);
#pragma unroll
      for (int i = 0; i < 8; ++i) total[i] += factor * values[i];
    }
    if (p.discards_rows) {
      __syncwarp();
#pragma unroll
      for (int j = 0; j < kBatch; j += 8) {  // four lanes take a row's four lines
        const unsigned row = __shfl_sync(kAllLanes, own_row, j + lane / 4);
        const int line = column - lane * 8 + lane % 4 * 64;
        if (row < p.row_count && line < p.columns)
          discard_l2(static_cast<const T*>(p.rows.data) + row * p.rows.stride + line);
      }
    }
  }
  if (column < p.columns) store_as<T, 8>(static_cast<T*>(p.out.data) + token * p.out.stride + column, total);
}

}  // namespace

void combine(const CombineParams& p, const Gpu& gpu) {
  const int spans = ceil_div(p.columns, kWarpColumns);
  const Grid grid{unsigned(ceil_div(int64_t(p.tokens) * spans, kWarps)), 32 * kWarps};
  with_half_type(p.rows.type, [&]<class T>(T) { launch<combine_kernel<T>>(grid, gpu, p, spans); });
}

}  // namespace hycore

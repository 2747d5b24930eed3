// A team of threads takes a row, which it reads once. With few rows the teams are as large as a row allows,
// for latency; with many, each thread has four loads in flight for each input. Unless a sum or a scale spans
// the row, it is cut into pieces for small blocks.
#include "rows/row.cuh"

#include <algorithm>

#include "common/launch.cuh"

namespace hycore {
namespace {

constexpr int kFewestThreads = 128;
constexpr int64_t kLikelyInL2 = 8 << 20;  // values, of each input

template <class X, int kChunks>
__global__ void __launch_bounds__(Team::kMaxThreads, kChunks <= 4 ? 2 : 1)
    rows_kernel(const __grid_constant__ RowParams p, const RowLaunch how, const int team_size,
                const int teams) {
  const Team team(team_size);
  const int index = blockIdx.x * teams + team.index;
  if (how.releases_early) release_successor();
  await_unless(how.overlaps || p.settled);
  // Memory serves whole rows faster than the pieces that the loads ask for.
  if (kChunks > 2 && p.gain && int64_t{p.rows} * p.columns > kLikelyInL2 && team.member == 0 &&
      index < p.rows) {
    auto prefetch = [&](const Matrix& rows) {
      if (rows.data)
        prefetch_l2(static_cast<const X*>(rows.data) + index * rows.stride, p.columns * sizeof(X));
    };
    prefetch(p.in), prefetch(p.residual);
  }
  Row<X, kChunks> row(p, team, index, index < (how.live_rows ? *how.live_rows : p.rows), true,
                      blockIdx.y * kChunks * 8 * team_size);
  // Where the kernel overlaps, a spare block waits, so that its end still implies its predecessor's.
  if (!how.overlaps || blockIdx.x == gridDim.x - 1) await_predecessor();
  release_successor();
  row.read();
  if (p.fp8.data) row.store_fp8();
}

}  // namespace

void prepare_rows(const RowParams& p, const RowLaunch& how, const Gpu& gpu) {
  const int each = p.rows <= 2 * gpu.sms ? 8 : 32;  // columns
  const int most = p.needs_whole_rows() ? Team::kMaxThreads : kFewestThreads;
  const int team = std::clamp(ceil_pow2(ceil_div(p.columns, each)), 32, most);
  const int pieces = p.needs_whole_rows() ? 1 : ceil_div(p.columns, each * team);
  const int teams = std::max(kFewestThreads / team, 1), chunks = ceil_div(p.columns, 8 * team * pieces);
  const Grid grid{dim3(ceil_div(p.rows, teams) + how.overlaps, pieces), teams * team};
  with_half_type(p.in.type, [&]<class X>(X) {
    with_first_fit<1, 2, 4, 8>(
        chunks, [&](auto fit) { launch<rows_kernel<X, fit()>>(grid, gpu, p, how, team, teams); });
  });
}

}  // namespace hycore

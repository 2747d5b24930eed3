// FP8 quantisation of activations. A warp takes a span of 2,048 columns; for a scale per row it takes the
// whole row, and reads it twice.
#include "fused_experts/quantize.h"

#include "common/launch.cuh"
#include "common/numerics.cuh"
#include "fused_experts/fused_experts.h"

namespace hycore {
namespace {

constexpr int kWarps = 4;
constexpr int kBatch = 8;  // loads in flight for each lane
constexpr int kSpan = 32 * 8 * kBatch;

template <class T>
__global__ void __launch_bounds__(32 * kWarps)
    quantize_kernel(const __grid_constant__ QuantizeParams p, const int spans) {
  const int warp = blockIdx.x * kWarps + warp_index(), row = warp / spans;
  const int begin = warp % spans * kSpan, end = spans == 1 ? p.columns : min(begin + kSpan, p.columns);
  const T* in = static_cast<const T*>(p.in.data) + row * p.in.stride;
  p.overlaps ? see_older_kernels() : await_predecessor();
  release_successor();
  // One spare block waits, so that this kernel's end still implies its predecessor's.
  if (blockIdx.x == gridDim.x - 1) return await_predecessor();
  if (row >= (p.live_rows ? *p.live_rows : p.rows)) return;

  auto for_each_chunk = [&](auto visit) {
    for (int base = begin; base < end; base += kSpan) {
      auto column = [&](int i) { return base + (32 * i + lane_index()) * 8; };
      uint4 chunks[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        chunks[i] = column(i) < end ? *reinterpret_cast<const uint4*>(in + column(i)) : uint4{};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (base + 32 * 8 * i >= end) break;
        float x[8];
        unpack<T>(chunks[i], x);
        visit(x, column(i));
      }
    }
  };

  float scale = p.given_scale ? *p.given_scale : 0.f;
  if (!p.given_scale && !p.per_group) {
    for_each_chunk([&](const float (&x)[8], int) { scale = fmaxf(scale, largest_magnitude(x)); });
    scale = fp8_scale(max_across(scale));
    if (lane_index() == 0) p.found_scales[row] = scale;
  }
  for_each_chunk([&](const float (&x)[8], int column) {
    if (p.per_group) {
      scale = fp8_scale(max_across<kScaleBlock / 8>(largest_magnitude(x)));
      const int64_t group = int64_t(row) * ceil_div(p.columns, kScaleBlock) + column / kScaleBlock;
      if (column < end && column % kScaleBlock == 0) p.found_scales[group] = scale;
    }
    if (column < end)
      store_as<fp8, 8>(static_cast<fp8*>(p.out) + int64_t(row) * p.columns + column, x, reciprocal(scale));
  });
}

}  // namespace

void quantize(const QuantizeParams& p, const Gpu& gpu) {
  const int spans = p.given_scale || p.per_group ? ceil_div(p.columns, kSpan) : 1;
  const Grid grid{ceil_div(p.rows * spans, kWarps) + 1, 32 * kWarps};
  with_half_type(p.in.type, [&]<class T>(T) { launch<quantize_kernel<T>>(grid, gpu, p, spans); });
}

}  // namespace hycore

// Picks the shape of the grouped product, and describes the weights to TMA.
#include "fused_experts/projection.cuh"

#include <algorithm>

namespace hycore {
namespace projection {
namespace {

// Weight tile `i` of a stage. Row `8 half + r` of warp `w`'s sixteen belongs to lanes `4 r` to `4 r + 3`, so
// it is loaded from where those lanes' channels are.
template <class C>
CUtensorMap weight_map(const Projection& p, int i) {
  const ExpertWeights& w = p.weights;
  const char* first =
      static_cast<const char*>(w.data) + (C::kGated ? i : 2 * i) * w.row_stride * size_of(w.type);
  const Axis r{8, C::kLaneChannels * w.row_stride, 8};
  const Axis half{2, (C::kGated ? p.channels : 1) * w.row_stride, 2};
  const Axis warp{p.channels / C::kWarpChannels, C::kWarpChannels * w.row_stride, C::kConsumers};
  return tile_map(first, w.type, p.depth, {r, half, warp, {p.experts, w.expert_stride, 1}});
}

template <class C>
void launch_config(const Projection& projection, const Gpu& gpu) {
  Params p{projection};
  for (int i = 0; i < C::kTiles; ++i) p.maps[i] = weight_map<C>(p, i);
  p.channel_tiles = ceil_div(p.channels, C::kChannels);
  p.steps = ceil_div(p.depth * sizeof(typename C::T), kSwizzleBytes);
  p.stage_bytes = C::kWeightBytes + p.list.max_rows * kSwizzleBytes;
  // Weights that one block of rows reads once should not push the gathered rows out of L2.
  const bool read_once = C::kGated ? p.list.max_rows < kMaxPrefillRows : !C::kPrefill;
  p.eviction = read_once ? Eviction::kFirst : Eviction::kNormal;

  constexpr int kWarmBytes = 24 << 20;
  p.warm_steps =
      p.likely_dense ? std::min(p.steps, kWarmBytes / (C::kBlocksPerSm * gpu.sms * C::kWeightBytes)) : 0;

  static_assert(sizeof(Shared) <= kTileAlignment);
  const int room = kSmSharedBytes / C::kBlocksPerSm - kSystemSharedBytes - kTileAlignment;
  const int stage_needs = p.stage_bytes + C::kBlockScaled * p.list.max_rows * sizeof(float);
  p.stages = std::min(kMaxStages, room / stage_needs);
  const int tiles = (p.list.capacity - 1) * p.channel_tiles;
  launch<projection_kernel<C>>(
      {std::min(tiles, C::kBlocksPerSm * gpu.sms), C::kThreads, p.stages * stage_needs}, gpu, p);
}

template <class T, bool kBlockScaled = false>
void launch_format(const Projection& p, const Gpu& gpu) {
  constexpr int kTiles = kBlockScaled ? 1 : 2;  // block scales need the registers for a second set of sums
  const bool decodes = p.list.max_rows <= kMaxDecodeRows;
  if (!p.gated) {
    return decodes ? launch_config<Config<T, false, kBlockScaled, 1, kTiles>>(p, gpu)
                   : launch_config<Config<T, false, kBlockScaled, 2, kTiles>>(p, gpu);
  }
  // In decoding these tiles are few and long, so they are kept low, to reach more SMs.
  if (decodes) return launch_config<Config<T, true, kBlockScaled, 1, 1>>(p, gpu);
  if constexpr (!kBlockScaled) {
    // A tile of 96 channels loads more for each product than one of 128, so it must save more than a little.
    if (1.1 * round_up(p.channels, 96) < round_up(p.channels, 128))
      return launch_config<Config<T, true, false, 3, 1>>(p, gpu);
  }
  launch_config<Config<T, true, kBlockScaled, 2, kTiles>>(p, gpu);
}

}  // namespace
}  // namespace projection

void project(const Projection& p, const Gpu& gpu) {
  using projection::launch_format;
  if (p.weights.block_scaled) return launch_format<fp8, true>(p, gpu);
  if (p.weights.type == Type::kFP8) return launch_format<fp8>(p, gpu);
  with_half_type(p.weights.type, [&]<class T>(T) { launch_format<T>(p, gpu); });
}

}  // namespace hycore

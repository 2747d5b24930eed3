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
  const int channels = p.last_channel - p.first_channel;
  p.channel_tiles = ceil_div(channels, C::kChannels);
  p.whole_tiles = knob("RAGGED", 1) ? std::max(channels / C::kChannels, 1) : p.channel_tiles;
  p.steps = ceil_div(p.depth * sizeof(typename C::T), kSwizzleBytes);
  p.stage_bytes = C::kWeightBytes + p.list.max_rows * kSwizzleBytes;
  p.eviction = knob("EVICT", !C::kPrefill) ? Eviction::kFirst : Eviction::kNormal;
  p.debug = knob("DEBUG", 0);  // TUNING

  p.warm_steps = (knob(C::kGated ? "WARMU" : "WARMD", 16) << 20) / (C::kBlocksPerSm * gpu.sms * C::kWeightBytes);

  static_assert(sizeof(Shared) <= kTileAlignment);
  const int room = kSmSharedBytes / C::kBlocksPerSm - kSystemSharedBytes - kTileAlignment;
  const int stage_needs = p.stage_bytes + C::kBlockScaled * p.list.max_rows * sizeof(float);
  p.stages = std::min(knob("STAGES", kMaxStages), room / stage_needs);
  const int tiles = p.list.capacity * p.channel_tiles;
  launch<projection_kernel<C>>(
      {std::min(tiles, knob("PERSM", C::kBlocksPerSm) * gpu.sms), C::kThreads, p.stages * stage_needs}, gpu,
      p);
}

template <class T, bool kBlockScaled = false>
void launch_format(const Projection& p, const Gpu& gpu) {
  if (p.list.max_rows > kMaxDecodeRows) {
    p.gated ? launch_config<Config<T, true, kBlockScaled, true>>(p, gpu)
            : launch_config<Config<T, false, kBlockScaled, true>>(p, gpu);
  } else {
    p.gated ? launch_config<Config<T, true, kBlockScaled, false>>(p, gpu)
            : launch_config<Config<T, false, kBlockScaled, false>>(p, gpu);
  }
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

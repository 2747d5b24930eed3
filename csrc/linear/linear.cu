// Cuts a product into blocks and stages, and decides who prepares the tokens.
#include "linear/linear.cuh"

#include <algorithm>

#include "common/launch.cuh"

namespace hycore {
namespace {

using namespace dense;

// A block leaves half of the SM to a neighbouring kernel.
constexpr int kRoom = kSmSharedBytes / 2 - kSystemSharedBytes - kTileAlignment;
// Beyond these, the row kernel is the better place for tokens.
constexpr int kMaxChunks = 4, kMaxKeptRounds = 24;
constexpr int kMost16BitTokens = 32;       // in FP8, with a scale for each channel, cuBLAS is slow for longer
constexpr int kMostScaleBlocks = 128;      // their scales leave room for two stages
constexpr int kSplitFromBytes = 48 << 10;  // of tokens: reading them takes as long as a cluster's sum

// A slice of the depth fills the 128 bytes of a tile's row, or else as many as divide the depth. TMA pads it
// with zeros.
int slice_bytes(const LinearParams& p) {
  int bytes = kSwizzleBytes;
  while (bytes > 0 && p.rows.columns * size_of(p.weight.type) % bytes) bytes -= 16;
  return bytes;
}

// TMA is slow on padded slices. They beat only the start-up time that cuBLAS has in FP8.
bool slices_suit(const LinearParams& p) {
  const bool small = p.weight.type == Type::kFP8 && int64_t{p.rows.rows} * p.channels <= 1 << 17;
  return slice_bytes(p) >= (small ? 96 : kSwizzleBytes);
}

// A launch, without its tensors.
struct Layout {
  Layout(const LinearParams& given, const Gpu& gpu)
      : p{given}, steps(p.rows.columns * size_of(p.weight.type) / slice_bytes(given)) {
    const int tokens = p.rows.rows, tiles = ceil_div(p.channels, kMmaRows),
              team = kThreads / ceil_pow2(tokens);
    int splits = tokens * steps * kSwizzleBytes < kSplitFromBytes ? 1 : std::min(kMaxTerms, steps);
    while (splits > 1 && resident_clusters(gpu, splits) < tiles) --splits;
    p.block_rows = ceil_div(p.channels, round_up(tiles, resident_clusters(gpu, splits)));

    auto slice = [&](int widest) {
      p.slices = splits > 1 ? 1 : std::min({kMmaRows / p.block_rows, widest / tokens, kMaxTerms, steps});
      return p.rounds = ceil_div(steps, p.slices * splits);
    };
    if (p.prepares_tokens() && !p.block_scaled && slice_bytes(p) == kSwizzleBytes && splits == 1 &&
        tiles <= gpu.sms && team >= 32 && p.rows.columns <= kMaxChunks * 8 * team &&
        slice(kNarrowest) <= kMaxKeptRounds) {
      p.team = team;
    } else {
      slice(p.block_scaled ? kWidestBlockScaled : kWidest);
    }
    needs_row_kernel = p.prepares_tokens() && !p.team;
    width = std::max(ceil_pow2(p.slices * tokens), splits > 1 ? 2 * kNarrowest : kNarrowest);
    p.per_row = 1.f / p.block_rows, p.per_slice = 1.f / p.slices;

    const int token_bytes = width * kSwizzleBytes, sums = width * kPitch * kGroups * sizeof(float);
    const int scales = p.block_scaled ? p.rounds * (kMmaRows + width) * sizeof(float) : 0;
    const int kept = p.team ? p.rounds * token_bytes + sums : scales;
    p.stage_bytes = kWeightBytes + (p.team ? 0 : token_bytes);
    p.loaded_bytes = (p.block_rows + (p.team ? 0 : tokens)) * p.slices * kSwizzleBytes;
    p.stages = std::min(
        {(kRoom - kept) / p.stage_bytes / kGroups * kGroups, kMaxStages, round_up(p.rounds, kGroups)});
    p.tokens_offset = p.scales_offset = p.stages * p.stage_bytes;
    p.sums_offset = p.team ? p.tokens_offset + kept - sums : 0;
    grid = {dim3(splits, ceil_div(p.channels, p.block_rows)), kThreads,
            std::max(p.scales_offset + scales, p.sums_offset + sums), splits};
  }

  // Boxes of `box_rows` rows by a stage's slices of the depth.
  CUtensorMap sliced_map(const Matrix& matrix, int rows, int box_rows) const {
    const int step = slice_bytes(p) / size_of(matrix.type);
    const Axis unused{1, 0, 1};
    return tile_map(matrix.data, matrix.type, step,
                    {{rows, matrix.stride, box_rows}, {steps, step, p.slices}, unused, unused});
  }

  Params p;
  int steps, width;
  bool needs_row_kernel;
  Grid grid;
};

}  // namespace

bool linear_takes(const LinearParams& p) {
  if (p.block_scaled && p.rows.columns > kMostScaleBlocks * kScaleBlock) return false;
  const int most = p.block_scaled                ? kWidestBlockScaled
                   : p.weight.type == Type::kFP8 ? kWidest
                                                 : kMost16BitTokens;
  return p.rows.rows <= most && slices_suit(p) && p.channels <= kMaxGridHeight / 2 * kMmaRows;
}

size_t linear_scratch_bytes(const LinearParams& params, const Gpu& gpu) {
  return Layout(params, gpu).needs_row_kernel ? params.token_bytes(params.rows.rows) : 0;
}

void linear(const LinearParams& params, void* scratch, const Gpu& gpu) {
  Layout layout(params, gpu);
  Params& p = layout.p;
  Matrix tokens = p.rows.in;
  if (layout.needs_row_kernel) {
    Arena arena(scratch);
    tokens = p.take_tokens(arena, p.rows.rows);
    prepare_rows(p.rows, {.releases_early = p.rows.settled}, gpu);
    p.in_scales = p.rows.fp8.scales, p.rows.settled = true;
  }
  p.weight_map = layout.sliced_map(p.weight, p.channels, p.block_rows);
  if (!p.team) p.token_map = layout.sliced_map(tokens, p.rows.rows, p.rows.rows);

  if (p.block_scaled) {
    return with_first_fit<kNarrowest, 16, 32, kWidestBlockScaled>(
        layout.width, [&](auto width) { launch<linear_kernel<fp8, width(), true>>(layout.grid, gpu, p); });
  }
  auto launch_types = [&]<class W, class X>(W, X) {
    if (p.team) {
      with_first_fit<1, 2, kMaxChunks>(ceil_div(p.rows.columns, 8 * p.team), [&](auto chunks) {
        launch<preparing_linear_kernel<W, X, chunks()>>(layout.grid, gpu, p);
      });
    } else {
      with_first_fit<kNarrowest, 16, 32, 64, kWidest>(
          layout.width, [&](auto width) { launch<linear_kernel<W, width(), false>>(layout.grid, gpu, p); });
    }
  };
  with_half_type(p.rows.in.type,
                 [&](auto x) { p.weight.type == Type::kFP8 ? launch_types(fp8{}, x) : launch_types(x, x); });
}

}  // namespace hycore

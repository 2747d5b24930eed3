// A warpgroup that attends for 64 rows of each tile. Queries, scores, weights and sums all stay in registers.
//
// It starts a step's scores together with the sums of the step before, be that of another tile, and takes the
// softmax while the sums run. A lane works for two rows, eight apart: element i of its scores and of its sums
// belongs to row i / 2 % 2.
#pragma once

#include "paged_attention/query.cuh"
#include "paged_attention/segment.cuh"
#include "paged_attention/tile_ring.cuh"

namespace hycore::attention {

template <class Math, int kDim>
class TileConsumer {
 public:
  __device__ TileConsumer(const AttentionParams& p, TileRing<kDim> ring) : p_(p), ring_(ring) {}

  __device__ void run() {
    if (!open_tile()) return;
    if (warp_ / 4 == kTileGroups - 1) pass_turn();
    RingCursor keys = ring_.next_slot(), values = ring_.next_slot();
    await(keys);
    start_scores(keys);
    finish<0, kScores>(scores_, keys);
    weigh();
    clear_sums();
    Ending ending;
#pragma unroll 1
    while (true) {
      round_weights();
      const bool tile_ends = key_ == end_key_;
      if (tile_ends) {
        ending = close_tile();
        if (!open_tile()) break;
      }
      keys = ring_.next_slot();
      await(keys), await(values);
      await_turn();
      start_scores(keys);
      start_sums(values);
      pass_turn();
      finish<1, kScores>(scores_, keys);
      const bool outgrown = weigh();
      finish<0, kSums>(sums_, values);
      values = ring_.next_slot();
      if (tile_ends) {
        store(ending);
        clear_sums();
      } else if (outgrown) {
#pragma unroll
        for (int i = 0; i < kSums; ++i) sums_[i] *= shrink_[i / 2 % 2];
      }
    }
    await(values);
    start_sums(values);
    finish<0, kSums>(sums_, values);
    store(ending);
    if (warp_ / 4 == 0) await_turn();  // takes up the last one that was passed
  }

 private:
  static constexpr int kScores = kTileKeys / 2, kSums = kDim / 2, kSlices = kDim / 16;

  struct Ending {
    float factors[2];
    int output;  // of the warp's row `lane % 16`
  };

  // The groups take turns at starting products, so that one's softmax falls into the other's products.
  __device__ void await_turn() const { sync_threads(1 + warp_ / 4, kTileGroups * kWarpgroup); }
  __device__ void pass_turn() const {
    arrive_threads(1 + (warp_ / 4 + 1) % kTileGroups, kTileGroups * kWarpgroup);
  }

  __device__ int row(int half) const { return 16 * warp_ + lane_index() / 4 + 8 * half; }

  // The lane's address for moving the i-th 16 channels of the warp's 16 rows, as four matrices.
  __device__ uint32_t matrices_at(int i) const {
    return swizzled(16 * warp_ + lane_index() % 16, lane_index() / 16 * 16 + i % 4 * 32);
  }

  __device__ void load_queries(uint32_t from, uint2 (&slices)[2][kSlices]) const {
    if (p_.q.type == Type::kFP8) {
#pragma unroll
      for (int i = 0; i < 2 * kSlices; ++i) {
        const uint4 slice = load_shared(from + swizzled(row(i % 2), i / 2 * 16));
        const unsigned pick = 0x10 + lane_index() % 4 * 0x22;
        slices[i % 2][i / 2] = {__byte_perm(slice.x, slice.y, pick), __byte_perm(slice.z, slice.w, pick)};
      }
    } else {
#pragma unroll
      for (int i = 0; i < kSlices; ++i) {
        const uint4 m = load_matrices<false>(from + i / 4 * kPanelBytes + matrices_at(i));
        slices[0][i] = {m.x, m.z}, slices[1][i] = {m.y, m.w};
      }
    }
  }

  // False when there is none.
  __device__ bool open_tile() {
    const RingCursor at = ring_.next_slot();
    const TileFacts& facts = ring_.next_facts();
    await(at);
    key_ = 0, end_key_ = uniform(facts.steps) * kTileKeys;
    if (end_key_ == 0) return false;
    uint2 slices[2][kSlices];
    load_queries(ring_.address(at.slot), slices);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scales_[half] = facts.rows[row(half)].scale * convert_query<Math>(slices[half], p_.q.type);
#pragma unroll
      for (int i = 0; i < kSlices; ++i)
        queries_[i][half] = slices[half][i].x, queries_[i][half + 2] = slices[half][i].y;
      keys_seen_[half] = facts.rows[row(half)].keys_seen - lane_index() % 4 * 2;
      tops_[half] = Average::kLowest, totals_[half] = 0.f;
    }
    seen_by_all_ = uniform(keys_seen_[0]);
    output_ = facts.rows[16 * warp_ + lane_index() % 16].output, v_scale_ = facts.v_scale;
    pin(queries_);
    ring_.empty[at.slot].arrive();  // each lane for its own reads, or racecheck cannot follow
    return true;
  }

  // A row that saw no key is zero.
  __device__ Ending close_tile() const {
    auto factor = [&](float total) { return total == 0.f ? 0.f : v_scale_ * reciprocal(total); };
    return {{factor(sum_across<4>(totals_[0])), factor(sum_across<4>(totals_[1]))}, output_};
  }

  __device__ void await(const RingCursor& at) const { ring_.full[at.slot].wait(at.parity); }

  __device__ void start_scores(const RingCursor& at) {
    const TileDescriptor keys(ring_.address(at.slot));
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kSlices; ++i)
      wgmma<Math, kTileKeys>(scores_, queries_[i], keys + (i / 4 * kPanelBytes + i % 4 * kMmaBytes), i > 0);
    cute::warpgroup_commit_batch();
  }

  __device__ void start_sums(const RingCursor& at) {
    const TileDescriptor values = TileDescriptor(ring_.address(at.slot)).continued_at(kPanelBytes);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kTileKeys / 16; ++i)
      wgmma<Math, kDim, Depth::kDown>(sums_, weights_[i], values + i * 16 * kSwizzleBytes, true);
    cute::warpgroup_commit_batch();
  }

  template <int kStillRunning, int kCount>
  __device__ void finish(float* products, const RingCursor& at) {
    cute::warpgroup_wait<kStillRunning>();
    pin<kCount>(products);
    ring_.empty[at.slot].arrive_as_warp(32);
  }

  // The online softmax, in place. Returns whether a score has outgrown its row's top, which soon becomes
  // rare.
  __device__ bool weigh() {
    // Fused into the subtraction below, a huge score would miss its own top by enough to overflow.
#pragma unroll
    for (int i = 0; i < kScores; ++i) scores_[i] = __fmul_rn(scores_[i], scales_[i / 2 % 2]);
    if (key_ + kTileKeys > seen_by_all_) {
#pragma unroll
      for (int i = 0; i < kScores; ++i) {
        if (i / 4 * 8 + i % 2 >= keys_seen_[i / 2 % 2] - key_) scores_[i] = -INFINITY;
      }
    }
    key_ += kTileKeys;
    float largest[4];
#pragma unroll
    for (int i = 0; i < kScores; ++i) largest[i % 4] = i < 4 ? scores_[i] : fmaxf(largest[i % 4], scores_[i]);
    const float own[2] = {fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3])};
    const bool outgrown =
        __any_sync(kAllLanes, Average::outgrows(own[0], tops_[0]) || Average::outgrows(own[1], tops_[1]));
    if (outgrown) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        shrink_[half] = Average::raise(tops_[half], max_across<4>(own[half]));
        totals_[half] *= shrink_[half];
      }
    }
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      scores_[i] = exp2_fast(scores_[i] - tops_[i / 2 % 2]);
      totals_[i / 2 % 2] += scores_[i];
    }
    pin<kScores>(scores_);
    return outgrown;
  }

  __device__ void round_weights() {
#pragma unroll
    for (int i = 0; i < kScores / 2; ++i)
      weights_[i / 4][i % 4] = pack<Math>(scores_[2 * i], scores_[2 * i + 1]);
    pin(weights_);
    pin<kSums>(sums_);
  }

  __device__ void clear_sums() {
#pragma unroll
    for (float& sum : sums_) sum = 0.f;
  }

  // A panel at a time passes through the warp's rows of shared memory, so that whole lines are written.
  __device__ void store(const Ending& ending) const {
    const uint32_t results = shared_address(ring_.memory.results);
    const bool as_bf16 = std::is_same_v<Math, bf16> || p_.out.type == Type::kBF16;
    const int team = lane_index() / 8, member = lane_index() % 8;
#pragma unroll
    for (int panel = 0; panel < kDim / kPanelChannels; ++panel) {
#pragma unroll
      for (int i = 4 * panel; i < 4 * panel + 4; ++i) {
        auto pair = [&](int j) {
          const float a = sums_[8 * i + 2 * j] * ending.factors[j % 2],
                      b = sums_[8 * i + 2 * j + 1] * ending.factors[j % 2];
          return as_bf16 ? pack<bf16>(a, b) : pack<fp16>(a, b);
        };
        store_matrices(results + matrices_at(i), {pair(0), pair(1), pair(2), pair(3)});
      }
      __syncwarp();
      uint4 chunks[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        chunks[i] = load_shared(results + swizzled(16 * warp_ + 4 * i + team, 16 * member));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int64_t output = __shfl_sync(kAllLanes, ending.output, 4 * i + team);
        if (output >= 0)
          static_cast<uint4*>(p_.out.data)[output * (kDim / 8) + 8 * panel + member] = chunks[i];
      }
      __syncwarp();
    }
  }

  const AttentionParams& p_;
  TileRing<kDim> ring_;
  const int warp_ = warp_index();
  uint32_t queries_[kSlices][4], weights_[kTileKeys / 16][4];
  float scores_[kScores], sums_[kSums];
  float scales_[2], tops_[2], totals_[2], shrink_[2], v_scale_;
  int keys_seen_[2];  // from the lane's first key of a step
  int key_, end_key_, seen_by_all_, output_;
};

}  // namespace hycore::attention

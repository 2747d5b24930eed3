// A warpgroup that attends for 64 rows of each tile. Queries, scores, weights and sums all stay in registers.
//
// It starts a step's scores together with the sums of the step before, be that of another tile, and takes the
// softmax while the other group multiplies. A lane works for two rows, eight apart: element i of its scores
// and of its sums belongs to row i / 2 % 2.
//
// A row's top soon stops moving. So a step hopes that the old one will do, and looks for its largest score
// only if the weights come out too heavy.
#pragma once

#include "paged_attention/query.cuh"
#include "paged_attention/segment.cuh"
#include "paged_attention/tile_ring.cuh"

namespace hycore::attention {

// `Key` is what queries and keys are multiplied in, and `Math` what weights and values are.
template <class Key, class Math, int kDim>
class TileConsumer {
 public:
  __device__ TileConsumer(const AttentionParams& p, TileRing<kDim> ring) : p_(p), ring_(ring) {}

  __device__ void run() {
    if (!open_tile(await(ring_.next_slot()))) return;
    if (warp_ / 4 == kTileGroups - 1) pass_turn();
    const RingCursor keys = await(ring_.next_slot());
    start_scores(keys);
    finish<0, kScores>(scores_, keys);
    RingCursor values = ring_.next_slot(), next = ring_.next_slot();  // keys, or the next tile's queries
    Ending ending;
#pragma unroll 1
    while (true) {
      close_step();
      if (!has_sums_) await(values), await(next);  // a block's first softmax should not wait for these
      const bool tile_ends = key_ == end_key_;
      if (tile_ends) {
        ending = close_tile();
        if (!open_tile(next)) break;
        next = await(ring_.next_slot());
      }
      // The early weights are used first, so that their registers are free when the scores arrive.
      await_turn();
      start_sums<0, kEarly>(values);
      start_scores(next);
      start_sums<kEarly, kParts>(values);
      pass_turn();
      const RingCursor summed = values;
      values = await(ring_.next_slot());
      finish<1, kScores>(scores_, next);
      const bool hopeful = !tile_ends && !masked();
      added_[0] = added_[1] = 0.f;
      if (hopeful) weigh<0, kEarly>(scales_);
      next = await(ring_.next_slot());  // which also keeps the assembler from moving the next wait up
      finish<0, kSums>(sums_, summed);
      if (hopeful) {
        weigh<kEarly, kParts>(scales_);
      } else {
        if (tile_ends) store(ending);
        added_[0] = added_[1] = INFINITY;
      }
    }
    start_sums<0, kParts>(values);
    finish<0, kSums>(sums_, values);
    store(ending);
    if (warp_ / 4 == 0) await_turn();  // takes up the last one that was passed
  }

 private:
  static constexpr int kScores = kTileKeys / 2, kSums = kDim / 2, kSlices = kDim * sizeof(Key) / kMmaBytes;
  static constexpr int kParts = kTileKeys / 16, kEarly = 2;  // of a step's weights
  static constexpr float kHeavy = 256.f;                     // for the sum of a lane's 32 weights in a row
  static constexpr float kHugeTop = 1024.f;                  // its rounding would show in the weights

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

  __device__ void load_queries(uint32_t from) {
    if (!std::is_same_v<Key, fp8> && p_.q.type == Type::kFP8) {
      const unsigned pick = 0x10 + lane_index() % 4 * 0x22;
#pragma unroll
      for (int i = 0; i < 2 * kSlices; ++i) {
        const uint4 slice = load_shared(from + swizzled(row(i % 2), i / 2 * 16));
        queries_[i / 2][i % 2] = __byte_perm(slice.x, slice.y, pick);
        queries_[i / 2][i % 2 + 2] = __byte_perm(slice.z, slice.w, pick);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kSlices; ++i) {
        const uint4 m = load_matrices<false>(from + i / 4 * kPanelBytes + matrices_at(i));
        queries_[i][0] = m.x, queries_[i][1] = m.y, queries_[i][2] = m.z, queries_[i][3] = m.w;
      }
    }
  }

  // Returns the factor that the row has lost.
  __device__ float convert_row(int half) {
    uint2 slices[kSlices];
#pragma unroll
    for (int i = 0; i < kSlices; ++i) slices[i] = {queries_[i][half], queries_[i][half + 2]};
    const float lost = convert_query<Math>(slices, p_.q.type);
#pragma unroll
    for (int i = 0; i < kSlices; ++i) queries_[i][half] = slices[i].x, queries_[i][half + 2] = slices[i].y;
    return lost;
  }

  // False when there is none.
  __device__ bool open_tile(const RingCursor& at) {
    const TileFacts& facts = ring_.next_facts();
    key_ = 0, end_key_ = uniform(facts.steps) * kTileKeys;
    if (end_key_ == 0) return false;
    load_queries(ring_.address(at.slot));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scales_[half] = facts.rows[row(half)].scale * (std::is_same_v<Key, fp8> ? 1.f : convert_row(half));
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

  __device__ RingCursor await(const RingCursor& at) const {
    ring_.full[at.slot].wait(at.parity);
    return at;
  }

  __device__ void start_scores(const RingCursor& at) {
    const TileDescriptor keys(ring_.address(at.slot));
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kSlices; ++i)
      wgmma<Key, kTileKeys>(scores_, queries_[i], keys + (i / 4 * kPanelBytes + i % 4 * kMmaBytes), i > 0);
    cute::warpgroup_commit_batch();
  }

  template <int kBegin, int kEnd>
  __device__ void start_sums(const RingCursor& at) {
    const TileDescriptor values = TileDescriptor(ring_.address(at.slot)).continued_at(kPanelBytes);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = kBegin; i < kEnd; ++i)
      wgmma<Math, kDim, Depth::kDown>(sums_, weights_[i], values + i * 16 * kSwizzleBytes,
                                      i > 0 || has_sums_);
    cute::warpgroup_commit_batch();
  }

  template <int kStillRunning, int kCount>
  __device__ void finish(float* products, const RingCursor& at) {
    cute::warpgroup_wait<kStillRunning>();
    pin<kCount>(products);
    ring_.empty[at.slot].arrive_as_warp(32);
  }

  __device__ bool masked() const { return key_ + kTileKeys > seen_by_all_; }

  template <int kBegin, int kEnd>
  __device__ void weigh(const float (&scales)[2]) {
#pragma unroll
    for (int i = 4 * kBegin; i < 4 * kEnd; ++i) {
      auto weight = [&](float score) { return exp2_fast(fmaf(score, scales[i % 2], -tops_[i % 2])); };
      const float a = weight(scores_[2 * i]), b = weight(scores_[2 * i + 1]);
      weights_[i / 4][i % 4] = pack<Math>(a, b);
      added_[i % 2] += a + b;
    }
  }

  // Only its own scores make a row heavy, or else its rounding would depend on other rows.
  __device__ void close_step() {
    auto too_heavy = [&](int half, float added) -> bool {
      return (added > kHeavy) | (fabsf(tops_[half]) > kHugeTop);
    };
    has_sums_ = key_ > 0;
    if (__any_sync(kAllLanes, too_heavy(0, added_[0]) | too_heavy(1, added_[1])))
      weigh_with_care({too_heavy(0, max_across<4>(added_[0])), too_heavy(1, max_across<4>(added_[1]))});
    totals_[0] += added_[0], totals_[1] += added_[1];
    key_ += kTileKeys;
    pin(weights_);
    pin<kSums>(sums_);
  }

  // The heavy rows' scores are scaled in place. Unrounded, a huge one would miss its own top and overflow.
  __device__ void weigh_with_care(const bool (&heavy)[2]) {
#pragma unroll
    for (int i = 0; i < kScores; ++i) scores_[i] *= heavy[i / 2 % 2] ? scales_[i / 2 % 2] : 1.f;
    if (masked()) {
#pragma unroll
      for (int i = 0; i < kScores; ++i) {
        if (i / 4 * 8 + i % 2 >= keys_seen_[i / 2 % 2] - key_) scores_[i] = -INFINITY;
      }
    }
    float largest[4], shrink[2];
#pragma unroll
    for (int i = 0; i < kScores; ++i) largest[i % 4] = i < 4 ? scores_[i] : fmaxf(largest[i % 4], scores_[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float old = tops_[half], own = max_across<4>(fmaxf(largest[2 * half], largest[2 * half + 1]));
      if (heavy[half] && own > old + 2.f) tops_[half] = own;  // less would leave the row light
      shrink[half] = exp2_fast(old - tops_[half]);
      totals_[half] *= shrink[half], added_[half] = 0.f;
    }
    weigh<0, kParts>({heavy[0] ? 1.f : scales_[0], heavy[1] ? 1.f : scales_[1]});
    if (has_sums_ && __any_sync(kAllLanes, shrink[0] != 1.f || shrink[1] != 1.f)) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums_[i] *= shrink[i / 2 % 2];
    }
  }

  template <class T>
  __device__ void stage(uint32_t results, int panel, const Ending& ending) const {
#pragma unroll
    for (int i = 4 * panel; i < 4 * panel + 4; ++i) {
      auto pair = [&](int j) {
        const float factor = ending.factors[j % 2];
        return pack<T>(sums_[8 * i + 2 * j] * factor, sums_[8 * i + 2 * j + 1] * factor);
      };
      store_matrices(results + matrices_at(i), {pair(0), pair(1), pair(2), pair(3)});
    }
  }

  // A panel at a time passes through the warp's rows of shared memory, so that whole lines are written.
  __device__ void store(const Ending& ending) const {
    const uint32_t results = shared_address(ring_.memory.results);
    const bool as_bf16 = std::is_same_v<Math, bf16> || p_.out.type == Type::kBF16;
    const int team = lane_index() / 8, member = lane_index() % 8;
#pragma unroll
    for (int panel = 0; panel < kDim / kPanelChannels; ++panel) {
      as_bf16 ? stage<bf16>(results, panel, ending) : stage<fp16>(results, panel, ending);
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
  float scores_[kScores], sums_[kSums] = {};
  float scales_[2], tops_[2], totals_[2], v_scale_;
  float added_[2] = {};  // by the step's weights; infinite where they have not been tried
  bool has_sums_;        // from before these weights
  int keys_seen_[2];     // from the lane's first key of a step
  int key_, end_key_, seen_by_all_, output_;
};

}  // namespace hycore::attention

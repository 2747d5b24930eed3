// Attention for any lengths, in two launches. The work is cut on the GPU, so one graph serves all lengths.
//
// Laid end to end, the steps of a KV head's segments are shared equally among that head's blocks. All heads
// are cut alike, so they read the same pages at the same time. A segment that spans blocks leaves a partial
// result in each. In the second launch, each block that a segment ran on from joins an equal part of its
// channels, so one long request is joined by the whole GPU. No block waits for another.
//
// Where a head's row is at most 128 bytes, a block may take two neighbouring heads together, since memory is
// a few percent faster in longer pieces.
#include "common/launch.cuh"
#include "paged_attention/block_attention.cuh"

namespace hycore::attention {
namespace {

constexpr int kMaxTiles = kMaxSegmentRows / 8;
constexpr int kMostWarps = 4;  // more would leave no registers for the second launch to start early
// Opening and closing a segment takes as long as some steps. So it ends in empty ones, which stand for that.
constexpr int kEmptySteps = 5;
constexpr int kJoinThreads = 128, kJoinBatch = 9, kMaxShares = 32 * kJoinBatch;

// A place among the steps. Each warp finds it for itself, a lane to a request.
template <class B>
class Share {
 public:
  __device__ explicit Share(const AttentionParams& p) : p_(p) {
    int64_t total = 0;
#pragma unroll 1
    for (int index = lane_index(); index < p.requests; index += 32) total += cost(index);
    total = __shfl_sync(kAllLanes, prefix_sum(total), 31);
    size = max(ceil_div(total, gridDim.y), int64_t{1});
    begin = blockIdx.y * size, end = min(begin + size, total);
  }

  struct Place {
    int request;
    Segment segment;
    int steps, step;  // of the segment, and within it
  };

  // `at` is before the end of the steps, and never less than in the last call.
  __device__ Place find(int64_t at) {
    while (true) {
      const int64_t own = cost(index_ + lane_index()), through = start_ + prefix_sum(own);
      const int before = __popc(__ballot_sync(kAllLanes, through <= at));
      start_ = __shfl_sync(kAllLanes, before < 32 ? through - own : through, min(before, 31));
      index_ += before;
      if (before < 32) break;
    }
    const Request request(p_, index_);
    const int steps = steps_of(request), tile = (at - start_) / steps;
    return {index_,
            {request, int(blockIdx.x) * B::kHeads, tile * B::kRows},
            steps,
            uniform(int(at - start_ - int64_t(tile) * steps))};
  }

  int64_t size, begin, end;

 private:
  static __device__ int steps_of(const Request& request) {
    return ceil_div(unsigned(request.length), B::kStepKeys) + kEmptySteps;
  }

  __device__ int64_t cost(int index) const {
    if (index >= p_.requests) return 0;
    const Request request(p_, index);
    return int64_t(ceil_div(unsigned(request.rows(p_)), B::kRows)) * steps_of(request);
  }

  const AttentionParams& p_;
  int index_ = 0;
  int64_t start_ = 0;  // of request `index_`
};

// A block has two partial results: of the segment that began before it, and of the one that begins in it.
template <class Result>
__device__ Result& partial(Result* partials, int share, bool begins_here) {
  return partials[2 * (blockIdx.x * gridDim.y + share) + begins_here];
}

template <class B>
__global__ void __launch_bounds__(B::kThreads, B::kOnEachSm)
    share_kernel(const __grid_constant__ AttentionParams p, typename B::Result* partials) {
  extern __shared__ __align__(kTileAlignment) char bytes[];
  auto& memory = *reinterpret_cast<typename B::Memory*>(bytes);
  auto ring = B::ring_in(p, memory);
  await_unless(p.settled);
  Share<B> share(p);
  for (int64_t at = share.begin; at < share.end;) {
    const auto place = share.find(at);
    const int steps = uniform(int(min(int64_t{place.steps - place.step}, share.end - at)));
    B::open(ring, place.request, place.segment.kv_head, place.step, 1);
    B::run(p, memory, ring, place.segment,
           min((place.step + steps) * B::kStepKeys, place.segment.request.length),
           p.settled && at == share.begin, [&](int quad, const Average& sum) {
             steps == place.steps ? B::finish(p, place.segment, quad, sum)
                                  : partial(partials, blockIdx.y, place.step == 0).set(quad, sum);
           });
    __syncthreads();
    at += steps;
  }
  take_turn();
}

template <class B>
__global__ void __launch_bounds__(kJoinThreads, 2)
    join_kernel(const __grid_constant__ AttentionParams p, const typename B::Result* partials) {
  release_successor();  // all that still runs is this call's, and the successor waits for that as a whole
  see_older_kernels();  // the lengths are older than the first launch
  clear_padding(p, blockIdx.y * gridDim.x + blockIdx.x, gridDim.x * gridDim.y);
  Share<B> share(p);
  if (share.begin >= share.end) return await_predecessor();
  const auto last = share.find(share.end - 1);
  if (last.step == last.steps - 1) return await_predecessor();

  const int64_t start = share.end - 1 - last.step;
  const int first = start / share.size, parts = (start + last.steps - 1) / share.size - first + 1;
  const int quads = B::quads(p, last.segment), each = ceil_div(quads, parts - 1),
            begin = (blockIdx.y - first) * each;
  await_predecessor();
  join<kJoinBatch>(
      begin, min(begin + each, quads), parts,
      [&](int part, int quad) { return partial(partials, first + part, part == 0).get(quad); },
      [&](int quad, const Average& sum) { B::finish(p, last.segment, quad, sum); });
}

// Whether the table has room for so many keys that bandwidth may matter more than latency.
bool may_be_long(const AttentionParams& p, const Gpu& gpu) {
  return double(p.requests) * p.kv_heads * p.max_length > 1024. * gpu.sms;
}

// Segments are as high as the requests need on average, so that drafts do not read the keys again.
template <class F>
auto with_fitted_block(const AttentionParams& p, F f) {
  if (p.run_heads == 2) {
    return with_block<1, kMostWarps>(p, [&]<class B>(B) { return f(typename B::Paired{}); });
  }
  const int needed = std::max(ceil_div(p.mean_rows(), 8), 1), segments = ceil_div(needed, kMaxTiles);
  return with_first_fit<1, 2, kMaxTiles>(ceil_div(needed, segments),
                                         [&](auto tiles) { return with_block<tiles(), kMostWarps>(p, f); });
}

template <class B>
dim3 blocks_for(const AttentionParams& p, const Gpu& gpu) {
  // A second block on each SM hides latency, but starts late and leaves more to join.
  const int on_each_sm = may_be_long(p, gpu) ? B::kOnEachSm : 1, columns = p.kv_heads / B::kHeads;
  const int shares = std::clamp(on_each_sm * gpu.sms / columns, 1, kMaxShares);
  // A few blocks are worth giving up, so that none spans two requests if those are equally long.
  const int spare = shares % std::max(p.requests, 1);
  return dim3(columns, 16 * spare <= shares ? shares - spare : shares);
}

}  // namespace

int heads_in_a_share(const AttentionParams& p, const Gpu& gpu) {
  const bool short_rows = p.head_dim * size_of(p.cache_type) <= 128;
  return short_rows && p.kv_heads % 2 == 0 && p.whole_runs && p.mean_rows() <= 8 && may_be_long(p, gpu) ? 2
                                                                                                        : 1;
}

size_t shares_scratch_bytes(const AttentionParams& p, const Gpu& gpu) {
  return with_fitted_block(p, [&]<class B>(B) {
    const dim3 blocks = blocks_for<B>(p, gpu);
    return 2 * sizeof(typename B::Result) * blocks.x * blocks.y;
  });
}

void attend_in_shares(const AttentionParams& p, void* scratch, const Gpu& gpu) {
  with_fitted_block(p, [&]<class B>(B) {
    auto* partials = static_cast<typename B::Result*>(scratch);
    launch<share_kernel<B>>({blocks_for<B>(p, gpu), B::kThreads, sizeof(typename B::Memory)}, gpu, p,
                            partials);
    launch<join_kernel<B>>({blocks_for<B>(p, gpu), kJoinThreads}, gpu, p,
                           static_cast<const typename B::Result*>(partials));
  });
}

}  // namespace hycore::attention

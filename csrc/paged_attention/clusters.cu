// Attention for short requests, in one launch. A cluster takes a segment: its blocks take the steps in turns,
// and each then joins a part of the channels through distributed shared memory. Which keys a block reads does
// not depend on any length, so it looks up their pages at once.
#include "common/launch.cuh"
#include "paged_attention/block_attention.cuh"

namespace hycore::attention {
namespace {

constexpr int kMostWarps = 8;

template <class B>
__global__ void __launch_bounds__(B::kThreads, B::kOnEachSm)
    cluster_kernel(const __grid_constant__ AttentionParams p, const Divisor kv_heads) {
  extern __shared__ __align__(kTileAlignment) char bytes[];
  auto& memory = *reinterpret_cast<typename B::Memory*>(bytes);
  auto& own = *(&memory.warps[0].result + 1);
  static_assert(2 * sizeof(own) <= sizeof(memory.warps[0]));
  const int rank = blockIdx.x, blocks = gridDim.x, kv_head = blockIdx.y % kv_heads, request = blockIdx.z;

  auto ring = B::ring_in(p, memory);
  await_unless(p.settled);
  Segment segment{Request(p, request), kv_head, blockIdx.y / kv_heads * B::kRows};
  B::open(ring, request, kv_head, rank, blocks);
  while (segment.rows_left(p) > 0) {
    auto finish = [&](int quad, const Average& sum) { B::finish(p, segment, quad, sum); };
    B::run(p, memory, ring, segment, segment.request.length, p.settled,
           [&](int quad, const Average& sum) { blocks == 1 ? finish(quad, sum) : own.set(quad, sum); });
    if (blocks > 1) {
      cluster_share();
      const int quads = B::quads(p, segment), each = small_quotient(quads + blocks - 1, reciprocal(blocks));
      auto load = [&](int part, int quad) {
        return own.get(quad, [&](const auto* at) { return load_from_block(at, part); });
      };
      join<4>(rank * each, min(rank * each + each, quads), blocks, load, finish);
      cluster_arrive();
      cluster_wait();  // a block's shared memory must outlive its readers
    }
    segment.first_row += gridDim.y / kv_heads * B::kRows;
    if (segment.rows_left(p) <= 0) break;
    __syncthreads();
    B::open(ring, request, kv_head, rank, blocks);
  }
  take_turn();
  clear_padding(p, rank + blocks * (blockIdx.y + gridDim.y * blockIdx.z), blocks * gridDim.y * gridDim.z);
}

// No blocks, if the table is too wide: the longest request that it could hold sets the time.
template <class B>
Grid grid_for(const AttentionParams& p, const Gpu& gpu) {
  if (p.requests == 0 || p.requests > kMaxGridHeight) return {0};
  const int64_t height = int64_t(p.kv_heads) * ceil_div(p.mean_rows(), B::kRows),
                segments = height * p.requests;
  const int steps = std::max(ceil_div(p.max_length, B::kStepKeys), 1);
  int blocks = std::min(steps, kMaxCluster);
  while (blocks > 1 && resident_clusters(gpu, blocks) < segments) --blocks;
  const int each = ceil_div(steps, blocks);
  blocks = ceil_div(steps, each);
  // Shares and their join cost about eight steps. With the GPU full, equal shares gain only on uneven
  // lengths.
  const int most = 4 * segments * blocks >= 3 * gpu.sms ? 20 : 8;
  if (each > most || height > kMaxGridHeight || segments > INT32_MAX / kMaxCluster) return {0};
  return {dim3(blocks, height, p.requests), B::kThreads, sizeof(typename B::Memory), blocks};
}

}  // namespace

bool suits_clusters(const AttentionParams& p, const Gpu& gpu) {
  return with_block<1, kMostWarps>(p, [&]<class B>(B) { return grid_for<B>(p, gpu).blocks.x > 0; });
}

void attend_in_clusters(const AttentionParams& p, const Gpu& gpu) {
  with_block<1, kMostWarps>(
      p, [&]<class B>(B) { launch<cluster_kernel<B>>(grid_for<B>(p, gpu), gpu, p, Divisor(p.kv_heads)); });
}

}  // namespace hycore::attention

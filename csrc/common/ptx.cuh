// Thin wrappers over the PTX that the kernels share.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace hycore {

constexpr unsigned kAllLanes = 0xffffffff;

__device__ inline int lane_index() { return threadIdx.x % 32; }

// The shuffle tells the compiler that the result is the same across the warp.
__device__ inline int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// ---- Dependent launch ----
//
// Every kernel may start while the one before it on the stream is still running, and until
// `await_predecessor` it reads and writes no tensor: even a weight may be that kernel's output. Prefetching
// into L2 is safe, since all writes pass through L2. For the same reason no pointer is `__restrict__`, which
// would let the compiler hoist its loads.
//
// A kernel releases its successor only after its own wait. So whatever ran before the predecessor is
// complete.

__device__ inline void await_predecessor() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

__device__ inline void release_successor() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

__device__ inline void take_turn() {
  await_predecessor();
  release_successor();
}

__device__ inline void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// ---- Clusters ----

__device__ inline void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }

// Says only that this block is running, or has finished reading: it publishes no writes.
__device__ inline void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The same shared variable in another block of the cluster.
template <class T>
__device__ T* in_block(T* pointer, int rank) {
  return static_cast<T*>(__cluster_map_shared_rank(pointer, rank));
}

// ---- Barriers ----

class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Arrives, and holds the phase open until `bytes` of bulk copies have landed.
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's earlier `copy_async` calls have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  __device__ void wait(int parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  __device__ uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// Orders this thread's view of shared memory between ordinary accesses and those of TMA and WGMMA.
__device__ inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A position in a ring of buffers. Consumers wait on `parity`; producers on its opposite, so that they find
// every buffer free on their first lap.
struct RingCursor {
  int slot = 0, parity = 0;

  __device__ void advance(int slots) {
    if (++slot == slots) slot = 0, parity ^= 1;
  }
};

// ---- Copies ----

// L2 eviction policies, as `createpolicy.fractional` encodes them.
enum class Eviction : uint64_t { kNormal = 0x1000000000000000, kFirst = 0x12f0000000000000 };

// Copies 16 bytes, or writes zeros unless `present`.
__device__ inline void copy_async(uint32_t shared, const void* global, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global),
               "r"(present ? 16 : 0)
               : "memory");
}

__device__ inline void copy_async(uint32_t shared, const float* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared), "l"(global) : "memory");
}

__device__ inline void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ inline void tma_prefetch(const CUtensorMap& map, int x, int y) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(x), "r"(y)
               : "memory");
}

__device__ inline void tma_load(uint32_t shared, const CUtensorMap& map, Barrier& full, int x, int y) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], "
      "[%2];" ::"r"(shared),
      "l"(&map), "r"(full.address()), "r"(x), "r"(y)
      : "memory");
}

__device__ inline void tma_load(uint32_t shared, const CUtensorMap& map, Barrier& full, const int (&at)[5],
                                Eviction eviction) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;" ::"r"(shared),
      "l"(&map), "r"(full.address()), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]),
      "l"(uint64_t(eviction))
      : "memory");
}

// ---- Registers ----

template <int kRegisters>
__device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace hycore

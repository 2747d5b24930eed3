// Thin wrappers over the PTX that the kernels share.
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>
#include <type_traits>

namespace hycore {

constexpr unsigned kAllLanes = 0xffffffff;

__device__ inline int lane_index() { return threadIdx.x % 32; }

// For a value that is the same across the warp. The compiler then keeps it, and whatever follows from it, in
// uniform registers, and does not recompute it inside loops. A lone warp issues an instruction only every few
// cycles, so this decides the speed of the producer and consumer loops.
template <class T>
__device__ T uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

__device__ inline int warp_index() { return uniform(threadIdx.x / 32); }

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// True in one lane of a converged warp.
__device__ inline bool elected() {
  uint32_t chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

// ---- Dependent launch ----
//
// Every kernel may start while the one before it on the stream is still running. Until `await_predecessor` it
// writes no tensor, and reads only those that it knows to be settled (see history.h): even a weight may be
// that kernel's output. Prefetching into L2 is safe, since all writes pass through L2. For the same reason no
// pointer is `__restrict__`, which would let the compiler hoist its loads.
//
// A kernel releases its successor only after its own wait. So whatever ran before the predecessor is
// complete. A call's first or last kernel may release sooner, where the history still covers all that runs.

__device__ inline void await_predecessor() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

__device__ inline void release_successor() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

// Lets a kernel that knows its predecessor read what older kernels wrote, without waiting: drops stale lines
// from L1.
__device__ inline void see_older_kernels() { asm volatile("fence.acquire.gpu;" ::: "memory"); }

// Comes before reading what may or may not be settled.
__device__ inline void await_unless(bool settled) { settled ? see_older_kernels() : await_predecessor(); }

// Has a value computed by this point, where the compiler would put that off until its use. Code that runs
// once costs about ten cycles an instruction, and before the wait those are free.
template <class T>
__device__ void hoist(T& value) {
  if constexpr (std::is_pointer_v<T>) {
    asm volatile("" : "+l"(value));
    __builtin_assume(__isGlobal(value));
  } else {
    asm volatile("" : "+r"(value));
  }
}

__device__ inline void take_turn() {
  await_predecessor();
  release_successor();
}

__device__ inline void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// `bytes` is a multiple of 16.
__device__ inline void prefetch_l2(const void* address, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes) : "memory");
}

// Drops a 128-byte line from L2 without writing it back. Its contents become undefined.
__device__ inline void discard_l2(const void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

// A count of finished work: whoever reads it also sees what was written before it was raised.
// It is raised once for a whole warp.
__device__ inline void raise_count(int* count, int by) {
  __syncwarp();
  asm volatile(
      "{ .reg .pred p; elect.sync _|p, 0xffffffff; @p red.release.gpu.global.add.s32 [%0], %1; }" ::"l"(
          count),
      "r"(by)
      : "memory");
}

__device__ inline int read_count(const int* count) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(count) : "memory");
  return value;
}

// ---- Clusters ----

// Publishes no writes: it says only that this thread has finished reading other blocks' memory.
__device__ inline void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }

__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// After this, each block can read what the others wrote to their own shared memory. Ordering nothing else
// makes it much cheaper than a full cluster barrier.
__device__ inline void cluster_share() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  cluster_arrive();
  cluster_wait();
}

// Reads the same shared variable in another block of the cluster.
template <class T>
__device__ T load_from_block(const T* pointer, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  T value;
  if constexpr (std::is_same_v<T, int>) {
    asm volatile("ld.shared::cluster.b32 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
  } else if constexpr (std::is_same_v<T, float2>) {
    asm volatile("ld.shared::cluster.v2.f32 {%0, %1}, [%2];"
                 : "=f"(value.x), "=f"(value.y)
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
                 : "r"(address)
                 : "memory");
  }
  return value;
}

// ---- Barriers ----

// An mbarrier in shared memory, or the first of an array of them.
class Barrier {
 public:
  // Called by whole warps.
  __device__ explicit Barrier(uint64_t* state) : address_(uniform(shared_address(state))) {}

  __device__ Barrier operator[](int index) const {
    Barrier other = *this;
    other.address_ += index * sizeof(uint64_t);
    return other;
  }

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }
  __device__ void arrive(int arrivals = 1) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  // One lane arrives for a whole warp, which counts as so many `arrivals`.
  __device__ void arrive_as_warp(int arrivals = 1) {
    __syncwarp();
    if (elected()) arrive(arrivals);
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

  __device__ void wait(int parity) const {
    asm volatile(
        "{ .reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  __device__ uint32_t address() const { return address_; }

 private:
  uint32_t address_;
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
__device__ inline void copy_async(uint32_t shared, const void* global, bool present = true) {
  asm volatile(
      "{ .reg .pred absent; setp.eq.u32 absent, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, absent; }" ::
          "r"(shared),
      "l"(global), "r"(uint32_t(present))
      : "memory");
}

__device__ inline void copy_word_async(uint32_t shared, const void* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared), "l"(global) : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `kPending` of this thread's committed groups of copies are still in flight.
template <int kPending>
__device__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ inline uint4 load_shared(uint32_t address) {
  uint4 x;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "r"(address)
               : "memory");
  return x;
}

__device__ inline void store_shared(uint32_t address, uint4 x) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(x.x), "r"(x.y), "r"(x.z),
               "r"(x.w)
               : "memory");
}

__device__ inline void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ inline void tma_prefetch(const CUtensorMap& map, int x, int y) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(x), "r"(y)
               : "memory");
}

__device__ inline void tma_load(uint32_t shared, const CUtensorMap& map, Barrier full, int x, int y) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], "
      "[%2];" ::"r"(shared),
      "l"(&map), "r"(full.address()), "r"(x), "r"(y)
      : "memory");
}

using TmaCoordinates = std::array<int, 5>;

__device__ inline void tma_prefetch(const CUtensorMap& map, const TmaCoordinates& at) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
               "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
               : "memory");
}

__device__ inline void tma_load(uint32_t shared, const CUtensorMap& map, Barrier full,
                                const TmaCoordinates& at, Eviction eviction) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;" ::"r"(shared),
      "l"(&map), "r"(full.address()), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]),
      "l"(uint64_t(eviction))
      : "memory");
}

// ---- Registers ----

// `base + index * stride`, as the one instruction that it should be.
__device__ inline const char* offset_by(const char* base, uint32_t index, uint32_t stride) {
  asm volatile("mad.wide.u32 %0, %1, %2, %0;" : "+l"(base) : "r"(index), "r"(stride));
  return base;
}

template <int kRegisters>
__device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace hycore

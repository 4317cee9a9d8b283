// Thin wrappers over PTX. Each compiles for every card. Where a card lacks the instruction, the wrapper
// does the same thing more slowly, or traps if no plan for that card can reach it.
#pragma once

#include "device/types.cuh"

#if __CUDA_ARCH__ >= 800
#define PADDLE_OPS_SM80_ASM(...) asm(__VA_ARGS__)
#else
#define PADDLE_OPS_SM80_ASM(...) __trap()
#endif

#if __CUDA_ARCH__ >= 900
#define PADDLE_OPS_SM90_ASM(...) asm volatile(__VA_ARGS__)
#else
#define PADDLE_OPS_SM90_ASM(...) __trap()
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define PADDLE_OPS_SM90A_ASM(...) asm volatile(__VA_ARGS__)
#else
#define PADDLE_OPS_SM90A_ASM(...) __trap()
#endif

// __grid_constant__, where the card has it: a kernel's parameter that may be indexed or pointed to without a
// copy for each thread.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 700
#define PADDLE_OPS_GRID_CONSTANT const __grid_constant__
#else
#define PADDLE_OPS_GRID_CONSTANT const
#endif

namespace paddle_ops {

constexpr unsigned kAllLanes = 0xffffffff;

__device__ inline int lane_index() { return threadIdx.x % kWarpSize; }

// Waits until the previous kernel's writes are visible, then lets the next one start its own launch.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// This may come before `await_previous_kernel`: all writes go through L2, so nothing there can be stale.
__device__ inline void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// The logarithm of a power of two, in two instructions. A shift by it divides where the divisor is not a
// constant.
__device__ inline int exact_log2(int value) { return __ffs(value) - 1; }

__device__ inline char* dynamic_shared() {
  extern __shared__ __align__(128) uint4 memory[];  // copies that straddle a line take twice the requests
  return reinterpret_cast<char*>(memory);
}

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Returns its argument, from a source that the compiler cannot see through. It then keeps the value in a
// register, where it would otherwise derive it again in every turn of a loop. A whole warp must call it at
// once.
__device__ inline int pin(int value) { return __shfl_sync(kAllLanes, value, threadIdx.x); }

template <class T>
__device__ T* pin(T* global) {
  return reinterpret_cast<T*>(__shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(global), threadIdx.x));
}

// A pinned address in shared memory. Deriving one reads a special register, which takes as long as a load.
class PinnedShared {
 public:
  __device__ explicit PinnedShared(const void* pointer)
      : pointer_(static_cast<char*>(__cvta_shared_to_generic(uint32_t(pin(shared_address(pointer)))))) {}

  template <class T>
  __device__ T* at(int byte = 0) const {
    return reinterpret_cast<T*>(pointer_ + byte);
  }

 private:
  char* pointer_;
};

// A store under a predicate. From an `if` the compiler makes a branch, which stalls a lone warp for longer
// than the store takes, and stops it from overlapping the code on either side.
template <class Value>
__device__ void store_if(bool condition, void* global, const Value& value) {
#define PADDLE_OPS_STORE_IF(store, ...)                                                                 \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global." store "; }" ::"r"(int(condition)), \
               "l"(global), __VA_ARGS__)
  static_assert(sizeof(Value) == 2 || sizeof(Value) == 4 || sizeof(Value) == 8 || sizeof(Value) == 16);
  const auto& words = value.words;
  if constexpr (sizeof(Value) == 2) {
    PADDLE_OPS_STORE_IF("b16 [%1], %2", "h"(words[0]));
  } else if constexpr (sizeof(Value) == 4) {
    PADDLE_OPS_STORE_IF("b32 [%1], %2", "r"(words[0]));
  } else if constexpr (sizeof(Value) == 8) {
    PADDLE_OPS_STORE_IF("v2.b32 [%1], {%2, %3}", "r"(words[0]), "r"(words[1]));
  } else {
    PADDLE_OPS_STORE_IF("v4.b32 [%1], {%2, %3, %4, %5}", "r"(words[0]), "r"(words[1]), "r"(words[2]),
                        "r"(words[3]));
  }
#undef PADDLE_OPS_STORE_IF
}

// Likewise a load, which otherwise leaves `value` as it is. Under an `if`, the compiler would derive the
// whole address anew for each load.
template <class Value>
__device__ void load_if(bool condition, const void* global, Value& value) {
#define PADDLE_OPS_LOAD_IF(flag, load, ...)                                           \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, " flag ", 0; @p ld.global." load "; }" \
               : __VA_ARGS__                                                          \
               : "r"(int(condition)), "l"(global))
  static_assert(sizeof(Value) == 2 || sizeof(Value) == 4 || sizeof(Value) == 8 || sizeof(Value) == 16);
  auto& words = value.words;
  if constexpr (sizeof(Value) == 2) {
    PADDLE_OPS_LOAD_IF("%1", "b16 %0, [%2]", "+h"(words[0]));
  } else if constexpr (sizeof(Value) == 4) {
    PADDLE_OPS_LOAD_IF("%1", "b32 %0, [%2]", "+r"(words[0]));
  } else if constexpr (sizeof(words[0]) == 8) {
    static_assert(sizeof(Value) == 8);
    PADDLE_OPS_LOAD_IF("%1", "b64 %0, [%2]", "+l"(words[0]));
  } else if constexpr (sizeof(Value) == 8) {
    PADDLE_OPS_LOAD_IF("%2", "v2.b32 {%0, %1}, [%3]", "+r"(words[0]), "+r"(words[1]));
  } else {
    PADDLE_OPS_LOAD_IF("%4", "v4.b32 {%0, %1, %2, %3}, [%5]", "+r"(words[0]), "+r"(words[1]), "+r"(words[2]),
                       "+r"(words[3]));
  }
#undef PADDLE_OPS_LOAD_IF
}

// ---- Copies from global to shared memory that hold no register while in flight.

// Before 8.0 a copy is a load and a store that waits for it. A ring there calls `prefetch_to_l2` on a later
// stage's source, so that its copies wait only for L2.
#if __CUDA_ARCH__ >= 800
constexpr bool kHasAsyncCopy = true;
#else
constexpr bool kHasAsyncCopy = false;
#endif

// If the source is not `wanted` it is not touched, and the destination becomes zero.
template <int kBytes>
__device__ void copy_async(void* shared, const void* global, bool wanted = true) {
  static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16, "cp.async has no other sizes");
#if __CUDA_ARCH__ >= 800
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
                 "r"(wanted ? kBytes : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(shared_address(shared)), "l"(global),
                 "r"(wanted ? kBytes : 0), "n"(kBytes)
                 : "memory");
  }
#else
  struct alignas(kBytes) Bytes {
    uint32_t words[kBytes / 4];
  };
  __builtin_assume(__isGlobal(global));  // so the loads of several copies may pass each other's stores
  *static_cast<Bytes*>(shared) = wanted ? *static_cast<const Bytes*>(global) : Bytes{};
#endif
}

// One element into a slot of at least a word. The smallest copy is a word, so a 16-bit element brings its
// neighbour, which must exist, and keeps its half.
template <class T>
__device__ void copy_element_async(void* slot, const T* element) {
  constexpr int kBytes = sizeof(T) < 4 ? 4 : sizeof(T);
  copy_async<kBytes>(slot, element - reinterpret_cast<uintptr_t>(element) % kBytes / sizeof(T));
}

// The first `count` of kWidth elements, and then zeros. If the source `is_whole` they are all or none, and
// aligned as one copy. Otherwise they are whole words.
template <int kWidth, class T>
__device__ void copy_elements_async(void* shared, const T* source, int count, bool is_whole) {
  if (is_whole) return copy_async<kWidth * sizeof(T)>(shared, source, count > 0);
#pragma unroll
  for (int i = 0; i < kWidth; i += 4 / sizeof(T))
    copy_async<4>(static_cast<T*>(shared) + i, source + i, i < count);
}

__device__ inline void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all but the last kPending commits of this thread.
template <int kPending>
__device__ void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// A barrier among kThreads of the block's threads, in whole warps. Barrier 0 is that of `__syncthreads`.
template <int kBarrier, int kThreads>
__device__ void sync_threads() {
  asm volatile("bar.sync %0, %1;" ::"n"(kBarrier), "n"(kThreads) : "memory");
}

// Counts towards such a barrier, and goes on.
template <int kBarrier, int kThreads>
__device__ void arrive_at() {
  asm volatile("bar.arrive %0, %1;" ::"n"(kBarrier), "n"(kThreads) : "memory");
}

// A barrier at which warps wait in different places of the code, which `bar.sync` does not allow.
template <int kThreads>
__device__ void sync_roles(int barrier) {
  asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

// The largest of a whole warp's values, in one instruction.
__device__ inline int warp_max(int value) {
#if __CUDA_ARCH__ >= 800
  value = __reduce_max_sync(kAllLanes, value);
#else
  __trap();
#endif
  return value;
}

__device__ inline uint32_t warp_or(uint32_t bits) {
  PADDLE_OPS_SM90_ASM("redux.sync.or.b32 %0, %0, 0xffffffff;" : "+r"(bits));
  return bits;
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasSm90a = true;
#else
constexpr bool kHasSm90a = false;
#endif

// Each thread of a warpgroup gets this many registers. Growing waits until others have shrunk enough.
template <int kRegisters>
__device__ void grow_registers() {
  PADDLE_OPS_SM90A_ASM("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
__device__ void shrink_registers() {
  PADDLE_OPS_SM90A_ASM("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// ---- Clusters.

#if __CUDA_ARCH__ >= 900
constexpr bool kHasClusters = true;
#else
constexpr bool kHasClusters = false;
#endif

__device__ inline void cluster_arrive() {
  PADDLE_OPS_SM90_ASM("barrier.cluster.arrive.relaxed;" :: : "memory");
}
__device__ inline void cluster_wait() { PADDLE_OPS_SM90_ASM("barrier.cluster.wait;" :: : "memory"); }

__device__ inline void cluster_sync() {
  PADDLE_OPS_SM90_ASM("barrier.cluster.arrive;" :: : "memory");
  cluster_wait();
}

__device__ inline int cluster_rank() {
  int rank = 0;
  PADDLE_OPS_SM90_ASM("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Where the same shared variable lives in another block of the cluster.
__device__ inline uint32_t peer_address(const void* shared, int rank) {
  uint32_t address = 0;
  PADDLE_OPS_SM90_ASM("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(shared)),
                      "r"(rank));
  return address;
}

__device__ inline uint32_t load_from_peer(const uint32_t* shared, int rank) {
  uint32_t word = 0;
  PADDLE_OPS_SM90_ASM(
      "ld.shared::cluster.u32 %0, [%1];" : "=r"(word) : "r"(peer_address(shared, rank)) : "memory");
  return word;
}

#define PADDLE_OPS_AWAIT_PHASE(scope, phase)                                                               \
  for (uint32_t arrived = 0; !arrived;)                                                                    \
  PADDLE_OPS_SM90_ASM(                                                                                     \
      "{ .reg .pred p; mbarrier.try_wait.parity.acquire." scope                                            \
      ".shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }" : "=r"(arrived) : "r"(shared_address(this)), \
      "r"(phase & 1) : "memory")

// PTX's mbarrier: a barrier in shared memory, whose phase ends when it has had its count of arrivals and all
// the bytes that it expects. Those come from the TMA, or from the blocks of a cluster. Waiting for them is
// local, and several times cheaper than a cluster barrier.
class Mbarrier {
 public:
  // One thread calls this, with a cluster barrier before any peer stores.
  __device__ void init(int arrivals = 1) {
    PADDLE_OPS_SM90_ASM("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                        "r"(arrivals) : "memory");
    PADDLE_OPS_SM90_ASM("fence.mbarrier_init.release.cluster;" :: : "memory");
  }

  // The whole block calls this. It is a real loop: where the compiler predicates this, the sanitizer sees
  // every thread write.
  __device__ static void init_all(Mbarrier* mbarriers, int count, int arrivals = 1) {
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += blockDim.x) mbarriers[i].init(arrivals);
  }

  // One thread `arrives` with this once a phase, before or after its bytes come. Others may call it too,
  // which spares a warp the branch.
  __device__ void expect_bytes(int bytes, bool arrives = true) {
    PADDLE_OPS_SM90_ASM(
        "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1; }" ::
            "r"(shared_address(this)),
        "r"(bytes), "r"(int(arrives)) : "memory");
  }

  // An arrival that brings no bytes.
  __device__ void arrive() {
    PADDLE_OPS_SM90_ASM("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Writes `value` to block `rank`'s copy of `slot`, and credits that block's copy of this mbarrier.
  template <class Value>
  __device__ void store_async(int rank, void* slot, const Value& value) {
    static_assert(sizeof(Value) % 4 == 0, "st.async moves whole words");
    constexpr int kWords = sizeof(Value) / 4;
    uint32_t words[kWords];
    memcpy(words, &value, sizeof(Value));
    [[maybe_unused]] const uint32_t to = peer_address(slot, rank), mbarrier = peer_address(this, rank);
    if constexpr (kWords == 4) {
      PADDLE_OPS_SM90_ASM(
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
              to),
          "r"(mbarrier), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
    } else if constexpr (kWords == 2) {
      PADDLE_OPS_SM90_ASM(
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%2, %3}, [%1];" ::"r"(to),
          "r"(mbarrier), "r"(words[0]), "r"(words[1]) : "memory");
    } else {
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        PADDLE_OPS_SM90_ASM(
            "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %2, [%1];" ::"r"(to + 4 * i),
            "r"(mbarrier), "r"(words[i]) : "memory");
      }
    }
  }

  // Copies these bytes to the same place in block `rank`, and credits that block's copy of this mbarrier.
  __device__ void copy_to_peer(int rank, const void* shared, int bytes) {
    PADDLE_OPS_SM90A_ASM(
        "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
            peer_address(shared, rank)),
        "r"(shared_address(shared)), "r"(bytes), "r"(peer_address(this, rank)) : "memory");
  }

  // Waits for the end of that phase, counted from zero, and sees what this block wrote during it. Phase
  // -1 counts as ended, so a loop may wait for `round - 1` in its first round too.
  __device__ void wait(unsigned phase) { PADDLE_OPS_AWAIT_PHASE("cta", phase); }

  // Waits for what `store_async` delivers, which other blocks released at cluster scope. This empties the
  // L1 cache, at 2% of a GRU step. A fence on shared memory alone would wait for all `copy_async`s, at 20%.
  __device__ void wait_for_cluster(unsigned phase) { PADDLE_OPS_AWAIT_PHASE("cluster", phase); }

 private:
  uint64_t state_;
};

#undef PADDLE_OPS_AWAIT_PHASE

// ---- Accesses that race with other blocks of a cooperative grid. Each word is atomic.

#if __CUDA_ARCH__ >= 700
#define PADDLE_OPS_SM70_ASM(...) asm volatile(__VA_ARGS__)
#else
#define PADDLE_OPS_SM70_ASM(...) __trap()
#endif

// A value of four or eight bytes is one word, and a pack is four.
template <class Value>
__device__ void store_relaxed_if(bool condition, void* global, const Value& value) {
#define PADDLE_OPS_STORE_IF(store, ...)                                                       \
  PADDLE_OPS_SM70_ASM("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.relaxed.gpu.global." store \
                      "; }" ::"r"(int(condition)),                                            \
                      "l"(global), __VA_ARGS__ : "memory")
  if constexpr (sizeof(Value) == 4) {
    PADDLE_OPS_STORE_IF("b32 [%1], %2", "r"(bit_cast<uint32_t>(value)));
  } else if constexpr (sizeof(Value) == 8) {
    PADDLE_OPS_STORE_IF("b64 [%1], %2", "l"(bit_cast<uint64_t>(value)));
  } else {
    [[maybe_unused]] const uint4 pack = bit_cast<uint4>(value);
    PADDLE_OPS_STORE_IF("v4.b32 [%1], {%2, %3, %4, %5}", "r"(pack.x), "r"(pack.y), "r"(pack.z), "r"(pack.w));
  }
#undef PADDLE_OPS_STORE_IF
}

// The value stays as it is unless `condition`.
template <class Value>
__device__ void load_relaxed_if(bool condition, const void* global, Value& value) {
#define PADDLE_OPS_LOAD_IF(flag, load, ...)                                                        \
  PADDLE_OPS_SM70_ASM("{ .reg .pred p; setp.ne.u32 p, " flag ", 0; @p ld.relaxed.gpu.global." load \
                      "; }" : __VA_ARGS__ : "r"(int(condition)),                                   \
                      "l"(global) : "memory")
  if constexpr (sizeof(Value) == 4) {
    PADDLE_OPS_LOAD_IF("%1", "b32 %0, [%2]", "+r"(value));
  } else if constexpr (sizeof(Value) == 8) {
    PADDLE_OPS_LOAD_IF("%1", "b64 %0, [%2]", "+l"(value));
  } else {
    PADDLE_OPS_LOAD_IF("%4", "v4.b32 {%0, %1, %2, %3}, [%5]", "+r"(value.x), "+r"(value.y), "+r"(value.z),
                       "+r"(value.w));
  }
#undef PADDLE_OPS_LOAD_IF
}

// A counter on which such blocks meet.
__device__ inline void count_arrival(unsigned* counter) {
  PADDLE_OPS_SM70_ASM("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

__device__ inline void await_count(const unsigned* counter, unsigned target) {
  unsigned count = 0;
  do {
    PADDLE_OPS_SM70_ASM("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  } while (int(count - target) < 0);  // right across the counter's wrap-around
}

__device__ inline void fence_device() { PADDLE_OPS_SM70_ASM("fence.acq_rel.gpu;" :: : "memory"); }

}  // namespace paddle_ops

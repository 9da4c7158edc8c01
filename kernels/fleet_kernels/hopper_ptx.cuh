// The Hopper instructions that hopper.cu uses, one function each. Addresses of type u32 are in shared memory.

using u32 = unsigned;
using u64 = unsigned long long;

struct alignas(64) TensorMap {
  u64 opaque[16];
};

__device__ __forceinline__ bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

__device__ __forceinline__ u32 sm_id() {
  u32 id;
  asm("mov.u32 %0, %%smid;" : "=r"(id));
  return id;
}

__device__ __forceinline__ void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Makes the barriers visible to the copy engine and to the cluster's other blocks. Every warp calls both, in turn.
__device__ __forceinline__ void publish_barriers() {
  __syncwarp();
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

__device__ __forceinline__ void await_barriers() {
  __syncwarp();
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

__device__ __forceinline__ void barrier_wait(u32 barrier, u32 parity) {
  asm volatile("{ .reg .pred done;"
               "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
               "@!done bra again; }" ::"r"(barrier), "r"(parity) : "memory");
}

__device__ __forceinline__ void barrier_expect(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Arrives at the barrier of that address in the cluster's block `rank`, if there is such a block.
template <int BLOCKS>
__device__ __forceinline__ void barrier_arrive_at(u32 barrier, u32 rank) {
  asm volatile("{ .reg .pred p; .reg .b32 remote; setp.lt.u32 p, %1, %2;"
               "@p mapa.shared::cluster.u32 remote, %0, %1;"
               "@p mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
               ::"r"(barrier), "r"(rank), "n"(BLOCKS) : "memory");
}

// Stores a word in the cluster's block `rank`, and counts its bytes at that block's barrier.
__device__ __forceinline__ void send_word(u32 rank, u32 to, int word, u32 barrier) {
  asm volatile("{ .reg .b32 to, barrier; mapa.shared::cluster.u32 to, %1, %0; mapa.shared::cluster.u32 barrier, %3, %0;"
               "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %2, [barrier]; }"
               ::"r"(rank), "r"(to), "r"(word), "r"(barrier) : "memory");
}

__device__ __forceinline__ int load_word(u32 from) {
  int word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(from) : "memory");
  return word;
}

__device__ __forceinline__ void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// How readily the L2 cache gives up what a copy has touched.
__device__ __forceinline__ u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ u64 evict_normally() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

// Loads a box to the same place in BLOCKS blocks of the cluster, and counts its bytes at the barrier of each.
template <int BLOCKS>
__device__ __forceinline__ void tma_load(u32 to, const TensorMap& map, int row, int column, u32 barrier, u64 policy) {
  if constexpr (BLOCKS == 1) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier), "l"(policy) : "memory");
  } else {
    constexpr unsigned short EVERY_BLOCK = (1 << BLOCKS) - 1;
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5, %6;"
                 ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"(EVERY_BLOCK), "l"(policy)
                 : "memory");
  }
}

__device__ __forceinline__ void tma_prefetch(const TensorMap& map, int row, int column, u64 policy) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global.L2::cache_hint [%0, {%1, %2}], %3;"
               ::"l"(&map), "r"(column), "r"(row), "l"(policy));
}

// Stores a box, or adds it to what is there. The kernel never reads it, so the L2 cache may drop that first.
template <bool IS_ADDED>
__device__ __forceinline__ void tma_store(const TensorMap& map, int row, int column, u32 from) {
  if constexpr (IS_ADDED) {
    asm volatile("cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group.L2::cache_hint"
                 " [%0, {%1, %2}], [%3], %4;"
                 ::"l"(&map), "r"(column), "r"(row), "r"(from), "l"(evict_first()) : "memory");
  } else {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2}], [%3], %4;"
                 ::"l"(&map), "r"(column), "r"(row), "r"(from), "l"(evict_first()) : "memory");
  }
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until this warp's stores, but for the latest few, have read their shared memory.
template <int STILL_READING>
__device__ __forceinline__ void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(STILL_READING) : "memory");
  __syncwarp();
}

// Makes this thread's writes to shared memory visible to the copy engine.
__device__ __forceinline__ void fence_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ __forceinline__ void stmatrix(u32 to, u32 r0, u32 r1, u32 r2, u32 r3) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(to), "r"(r0), "r"(r1), "r"(r2), "r"(r3) : "memory");
}

__device__ __forceinline__ void store_pair(u32 to, u32 r0, u32 r1) {
  asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(to), "r"(r0), "r"(r1) : "memory");
}

__device__ __forceinline__ void store_half_word(u32 to, u32 word) {
  asm volatile("st.shared.b16 [%0], %1;" ::"r"(to), "h"((unsigned short)word) : "memory");
}

// A thread's i-th 32 bits of output: two sums rounded, or one whole sum. Being volatile, it follows the wait for them.
__device__ __forceinline__ u32 output_word(const float* sums, int i) {
  u32 word;
  asm volatile("cvt.rn." OUTPUT "x2.f32 %0, %1, %2;" : "=r"(word) : "f"(sums[2 * i + 1]), "f"(sums[2 * i]));
  return word;
}

__device__ __forceinline__ u32 output_word(const int* sums, int i) {
  u32 word;
  asm volatile("mov.b32 %0, %1;" : "=r"(word) : "r"(sums[i]));
  return word;
}

// A wgmma on a part of another's registers makes the assembler serialize them all, and it sees through a plain move.
__device__ __forceinline__ float in_another_register(float sum) {
  float copy;
  asm volatile("add.rn.f32 %0, %1, 0f00000000;" : "=f"(copy) : "f"(sum));
  return copy;
}

// Describes a matrix to wgmma: rows of 128 bytes, swizzled as TMA wrote them, and 1024 bytes to a group of 8 rows.
__device__ __forceinline__ u64 matrix_at(u32 address) {
  return 1ull << 62 | u64(1024 >> 4) << 32 | (address & 0x3ffff) >> 4;
}

__device__ __forceinline__ void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int STILL_RUNNING>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory");
}

// Programmatic dependent launch: the stream's next kernel may start early, and waits before it touches memory.
__device__ __forceinline__ void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
__device__ __forceinline__ void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

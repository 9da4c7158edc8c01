// C = A × Bᵀ on Hopper (sm_90a), in bf16 or fp16 with fp32 sums. A is M × K and B is N × K, both stored along K.
//
// One block stays on each SM, and works through the 128 × 256 tiles that schedule.py lists for it.
//
// - A producer thread has the copy engine (TMA) fill a ring of stages with slices of A and B. It runs ahead across the
//   ends of tiles, so the ring never drains. TMA also fills and clips ragged edges.
// - Two consumer warpgroups multiply 64 rows each with wgmma, straight from shared memory.
// - The blocks of a cluster take tiles that lie above each other. Each loads a part of their common slice of B and
//   multicasts it, which spares a third of the L2 cache's traffic.
// - A finished tile is rounded into spare registers, and stored piece by piece during the next tile's products.
// - The tiles of the last, partial wave are TAIL_N wide, so that they spread over all the SMs.
// - The blocks keep pace with each other, so that a wave reads each slice from memory once. The card lowers its clock
//   as it draws more power, so traffic costs speed even where its latency is hidden.
// - The set-up overlaps the end of the stream's previous kernel.
//
// hopper.py puts the macros, hopper_ptx.cuh and the wgmma instructions in front of this file.

constexpr int TILE_M = 128, TILE_N = 256, TILE_K = 64;
constexpr int ROW_BYTES = 2 * TILE_K, CONSUMER_WARPS = 8;
constexpr int A_BYTES = TILE_M * ROW_BYTES, STAGE_BYTES = A_BYTES + TILE_N * ROW_BYTES;
constexpr int PIECE_N = 64, PIECE_BYTES = 16 * ROW_BYTES;  // a warp stores 16 × 64 elements at a time
constexpr int PIECES = TILE_N / PIECE_N;
// These three count slices.
constexpr int STORE_GAP = 4;      // between two pieces, so that the stores of all SMs do not crowd out the loads
constexpr int SLACK = 8;          // by which a block reports a tile early, so that the news is out when it is needed
constexpr int LEAD = STAGES - 1;  // of one warpgroup over the other; with more, each would wait for the other

// Shared memory holds the stages, a piece for each consumer warp, and two barriers for each stage.
extern __shared__ __align__(1024) char shared[];
constexpr int PIECES_AT = STAGES * STAGE_BYTES, BARRIERS_AT = PIECES_AT + CONSUMER_WARPS * PIECE_BYTES;

__device__ __forceinline__ u32 shared_address(int offset) { return u32(__cvta_generic_to_shared(shared)) + offset; }
__device__ __forceinline__ int lane() { return threadIdx.x % 32; }
__device__ __forceinline__ int rank() { return blockIdx.x % CLUSTER; }

// A position in the ring. A barrier's parity flips each time that the ring wraps.
struct Stage {
  u32 index = 0, parity = 0;
  __device__ u32 a() const { return shared_address(index * STAGE_BYTES); }
  __device__ u32 b() const { return a() + A_BYTES; }
  __device__ u32 filled() const { return shared_address(BARRIERS_AT + 8 * index); }
  __device__ u32 emptied() const { return filled() + 8 * STAGES; }
  __device__ void advance() {
    if (++index == STAGES) index = 0, parity ^= 1;
  }
};

struct Schedule {
  const int2* corners;  // the first row and column of each cluster's tile, wave after wave
  u32* progress;        // how many tiles the blocks have nearly loaded; the last one resets it to 0
  int wide_tiles, tiles, slices;
  __device__ int first() const { return blockIdx.x / CLUSTER; }
  __device__ int stride() const { return gridDim.x / CLUSTER; }
  __device__ int2 corner(int tile) const {
    const int2 of_cluster = corners[tile];
    return {of_cluster.x + rank() * TILE_M, of_cluster.y};
  }
};

// The rows of B that one block of the cluster loads: whole groups of 8, which is the swizzle's period.
__device__ constexpr int share_of_b(int width) { return (width + 8 * CLUSTER - 1) / (8 * CLUSTER) * 8; }

// SMs run at slightly different clocks. Once they drift apart, a slice has left the L2 cache before its last reader
// comes. So a block that is ahead waits for the others, but not for ever: they may not be running yet.
__device__ __forceinline__ void keep_pace(const Schedule& schedule, int tile) {
  const u32 in_earlier_waves = (tile - schedule.first()) * CLUSTER;
  for (int tries = 0; tries < 64 && *(volatile u32*)schedule.progress < in_earlier_waves; ++tries) __nanosleep(200);
}

__device__ __forceinline__ void produce(const TensorMap& a, const TensorMap& wide_b, const TensorMap& tail_b,
                                        const Schedule& schedule, int2 corner) {
  Stage stage;
  await_previous_kernel();
  bool backwards = false;
  for (int tile = schedule.first(); tile < schedule.tiles; tile += schedule.stride()) {
    const int2 next_corner = schedule.corner(min(tile + schedule.stride(), schedule.tiles - 1));
    const bool wide = tile < schedule.wide_tiles;
    const TensorMap& b = wide ? wide_b : tail_b;
    const int b_rows = wide ? share_of_b(TILE_N) : share_of_b(TAIL_N), b_first = rank() * b_rows;
    if (KEEP_PACE && tile != schedule.first()) keep_pace(schedule, tile);
#pragma unroll 1
    for (int slice = 0; slice < schedule.slices; ++slice, stage.advance()) {
      const int k = (backwards ? schedule.slices - 1 - slice : slice) * TILE_K;
      barrier_wait(stage.emptied(), stage.parity ^ 1);
      barrier_expect(stage.filled(), A_BYTES + CLUSTER * b_rows * ROW_BYTES);
      tma_load<CLUSTER>(stage.b() + b_first * ROW_BYTES, b, corner.y + b_first, k, stage.filled());
      tma_load<1>(stage.a(), a, corner.x, k, stage.filled());
      if (KEEP_PACE && slice == max(schedule.slices - SLACK, 0))
        atomicInc(schedule.progress, schedule.tiles * CLUSTER - 1);
    }
    corner = next_corner;
    backwards ^= ALTERNATE_K;  // a wave begins with the slices that the last one left in the L2 cache
  }
  // The block must outlive the last arrivals from the cluster's other blocks.
  for (int i = 0; i < STAGES; ++i, stage.advance()) barrier_wait(stage.emptied(), stage.parity ^ 1);
}

struct Consumer {
  const TensorMap& c;
  const Schedule& schedule;
  const int warp;
  Stage stage;
  // A finished tile: for every 8 columns, a pair in row lane / 4 of the warp's 16 rows, and the pair 8 rows below.
  u32 result[TILE_N / 4];
  int result_tile = -1;

  // A last piece that would be too wide moves left, and writes some columns a second time.
  template <int WIDTH>
  __device__ __forceinline__ void store_piece(int piece, u32 staging) {
    const int2 corner = schedule.corner(result_tile);
    const int column = min(piece * PIECE_N, WIDTH - PIECE_N);
#pragma unroll
    for (int i = 0; i < PIECE_N / 16; ++i) {
      const int r = column / 4 + 4 * i, swizzled = (2 * i + lane() / 16) ^ lane() % 8;
      const u32 to = staging + lane() % 16 * ROW_BYTES + 16 * swizzled;
      stmatrix(to, result[r], result[r + 1], result[r + 2], result[r + 3]);
    }
    fence_for_tma();
    __syncwarp();
    if (lane() == 0) tma_store(c, corner.x + 16 * warp, corner.y + column, staging);
  }

  __device__ __forceinline__ void store_piece_in_passing(int piece) {
    tma_store_wait();
    __syncwarp();
    store_piece<TILE_N>(piece, shared_address(PIECES_AT + warp * PIECE_BYTES));
  }

  // Nothing is left to hide the last tile behind. Its pieces leave together, through the warpgroup's own rows of A.
  template <int WIDTH>
  __device__ __forceinline__ void store_last_tile() {
    static_assert(PIECES <= STAGES);
    asm volatile("bar.sync %0, 128;" ::"r"(1 + warp / 4) : "memory");
#pragma unroll
    for (int piece = 0; piece * PIECE_N < WIDTH; ++piece)
      store_piece<WIDTH>(piece, shared_address(piece * STAGE_BYTES + warp * PIECE_BYTES));
    tma_store_wait();
  }

  template <int WIDTH>
  __device__ __forceinline__ void compute_tile(int tile) {
    float sums[WIDTH / 2];
    u32 in_use = 0;
    int slice = 0;
    // At the very end the first warpgroup goes ahead, so that it stores its half while the second still multiplies.
    const bool leads = warp < 4, is_last = tile + schedule.stride() >= schedule.tiles;
    const int handover = STAGGER_END && is_last ? max(schedule.slices - (leads ? 1 : LEAD), 0) : -1;
#pragma unroll
    for (int piece = 0; piece <= PIECES; ++piece) {
      const int end = piece < PIECES ? min(schedule.slices, (piece + 1) * STORE_GAP) : schedule.slices;
#pragma unroll 1
      for (; slice < end; ++slice, stage.advance()) {
        const u64 a = matrix_at(stage.a() + warp / 4 * 64 * ROW_BYTES), b = matrix_at(stage.b());
        barrier_wait(stage.filled(), stage.parity);
        if (slice == handover) {
          if (leads) asm volatile("bar.arrive 3, 256;");
          else asm volatile("bar.sync 3, 256;");
        }
        wgmma_begin();
#pragma unroll
        for (int step = 0; step < TILE_K / 16; ++step) wgmma(sums, a + 2 * step, b + 2 * step, slice > 0 || step > 0);
        wgmma_commit();
        wgmma_wait<1>();  // for the slice before this one
        if (slice > 0) barrier_arrive_at<CLUSTER>(in_use, lane());
        in_use = stage.emptied();
      }
      if (OVERLAP && piece < PIECES && result_tile >= 0) store_piece_in_passing(piece);
    }
    wgmma_wait<0>();
    barrier_arrive_at<CLUSTER>(in_use, lane());
#pragma unroll
    for (int i = 0; i < WIDTH / 4; ++i) result[i] = round_pair(sums[2 * i], sums[2 * i + 1]);
    result_tile = tile;
  }

  __device__ __forceinline__ void run() {
    int tile = schedule.first();
    for (; tile < schedule.wide_tiles; tile += schedule.stride()) {
      compute_tile<TILE_N>(tile);
      if (!OVERLAP && tile + schedule.stride() < schedule.tiles) {
#pragma unroll
        for (int piece = 0; piece < PIECES; ++piece) store_piece_in_passing(piece);
      }
    }
    if (TAIL_N < TILE_N && tile < schedule.tiles) {
      compute_tile<TAIL_N>(tile);
      store_last_tile<TAIL_N>();
    } else {
      store_last_tile<TILE_N>();
    }
  }
};

extern "C" __global__ void __launch_bounds__(32 * CONSUMER_WARPS + 128, 1) __cluster_dims__(CLUSTER, 1, 1)
gemm(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap wide_b,
     const __grid_constant__ TensorMap tail_b, const __grid_constant__ TensorMap c,
     const int2* corners, u32* progress, int wide_tiles, int tiles, int slices) {
  const Schedule schedule{corners, progress, wide_tiles, tiles, slices};
  const int2 first_corner = schedule.corner(schedule.first());  // on its way during the set-up
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // tells the compiler that it is uniform
  if (threadIdx.x == 0) {
    for (Stage stage; stage.parity == 0; stage.advance()) {
      barrier_init(stage.filled(), 1);
      barrier_init(stage.emptied(), CLUSTER * CONSUMER_WARPS);
    }
  } else if (threadIdx.x == 32) {
    prefetch_map(a), prefetch_map(wide_b), prefetch_map(tail_b), prefetch_map(c);
  }
  __syncthreads();
  publish_barriers();
  let_next_kernel_start();

  // The consumers need the registers that the producer's warpgroup does not. Since they touch global memory only with
  // results of the producer's loads, its wait for the previous kernel covers them.
  if (warp >= CONSUMER_WARPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == CONSUMER_WARPS && elect_one()) produce(a, wide_b, tail_b, schedule, first_corner);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    Consumer consumer{c, schedule, warp};
    consumer.run();
  }
}

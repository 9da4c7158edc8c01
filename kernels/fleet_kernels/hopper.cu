// C = A × Bᵀ on Hopper (sm_90a), in bf16, fp16, fp8 or int8. A is M × K and B is N × K, both stored along K.
//
// One block stays on each SM, and works through the 128 × 256 tiles that schedule.py lists for it.
//
// - A producer thread has the copy engine (TMA) fill a ring of stages with slices of A and B. It runs ahead across the
//   ends of tiles, so the ring never drains. TMA also fills and clips ragged edges.
// - Two consumer warpgroups multiply 64 rows each with wgmma, straight from shared memory.
// - The blocks of a cluster take tiles that lie above each other. Each loads a part of their common slice of B and
//   multicasts it, which spares a third of the L2 cache's traffic.
// - A finished tile is rounded into spare registers, and stored piece by piece during the next tile's products.
//   Of a 32-bit output half fits there, and the other half is stored at once.
// - The last tile ends in quarters, each of which is stored while the next is multiplied.
// - The tiles of the last TAIL_WAVES are TAIL_N wide, so that no wave leaves SMs idle.
// - The blocks keep pace with each other, so that a wave reads each slice from memory once. The card lowers its clock
//   as it draws more power, so traffic costs speed even where its latency is hidden.
// - The L2 cache is told to keep only what the next wave begins with, and each GPC stays with the same rows of A.
// - The set-up, and the first slices' way from memory, overlap the end of the stream's previous kernel.
//
// hopper.py puts the macros, the headers hopper_*.cuh and the wgmma instructions in front of this file.

constexpr int ROW_BYTES = 128, CONSUMER_WARPS = 8;
constexpr int TILE_N = 256, TILE_K = ROW_BYTES / INPUT_BYTES, HALF_N = TILE_N / 2;
constexpr int A_BYTES = TILE_M * ROW_BYTES, STAGE_BYTES = A_BYTES + TILE_N * ROW_BYTES;
constexpr int PIECE_N = ROW_BYTES / OUTPUT_BYTES, PIECE_BYTES = 16 * ROW_BYTES;  // what a warp stores at a time
constexpr int PIECES = TILE_N / PIECE_N, HELD = OVERLAP ? 4 : 0;                 // so many fit the spare registers
// These three count slices.
constexpr int STORE_GAP = 4;   // between two pieces, so that the stores of all SMs do not crowd out the loads
constexpr int SLACK = 4;       // by which a block reports a tile early, so that the news is out when it is needed
constexpr int PREFETCHED = 2;  // more would delay the first

__device__ constexpr int words(int columns) { return columns * OUTPUT_BYTES / 8; }  // of output, in each thread
__device__ constexpr bool ends_in_halves(int width) { return STAGGER_END && PIECES == 4 && width >= 3 * PIECE_N; }

// Shared memory holds the stages, a piece for each consumer warp, two barriers a stage, and the seat's barrier and word.
extern __shared__ __align__(1024) char shared[];
constexpr int PIECES_AT = STAGES * STAGE_BYTES, BARRIERS_AT = PIECES_AT + CONSUMER_WARPS * PIECE_BYTES;
constexpr int SEAT_AT = BARRIERS_AT + 16 * STAGES;

__device__ __forceinline__ u32 shared_address(int offset) { return u32(__cvta_generic_to_shared(shared)) + offset; }
__device__ __forceinline__ int lane() { return threadIdx.x % 32; }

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

// The rows of B that one block of the cluster loads: whole groups of 8, which is the swizzle's period.
__device__ constexpr int share_of_b(int width) { return (width + 8 * CLUSTER - 1) / (8 * CLUSTER) * 8; }

__device__ __forceinline__ u64 when_not_kept() { return KEEP_IN_L2 ? evict_first() : evict_normally(); }

// The L2 cache is coherent, so it may fetch the first slices while the previous kernel can still write to them.
// About eight clusters share each slice, and one of them asks.
__device__ __forceinline__ void prefetch_slices(const TensorMap& a, const TensorMap& b, Epilogue epilogue, Tile tile,
                                                int slices) {
  const int slice = (tile.row / (CLUSTER * TILE_M) + tile.column / TILE_N) % 8;
  if (slice >= min(slices, PREFETCHED)) return;
  tma_prefetch(a, tile.row, slice * TILE_K, when_not_kept());
  tma_prefetch(b, epilogue.row_of_b(tile, rank() * share_of_b(TILE_N)), slice * TILE_K, when_not_kept());
}

__device__ __forceinline__ void produce(const TensorMap& a, const TensorMap& wide_b, const TensorMap& tail_b,
                                        const Schedule& schedule, Epilogue epilogue, Tile next) {
  Stage stage;
  const u64 keep = evict_normally(), drop = when_not_kept();
#pragma unroll 1
  for (int wave = 0; wave < schedule.waves; ++wave) {
    const Tile tile = next;
    const TensorMap& b = schedule.is_wide(wave) ? wide_b : tail_b;
    const int b_rows = schedule.is_wide(wave) ? share_of_b(TILE_N) : share_of_b(TAIL_N), b_first = rank() * b_rows;
    const bool backwards = ALTERNATE_K && wave % 2;  // to begin with the slices that the last wave left in the L2 cache
    if (KEEP_PACE && wave > 0) schedule.keep_pace(wave);
#pragma unroll 1
    for (int left = schedule.slices; left > 0; --left, stage.advance()) {
      const int k = (backwards ? left - 1 : schedule.slices - left) * TILE_K;
      const u64 for_a = left <= tile.a_kept ? keep : drop, for_b = left <= tile.b_kept ? keep : drop;
      barrier_wait(stage.emptied(), stage.parity ^ 1);
      barrier_expect(stage.filled(), A_BYTES + CLUSTER * b_rows * ROW_BYTES);
      await_previous_kernel();  // as late as can be; it costs nothing once that has ended
      tma_load<CLUSTER>(stage.b() + b_first * ROW_BYTES, b, epilogue.row_of_b(tile, b_first), k, stage.filled(), for_b);
      tma_load<1>(stage.a(), a, tile.row, k, stage.filled(), for_a);
      if (left == min(schedule.slices, SLACK)) {
        if (KEEP_PACE) schedule.report_tile();
        if (wave + 1 < schedule.waves) next = schedule.tile(wave + 1);
      }
    }
  }
  // The block must outlive the last arrivals from the cluster's other blocks.
  for (int i = 0; i < STAGES; ++i, stage.advance()) barrier_wait(stage.emptied(), stage.parity ^ 1);
}

// A last piece that would be too wide moves left, and writes some columns a second time.
__device__ __forceinline__ int column_of(int piece, int width) { return min(piece * PIECE_N, width - PIECE_N); }

// Where TMA expects that byte of that row.
__device__ __forceinline__ int swizzled(int row, int byte) { return row * ROW_BYTES + (byte ^ row % 8 * 16); }

struct Consumer {
  const TensorMap& c;
  const Schedule& schedule;
  const Epilogue epilogue;
  const int warp;
  Stage stage;
  // A finished tile, piece by piece: for every 8 columns, a pair in row lane / 4 of the warp's 16 rows, and the pair
  // 8 rows below.
  u32 result[words(TILE_N)];
  int held_wave = -1;

  __device__ u32 own_piece() const { return shared_address(PIECES_AT + warp * PIECE_BYTES); }
  __device__ u32 own_rows(int ahead) const {
    return shared_address((stage.index + ahead) % STAGES * STAGE_BYTES + warp * PIECE_BYTES);
  }
  __device__ void sync_warpgroup() const { asm volatile("bar.sync %0, 128;" ::"r"(1 + warp / 4) : "memory"); }

  // A slice is spent once every warp of the warpgroup has multiplied it, and they multiply together.
  __device__ void release(u32 emptied) const { barrier_arrive_at<CLUSTER>(emptied, threadIdx.x % 128); }

  __device__ __forceinline__ void store_piece(Tile tile, int width, int piece, u32 staging) {
#pragma unroll
    for (int byte = 0; byte < ROW_BYTES; byte += 32) {
      const int r = words(piece * PIECE_N) + byte / 8;
      if constexpr (OUTPUT_BYTES == 2) {
        const int repeated = ADDS ? words(piece * PIECE_N - column_of(piece, width)) : 0;  // they must add nothing
        auto word = [&](int i) { return byte / 8 + i < repeated ? 0 : epilogue.scaled(result[r + i]); };
        stmatrix(staging + swizzled(lane() % 16, byte + lane() / 16 * 16), word(0), word(1), word(2), word(3));
      } else {
        const u32 to = staging + swizzled(lane() / 4, byte + lane() % 4 * 8);
        store_pair(to, result[r], result[r + 1]);
        store_pair(to + 8 * ROW_BYTES, result[r + 2], result[r + 3]);
      }
    }
    send(tile.row, tile.column + column_of(piece, width), staging);
  }

  // A gated tile gives half as many columns. They are staged a quarter at a time, and sent when they fill a piece.
  __device__ __forceinline__ void store_gated_quarter(Tile tile, int quarter) {
    constexpr int COLUMNS = HALF_N / 4, QUARTERS_IN_A_PIECE = ROW_BYTES / (COLUMNS * INPUT_BYTES);
    const int place = quarter % QUARTERS_IN_A_PIECE, first = words(quarter * COLUMNS);
    auto word = [&](int i) { return epilogue.gated(result[first + i], result[first + i + words(HALF_N)]); };
#pragma unroll
    for (int i = 0; i < words(COLUMNS); i += INPUT_BYTES == 2 ? 4 : 1) {
      const int byte = (place * COLUMNS + i / 2 * 8) * INPUT_BYTES;
      if constexpr (INPUT_BYTES == 2) {
        const u32 to = own_piece() + swizzled(lane() % 16, byte + lane() / 16 * 16);
        stmatrix(to, word(i), word(i + 1), word(i + 2), word(i + 3));
      } else {
        store_half_word(own_piece() + swizzled(lane() / 4 + i % 2 * 8, byte + lane() % 4 * 2), word(i));
      }
    }
    if (place == QUARTERS_IN_A_PIECE - 1) send(tile.row, tile.column / 2 + (quarter - place) * COLUMNS, own_piece());
  }

  __device__ __forceinline__ void send(int tile_row, int column, u32 staging) const {
    fence_for_tma();
    __syncwarp();
    if (lane() == 0) tma_store<ADDS>(c, tile_row + 16 * warp, column, staging);
  }

  __device__ __forceinline__ void store_held(int first, int end) {
    const int width = TAIL_WAVES == 1 || schedule.is_wide(held_wave) ? TILE_N : TAIL_N;
#pragma unroll
    for (int piece = first; piece < end; ++piece) {
      if (piece * PIECE_N >= width) break;
      tma_store_wait<0>();
      if constexpr (GATED) {
        store_gated_quarter(schedule.tile(held_wave), piece);
      } else {
        store_piece(schedule.tile(held_wave), width, piece, own_piece());
      }
    }
  }

  template <int COUNT>
  __device__ __forceinline__ void take_result(const SUM (&sums)[COUNT], int column = 0) {
#pragma unroll
    for (int piece = 0; piece * PIECE_N < 2 * COUNT; ++piece) {
      const int to = words(column + piece * PIECE_N), from = words(column_of(piece, 2 * COUNT));
#pragma unroll
      for (int i = 0; i < words(PIECE_N); ++i) result[to + i] = output_word(sums, from + i);
    }
  }

  template <int COUNT>
  __device__ __forceinline__ void multiply_slice(SUM (&sums)[COUNT], Stage from, int column, bool adds) {
    const u64 a = matrix_at(from.a() + warp / 4 * 64 * ROW_BYTES), b = matrix_at(from.b() + column * ROW_BYTES);
    barrier_wait(from.filled(), from.parity);
    wgmma_begin();
#pragma unroll
    for (int byte = 0; byte < ROW_BYTES; byte += 32) wgmma(sums, a + byte / 16, b + byte / 16, adds || byte > 0);
    wgmma_commit();
  }

  // Sums up a tile's first slices, and meanwhile stores what is held of the tile before.
  template <int COUNT>
  __device__ __forceinline__ void multiply(SUM (&sums)[COUNT], int slices) {
    u32 in_use = 0;
    int slice = 0;
#pragma unroll
    for (int piece = 0; piece <= HELD; ++piece) {
      const int end = piece < HELD ? min(slices, (piece + 1) * STORE_GAP) : slices;
#pragma unroll 1
      for (; slice < end; ++slice, stage.advance()) {
        multiply_slice(sums, stage, 0, slice > 0);
        wgmma_wait<1>();  // for the slice before this one
        if (slice > 0) release(in_use);
        in_use = stage.emptied();
      }
      if (piece < HELD && held_wave >= 0) store_held(piece, piece + 1);
    }
    wgmma_wait<0>();
    release(in_use);
  }

  // Adds the last slices to some of the columns. The first warpgroup goes first, and from then on they take turns.
  template <int COLUMN, int WIDTH>
  __device__ __forceinline__ void finish_columns(const SUM* sums, int slices) {
    SUM part[WIDTH / 2];
#pragma unroll
    for (int i = 0; i < WIDTH / 2; ++i) part[i] = in_another_register(sums[COLUMN / 2 + i]);
    if (COLUMN == 0 && warp >= 4) asm volatile("bar.sync 3, 256;");
    Stage from = stage;
#pragma unroll 1
    for (int slice = 0; slice < slices; ++slice, from.advance()) multiply_slice(part, from, COLUMN, true);
    if (COLUMN == 0 && warp < 4) asm volatile("bar.arrive 3, 256;");
    wgmma_wait<0>();
    take_result(part, COLUMN);
    sync_warpgroup();
  }

  // No next tile hides these stores. They leave together, through the warp's own rows of A in stages that are spent.
  template <int WIDTH>
  __device__ __forceinline__ void last_tile(Tile tile) {
    SUM sums[WIDTH / 2];
    if constexpr (ends_in_halves(WIDTH)) {
      const int ending = min(STAGES - 1, schedule.slices - 1);
      multiply(sums, schedule.slices - ending);
      finish_columns<0, HALF_N>(sums, ending);
      tma_store_wait<0>();
      store_piece(tile, WIDTH, 0, own_piece());
      store_piece(tile, WIDTH, 1, own_rows(STAGES - 1));
      finish_columns<HALF_N, WIDTH - HALF_N>(sums, ending);
      store_piece(tile, WIDTH, 2, own_rows(0));
      if (WIDTH > 3 * PIECE_N) store_piece(tile, WIDTH, 3, own_rows(1));
      for (int slice = 0; slice < ending; ++slice, stage.advance()) release(stage.emptied());
    } else {
      multiply(sums, schedule.slices);
      take_result(sums);
      sync_warpgroup();
#pragma unroll
      for (int piece = 0; piece * PIECE_N < WIDTH; ++piece) {
        if (piece >= STAGES) tma_store_wait<STAGES - 1>();
        store_piece(tile, WIDTH, piece, own_rows(piece));
      }
    }
  }

  template <int WIDTH>
  __device__ __forceinline__ void hold_tile(int wave) {
    SUM sums[WIDTH / 2];
    multiply(sums, schedule.slices);
    take_result(sums);
    held_wave = wave;
    store_held(HELD, PIECES);
  }

  __device__ __forceinline__ void run() {
    int wave = 0;
    for (; schedule.is_wide(wave); ++wave) hold_tile<TILE_N>(wave);
#pragma unroll 1
    for (int i = 1; i < TAIL_WAVES; ++i, ++wave) hold_tile<TAIL_N>(wave);
    if constexpr (GATED) {  // it needs both halves of the tile at once
      hold_tile<TILE_N>(wave);
      store_held(0, HELD);
    } else {
      last_tile<TAIL_N>(schedule.tile(wave));
    }
    tma_store_wait<0>();
  }
};

extern "C" __global__ void __launch_bounds__(32 * CONSUMER_WARPS + 128, 1) __cluster_dims__(CLUSTER, 1, 1)
gemm(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap wide_b,
     const __grid_constant__ TensorMap tail_b, const __grid_constant__ TensorMap c, const Tile* tiles,
     const int* first_seat_of_sm, Counters* counters, int waves, int slices, Epilogue epilogue,
     const __grid_constant__ FirstWave first_wave) {
  const u32 seat_barrier = shared_address(SEAT_AT);
  const Schedule schedule{first_wave, tiles, counters, waves, slices, seat_barrier, seat_barrier + 8};
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // tells the compiler that it is uniform
  if (threadIdx.x == 0) {
    for (Stage stage; stage.parity == 0; stage.advance()) {
      barrier_init(stage.filled(), 1);
      barrier_init(stage.emptied(), CLUSTER * CONSUMER_WARPS / 4);
    }
    barrier_init(seat_barrier, 1);
  }
  publish_barriers();
  let_next_kernel_start();

  // The consumers need the registers that the producer's warpgroup does not. Since they write to global memory only
  // results of the producer's loads, its wait for the previous kernel covers them.
  if (warp >= CONSUMER_WARPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    const int job = warp - CONSUMER_WARPS;
    const Tile first = schedule.tile(0);
    if (job == 1 && PREFETCH && elect_one()) prefetch_slices(a, wide_b, epilogue, first, slices);
    if (job == 2 && elect_one()) prefetch_map(wide_b), prefetch_map(a), prefetch_map(tail_b), prefetch_map(c);
    await_barriers();
    if (job == 0 && elect_one()) produce(a, wide_b, tail_b, schedule, epilogue, first);
    if (job == 3 && schedule.has_seats() && elect_one()) schedule.take_seat(first_seat_of_sm);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    await_barriers();
    Consumer consumer{c, schedule, epilogue, warp};
    consumer.run();
  }
}

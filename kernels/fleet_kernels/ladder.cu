// C = A × Bᵀ on mma.sync tensor cores (sm_80 and newer). A is M × K and B is N × K, both stored along K.
//
// A block computes a TILE_M × TILE_N tile of C, and each of its warps keeps a part of that tile in registers.
// The macros, which come from variants.py, switch one technique each:
//
//   STAGES 0     Warps read their fragments from global memory, 4 bytes a thread.
//   STAGES 1     The block copies a slice of A and B to shared memory, 16 bytes a thread, and its warps share it.
//   STAGES 2+    cp.async fills the next slices while the tensor cores work on this one.
//   LAYOUT       ldmatrix reads 16 bytes from each of 8 rows. In FLAT rows they fall on the same banks, and take turns.
//                SWIZZLED permutes a row's 16-byte pieces by XOR, and ROTATED turns each row further than the last.
//   INTERLEAVED  The next fragments load during this step's products, and the copies are spread between the steps,
//                so a warp has products to issue on both sides of the barrier.
//   WIDE_STORES  The result passes through shared memory, so that a warp writes whole rows, 16 bytes a thread.

using u32 = unsigned;
enum Layout { FLAT, SWIZZLED, ROTATED };

constexpr int THREADS = 32 * WARPS_M * WARPS_N;
constexpr int WARP_M = TILE_M / WARPS_M, WARP_N = TILE_N / WARPS_N;
constexpr int MMAS_M = WARP_M / 16, MMAS_N = WARP_N / 8;  // one mma multiplies 16 × 16 by 16 × 8
constexpr int SLICES = K / TILE_K, STEPS = TILE_K / 16;
constexpr int PIECES = TILE_K / 8;  // of 16 bytes, in a row of a slice
constexpr int PITCH = 16 * PIECES;
constexpr int STAGE_BYTES = (TILE_M + TILE_N) * PITCH;  // A's rows, then B's
constexpr int ROWS_PER_COPY = THREADS / PIECES, COPIES = (TILE_M + TILE_N) / ROWS_PER_COPY;
constexpr size_t ROW_BYTES = 2 * size_t(K);
constexpr int GROUP = 8;  // rows of tiles that run together, and share their slices in the L2 cache

struct Fragments {
  u32 a[MMAS_M][4], b[MMAS_N][2];
};

// A thread's share of a 16 × 8 piece of C: two neighbours in row lane / 4, and the two that lie 8 rows below.
#if ACCUMULATOR_BYTES == 4
struct Sum {
  float x[4];
  __device__ void add(const u32 (&a)[4], const u32 (&b)[2]) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." INPUT "." INPUT ".f32"
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(x[0]), "+f"(x[1]), "+f"(x[2]), "+f"(x[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
  __device__ void store_pair(char* to, int lower) const {
    if constexpr (OUTPUT_BYTES == 4) {
      *(float2*)to = {x[2 * lower], x[2 * lower + 1]};
    } else {
      asm("cvt.rn." INPUT "x2.f32 %0, %1, %2;" : "=r"(*(u32*)to) : "f"(x[2 * lower + 1]), "f"(x[2 * lower]));
    }
  }
};
#else
struct Sum {
  u32 x[2];
  __device__ void add(const u32 (&a)[4], const u32 (&b)[2]) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};"
                 : "+r"(x[0]), "+r"(x[1])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
  __device__ void store_pair(char* to, int lower) const { *(u32*)to = x[lower]; }
};
#endif
using Sums = Sum[MMAS_M][MMAS_N];

extern __shared__ __align__(128) char shared[];

__device__ __forceinline__ int lane() { return threadIdx.x % 32; }
__device__ __forceinline__ int warp() { return threadIdx.x / 32; }
__device__ __forceinline__ int warp_row() { return warp() / WARPS_N * WARP_M; }
__device__ __forceinline__ int warp_column() { return warp() % WARPS_N * WARP_N; }
__device__ __forceinline__ u32 shared_address(int offset) { return u32(__cvta_generic_to_shared(shared)) + offset; }

// Where a piece lies in its stage. Every layout repeats after 8 rows.
__device__ __forceinline__ int place(u32 row, u32 piece) {
  if constexpr (LAYOUT == SWIZZLED) piece ^= row * PIECES / 8 % PIECES;
  if constexpr (LAYOUT == ROTATED) piece = (piece + row * PIECES / 8) % PIECES;
  return row * PITCH + 16 * piece;
}

__device__ __forceinline__ void multiply(Sums& sums, const Fragments& f) {
#pragma unroll
  for (int i = 0; i < MMAS_M; ++i) {
#pragma unroll
    for (int step = 0; step < MMAS_N; ++step) {
      const int j = i % 2 ? MMAS_N - 1 - step : step;  // back and forth: each mma shares an operand with the last
      sums[i][j].add(f.a[i], f.b[j]);
    }
  }
}

// Copies one of `parts` parts of a slice from the block's rows of A and B.
__device__ __forceinline__ void copy(const char* a, const char* b, int slice, int stage, int part = 0, int parts = 1) {
  const int row = threadIdx.x / PIECES, piece = threadIdx.x % PIECES;
  const u32 start = row * u32(ROW_BYTES) + 16 * piece + slice * (2 * TILE_K);
#pragma unroll
  for (int i = COPIES * part / parts; i < COPIES * (part + 1) / parts; ++i) {
    const int rows = i * ROWS_PER_COPY;
    const char* from = rows < TILE_M ? a + start + rows * ROW_BYTES : b + start + (rows - TILE_M) * ROW_BYTES;
    const int to = stage * STAGE_BYTES + place(row, piece) + rows * PITCH;
    if constexpr (STAGES == 1) {
      *(uint4*)(shared + to) = *(const uint4*)from;
    } else {
      // Beyond the last slice it reads nothing and writes zeros. A branch would part the copies from the products.
      asm volatile("{ .reg .pred beyond; setp.ge.s32 beyond, %2, %3;"
                   "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, beyond; }"
                   :: "r"(shared_address(to)), "l"(from), "r"(slice), "n"(SLICES) : "memory");
    }
  }
}

__device__ __forceinline__ void close_slice() { asm volatile("cp.async.commit_group;" ::: "memory"); }

__device__ __forceinline__ void await_oldest_slice() {
  asm volatile("cp.async.wait_group %0;" ::"n"(STAGES > 2 ? STAGES - 2 : 0) : "memory");
  __syncthreads();
}

__device__ __forceinline__ void ldmatrix(u32& r0, u32& r1, u32& r2, u32& r3, int offset) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r0), "=r"(r1), "=r"(r2), "=r"(r3) : "r"(shared_address(offset)) : "memory");
}

__device__ __forceinline__ void load(Fragments& f, int stage, int step) {
  const int a = stage * STAGE_BYTES + place(warp_row() + lane() % 16, 2 * step + lane() / 16);
  const int b_row = TILE_M + warp_column() + lane() % 8 + lane() / 16 * 8;
  const int b = stage * STAGE_BYTES + place(b_row, 2 * step + lane() / 8 % 2);
#pragma unroll
  for (int j = 0; j < MMAS_N; j += 2) ldmatrix(f.b[j][0], f.b[j][1], f.b[j + 1][0], f.b[j + 1][1], b + 8 * j * PITCH);
#pragma unroll
  for (int i = 0; i < MMAS_M; ++i) ldmatrix(f.a[i][0], f.a[i][1], f.a[i][2], f.a[i][3], a + 16 * i * PITCH);
}

__device__ __forceinline__ void multiply_slice(Sums& sums, int stage) {
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    Fragments f;
    load(f, stage, step);
    multiply(sums, f);
  }
}

__device__ __forceinline__ void sum_direct(Sums& sums, const char* a, const char* b) {
  a += (warp_row() + lane() / 4) * ROW_BYTES + lane() % 4 * 4;
  b += (warp_column() + lane() / 4) * ROW_BYTES + lane() % 4 * 4;
#pragma unroll 2
  for (int k = 0; k < K; k += 16, a += 32, b += 32) {
    Fragments f;
#pragma unroll
    for (int i = 0; i < 4 * MMAS_M; ++i)
      f.a[i / 4][i % 4] = *(const u32*)(a + (i / 4 * 16 + i % 2 * 8) * ROW_BYTES + i / 2 % 2 * 16);
#pragma unroll
    for (int j = 0; j < 2 * MMAS_N; ++j) f.b[j / 2][j % 2] = *(const u32*)(b + j / 2 * 8 * ROW_BYTES + j % 2 * 16);
    multiply(sums, f);
  }
}

__device__ __forceinline__ void sum_staged(Sums& sums, const char* a, const char* b) {
#pragma unroll 1
  for (int slice = 0; slice < SLICES; ++slice) {
    copy(a, b, slice, 0);
    __syncthreads();
    multiply_slice(sums, 0);
    __syncthreads();
  }
}

__device__ __forceinline__ void start_pipeline(const char* a, const char* b) {
#pragma unroll
  for (int slice = 0; slice < STAGES - 1; ++slice) {
    copy(a, b, slice, slice);
    close_slice();
  }
}

__device__ __forceinline__ void advance(int& reading, int& filling) {
  filling = reading;
  reading = reading == STAGES - 1 ? 0 : reading + 1;
}

__device__ __forceinline__ void sum_pipelined(Sums& sums, const char* a, const char* b) {
  start_pipeline(a, b);
  int reading = 0, filling = STAGES - 1;
#pragma unroll 1
  for (int slice = 0; slice < SLICES; ++slice) {
    await_oldest_slice();  // its barrier also shows that every warp has left the stage that is filled next
    copy(a, b, slice + STAGES - 1, filling);
    close_slice();
    multiply_slice(sums, reading);
    advance(reading, filling);
  }
}

__device__ __forceinline__ void sum_interleaved(Sums& sums, const char* a, const char* b) {
  start_pipeline(a, b);
  int reading = 0, filling = STAGES - 1;
  Fragments f[2];
  await_oldest_slice();
  load(f[0], reading, 0);
  copy(a, b, STAGES - 1, filling, 0, STEPS);
#pragma unroll 1
  for (int slice = 0; slice < SLICES; ++slice) {
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const int next = (step + 1) % STEPS;
      if (next == 0) {  // the slice's last fragments are in registers, so its stage is free one step early
        close_slice();
        await_oldest_slice();
        advance(reading, filling);
      }
      load(f[next % 2], reading, next);
      copy(a, b, slice + STAGES - (next != 0), filling, next, STEPS);
      multiply(sums, f[step % 2]);
    }
  }
}

// Writes one row of a warp's mma results, 16 × WARP_N elements.
__device__ __forceinline__ void store_rows(const Sum (&sums)[MMAS_N], char* to, size_t pitch) {
  to += lane() / 4 * pitch + lane() % 4 * 2 * OUTPUT_BYTES;
#pragma unroll
  for (int j = 0; j < MMAS_N; ++j) {
    sums[j].store_pair(to + 8 * j * OUTPUT_BYTES, 0);
    sums[j].store_pair(to + 8 * j * OUTPUT_BYTES + 8 * pitch, 1);
  }
}

__device__ __forceinline__ void store(const Sums& sums, char* c) {
  constexpr size_t C_PITCH = size_t(N) * OUTPUT_BYTES;
  constexpr int STAGING_PITCH = (WARP_N + 8) * OUTPUT_BYTES, ROW_PIECES = WARP_N * OUTPUT_BYTES / 16;
  static_assert(!WIDE_STORES || THREADS / 32 * 16 * STAGING_PITCH <= STAGES * STAGE_BYTES);
  c += warp_row() * C_PITCH + warp_column() * OUTPUT_BYTES;
  if constexpr (STAGES > 1) asm volatile("cp.async.wait_all;" ::: "memory");
  if constexpr (WIDE_STORES) __syncthreads();
#pragma unroll
  for (int i = 0; i < MMAS_M; ++i, c += 16 * C_PITCH) {
    if constexpr (WIDE_STORES) {
      char* staging = shared + warp() * 16 * STAGING_PITCH;
      store_rows(sums[i], staging, STAGING_PITCH);
      __syncwarp();
#pragma unroll
      for (int first = 0; first < 16; first += 32 / ROW_PIECES) {
        const int row = first + lane() / ROW_PIECES, byte = lane() % ROW_PIECES * 16;
        *(uint4*)(c + row * C_PITCH + byte) = *(const uint4*)(staging + row * STAGING_PITCH + byte);
      }
      __syncwarp();
    } else {
      store_rows(sums[i], c, C_PITCH);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
gemm(const char* __restrict__ a, const char* __restrict__ b, char* __restrict__ c) {
  constexpr int TILES_M = M / TILE_M, TILES_N = N / TILE_N;
  const int first = blockIdx.x / (GROUP * TILES_N) * GROUP, within = blockIdx.x % (GROUP * TILES_N);
  const int height = min(GROUP, TILES_M - first);
  const size_t row = (first + within % height) * TILE_M, column = within / height * TILE_N;
  a += row * ROW_BYTES;
  b += column * ROW_BYTES;

  Sums sums = {};
  if constexpr (STAGES == 0) sum_direct(sums, a, b);
  else if constexpr (STAGES == 1) sum_staged(sums, a, b);
  else if constexpr (INTERLEAVED) sum_interleaved(sums, a, b);
  else sum_pipelined(sums, a, b);
  store(sums, c + (row * N + column) * OUTPUT_BYTES);
}

// How a block of hopper.cu learns its tiles, and when it may begin them. schedule.py decides what they are.
//
// A wave has one tile for each cluster, listed by seat. Each GPC has a run of seats, whose tiles share their rows of A.

constexpr int MOST_CLUSTERS = MOST_SMS / CLUSTER;
constexpr int SEATED_FROM = 16;  // slices: a shorter first wave would be over before every cluster has a seat

struct alignas(16) Tile {
  int row, column;
  int a_kept, b_kept;  // how many of its last slices the L2 cache is to keep for the next wave
};

// A copy among the kernel's arguments, which spares the first loads a trip to memory.
struct FirstWave {
  Tile tiles[MOST_CLUSTERS];
};

// It starts as zeros, and a launch leaves it fit for the next.
struct Counters {
  u32 progress;  // how many tiles the blocks have nearly loaded
  u32 arrivals;  // of clusters, over two launches
  u32 taken[MOST_CLUSTERS];
};

__device__ __forceinline__ int rank() { return blockIdx.x % CLUSTER; }
__device__ __forceinline__ int cluster() { return blockIdx.x / CLUSTER; }
__device__ __forceinline__ int clusters() { return gridDim.x / CLUSTER; }

struct Schedule {
  const FirstWave& first_wave;
  const Tile* tiles;  // for each wave, one for each seat
  Counters* counters;
  int waves, slices;
  u32 seat_barrier, seat_word;

  __device__ bool is_wide(int wave) const { return wave < waves - TAIL_WAVES; }
  __device__ bool has_seats() const { return ROWS_BY_GPC && waves > 1 && slices >= SEATED_FROM; }

  // Only a running cluster knows which GPC it is in. It takes that GPC's first free seat, or failing that any other,
  // so every seat is taken once wherever the clusters run. This goes on beside the first wave, which needs no seats.
  __device__ void take_seat(const int* first_seat_of_sm) const {
    barrier_expect(seat_barrier, sizeof(int));
    if (rank() > 0) return;
    await_previous_kernel();
    const u32 launch = 1 + atomicInc(&counters->arrivals, 2 * clusters() - 1) / clusters();
    int seat = first_seat_of_sm[sm_id() % MOST_SMS];
    while (atomicExch(&counters->taken[seat], launch) == launch) seat = (seat + 1) % clusters();
    for (int block = 0; block < CLUSTER; ++block) send_word(block, seat_word, seat, seat_barrier);
  }

  __device__ int seat() const {
    if (!has_seats()) return cluster();
    barrier_wait(seat_barrier, 0);
    return load_word(seat_word);
  }

  __device__ Tile tile(int wave) const {
    Tile tile = first_wave.tiles[cluster()];
    if (wave > 0) tile = tiles[wave * clusters() + seat()];
    tile.row += rank() * TILE_M;
    return tile;
  }

  __device__ void report_tile() const { atomicInc(&counters->progress, waves * gridDim.x - 1); }

  // GPCs run at clocks up to 2% apart. Once they drift, a slice has left the L2 cache before its last reader comes.
  // So a block that is ahead waits for the others, but not for ever: they may not be running yet.
  __device__ void keep_pace(int wave) const {
    const volatile u32& progress = counters->progress;
    for (int tries = 0; tries < 64 && progress < wave * gridDim.x; ++tries) __nanosleep(200);
  }
};

// What hopper.cu can do to a finished tile as it stores it, to spare a model a pass over memory. The words are pairs
// of bf16. This work goes on beside the next tile's products.

struct Epilogue {
  float scale;     // if SCALED: a power of two, by which the rounded sums are multiplied exactly
  int gated_rows;  // if GATED: half of B's rows. A tile then has 128 of the first half, and the same of the second

  // The first row of B that this block loads for a tile, if the cluster's blocks before it load `before` rows.
  __device__ int row_of_b(Tile tile, int before) const {
    return GATED ? tile.column / 2 + rank() * gated_rows : tile.column + before;
  }

  __device__ u32 scaled(u32 word) const {
    if (SCALED) asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(word) : "r"(__float_as_uint(scale) / 0x10000 * 0x10001));
    return word;
  }

  // SwiGLU of two pairs, in the inputs' type: a pair of fp8 fills half of the word.
  __device__ u32 gated(u32 gates, u32 ups) const {
    gates = scaled(gates), ups = scaled(ups);
    const float low = swiglu(gates << 16, ups << 16), high = swiglu(gates & 0xffff0000, ups & 0xffff0000);
    u32 word;
    if constexpr (INPUT_BYTES == 2) {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    } else {
      asm("{ .reg .b16 pair; cvt.rn.satfinite.e4m3x2.f32 pair, %1, %2; cvt.u32.u16 %0, pair; }"
          : "=r"(word) : "f"(high), "f"(low));
    }
    return word;
  }

  // x × sigmoid(x) is h + h × tanh(h) for h = x / 2, which takes one slow instruction and not two.
  static __device__ float swiglu(u32 gate, u32 up) {
    const float half = 0.5f * __uint_as_float(gate);
    float tangent;
    asm("tanh.approx.f32 %0, %1;" : "=f"(tangent) : "f"(half));
    return (half + half * tangent) * __uint_as_float(up);
  }
};

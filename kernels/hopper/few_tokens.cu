// FP8 matmuls that are bound by reading their weights: the experts' (GROUPED) and dense layers. Compiled for each
// OUT_TYPE, TOKENS, GROUPED, GATED and FP4. With FP4 the weights have 4 bits, and a scale for each row and step.
//
// The weights are the 64 rows of the matrix instruction and the tokens its columns, so tokens are padded only to a
// multiple of 8. Two warpgroups multiply. Of a third, one warp fetches the weights and three gather the tokens:
//
//     fetchers --loaded--> multipliers --used--> fetchers
//
// A launch starts while the kernel before it still runs. Where it can know which weights it needs, it fills its
// stages with them, and only the tokens wait. A block takes over half of the shared memory even when it could do
// with less, or such a launch would put two blocks on some multiprocessors and none on others.
#include "few_tokens_fp4.cuh"
#include "few_tokens_store.cuh"

constexpr int STAGES = SMALL ? 5 : 4, STEP_BYTES = 128;
constexpr int CHUNK = SMALL ? 16 : 64;                   // tokens in one matrix instruction
constexpr int GATHERERS = 96, GATHERED = GATHERERS / 8;  // tokens at a time

struct Shared {
  Block weights[STAGES][2][FP4 ? 1 : 2];  // by half, and in FP8 by the warpgroup that multiplies them
  char x[STAGES][TOKENS * STEP_BYTES];
  Transposed by_token;
  float x_scales[STAGES][TOKENS];
  alignas(FP4 ? 16 : 4) float scales[STAGES][2][FP4 ? 128 : 1];
  Barrier loaded[STAGES], used[STAGES];
  int counts[MAX_EXPERTS + 32];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
extern __shared__ Shared shared_memory[];
#define shared (shared_memory[0])

// A half's 128 rows of a step lie together, and so do their scales. Two rows make a line of the map.
INLINE void fetch_fp4(const Arguments& a, const Piece& piece, int step, u32 stage) {
  if (lane() == 0) shared.loaded[stage].expect(sizeof(shared.weights[0]));
  UNROLLED (int half = 0; half < 2; ++half) {
    int row = (piece.expert * a.steps + step) * a.height + piece.row(a, half);
    if (lane() == 0)
      copy_rows_once(address(shared.weights[stage][half]), a.weights, 0, row / 2, shared.loaded[stage]);
    copy_async(address(shared.scales[stage][half]) + 16 * lane(), (const char*)(a.scales + row) + 16 * lane(),
               false);
  }
  shared.loaded[stage].arrive_after_copies();
}

INLINE void fetch_weights(const Arguments& a) {
  u32 count = 0;
  int scale_rows = divide_up(a.height, 128);
  for (Piece piece(a, shared.counts); piece.exists(); piece.advance(a, shared.counts)) {
    int scale_row = piece.expert * scale_rows + min(piece.row(a, lane() % 2) / 128, scale_rows - 1);
    for (int step = piece.begin; step < piece.end; ++step, ++count) {
      u32 stage = count % STAGES;
      if constexpr (FP4) {
        shared.used[stage].wait(count / STAGES - 1);
        fetch_fp4(a, piece, step, stage);
        continue;
      }
      // Two steps leave together, as memory serves 256 bytes of a row sooner than twice 128.
      u32 awaited = count + (step % 2 == 0 && step + 1 < piece.end);
      shared.used[stage].wait(count / STAGES - 1);
      shared.used[awaited % STAGES].wait(awaited / STAGES - 1);
      if (lane() == 0) {
        shared.loaded[stage].expect(sizeof(shared.weights[0]));
        UNROLLED (int half = 0; half < 2; ++half)
          copy_rows_once(address(shared.weights[stage][half]), a.weights, step * STEP_BYTES,
                         piece.expert * a.height + piece.row(a, half), shared.loaded[stage]);
      }
      if (lane() < 2) copy_float_async(shared.scales[stage][lane()], a.scales + scale_row * a.steps + step);
      shared.loaded[stage].arrive_after_copies();
    }
  }
  wait_for_copies();
}

// The row of x for one of the tile's tokens, or -1 past its last.
INLINE int source_of(const Arguments& a, const Piece& piece, int token) {
  int pair = piece.pair(a, token);
  return GATED && pair >= 0 ? pair / a.pairs_per_row : pair;
}

// Rows past the last token keep what they held, which reaches only sums that nobody stores.
INLINE void gather_tokens(const Arguments& a) {
  constexpr int TURNS = (TOKENS + GATHERED - 1) / GATHERED, SCALE_TURNS = (TOKENS + GATHERERS - 1) / GATHERERS;
  u32 count = 0, thread = threadIdx.x % 128 - 32;
  int rows[TURNS], scale_rows[SCALE_TURNS];
  for (Piece piece(a, shared.counts); piece.exists(); piece.advance(a, shared.counts)) {
    if (piece.has_new_tokens) {
      UNROLLED (int i = 0; i < TURNS; ++i) rows[i] = source_of(a, piece, thread / 8 + i * GATHERED);
      UNROLLED (int i = 0; i < SCALE_TURNS; ++i) scale_rows[i] = source_of(a, piece, thread + i * GATHERERS);
    }
    if (count == 0) wait_for_earlier_kernels();
    for (int step = piece.begin; step < piece.end; ++step, ++count) {
      u32 stage = count % STAGES;
      const char* from = a.x + step * STEP_BYTES + lane() % 8 * 16;
      shared.used[stage].wait(count / STAGES - 1);
      UNROLLED (int i = 0; i < TURNS; ++i)
        if (rows[i] >= 0)
          copy_async(chunk_address((Block*)shared.x[stage], thread / 8 + i * GATHERED, lane() % 8),
                     from + i64(rows[i]) * (a.steps * STEP_BYTES), false);
      UNROLLED (int i = 0; i < SCALE_TURNS; ++i)
        if (scale_rows[i] >= 0)
          copy_float_async(&shared.x_scales[stage][thread + i * GATHERERS],
                           a.x_scales + step * a.x_rows + scale_rows[i]);
      shared.loaded[stage].arrive_after_copies();
    }
  }
  wait_for_copies();
}

// For the least N, a multiple of 8, that holds `tokens` from FIRST on. FP8 sums are scaled after every step.
template <int FIRST, int N = 8>
INLINE void add_products(Sums& sums, u32 stage, int tokens) {
  if constexpr (N < CHUNK && FIRST + N < TOKENS)
    if (tokens > FIRST + N) return add_products<FIRST, N + 8>(sums, stage, tokens);
  float products[2][32];
  u32 x = descriptor((Block*)(shared.x[stage] + FIRST * STEP_BYTES)), warpgroup = uniform(threadIdx.x / 128);
  float row_scales[2][2];  // FP4 only: [half][h]
  if constexpr (FP4) {
    u32 values[2][4][4];
    UNROLLED (int half = 0; half < 2; ++half) {
      UNROLLED (int h = 0; h < 2; ++h) row_scales[half][h] = shared.scales[stage][half][own_row(h)];
      load_fp4(values[half], shared.weights[stage][half], row_scales[half]);
      UNROLLED (auto& some : values[half]) pin(some);
      begin_products();
      multiply_narrow<N>(products[half], values[half], x);  // the first runs while the second is converted
    }
  } else {
    begin_products();
    UNROLLED (int half = 0; half < 2; ++half)
      multiply_narrow<N>(products[half], descriptor(&shared.weights[stage][half][warpgroup]), x);
  }
  finish_products();
  UNROLLED (int i = 0; i < N / 2; ++i)
    UNROLLED (int half = 0; half < 2; ++half) {
      pin(products[half][i]);
      int token = FIRST + i / 4 * 8 + lane() % 4 * 2 + i % 2;
      float of_weights = FP4 ? power_of(row_scales[half][i / 2 % 2]) : shared.scales[stage][half][0];
      float scale = of_weights * shared.x_scales[stage][token];
      float& sum = sums[FIRST / 8 + i / 4][half][i % 4];
      sum = fmaf(products[half][i], scale, sum);
    }
  if constexpr (N == CHUNK && FIRST + CHUNK < TOKENS)
    if (tokens > FIRST + CHUNK) add_products<FIRST + CHUNK>(sums, stage, tokens);
}

INLINE void multiply_pieces(const Arguments& a) {
  u32 count = 0;
  Pairs pairs;
  Piece piece(a, shared.counts);
  wait_for_earlier_kernels();  // which may still read the memory that this one writes
  for (; piece.exists(); piece.advance(a, shared.counts)) {
    if (piece.has_new_tokens)
      UNROLLED (int first = 0; first < TOKENS; first += ROUND)
        pairs[first / ROUND] = piece.pair(a, first + threadIdx.x / 8);
    int tokens = uniform(piece.tokens()), steps = uniform(piece.end - piece.begin);
    Sums sums = {};
    for (int step = 0; step < steps; ++step, ++count) {
      u32 stage = count % STAGES;
      shared.loaded[stage].wait(count / STAGES);
      fence_for_tensor_cores();
      add_products<0>(sums, stage, tokens);
      shared.used[stage].publish();
    }
    if (steps < a.steps && !complete_tile(a, piece, sums)) continue;
    if constexpr (OUT == Type::f32)
      store_float32(a, piece, sums);
    else
      store_transposed(a, piece, sums, pairs, shared.by_token);
  }
}

// The experts' second matmul must follow their first. That admits it only once the groups are written, so it can
// read them at once. With few TOKENS, half of the registers stay free for the small kernels before and after.
extern "C" __global__ __launch_bounds__(384, SMALL ? 2 : 1) void multiply(const __grid_constant__ Arguments a) {
  if (threadIdx.x < STAGES) {
    shared.loaded[threadIdx.x].init(128 + 1);  // each fetching thread's copies, and the weights
    shared.used[threadIdx.x].init(MULTIPLIERS);
    fence_for_tensor_cores();  // and for TMA
  }
  if (threadIdx.x == MULTIPLIERS) prefetch_map(a.weights);
  if (GATED) wait_for_earlier_kernels();
  admit_next_kernel();
  UNROLLED (int expert = threadIdx.x; expert < MAX_EXPERTS + 32; expert += 384)
    shared.counts[expert] = expert >= a.experts ? 0 : GROUPED ? __ldcg(a.counts + expert) : a.tokens;
  __syncthreads();
  if (uniform(threadIdx.x / 128) < 2) {
    grow_registers<SMALL ? 96 : 224>();
    multiply_pieces(a);
  } else {
    shrink_registers<SMALL ? 48 : 56>();
    if (uniform(threadIdx.x / 32) == MULTIPLIERS / 32)
      fetch_weights(a);
    else
      gather_tokens(a);
  }
}

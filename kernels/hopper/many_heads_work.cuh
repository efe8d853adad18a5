// What the three roles share: the arguments, shared memory, and the walk over a block's pieces.
#pragma once
#include "many_heads_ptx.cuh"

constexpr Type QUERY = Type::QUERY_TYPE, STORAGE = Type::STORAGE_TYPE;
constexpr bool QUANTISED = STORAGE == Type::e4m3 || STORAGE == Type::e5m2;
constexpr Type LATENT = QUANTISED ? Type::f16 : STORAGE;  // of latents and weights, in shared memory
constexpr Type ROPE = QUANTISED ? Type::bf16 : STORAGE;
constexpr int QUERY_BYTES = 1152, ROW_BYTES = QUANTISED ? 656 : 1152;
constexpr int SCALE_OFFSET = 512, ROPE_OFFSET = ROW_BYTES - 128;

// Mirrors `Arguments` in many_heads.py. A column is a (query, head), as in splits.py.
struct Arguments {
  const char* q;
  const char* rows;
  const int* index;    // dense: the page table. sparse: the slots
  const int* lengths;  // dense only
  const int4* work;    // dense only: `Plan.work`
  char* out;
  float* lse;
  float* peaks;  // sparse, unquantised and unsplit only. May be null
  float* partial_out;
  float* partial_lse;
  i64 q_sequence_stride, q_query_stride, q_head_stride;  // in bytes
  i64 index_stride;
  int heads, columns, slot_count;
  float scale, empty;
  int causal_rows, skip;                  // dense only. The first query stops `causal_rows` short
  int tokens, picks, pieces, piece_rows;  // sparse only
};

// What goes with a tile of 64 rows on its way through the roles.
struct Notes {
  alignas(16) float unit[64];      // per row: the power of two that its fp16 latent is to be multiplied by
  alignas(16) float log_unit[64];  // per row: log2(unit), or -inf for a row that is absent
  alignas(16) float per_unit[64];  // per row: 2^-SUM_SHIFT / unit
  float decay[64];                 // per column: the factor for what was summed before this tile
  float norm[64];                  // per column, with a piece's last tile: the factor for the result
  Barrier loaded, weighed, mixed;
};
constexpr int SUM_SHIFT = QUANTISED ? 16 : 0;  // keeps sums of 1 / unit finite for the smallest units

constexpr int ROPE_BLOCK = 8;
struct Shared {
  Block query[10];   // latent, RoPE, and the remainder of an fp16 RoPE after rounding to bf16
  Block tile[2][9];  // latent, RoPE. Once the scores are known, the weights replace the RoPE block
  Notes notes[2];
};
extern __shared__ Shared shared_memory[];
#define shared (shared_memory[0])

// Stands in for holes and for rows past the end, whose real bytes may be NaN.
__device__ const uint4 zero_row[QUERY_BYTES / 16] = {};

// Where 8 channels stand in shared memory. 16 FP8 codes widen to two chunks, and putting those in
// different blocks keeps the stores free of bank conflicts. Queries and outputs follow suit.
INLINE int place_of(int chunk) {
  return QUANTISED ? chunk / 16 * 16 + chunk % 2 * 8 + chunk % 16 / 2 : chunk;
}

INLINE u32 lane() { return threadIdx.x % 32; }
INLINE u32 first_row_of_warp() { return threadIdx.x / 32 % 4 * 16; }
INLINE int first_column() { return blockIdx.x * 64; }

// The two of a block's columns that a thread has in its accumulators.
INLINE int own_column(int h) { return first_row_of_warp() + lane() / 4 + 8 * h; }

INLINE const char* query_of(const Arguments& a, int sequence, int column) {
  if (column >= a.columns) return (const char*)zero_row;
  return a.q + sequence * a.q_sequence_stride + column / a.heads * a.q_query_stride +
         column % a.heads * a.q_head_stride;
}

// A warp gathers its 16 rows in four passes, 8 lanes to a row. Two of those lanes own the row: they
// work out where it is, and tell the others.
INLINE int own_row() { return first_row_of_warp() + lane() % 4 * 4 + lane() / 8; }
INLINE bool is_first_owner() { return lane() % 8 < 4; }
template <class T>
INLINE T from_owner(T value, int pass) {
  return __shfl_sync(~0u, value, pass, 8);
}
// Where a lane's chunk goes in pass i.
INLINE u32 gather_address(const Block* block, int i) {
  return (chunk_address(block, first_row_of_warp() + lane() / 8, lane() % 8) ^ i % 2 * 64) + i * 4 * 128;
}

// Copies a warp's 16 rows of 16-bit values, the channels in the order of `place_of`.
template <int BLOCKS>
INLINE void copy_rows(Block* to, const char* own) {
  UNROLLED (int i = 0; i < 4; ++i) {
    const char* from = (const char*)from_owner((i64)own, i);
    UNROLLED (int b = 0; b < BLOCKS; ++b) {
      bool interleaved = QUANTISED && b < BLOCKS - 1;
      u32 own_offset = lane() % 8 * (interleaved ? 32 : 16);
      copy_async(gather_address(to, i) + b * BLOCK_BYTES,
                 from + own_offset + (interleaved ? b / 2 * 256 + b % 2 * 16 : b * 128));
    }
  }
}

// The rows of one sequence that this block attends to. Every role walks the same pieces on its own.
struct Piece {
  int item = -1;  // dense: the sequence. sparse: token * pieces + piece
  int sequence, begin, end;

  INLINE bool advance(const Arguments& a) {
    if constexpr (SPARSE) {
      item = item < 0 ? blockIdx.y : item + gridDim.y;
      sequence = item / a.pieces;
      begin = item % a.pieces * a.piece_rows;
      end = min(begin + a.piece_rows, a.picks);
      return sequence < a.tokens;
    }
    int4 work = a.work[blockIdx.y];
    work = {uniform(work.x), uniform(work.y), uniform(work.z), uniform(work.w)};
    for (item = max(item + 1, work.x); item < work.y; ++item) {
      sequence = item;
      begin = item == work.x ? work.z : 0;
      end = item == work.y - 1 ? work.w : uniform(a.lengths[item]);
      if (begin < end) return true;
    }
    return false;
  }
  INLINE bool is_whole(const Arguments& a) const {
    return SPARSE ? a.pieces == 1 : begin == 0 && end == a.lengths[item];
  }
  // The row of the output, or of the partial results, that holds the piece's column 0.
  INLINE i64 first_output(const Arguments& a, bool whole) const {
    return i64(SPARSE || whole ? item : item + blockIdx.y) * a.columns;
  }
};

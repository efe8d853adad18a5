// What the three roles share: shared memory, and how a warp gathers rows into it.
#pragma once
#include "work.cuh"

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

// Where 8 channels stand in shared memory. 16 FP8 codes widen to two chunks, and putting those in
// different blocks keeps the stores free of bank conflicts. Queries and outputs follow suit.
INLINE int place_of(int chunk) {
  return QUANTISED ? chunk / 16 * 16 + chunk % 2 * 8 + chunk % 16 / 2 : chunk;
}

INLINE u32 first_row_of_warp() { return threadIdx.x / 32 % 4 * 16; }

// The two of a block's columns that a thread has in its accumulators.
INLINE int own_column(int h) { return first_row_of_warp() + lane() / 4 + 8 * h; }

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

// What the steps of `few_heads.cu` share: a tile's layout, and what a team's warps hand each other.
#pragma once
#include "work.cuh"

constexpr int TILE = 32;

INLINE u32 quarter() { return threadIdx.x / 32 % 4; }

// Where a byte of a row's first 128 lies in a tile. Eight rows must cover all banks. FP8 rows do so as
// they lie in the pool, 656 bytes apart, and the others are swizzled.
INLINE u32 place_of(u32 row, u32 byte) { return row * ROW_BYTES + (QUANTISED ? byte : byte ^ row % 8 * 16); }

INLINE const float* scales_of(const char* tile, u32 row) {
  return (const float*)(tile + row * ROW_BYTES + SCALE_OFFSET);
}

// One column's softmax over a piece. A weight is 2^(score - reference), with scores in base 2.
struct alignas(16) Summary {
  float reference, total, peak;

  // Also gives the factors for the two sets of sums.
  INLINE void join(Summary other, float& own_factor, float& other_factor) {
    float joint = fmaxf(reference, other.reference);
    own_factor = fast_exp2(reference - joint), other_factor = fast_exp2(other.reference - joint);
    *this = {joint, own_factor * total + other_factor * other.total, fmaxf(peak, other.peak)};
  }

  INLINE void write(const Arguments& a, i64 at, bool whole) const {
    write_lse(a, at, whole, total, reference);
    if (SPARSE && !QUANTISED && a.peaks) a.peaks[at] = peak * LN_2;
  }
};

// Indexed by the lane that has the values in the products, as `multiply_in_warp` lays them out.
struct Exchange {
  float4 scores[4][4][32];                     // [quarter][8 rows][lane]: a quarter's part of each
  uint2 weights[QUANTISED ? 4 : 1][2][32][2];  // [quarter][16 rows][lane][8 rows], times its scales
  float2 decays[8];                            // [lane / 4]: for what was summed before this tile
  Summary summaries[16];                       // [column]
};

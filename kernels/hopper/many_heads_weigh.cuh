// The weigher: scores each tile against the queries, and keeps the running softmax.
#pragma once
#include "many_heads_work.cuh"

// Weights are 2^(score - reference). The reference moves only when a weight would pass 2^CEILING,
// and then so that the largest is 2^RESTING. Most tiles therefore need no rescaling of the sums.
constexpr float CEILING = 15, RESTING = 7;
constexpr bool SPLIT_ROPE = QUERY != ROPE;

template <class F>
INLINE uint4 map_pairs(uint4 v, F f) {
  return {f(v.x), f(v.y), f(v.z), f(v.w)};
}

// Rewrites one query in shared memory with an fp16 latent, divided by a power of two so that any
// magnitude fits, and returns that power. Four lanes share the work.
INLINE float normalise_query(int row) {
  auto at = [&](int block, int half) {
    return chunk_address(shared.query, row, lane() % 4 * 2 + half) + block * BLOCK_BYTES;
  };
  u32 largest[2] = {};  // latent, RoPE. Magnitudes order as integers do
  UNROLLED (int i = 0; i < 18; ++i) {
    u32& most = largest[i / 2 == ROPE_BLOCK];
    map_pairs(load_shared(at(i / 2, i % 2)),
              [&](u32 pair) { return most = __vmaxu2(most, pair & 0x7fff7fff); });
  }
  float2 latent = unpack<QUERY>(largest[0]), rope = unpack<QUERY>(largest[1]);
  float top = fmaxf(fmaxf(latent.x, latent.y), fmaxf(rope.x, rope.y) * 0x1p-40f);  // RoPE must not overflow
  int exponent = min(max(floor_log2(largest_of_four(top)), -120), 120);
  float factor = power_of_two(-exponent);
  auto scaled = [&](u32 pair) {
    float2 v = unpack<QUERY>(pair);
    return float2{v.x * factor, v.y * factor};
  };
  UNROLLED (int half = 0; half < 2; ++half) {
    uint4 chunks[9];
    UNROLLED (int b = 0; b < 9; ++b) chunks[b] = load_shared(at(b, half));
    UNROLLED (int b = 0; b < ROPE_BLOCK; ++b)
      store_shared(at(b, half), map_pairs(chunks[b], [&](u32 pair) { return pack<LATENT>(scaled(pair)); }));
    store_shared(at(ROPE_BLOCK, half),
                 map_pairs(chunks[ROPE_BLOCK], [&](u32 pair) { return pack<ROPE>(scaled(pair)); }));
    if constexpr (SPLIT_ROPE)
      store_shared(at(ROPE_BLOCK + 1, half), map_pairs(chunks[ROPE_BLOCK], [&](u32 pair) {
                     float2 exact = scaled(pair), rounded = unpack<ROPE>(pack<ROPE>(exact));
                     return pack<ROPE>(exact.x - rounded.x, exact.y - rounded.y);
                   }));
  }
  return power_of_two(exponent);
}

// The softmax of a thread's two columns over one piece. Scores are in base 2.
struct Softmax {
  float scale[2], reference[2] = {-3e38f, -3e38f}, sum[2] = {}, peak[2] = {-INFINITE, -INFINITE};

  INLINE static int row(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }
  // A per-row note, for the row of accumulator element i.
  INLINE static float note(const float* values, int i) {
    float2 pair = *(const float2*)(values + row(i & ~1));
    return i % 2 ? pair.y : pair.x;
  }

  INLINE Softmax(const Arguments& a, int sequence) {
    copy_rows<9>(shared.query, query_of(a, sequence, first_column() + own_row()));
    wait_for_copies();
    __syncwarp();
    UNROLLED (int h = 0; h < 2; ++h)
      scale[h] = a.scale * (1 / LN_2) * (QUANTISED ? normalise_query(own_column(h)) : 1);
    fence_for_tensor_cores();
    meet(1, 128);
  }

  // Scores plus log2(unit), so that the weights carry each row's unit and still fit fp16.
  INLINE void score(float (&scores)[32], const Block* tile, const Notes& notes) const {
    constexpr int NEXT = BLOCK_BYTES / 16;
    u32 q = descriptor(shared.query), k = descriptor(tile);
    float own_rope[32];
    float (&rope)[32] = QUANTISED ? own_rope : scores;
    begin_products();
    UNROLLED (int b = 0; b < ROPE_BLOCK; ++b)
      multiply_transposed<LATENT>(scores, q + b * NEXT, k + b * NEXT, b > 0);
    multiply_transposed<ROPE>(rope, q + ROPE_BLOCK * NEXT, k + ROPE_BLOCK * NEXT, !QUANTISED);
    if constexpr (SPLIT_ROPE)
      multiply_transposed<ROPE>(rope, q + (ROPE_BLOCK + 1) * NEXT, k + ROPE_BLOCK * NEXT, true);
    finish_products();
    pin(scores), pin(rope);
    UNROLLED (int i = 0; i < 32; ++i) {
      if constexpr (QUANTISED) scores[i] = fmaf(scores[i], note(notes.unit, i), rope[i]);
      scores[i] = fmaf(scores[i], scale[i / 2 % 2], note(notes.log_unit, i));
    }
  }

  // `left` counts the sequence's rows from this tile's first on.
  INLINE static void hide_later_rows(float (&scores)[32], const Arguments& a, int left) {
    UNROLLED (int h = 0; h < 2; ++h) {
      int visible = left - (a.columns - 1 - first_column() - own_column(h)) / a.heads;
      UNROLLED (int i = 0; i < 32; ++i)
        if (i / 2 % 2 == h && row(i) >= visible) scores[i] = -INFINITE;
    }
  }

  // Turns scores into weights.
  INLINE void weigh(float (&scores)[32], Notes& notes) {
    UNROLLED (int h = 0; h < 2; ++h) {
      float tops[4];
      UNROLLED (int j = 0; j < 4; ++j) {
        const float* s = scores + 8 * j + 2 * h;
        tops[j] = fmaxf(fmaxf(s[0], s[1]), fmaxf(s[4], s[5]));
      }
      float top = largest_of_four(fmaxf(fmaxf(tops[0], tops[1]), fmaxf(tops[2], tops[3])));
      peak[h] = fmaxf(peak[h], top);
      float moved = top - reference[h] > CEILING ? top - RESTING : reference[h];
      float decay = fast_exp2(reference[h] - moved);
      reference[h] = moved;
      sum[h] *= decay;
      if (lane() % 4 == 0) notes.decay[own_column(h)] = decay;
    }
    UNROLLED (int i = 0; i < 32; ++i) scores[i] = fast_exp2(scores[i] - reference[i / 2 % 2]);
    UNROLLED (int i = 0; i < 32; ++i)
      sum[i / 2 % 2] += QUANTISED ? scores[i] * note(notes.per_unit, i) : scores[i];
  }

  INLINE void finish(const Arguments& a, const Piece& piece, Notes& notes) const {
    bool whole = piece.is_whole(a);
    i64 first = piece.first_output(a, whole) + first_column();
    UNROLLED (int h = 0; h < 2; ++h) {
      float total = sum_of_four(sum[h]);
      if (lane() % 4) continue;
      notes.norm[own_column(h)] = total == 0 ? 0 : __fdividef(power_of_two(-SUM_SHIFT), total);
      if (first_column() + own_column(h) >= a.columns) continue;
      float lse = (__log2f(total) + SUM_SHIFT + reference[h]) * LN_2;
      (whole ? a.lse : a.partial_lse)[first + own_column(h)] = whole && total == 0 ? a.empty : lse;
      if (SPARSE && !QUANTISED && a.peaks) a.peaks[first + own_column(h)] = peak[h] * LN_2;
    }
  }
};

INLINE void store_weights(Block* to, const float (&w)[32]) {
  UNROLLED (int i = 0; i < 32; i += 8)
    store_matrices(chunk_address(to, first_row_of_warp() + lane() % 16, lane() / 16) ^ i * 4,
                   {pack<LATENT>(w[i], w[i + 1]), pack<LATENT>(w[i + 2], w[i + 3]),
                    pack<LATENT>(w[i + 4], w[i + 5]), pack<LATENT>(w[i + 6], w[i + 7])});
}

INLINE void weigh_tiles(const Arguments& a) {
  u32 count = 0;
  for (Piece piece; piece.advance(a);) {
    int length = SPARSE ? 0 : uniform(a.lengths[piece.sequence]);
    Softmax softmax(a, piece.sequence);
    for (int at = piece.begin; at < piece.end; at += 64, ++count) {
      Block* tile = shared.tile[count % 2];
      Notes& notes = shared.notes[count % 2];
      float scores[32];
      notes.loaded.wait(count / 2);
      if constexpr (!QUANTISED) fence_for_tensor_cores();  // the loader does not wait for its copies
      softmax.score(scores, tile, notes);
      if (!SPARSE && a.causal_rows && length - at < 64 + a.causal_rows)
        softmax.hide_later_rows(scores, a, length - at);
      softmax.weigh(scores, notes);
      meet(1, 128);  // every warp has finished with the RoPE block, and with the queries
      store_weights(tile + ROPE_BLOCK, scores);
      if (at + 64 >= piece.end) softmax.finish(a, piece, notes);
      fence_for_tensor_cores();
      notes.weighed.publish();
    }
  }
}

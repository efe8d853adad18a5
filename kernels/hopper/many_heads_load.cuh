// The loader: gathers tiles of 64 rows into shared memory, widening FP8 latents to fp16.
#pragma once
#include "many_heads_work.cuh"

// This thread's entry of the index for the tile that starts at row `at`: a slot, a page, or -1.
INLINE int entry_of(const Arguments& a, const Piece& piece, int at) {
  int position = at + own_row();
  if (position >= piece.end || (!SPARSE && position < a.skip)) return -1;
  return __ldg(a.index + piece.sequence * a.index_stride + (SPARSE ? position : at / 64));
}

INLINE u32 slot_of(int entry) { return SPARSE ? entry : u32(entry) * 64 + own_row(); }
INLINE bool is_present(const Arguments& a, int entry) { return slot_of(entry) < a.slot_count; }
INLINE const char* row_of(const Arguments& a, int entry) {
  return is_present(a, entry) ? a.rows + i64(slot_of(entry)) * ROW_BYTES : (const char*)zero_row;
}

INLINE void prefetch_rows(const Arguments& a, int entry) {
  if (!is_present(a, entry)) return;
  if constexpr (SPARSE) {
    UNROLLED (int byte = 0; byte < ROW_BYTES; byte += 256)  // each owner takes every other line
      prefetch_line_to_l2(row_of(a, entry) + min(byte + 128 * is_first_owner(), ROW_BYTES - 1));
  } else if (lane() == 0) {
    prefetch_to_l2(row_of(a, entry), 16 * ROW_BYTES);
  }
}

// A tile's FP8 latents, held in registers until shared memory has room for them.
struct Codes {
  uint4 codes[4][4];  // [row / 4][scale]
  uint4 scales;

  INLINE void load(const char* own) {
    scales = load_global(own + SCALE_OFFSET);
    UNROLLED (int i = 0; i < 4; ++i) {
      const char* from = (const char*)from_owner((i64)own, i) + lane() % 8 * 16;
      UNROLLED (int s = 0; s < 4; ++s) codes[i][s] = load_global(from + s * 128);
    }
  }

  // Stores code * scale / unit. The unit is a power of two that puts the row's largest possible value
  // just inside fp16's range, so any four scales work, and powers of two are exact.
  INLINE void store(Block* tile, Notes& notes, bool present) {
    constexpr int HEADROOM = STORAGE == Type::e4m3 ? 6 : -1;
    float x = __uint_as_float(scales.x), y = __uint_as_float(scales.y);
    float z = __uint_as_float(scales.z), w = __uint_as_float(scales.w);
    float largest = fmaxf(fmaxf(fabsf(x), fabsf(y)), fmaxf(fabsf(z), fabsf(w)));
    int log_unit = min(max(floor_log2(largest), -100), 120) - HEADROOM;
    float per_unit = power_of_two(-log_unit);
    if (is_first_owner()) {
      notes.unit[own_row()] = power_of_two(log_unit);
      notes.log_unit[own_row()] = present ? log_unit : -INFINITE;
      notes.per_unit[own_row()] = per_unit * power_of_two(-SUM_SHIFT);
    }
    u32 own_ratios[2] = {pack<Type::f16>(x * per_unit, y * per_unit),
                         pack<Type::f16>(z * per_unit, w * per_unit)};
    UNROLLED (int i = 0; i < 4; ++i) {
      u32 to = gather_address(tile, i), ratios[2];
      keep_order();
      UNROLLED (int j = 0; j < 2; ++j) ratios[j] = from_owner(own_ratios[j], i);
      UNROLLED (int s = 0; s < 4; ++s) {
        u32 ratio = __byte_perm(ratios[s / 2], 0, s % 2 ? 0x3232 : 0x1010);
        uint2 p = widen<STORAGE>(codes[i][s].x, ratio), q = widen<STORAGE>(codes[i][s].y, ratio);
        store_shared(to + 2 * s * BLOCK_BYTES, {p.x, p.y, q.x, q.y});
        p = widen<STORAGE>(codes[i][s].z, ratio), q = widen<STORAGE>(codes[i][s].w, ratio);
        store_shared(to + (2 * s + 1) * BLOCK_BYTES, {p.x, p.y, q.x, q.y});
      }
    }
  }
};

INLINE void load_tiles(const Arguments& a) {
  u32 count = 0;
  for (Piece piece; piece.advance(a);) {
    int entry = entry_of(a, piece, piece.begin), following = entry_of(a, piece, piece.begin + 64);
    if (is_first_owner())
      prefetch_to_l2(query_of(a, piece.sequence, first_column() + own_row()), QUERY_BYTES);
    for (int at = piece.begin; at < piece.end; at += 64, ++count) {
      Block* tile = shared.tile[count % 2];
      Notes& notes = shared.notes[count % 2];
      Codes codes;
      if constexpr (QUANTISED) codes.load(row_of(a, entry));
      prefetch_rows(a, following);
      int third = entry_of(a, piece, at + 128);
      notes.mixed.wait(count / 2 - 1);
      if constexpr (QUANTISED) {
        copy_rows<1>(tile + ROPE_BLOCK, row_of(a, entry) + ROPE_OFFSET);
        codes.store(tile, notes, is_present(a, entry));
        wait_for_copies();
        fence_for_tensor_cores();
      } else {
        copy_rows<9>(tile, row_of(a, entry));
        notes.loaded.arrive_after_copies();
        if (is_first_owner()) notes.log_unit[own_row()] = is_present(a, entry) ? 0 : -INFINITE;
      }
      notes.loaded.publish();
      entry = following, following = third;
    }
  }
  wait_for_copies();
}

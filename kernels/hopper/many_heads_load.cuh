// The loader: gathers tiles of 64 rows into shared memory.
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

INLINE void load_tiles(const Arguments& a) {
  u32 count = 0;
  for (Piece piece; piece.advance(a);) {
    int entry = entry_of(a, piece, piece.begin), following = entry_of(a, piece, piece.begin + 64);
    if (is_first_owner())
      prefetch_to_l2(query_of(a, piece.sequence, first_column() + own_row()), QUERY_BYTES);
    for (int at = piece.begin; at < piece.end; at += 64, ++count) {
      Block* tile = shared.tile[count % 2];
      Notes& notes = shared.notes[count % 2];
      prefetch_rows(a, following);
      int third = entry_of(a, piece, at + 128);
      notes.mixed.wait(count / 2 - 1);
      copy_rows(tile, row_of(a, entry));
      notes.loaded.arrive_after_copies();
      if (is_first_owner()) notes.bias[own_row()] = is_present(a, entry) ? 0 : -INFINITE;
      notes.loaded.publish();
      entry = following, following = third;
    }
  }
  wait_for_copies();
}

// The loader: gathers tiles of 64 rows into shared memory.
#pragma once
#include "many_heads_work.cuh"

// Rows are not prefetched to the L2 cache: the second lookup of each line costs 5 to 10%.
INLINE void load_tiles(const Arguments& a) {
  u32 count = 0;
  for (Piece piece; piece.advance(a);) {
    if (is_first_owner())
      prefetch_to_l2(query_of(a, piece.sequence, first_column() + own_row()), QUERY_BYTES);
    for (int at = piece.begin; at < piece.end; at += 64, ++count) {
      Notes& notes = shared.notes[count % 2];
      Rows rows(a, piece, at + own_row());
      notes.mixed.wait(count / 2 - 1);
      copy_rows(shared.tile[count % 2], rows.own);
      notes.loaded.arrive_after_copies();
      if (is_first_owner()) notes.bias[own_row()] = is_zero_row(rows.own) ? -INFINITE : 0;
      notes.loaded.publish();
    }
  }
  wait_for_copies();
}

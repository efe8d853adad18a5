// Absorbed attention for 64 columns (query, head) per block, over 16-bit rows of 512 + 64 values.
//
// A block fills a multiprocessor. Its four warpgroups form a pipeline over two tiles of 64 rows:
//
//     loader --loaded--> weigher --weighed--> two mixers --mixed--> loader
//
// The sums alone, 64 x 512 floats, take half of the register file, so a block cannot keep two sets
// and alternate between them. Roles give the same overlap: the tensor cores mix one tile while the
// weigher takes the softmax of the next. Roles also run on from one piece to the next on their own,
// which hides most of the cost of starting and finishing a piece.
#include "many_heads_load.cuh"
#include "many_heads_mix.cuh"
#include "many_heads_weigh.cuh"

static_assert(sizeof(Shared) <= SHARED_BYTES);

extern "C" __global__ __launch_bounds__(512, 1) void attend(const __grid_constant__ Arguments a) {
  if (threadIdx.x < 2) {
    Notes& notes = shared.notes[threadIdx.x];
    notes.loaded[FRONT].init(256), notes.loaded[BACK].init(128);
    notes.weighed.init(128);
    notes.mixed[FRONT].init(256), notes.mixed[BACK].init(256);
  }
  __syncthreads();
  admit_next_kernel();
  int warpgroup = uniform(threadIdx.x / 128);
  if (warpgroup < 2) {
    grow_registers<160>();
    mix_tiles(a, warpgroup);
  } else if (warpgroup == 2) {
    shrink_registers<96>();
    load_tiles(a);
  } else {
    shrink_registers<96>();
    weigh_tiles(a);
  }
}

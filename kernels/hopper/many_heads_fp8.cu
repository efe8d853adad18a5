// Absorbed attention for 32 or 64 columns (query, head) per block, over FP8 rows of 512 + 64 values.
//
// Rows stay in shared memory as they lie in the pool. They are the left operand of both products, which
// the tensor cores can take from registers, so they are widened on the way and never written back:
//
//     scores[row, column] = rows queries^T        sums[channel, column] += latents^T weights
//
// A block fills a multiprocessor. Its roles form a pipeline over three tiles of 64 rows:
//
//     loaders --landed--> scalers --loaded--> weigher --weighed--> two mixers --mixed--> loaders, weigher
#include "many_heads_fp8_load.cuh"
#include "many_heads_fp8_mix.cuh"
#include "many_heads_fp8_weigh.cuh"

static_assert(sizeof(Shared) <= SHARED_BYTES);

extern "C" __global__ __launch_bounds__(512, 1) void attend(const __grid_constant__ Arguments a) {
  if (threadIdx.x < STAGES) {
    Stage& stage = shared.stages[threadIdx.x];
    stage.landed.init(64);
    stage.loaded.init(64);
    stage.weighed.init(128);
    stage.mixed.init(256);
    fence_for_tensor_cores();  // and for the copy engine
  }
  __syncthreads();
  admit_next_kernel();
  int warp = uniform(threadIdx.x / 32);
  if (warp < 8) {
    grow_registers<176>();
    mix_tiles(a);
  } else if (warp < 12) {
    shrink_registers<32>();
    warp < 10 ? load_tiles(a) : read_scales(a);
  } else {
    weigh_tiles(a);
  }
}

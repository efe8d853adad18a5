// The Hopper instructions that C++ cannot express. Shared memory is addressed by 32-bit offsets.
#pragma once

using u32 = unsigned int;
using i64 = long long;

#define INLINE __device__ __forceinline__
#define UNROLLED _Pragma("unroll") for

#define INFINITE __int_as_float(0x7f800000)

INLINE u32 address(const void* shared) { return __cvta_generic_to_shared(shared); }
template <class T>
INLINE T from_lane(T value, int lane) {
  return __shfl_sync(~0u, value, lane);
}
template <class T>
INLINE T from_partner(T value, int mask) {
  return __shfl_xor_sync(~0u, value, mask);
}
// Tells the compiler that a warp's lanes agree on a value, which then needs no ordinary register.
INLINE int uniform(int value) { return from_lane(value, 0); }

template <int COUNT>
INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Ordinary stores must pass this fence before the tensor cores may read them.
INLINE void fence_for_tensor_cores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Only one warpgroup of a block may use this.
INLINE void sync_warpgroup() { asm volatile("bar.sync 1, 128;" ::: "memory"); }

struct Barrier {
  i64 state;

  INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address(this)), "r"(arrivals) : "memory");
  }
  // One arrival for the whole warp.
  INLINE void arrive() {
    __syncwarp();
    if (threadIdx.x % 32 == 0)
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address(this)) : "memory");
  }
  // One arrival for this thread, when its copies have landed.
  INLINE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address(this)) : "memory");
  }
  // Waits for the barrier to complete for the `round`th time, from 0. Round -1 counts as complete.
  INLINE void wait(int round) {
    u32 done;
    do {
      asm volatile(
          "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
          : "=r"(done)
          : "r"(address(this)), "r"(round & 1)
          : "memory");
    } while (!done);
  }
};

// Global and shared memory, 16 bytes at a time.

INLINE void copy_async(u32 to, const char* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}
INLINE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
INLINE void prefetch_to_l2(const char* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}
INLINE uint4 load_global(const char* from) {
  uint4 v;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from));
  return v;
}
INLINE uint4 load_shared(u32 from) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(from)
               : "memory");
  return v;
}
INLINE void store_shared(u32 to, uint4 v) {
  asm volatile("st.shared.v4.u32 [%0], {%1,%2,%3,%4};" ::"r"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}
// Four 8 x 8 matrices in the accumulator's layout. Lane i gives the address of row i % 8 of matrix i / 8.
INLINE void store_matrices(u32 to, uint4 v) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(to), "r"(v.x), "r"(v.y),
               "r"(v.z), "r"(v.w)
               : "memory");
}

// Numbers. A u32 holds a pair of 16-bit values, the first in its low half.

enum class Type { f16, bf16, e4m3, e5m2 };

template <Type T>
INLINE u32 pack(float first, float second) {
  u32 pair;
  if constexpr (T == Type::f16)
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  else
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}
template <Type T>
INLINE u32 pack(float2 v) {
  return pack<T>(v.x, v.y);
}
template <Type T>
INLINE float2 unpack(u32 pair) {
  float2 v = {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  if constexpr (T == Type::f16)
    asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
        : "=f"(v.x), "=f"(v.y)
        : "r"(pair));
  return v;
}
// Four FP8 codes as two fp16 pairs, each multiplied by the pair `factor`.
template <Type T>
INLINE uint2 widen(u32 codes, u32 factor) {
  uint2 v = {__byte_perm(codes, 0, 0x1404), __byte_perm(codes, 0, 0x3424)};  // e5m2 is fp16's upper byte
  if constexpr (T == Type::e4m3)
    asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b;}"
        : "=r"(v.x), "=r"(v.y)
        : "r"(codes));
  asm("mul.f16x2 %0, %0, %2; mul.f16x2 %1, %1, %2;" : "+r"(v.x), "+r"(v.y) : "r"(factor));
  return v;
}
INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE int floor_log2(float positive) { return (__float_as_int(positive) >> 23) - 127; }
INLINE float power_of_two(int exponent) { return __int_as_float((exponent + 127) << 23); }

// Tensor cores. Their operands are blocks: 64 rows of 64 16-bit values, as 16-byte chunks in the
// 128-byte swizzle. Blocks that lie one after another continue each other's rows.

constexpr int BLOCK_BYTES = 64 * 128;
struct alignas(1024) Block {
  char bytes[BLOCK_BYTES];
};

INLINE u32 chunk_address(const Block* block, u32 row, u32 chunk) {
  return address(block) + row * 128 + (chunk ^ row % 8) * 16;
}

// The low word of a matrix descriptor: the start, and the distance between blocks, in 16-byte units.
INLINE u32 descriptor(const Block* block) { return address(block) / 16 | BLOCK_BYTES / 16 << 16; }

INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void finish_products() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}
// Keeps the compiler from moving uses of an accumulator across the two calls above.
template <int N>
INLINE void pin(float (&d)[N]) {
  UNROLLED (int i = 0; i < N; ++i) asm volatile("" : "+f"(d[i]));
}

#define ACC4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define ACC32(i) \
  ACC4(i), ACC4(i + 4), ACC4(i + 8), ACC4(i + 12), ACC4(i + 16), ACC4(i + 20), ACC4(i + 24), ACC4(i + 28)
#define TEN(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define FIRST_32 TEN() TEN(1) TEN(2) "%30,%31"
#define FIRST_64 TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60,%61,%62,%63"
// 0x40000040 is a descriptor's high word: the 128-byte swizzle, and 1,024 bytes per 8 rows.
#define WGMMA(shape, type, accumulator, a, b, add, transpose_b)                                           \
  "{.reg .b64 a, b; .reg .pred p; mov.b64 a, {" a ", 0x40000040}; mov.b64 b, {" b                         \
  ", 0x40000040};"                                                                                        \
  "setp.ne.b32 p, " add ", 0; wgmma.mma_async.sync.aligned." shape ".f32." type "." type " {" accumulator \
  "}, a, b, p, 1, 1, 0, " transpose_b ";}"

// Of an accumulator, lane i of warp w holds rows 16w + i / 4 + 8h and columns 8n + 2 (i % 4) + e
// in d[4n + 2h + e].

// d[64, 64] = (add ? d : 0) + a[64, 64] b[64, 64]^T
template <Type T>
INLINE void multiply_transposed(float (&d)[32], u32 a, u32 b, bool add) {
  UNROLLED (int k = 0; k < 4; ++k) {
#define ISSUE(type)                                                         \
  asm volatile(WGMMA("m64n64k16", type, FIRST_32, "%32", "%33", "%34", "0") \
               : ACC32(0)                                                   \
               : "r"(a + 2 * k), "r"(b + 2 * k), "r"(int(add || k)))
    if constexpr (T == Type::f16)
      ISSUE("f16");
    else
      ISSUE("bf16");
#undef ISSUE
  }
}

// d[64, 256] += a[64, 64] b[64, 256]. In halves, as ptxas refuses m64n256 to a block of 512 threads.
template <Type T>
INLINE void multiply(float (&d)[128], u32 a, u32 b) {
  UNROLLED (int k = 0; k < 4; ++k)
    UNROLLED (int n = 0; n < 2; ++n) {
#define ISSUE(type)                                                        \
  asm volatile(WGMMA("m64n128k16", type, FIRST_64, "%64", "%65", "1", "1") \
               : ACC32(64 * n), ACC32(64 * n + 32)                         \
               : "r"(a + 2 * k), "r"(b + 128 * k + n * BLOCK_BYTES / 8))
      if constexpr (T == Type::f16)
        ISSUE("f16");
      else
        ISSUE("bf16");
#undef ISSUE
    }
}

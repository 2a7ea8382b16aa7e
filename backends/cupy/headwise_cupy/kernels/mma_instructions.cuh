// The PTX instructions of the tensor-core path, for sm_80 and later. BRAIN chooses bfloat16 over float16.
//
// In a warp, lane = 4 g + t, and a 32-bit register holds two neighbouring 16-bit elements, the first in its low half.
#pragma once
#include "platform.cuh"

#ifdef __CUDA_ARCH__
DEVICE unsigned shared_address(const void* p) { return static_cast<unsigned>(__cvta_generic_to_shared(p)); }

// c (16 x 8) += a (16 x 16) b (16 x 8).
//   a: [g][2t], [g + 8][2t], [g][2t + 8], [g + 8][2t + 8]       b: [2t][g], [2t + 8][g], paired down the column
//   c: [g][2t], [g][2t + 1], [g + 8][2t], [g + 8][2t + 1]
#define MMA(type)                                                                                           \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                             \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                          \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                           \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

DEVICE void multiply_add(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    if constexpr (BRAIN) MMA("bf16"); else MMA("f16");
}

// Four 8 x 8 matrices. Lanes 8i to 8i + 7 give the rows of matrix i, and to[i] gets its [g][2t], or its transpose's.
#define LDMATRIX(option)                                                                                    \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];"               \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                                       \
                 : "r"(shared_address(row))                                                                 \
                 : "memory")

template <bool TRANSPOSE>
DEVICE void load_matrices(unsigned (&to)[4], const void* row) {
    if constexpr (TRANSPOSE) LDMATRIX(".trans"); else LDMATRIX("");
}

DEVICE unsigned round_pair(float low, float high) {
    unsigned pair;
    if constexpr (BRAIN) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Start to copy 16 bytes from global to shared memory, or to write zeros if not `inside`.
DEVICE void start_copy(void* to, const void* from, bool inside) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(inside ? 16 : 0)
                 : "memory");
}

// Wait for this thread's copies. Those of the others need a barrier as well.
DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#endif

// CUDA's built-in names, so that g++ compiles a kernel's source as it is.
#pragma once
#include <utility>

#include "runtime.h"

#define __device__
#define __global__ __attribute__((noinline))
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("shared_memory")))
#define __syncthreads() shim_barrier(__LINE__)
#define threadIdx shim_thread()
#define blockIdx shim_block()
#define warpSize shim_warp_size()

template <typename T>
__forceinline__ T __shfl_xor(T x, int lane_mask) { return shim_shuffle_xor(x, lane_mask); }

#define UNARY(name)                                                       \
    __forceinline__ float name(float x) { return __builtin_##name##f(x); } \
    __forceinline__ double name(double x) { return __builtin_##name(x); }
UNARY(exp) UNARY(erf) UNARY(tanh) UNARY(sqrt) UNARY(fabs)

__forceinline__ float fmax(float a, float b) { return __builtin_fmaxf(a, b); }
__forceinline__ double fmax(double a, double b) { return __builtin_fmax(a, b); }
__forceinline__ float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
__forceinline__ double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
__forceinline__ int min(int a, int b) { return a < b ? a : b; }
__forceinline__ int max(int a, int b) { return a > b ? a : b; }
__forceinline__ float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
__forceinline__ unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
#define __expf(x) exp(float(x))
#define __fdividef(a, b) ((a) / (b))

// mma_instructions.cuh defines these in PTX when it is compiled for a GPU.
#define multiply_add(c, a, b0, b1) shim_mma(c, a, b0, b1, BRAIN)
#define ROUNDED(x) unsigned(BRAIN ? to_bfloat(x).bits : to_half(x).bits)
#define round_pair(low, high) (ROUNDED(low) | ROUNDED(high) << 16)
#define start_copy shim_start_copy
#define finish_copies shim_finish_copies
template <bool TRANSPOSE>
__forceinline__ void load_matrices(unsigned (&to)[4], const void* row) { shim_ldmatrix(to, row, TRANSPOSE); }

// The linker marks the ends of the section. It is missing from a program with no shared memory.
extern "C" __attribute__((weak, visibility("hidden"))) char __start_shared_memory[], __stop_shared_memory[];

template <auto kernel, typename... Arguments, unsigned long... I>
ShimKernel describe(void (*)(Arguments...), std::index_sequence<I...>) {
    static const unsigned long sizes[] = {sizeof(Arguments)...};
    const auto run = [](void** values) __attribute__((no_sanitize("thread", "alignment"))) {
        kernel(*static_cast<Arguments*>(values[I])...);
    };
    return {run, sizeof...(I), sizes, __start_shared_memory, __stop_shared_memory};
}

template <auto kernel, typename... Arguments>
ShimKernel describe(void (*signature)(Arguments...)) {
    return describe<kernel>(signature, std::index_sequence_for<Arguments...>{});
}

#define EXPORT(kernel) extern "C" { ShimKernel shim_kernel_##kernel = describe<kernel>(kernel); }

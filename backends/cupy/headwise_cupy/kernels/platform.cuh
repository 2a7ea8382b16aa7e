// All that differs between CUDA and HIP, and the sums across threads that are built on it.
//
// No header of a toolkit is used. `Real` (float or double) and `THREADS` are defined ahead of every program.
#pragma once

#define DEVICE __device__ __forceinline__
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)

// The blocks that must fit on a multiprocessor at once. A kernel raises it if it then still keeps to registers.
#ifndef RESIDENT
#define RESIDENT 1
#endif

using Index = long long;

struct Half { unsigned short bits; };
struct BFloat { unsigned short bits; };

#ifdef __CUDA_ARCH__
DEVICE Real exchange(Real x, int lane_mask) { return __shfl_xor_sync(0xffffffffu, x, lane_mask); }

DEVICE float widen(Half x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

DEVICE Half to_half(float x) {
    Half narrow;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(x));
    return narrow;
}
#else
DEVICE Real exchange(Real x, int lane_mask) { return __shfl_xor(x, lane_mask); }
DEVICE float widen(Half x) { return __builtin_bit_cast(_Float16, x.bits); }
DEVICE Half to_half(float x) { return {__builtin_bit_cast(unsigned short, _Float16(x))}; }
#endif

DEVICE float widen(BFloat x) { return __uint_as_float(unsigned(x.bits) << 16); }
DEVICE Real widen(Real x) { return x; }

// To nearest, ties to even. The carry would turn some NaNs into infinity or zero.
DEVICE BFloat to_bfloat(float x) {
    const unsigned bits = __float_as_uint(x);
    return {static_cast<unsigned short>(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

DEVICE void narrow(Real x, Real& to) { to = x; }
DEVICE void narrow(Real x, Half& to) { to = to_half(x); }
DEVICE void narrow(Real x, BFloat& to) { to = to_bfloat(x); }

DEVICE Real minus_infinity() { return __uint_as_float(0xff800000u); }

// A team is an aligned run of `lanes` threads: a power of two, at most a warp. Every thread of the warp must call.
DEVICE Real team_sum(Real x, int lanes) {
    for (int mask = lanes / 2; mask > 0; mask /= 2) x += exchange(x, mask);
    return x;
}

// A NaN is passed over here. It shows in the exponentials that follow.
DEVICE Real team_max(Real x, int lanes) {
    for (int mask = lanes / 2; mask > 0; mask /= 2) x = fmax(x, exchange(x, mask));
    return x;
}

// The sum over a team of up to THREADS, the same in all its threads. `sums` is shared, with room for THREADS / 32.
DEVICE Real wide_team_sum(Real x, int lanes, Real* sums) {
    const int warp = warpSize;
    if (lanes <= warp) return team_sum(x, lanes);
    x = team_sum(x, warp);
    __syncthreads();  // the previous sum has been read
    if (threadIdx.x % warp == 0) sums[threadIdx.x / warp] = x;
    __syncthreads();
    const int first = threadIdx.x / lanes * (lanes / warp);
    Real total = 0;
    for (int w = 0; w < lanes / warp; ++w) total += sums[first + w];
    return total;
}

// Take the fastest-moving digit, in base `size`, off `number`.
DEVICE Index take_digit(Index& number, Index size) {
    const Index rest = number / size, digit = number - rest * size;
    number = rest;
    return digit;
}

DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }

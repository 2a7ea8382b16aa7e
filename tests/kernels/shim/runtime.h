// What runtime.cpp does for a kernel. Each thread of a block is a fiber, so these calls can wait for other threads.
#pragma once

extern "C" {
struct ShimIndex { unsigned x; };

// Constant for as long as a thread lives.
__attribute__((const)) ShimIndex shim_thread();
__attribute__((const)) ShimIndex shim_block();
__attribute__((const)) int shim_warp_size();

void shim_barrier(int line);
double shim_shuffle_xor(double x, int lane_mask);

// The tensor-core instructions, as the PTX manual lays out their fragments.
void shim_mma(float* c, const unsigned* a, unsigned b0, unsigned b1, bool brain);
void shim_ldmatrix(unsigned* to, const void* row, bool transpose);
void shim_start_copy(void* to, const void* from, bool inside);
void shim_finish_copies();
}

struct ShimKernel {
    void (*run)(void** arguments);
    int argument_count;
    const unsigned long* argument_sizes;
    char *shared_first, *shared_stop;
};

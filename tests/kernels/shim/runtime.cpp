// Runs a kernel on the CPU, one block at a time, and watches every access to memory that it makes.
//
// Each thread is a fiber. A warp runs as far as it can before the next one starts. Kernels are compiled with g++'s
// sanitizer hooks, which this file implements in place of the sanitizers' own libraries. A launch fails on
//   - an access outside the kernel's arrays, its shared memory and the thread's own stack;
//   - a misaligned access, or an index past the end of an array whose size is declared;
//   - two threads that touch one word of shared memory, one of them writing, with no barrier between;
//   - a barrier or a warp-wide instruction that not all threads reach.
// Shared memory starts as NaN in every block.
#include "runtime.h"

#include <setjmp.h>
#include <ucontext.h>

#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <vector>

namespace {

constexpr int MOST_THREADS = 256, STACK = 1 << 16, SEVERAL = -1;
enum State { READY, AT_BARRIER, IN_WARP_CALL, DONE };

struct Copy { void* to; const void* from; };
union Slot {  // what a lane brings to a warp-wide instruction
    double number;
    const uint16_t* row;
    struct { float a[8], b[4]; } operands;
};

struct Thread {
    jmp_buf start, resume;
    State state;
    int line, warp_calls;
    std::vector<Copy> copies;
};

struct Word {  // of shared memory: who last wrote and read it, and between which barriers
    uint64_t written = 0, read = 0;
    int writer, reader;
};

alignas(64) char stacks[MOST_THREADS][STACK];
Thread threads[MOST_THREADS];
Slot slots[2][MOST_THREADS];  // calls alternate, since a lane goes on before the others have read its slot
std::vector<Word> words;
jmp_buf scheduler, abandon;
char fault[300];

const ShimKernel* kernel;  // null outside a launch
void** arguments;
const uintptr_t* bounds;  // first and stop of each array
int bound_count, current, warp_size;
unsigned block;
uint64_t interval;  // counts barriers

[[noreturn]] void fail(const char* format, ...) {
    const int used = snprintf(fault, sizeof fault, "block %u, thread %d: ", block, current);
    va_list values;
    va_start(values, format);
    vsnprintf(fault + used, sizeof fault - used, format, values);
    va_end(values);
    _longjmp(abandon, 1);
}

void wait(State state) {
    threads[current].state = state;
    if (!_setjmp(threads[current].resume)) _longjmp(scheduler, 1);
}

void fiber() {
    if (!_setjmp(threads[current].start)) _longjmp(scheduler, 1);
    kernel->run(arguments);
    if (!threads[current].copies.empty()) fail("it ended with a copy under way");
    wait(DONE);
}

// ucontext only makes the fibers. Switching with it would cost a system call each time.
void make_fibers() {
    static ucontext_t context;
    for (current = 0; current < MOST_THREADS; ++current) {
        getcontext(&context);
        context.uc_stack = {stacks[current], 0, STACK};
        makecontext(&context, fiber, 0);
        if (!_setjmp(scheduler)) setcontext(&context);
    }
}

__attribute__((noinline)) void resume() {
    Thread& thread = threads[current];
    if (!_setjmp(scheduler)) _longjmp(thread.state == READY ? thread.start : thread.resume, 1);
}

void run_warp(int first) {
    for (int calling = warp_size; calling;) {
        calling = 0;
        for (current = first; current < first + warp_size; ++current) {
            resume();
            calling += threads[current].state == IN_WARP_CALL;
        }
        current = first;
        if (calling % warp_size) fail("only %d lanes of a warp reached a warp-wide instruction", calling);
    }
}

void run_block(int count) {
    memset(kernel->shared_first, 0xff, kernel->shared_stop - kernel->shared_first);
    for (int t = 0; t < count; ++t) threads[t].state = READY, threads[t].warp_calls = 0, threads[t].copies.clear();
    do {
        ++interval;
        for (int first = 0; first < count; first += warp_size) run_warp(first);
        for (current = 1; current < count; ++current) {
            const Thread &a = threads[0], &b = threads[current];
            if (a.state != b.state || (a.state == AT_BARRIER && a.line != b.line))
                fail("it does not meet thread 0 at a barrier");
        }
    } while (threads[0].state != DONE);
}

// Bring a slot to a warp-wide instruction, and get those of the warp.
const Slot* gather(const Slot& mine) {
    Slot* all = slots[threads[current].warp_calls++ % 2];
    all[current] = mine;
    wait(IN_WARP_CALL);
    return all + current / warp_size * warp_size;
}

void touch_shared(size_t offset, size_t size, bool writes) {
    for (size_t w = offset / 4; w < (offset + size + 3) / 4; ++w) {
        Word& word = words[w];
        const bool after_write = word.written == interval && word.writer != current;
        if (after_write || (writes && word.read == interval && word.reader != current))
            fail("a race on byte %zu of shared memory: it %s what another thread %s, with no barrier between", 4 * w,
                 writes ? "writes" : "reads", after_write ? "wrote" : "read");
        if (writes) {
            word.written = interval, word.writer = current;
        } else {
            word.reader = word.read == interval && word.reader != current ? SEVERAL : current;
            word.read = interval;
        }
    }
}

inline void touch(const void* pointer, size_t size, bool writes) {
    const auto at = reinterpret_cast<uintptr_t>(pointer);
    if (at - reinterpret_cast<uintptr_t>(stacks[current]) < STACK || !kernel) return;
    const auto shared = reinterpret_cast<uintptr_t>(kernel->shared_first);
    if (at >= shared && at + size <= shared + 4 * words.size()) return touch_shared(at - shared, size, writes);
    for (int i = 0; i < bound_count; i += 2)
        if (at >= bounds[i] && at + size <= bounds[i + 1]) return;
    fail("it %s %zu bytes out of bounds", writes ? "writes" : "reads", size);
}

void touch_16(const void* pointer, bool writes) {
    if (reinterpret_cast<uintptr_t>(pointer) % 16) fail("a misaligned access of 16 bytes");
    touch(pointer, 16, writes);
}

float element(unsigned pair, int half, bool brain) {
    const uint16_t bits = pair >> 16 * half;
    return brain ? __builtin_bit_cast(float, unsigned(bits) << 16) : float(__builtin_bit_cast(_Float16, bits));
}

struct Location { const char* file; unsigned line; };  // how the data of every UBSan report starts

}  // namespace

extern "C" {

// Returns what went wrong, or null.
const char* shim_launch(const ShimKernel* launched, unsigned blocks, int count, int warp, void** values,
                        const unsigned long* sizes, int value_count, const uintptr_t* arrays, int array_count) {
    static const bool made = (make_fibers(), true);
    if (!made || count > MOST_THREADS || count % warp) return "the shim cannot run a block of this size";
    if (value_count != launched->argument_count || memcmp(sizes, launched->argument_sizes, value_count * sizeof *sizes))
        return "the arguments do not match the kernel's parameters in number and size";
    kernel = launched, arguments = values, warp_size = warp, bounds = arrays, bound_count = 2 * array_count;
    words.resize((kernel->shared_stop - kernel->shared_first) / 4);
    fault[0] = 0;
    if (!_setjmp(abandon))
        for (block = blocks; block-- > 0;) run_block(count);  // backwards, since a GPU promises no order
    kernel = nullptr, current = 0;
    return fault[0] ? fault : nullptr;
}

ShimIndex shim_thread() { return {unsigned(current)}; }
ShimIndex shim_block() { return {block}; }
int shim_warp_size() { return warp_size; }

void shim_barrier(int line) {
    threads[current].line = line;
    wait(AT_BARRIER);
}

double shim_shuffle_xor(double x, int lane_mask) {
    if (lane_mask >= warp_size) fail("a shuffle across %d lanes leaves the warp", lane_mask);
    return gather({x})[current % warp_size ^ lane_mask].number;
}

// mma.m16n8k16: for element i, with lane = 4 g + t,
//   a: row g + 8 (i / 2 % 2), column 2t + i % 2 + 8 (i / 4)       b: row 2t + i % 2 + 8 (i / 2), column g
//   c: row g + 8 (i / 2), column 2t + i % 2
void shim_mma(float* c, const unsigned* a, unsigned b0, unsigned b1, bool brain) {
    if (warp_size != 32) fail("tensor cores need a warp of 32");
    Slot mine;
    for (int i = 0; i < 8; ++i) mine.operands.a[i] = element(a[i / 2], i % 2, brain);
    for (int i = 0; i < 4; ++i) mine.operands.b[i] = element(i < 2 ? b0 : b1, i % 2, brain);
    const Slot* lanes = gather(mine);
    for (int i = 0; i < 4; ++i) {
        const int row = current % 32 / 4 + 8 * (i / 2), column = current % 4 * 2 + i % 2;
        float sum = c[i];
#pragma GCC unroll 16
        for (int k = 0; k < 16; ++k)
            sum += lanes[row % 8 * 4 + k % 8 / 2].operands.a[k % 2 + row / 8 * 2 + k / 8 * 4] *
                   lanes[column * 4 + k % 8 / 2].operands.b[k % 2 + k / 8 * 2];
        c[i] = sum;
    }
}

void shim_ldmatrix(unsigned* to, const void* row, bool transpose) {
    touch_16(row, false);
    Slot mine;
    mine.row = static_cast<const uint16_t*>(row);
    const Slot* lanes = gather(mine);
    const int g = current % 32 / 4, t = current % 4;
    for (int i = 0; i < 4; ++i) {
        const auto at = [&](int e) {
            return transpose ? lanes[8 * i + 2 * t + e].row[g] : lanes[8 * i + g].row[2 * t + e];
        };
        to[i] = at(0) | unsigned(at(1)) << 16;
    }
}

// The copy may land at any time until it is waited for, so it counts as a write at both ends, with NaN in between.
void shim_start_copy(void* to, const void* from, bool inside) {
    if (inside) touch_16(from, false);
    touch_16(to, true);
    memset(to, 0xff, 16);
    threads[current].copies.push_back({to, inside ? from : nullptr});
}

void shim_finish_copies() {
    for (const Copy& copy : threads[current].copies) {
        touch_16(copy.to, true);
        copy.from ? memcpy(copy.to, copy.from, 16) : memset(copy.to, 0, 16);
    }
    threads[current].copies.clear();
}

#define HOOKS(size)                                                       \
    void __tsan_read##size(void* at) { touch(at, size, false); }          \
    void __tsan_write##size(void* at) { touch(at, size, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)

void __tsan_read_range(void* at, size_t size) { touch(at, size, false); }
void __tsan_write_range(void* at, size_t size) { touch(at, size, true); }
void __tsan_init() {}

void __ubsan_handle_type_mismatch_v1(Location* at, void*) { fail("a misaligned access at %s:%u", at->file, at->line); }
void __ubsan_handle_out_of_bounds(Location* at, void*) { fail("an index out of bounds at %s:%u", at->file, at->line); }
}

// The two matrix products of attention on NVIDIA's tensor cores, for heads of up to WIDTH 16-bit elements.
//
// Each warp keeps 16 own rows in registers. The other rows pass through shared memory STEP at a time, and the next step
// is copied while this one is multiplied. All operands are packed.
#pragma once
#include "attention.cuh"
#include "mma_instructions.cuh"

constexpr int OWN = THREADS / 32 * 16, STEP = 4096 / WIDTH, PITCH = WIDTH + 8;
static_assert(STEP / 2 <= 32, "a thread's scores fit the bits of one word");

struct alignas(16) Tile { unsigned short x[STEP][PITCH]; };
using Fragments = unsigned[WIDTH / 16][4];
using Scores = float[STEP / 8][4];  // element e of piece p is own_row(e) with other_row(p, e)
using Sums = float[WIDTH / 8][4];   // likewise, with other_row as the column

DEVICE int own_row(int e) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + e / 2 * 8; }
DEVICE int other_row(int p, int e) { return 8 * p + threadIdx.x % 4 * 2 + e % 2; }

struct Rows {
    Index n;
    int head, first;
};

DEVICE Rows block_rows(Index block, const Tensor& result, bool last_first) {
    const int tiles = ceil_div(result.shape[2], OWN);
    const int tile = take_digit(block, tiles), head = take_digit(block, result.shape[1]);
    return {block, head, (last_first ? tiles - 1 - tile : tile) * OWN};
}

DEVICE void load_own(Fragments& own, const Tensor& t, Rows at) {
#pragma unroll
    for (int e = 0; e < WIDTH / 4; ++e) {
        const int row = at.first + own_row(e % 2 * 2), column = other_row(e / 2, 0);
        const bool inside = row < t.shape[2] && column < t.shape[3];
        own[e / 4][e % 4] = inside ? t.as<unsigned>()[(t.at(at.n, at.head, row) + column) / 2] : 0;
    }
}

DEVICE void start_tile(Tile& tile, const Tensor& t, Rows from) {
#pragma unroll
    for (int sweep = 0; sweep < STEP * WIDTH / 8; sweep += THREADS) {
        const int r = (sweep + threadIdx.x) / (WIDTH / 8), c = threadIdx.x % (WIDTH / 8) * 8;
        const bool inside = from.first + r < t.shape[2] && c < t.shape[3];
        const Index at = inside ? t.at(from.n, from.head, from.first + r) + c : 0;
        start_copy(&tile.x[r][c], t.as<unsigned short>() + at, inside);
    }
}

// dots = own tile^T
DEVICE void dot_rows(Scores& dots, const Fragments& own, const Tile& tile) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int e = 0; e < STEP / 2; ++e) dots[e / 4][e % 4] = 0;
#pragma unroll
    for (int d = 0; d < WIDTH / 16; ++d) {
#pragma unroll
        for (int p = 0; p < STEP / 8; p += 2) {
            unsigned b[4];
            load_matrices<false>(b, &tile.x[8 * p + lane / 16 * 8 + lane % 8][16 * d + lane / 8 % 2 * 8]);
            multiply_add(dots[p], own[d], b[0], b[1]);
            multiply_add(dots[p + 1], own[d], b[2], b[3]);
        }
    }
}

// sums += weights tile, with the weights rounded to 16 bits. Two pieces of scores are laid out as one left operand.
DEVICE void add_rows(Sums& sums, const Scores& weights, const Tile& tile) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int p = 0; p < STEP / 8; p += 2) {
        unsigned a[4];
#pragma unroll
        for (int e = 0; e < 4; ++e)
            a[e] = round_pair(weights[p + e / 2][e % 2 * 2], weights[p + e / 2][e % 2 * 2 + 1]);
#pragma unroll
        for (int c = 0; c < WIDTH / 8; c += 2) {
            unsigned b[4];
            load_matrices<true>(b, &tile.x[8 * p + lane % 16][8 * c + lane / 16 * 8]);
            multiply_add(sums[c], a, b[0], b[1]);
            multiply_add(sums[c + 1], a, b[2], b[3]);
        }
    }
}

// Bit 4 p + e is set if this thread's score [p][e] is hidden. `head` is the queries'.
template <bool BY_KEY>
DEVICE unsigned hidden_scores(const Call& call, Index n, int head, int own, int other) {
    const int mine = own + threadIdx.x / 32 * 16;
    if (BY_KEY ? call.is_plain(other, STEP, mine, 16) : call.is_plain(mine, 16, other, STEP)) return 0;
    unsigned hidden = 0;
#pragma unroll 1
    for (int e = 0; e < STEP / 2; ++e) {
        const int i = own + own_row(e % 4), j = other + other_row(e / 4, e % 4);
        hidden |= unsigned(!call.sees(n, head, BY_KEY ? j : i, BY_KEY ? i : j)) << e;
    }
    return hidden;
}

// result[at] = sums, times `factor` there if it is present. The result has 16 bits or is float32.
DEVICE void store_rows(const Tensor& result, Rows at, const Sums& sums, const Tensor& factor) {
    struct alignas(8) Pair { float low, high; };
#pragma unroll
    for (int e = 0; e < 4; e += 2) {
        const int row = at.first + own_row(e);
        if (row >= result.shape[2]) continue;
        const Index to = result.at(at.n, at.head, row) / 2, from = factor.at(at.n, at.head, row) / 2;  // in pairs
#pragma unroll
        for (int p = 0; p < WIDTH / 8; ++p) {
            const int pair = other_row(p, 0) / 2;
            if (8 * p >= result.shape[3]) break;
            Pair sum = {sums[p][e], sums[p][e + 1]};
            if (factor.data) {
                const unsigned bits = factor.as<unsigned>()[from + pair];
                const unsigned short low = bits, high = bits >> 16;
                sum.low *= BRAIN ? widen(BFloat{low}) : widen(Half{low});
                sum.high *= BRAIN ? widen(BFloat{high}) : widen(Half{high});
            }
            if (result.type == REAL) result.as<Pair>()[to + pair] = sum;
            else result.as<unsigned>()[to + pair] = round_pair(sum.low, sum.high);
        }
    }
}

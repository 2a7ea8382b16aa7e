// The two matrix products of attention on plain arithmetic units.
//
// A block owns TILE rows and meets the others TILE at a time. Its threads form a 16 x 16 grid, and each holds
// PACK x PACK scores: those of own rows `own_row(i)` with other rows `other_row(j)`.
#pragma once
#include "attention.cuh"

constexpr int TILE = 16 * PACK, PITCH = TILE + PACK;
constexpr int CHUNKS = 2;  // a block sums CHUNKS * TILE columns of its result; wider heads take more blocks
static_assert(THREADS == 16 * 16, "the grid of threads");

using Scores = Real[PACK][PACK];
using Sums = Real[CHUNKS][PACK][PACK];

DEVICE int own_row(int i) { return threadIdx.x / 16 * PACK + i; }
DEVICE int other_row(int j) { return threadIdx.x % 16 + 16 * j; }
DEVICE int sum_column(int j) { return threadIdx.x % 16 * PACK + j; }

// TILE rows of one head.
struct Rows {
    Index n;
    int head, first;
};

// Each function below starts with a barrier before it writes to a shared tile, and has another before it reads one.

// dots = own other^T, over any width.
DEVICE void dot_rows(Scores& dots, const Tensor& own, Rows at, const Tensor& other, Rows from, Real* left,
                     Real* right) {
#pragma unroll
    for (int e = 0; e < PACK * PACK; ++e) dots[e / PACK][e % PACK] = 0;
    const int width = own.shape[3];
#pragma unroll 1
    for (int column = 0; column < width; column += TILE) {
        __syncthreads();
        stage<TILE, TILE>(left, own, at.n, at.head, at.first, column);
        stage<TILE, TILE>(right, other, from.n, from.head, from.first, column);
        __syncthreads();
        const int depth = at.first + own_row(0) < own.shape[2] ? min(TILE, width - column) : 0;
#pragma unroll 2
        for (int d = 0; d < depth; d += PACK) {
            Pack a[PACK];
#pragma unroll
            for (int i = 0; i < PACK; ++i) a[i] = read_pack(left + own_row(i) * PITCH + d);
#pragma unroll
            for (int j = 0; j < PACK; ++j) {
                const Pack b = read_pack(right + other_row(j) * PITCH + d);
#pragma unroll
                for (int e = 0; e < PACK * PACK; ++e)
                    dots[e % PACK][j] = fma(a[e % PACK].x[e / PACK], b.x[e / PACK], dots[e % PACK][j]);
            }
        }
    }
}

// The scaled, biased and masked scores. `query` and `key` are the tile's first; BY_KEY says that own rows are keys.
template <bool BY_KEY>
DEVICE void score_tile(Scores& scores, const Scores& raw, const Call& call, Rows query, int key, Real* tile) {
    const bool plain = call.is_plain(query.first, TILE, key, TILE);
    if (!plain) {
        __syncthreads();
#pragma unroll 1
        for (int e = threadIdx.x; e < TILE * TILE; e += THREADS) {
            const int i = e / TILE, j = e % TILE;  // neighbouring threads read neighbouring keys of a mask
            tile[BY_KEY ? j * PITCH + i : i * PITCH + j] = call.offset(query.n, query.head, query.first + i, key + j);
        }
        __syncthreads();
    }
#pragma unroll
    for (int e = 0; e < PACK * PACK; ++e) {
        const int i = e / PACK, j = e % PACK;
        const Real offset = plain ? 0 : tile[own_row(i) * PITCH + other_row(j)];
        scores[i][j] = OPTIONS && call.cap != 0 ? call.capped_score(raw[i][j], offset) : call.score(raw[i][j], offset);
    }
}

// sums += weights other[:, column : column + CHUNKS * TILE].
DEVICE void add_rows(Sums& sums, const Scores& weights, const Tensor& other, Rows from, int column, Real* left,
                     Real* right) {
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        if (column + chunk * TILE >= other.shape[3]) break;
        __syncthreads();
        if (chunk == 0) {
#pragma unroll
            for (int e = 0; e < PACK * PACK; ++e)
                left[own_row(e / PACK) * PITCH + other_row(e % PACK)] = weights[e / PACK][e % PACK];
        }
        stage<TILE, TILE>(right, other, from.n, from.head, from.first, column + chunk * TILE);
        __syncthreads();
        const int depth = min(TILE, int(other.shape[2]) - from.first);
#pragma unroll 2
        for (int r = 0; r < depth; r += PACK) {
            Pack a[PACK];
#pragma unroll
            for (int i = 0; i < PACK; ++i) a[i] = read_pack(left + own_row(i) * PITCH + r);
#pragma unroll
            for (int s = 0; s < PACK; ++s) {
                const Pack b = read_pack(right + (r + s) * PITCH + sum_column(0));
#pragma unroll
                for (int e = 0; e < PACK * PACK; ++e)
                    sums[chunk][e / PACK][e % PACK] += a[e / PACK].x[s] * b.x[e % PACK];
            }
        }
    }
}

// result[at, column:] = sums, times `factor` there if it is present. Through shared memory, for coalesced stores.
DEVICE void store_rows(const Tensor& result, Rows at, int column, const Sums& sums, const Tensor& factor, Real* tile) {
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        const int first = column + chunk * TILE;
        if (first >= result.shape[3]) break;
        __syncthreads();
#pragma unroll
        for (int e = 0; e < PACK * PACK; ++e)
            tile[own_row(e / PACK) * PITCH + sum_column(e % PACK)] = sums[chunk][e / PACK][e % PACK];
        __syncthreads();
#pragma unroll 1
        for (int e = threadIdx.x; e < TILE * TILE; e += THREADS) {
            const int row = at.first + e / TILE, c = first + e % TILE;
            if (row >= result.shape[2] || c >= result.shape[3]) continue;
            const Real times = factor.data ? load(factor, factor.at(at.n, at.head, row, c)) : 1;
            store(result, result.at(at.n, at.head, row, c), tile[e / TILE * PITCH + e % TILE] * times);
        }
    }
}

// The rows and columns of `result` that a block owns. Under `causal` late queries have the most keys, so start there.
DEVICE Rows block_rows(Index block, const Tensor& result, bool last_first, int& column) {
    const int tiles = ceil_div(result.shape[2], TILE);
    column = take_digit(block, ceil_div(result.shape[3], CHUNKS * TILE)) * CHUNKS * TILE;
    const int tile = take_digit(block, tiles), head = take_digit(block, result.shape[1]);
    return {block, head, (last_first ? tiles - 1 - tile : tile) * TILE};
}

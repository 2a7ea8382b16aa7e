// Attention with an online softmax (Milakov and Gimelshein 2018; Dao 2023). No score leaves the block.
#if !OPTIONS
#define RESIDENT 2
#endif
#include "attention_tiles.cuh"

// out is (N, H, Lq, Dv). statistics is (N, H, Lq, 2), or absent.
KERNEL attention_forward(Index first_block, Call call, Tensor out, Tensor statistics) {
    alignas(16) __shared__ Real left[TILE * PITCH];
    alignas(16) __shared__ Real right[TILE * PITCH];
    int column;
    const Rows queries = block_rows(first_block + blockIdx.x, out, true, column);
    const Range range = call.keys_of(queries.first, TILE);
    const int kv_head = queries.head / call.group();

    Sums sums = {};
    Real peak[PACK], total[PACK] = {};  // a total is this thread's share until the end
#pragma unroll
    for (int i = 0; i < PACK; ++i) peak[i] = minus_infinity();

#pragma unroll 1
    for (int key = range.first; key < range.stop; key += TILE) {
        const Rows keys = {queries.n, kv_head, key};
        Scores weights;
        dot_rows(weights, call.q, queries, call.k, keys, left, right);
        score_tile<false>(weights, weights, call, queries, key, left);
#pragma unroll
        for (int i = 0; i < PACK; ++i) {
            Real highest = peak[i];
#pragma unroll
            for (int j = 0; j < PACK; ++j) highest = fmax(highest, weights[i][j]);
            highest = team_max(highest, 16);
            const Real shift = shift_of(highest), rescale = exp(peak[i] - shift);
            peak[i] = highest;
            total[i] *= rescale;
#pragma unroll
            for (int j = 0; j < PACK; ++j) total[i] += weights[i][j] = exp(weights[i][j] - shift);
#pragma unroll
            for (int e = 0; e < CHUNKS * PACK; ++e) sums[e / PACK][i][e % PACK] *= rescale;
        }
        add_rows(sums, weights, call.v, keys, column, left, right);
    }

#pragma unroll
    for (int i = 0; i < PACK; ++i) {
        const Real inverse = inverse_of(team_sum(total[i], 16), OPTIONS ? call.sinks : Tensor{}, queries.head, peak[i]);
#pragma unroll
        for (int e = 0; e < CHUNKS * PACK; ++e)
            sums[e / PACK][i][e % PACK] = normalised(sums[e / PACK][i][e % PACK], inverse);
        const int query = queries.first + own_row(i);
        if (statistics.data && column == 0 && other_row(0) == 0 && query < call.query_count()) {
            Real* pair = statistics.as<Real>() + statistics.at(queries.n, queries.head, query);
            pair[0] = shift_of(peak[i]);
            pair[1] = inverse;
        }
    }
    store_rows(out, queries, column, sums, Tensor{}, left);
}

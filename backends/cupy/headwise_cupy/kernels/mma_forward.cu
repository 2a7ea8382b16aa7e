// attention_forward on tensor cores. It takes no bias or soft cap.
#include "mma_tiles.cuh"

KERNEL mma_forward(Index first_block, Call call, Tensor out, Tensor statistics) {
    __shared__ Tile keys[2], values[2];
    const Rows queries = block_rows(first_block + blockIdx.x, out, true);
    const Range range = call.keys_of(queries.first, OWN);
    const int kv_head = queries.head / call.group();
    const auto start = [&](int key, int buffer) {
        if (key >= range.stop) return;
        start_tile(keys[buffer], call.k, {queries.n, kv_head, key});
        start_tile(values[buffer], call.v, {queries.n, kv_head, key});
    };
    start(range.first, 0);
    Fragments q;
    load_own(q, call.q, queries);

    Sums sums = {};
    float peak[2] = {minus_infinity(), minus_infinity()}, total[2] = {};  // of the two rows; four threads share each
#pragma unroll 1
    for (int key = range.first, buffer = 0; key < range.stop; key += STEP, buffer ^= 1) {
        finish_copies();
        __syncthreads();  // this step has arrived, and the other buffer has been read
        start(key + STEP, buffer ^ 1);

        const unsigned hidden = hidden_scores<false>(call, queries.n, queries.head, queries.first, key);
        Scores weights;
        dot_rows(weights, q, keys[buffer]);
#pragma unroll
        for (int e = 0; e < STEP / 2; ++e) weights[e / 4][e % 4] = call.score(weights[e / 4][e % 4], 0);
        if (hidden) {
#pragma unroll
            for (int e = 0; e < STEP / 2; ++e)
                if (hidden >> e & 1) weights[e / 4][e % 4] = minus_infinity();
        }
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            float highest = peak[i];
#pragma unroll
            for (int e = 0; e < STEP / 4; ++e) highest = fmax(highest, weights[e / 2][2 * i + e % 2]);
            highest = team_max(highest, 4);
            const float shift = shift_of(highest), rescale = __expf(peak[i] - shift);
            peak[i] = highest;
            total[i] *= rescale;
#pragma unroll
            for (int e = 0; e < STEP / 4; ++e)
                total[i] += weights[e / 2][2 * i + e % 2] = __expf(weights[e / 2][2 * i + e % 2] - shift);
#pragma unroll
            for (int e = 0; e < WIDTH / 4; ++e) sums[e / 2][2 * i + e % 2] *= rescale;
        }
        add_rows(sums, weights, values[buffer]);
    }

#pragma unroll
    for (int i = 0; i < 2; ++i) {
        const float inverse = inverse_of(team_sum(total[i], 4), call.sinks, queries.head, peak[i]);
#pragma unroll
        for (int e = 0; e < WIDTH / 4; ++e)
            sums[e / 2][2 * i + e % 2] = normalised(sums[e / 2][2 * i + e % 2], inverse);
        const int query = queries.first + own_row(2 * i);
        if (statistics.data && threadIdx.x % 4 == 0 && query < call.query_count()) {
            float* pair = statistics.as<float>() + statistics.at(queries.n, queries.head, query);
            pair[0] = shift_of(peak[i]);
            pair[1] = inverse;
        }
    }
    store_rows(out, queries, sums, Tensor{});
}

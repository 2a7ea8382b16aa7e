// attention_backward on tensor cores. It takes no bias or soft cap, and its signal has the dtype of the operands.
#include "mma_tiles.cuh"

constexpr bool BY_KEY = TARGET != QUERY;

KERNEL mma_backward(Index first_block, Call call, Tensor signal, Tensor statistics, double epsilon, Tensor operand,
                    Tensor result) {
    // The other side's factors of the scores (k or q) and of the weights' gradient (v or the signal).
    __shared__ Tile scoring[2], weighing[2];
    __shared__ Statistics passing[2][STEP];
    const Rows own = block_rows(first_block + blockIdx.x, result, !BY_KEY);
    const Range range = BY_KEY ? call.queries_of(own.first, OWN) : call.keys_of(own.first, OWN);
    const int group = call.group(), first_head = BY_KEY ? own.head * group : own.head / group;
    const int stop_head = range.first < range.stop ? first_head + (BY_KEY ? group : 1) : first_head;
    const float scale = call.scale, stabiliser = epsilon;
    const auto statistics_of = [&](int head, int query) {
        const Index at = statistics.at(own.n, head, min(query, call.query_count() - 1));
        return reinterpret_cast<const Statistics*>(statistics.as<float>() + at);
    };
    const auto start = [&](Rows other, int buffer) {
        if (other.head == stop_head) return;
        start_tile(scoring[buffer], BY_KEY ? call.q : call.k, other);
        start_tile(weighing[buffer], BY_KEY ? signal : call.v, other);
        if (BY_KEY && threadIdx.x < STEP)
            start_copy(&passing[buffer][threadIdx.x], statistics_of(other.head, other.first + threadIdx.x), true);
    };
    Rows other = {own.n, first_head, range.first};
    start(other, 0);

    Fragments own_scoring, own_weighing;
    Statistics held[2];
    load_own(own_scoring, BY_KEY ? call.k : call.q, own);
    if (TARGET != VALUE) load_own(own_weighing, BY_KEY ? call.v : signal, own);
    if (!BY_KEY) {
        held[0] = *statistics_of(own.head, own.first + own_row(0));
        held[1] = *statistics_of(own.head, own.first + own_row(2));
    }

    Sums sums = {};
#pragma unroll 1
    for (int buffer = 0; other.head < stop_head; buffer ^= 1) {
        const bool wraps = other.first + STEP >= range.stop;
        const Rows next = {own.n, other.head + wraps, wraps ? range.first : other.first + STEP};
        finish_copies();
        __syncthreads();  // this step has arrived, and the other buffer has been read
        start(next, buffer ^ 1);

        const int query_head = BY_KEY ? other.head : own.head;
        const unsigned hidden = hidden_scores<BY_KEY>(call, own.n, query_head, own.first, other.first);
        Scores raw, shares;
        dot_rows(raw, own_scoring, scoring[buffer]);
        if (TARGET != VALUE) dot_rows(shares, own_weighing, weighing[buffer]);
#pragma unroll
        for (int i = 0; i < STEP / 2; ++i) {
            const int p = i / 4, e = i % 4;
            const Statistics row = BY_KEY ? passing[buffer][other_row(p, e)] : held[e / 2];
            const float weight = __expf(call.score(raw[p][e], 0) - row.shift) * row.inverse;
            shares[p][e] = TARGET == VALUE ? weight : weight * (shares[p][e] - row.along) * scale;
        }
        if (TARGET != VALUE && stabiliser > 0) {  // s / (2s + eps sign(s))
#pragma unroll
            for (int i = 0; i < STEP / 2; ++i) {
                const float size = fabs(raw[i / 4][i % 4]);
                shares[i / 4][i % 4] *= __fdividef(size, 2 * size + stabiliser);
            }
        }
        if (hidden) {
#pragma unroll
            for (int i = 0; i < STEP / 2; ++i)
                if (hidden >> i & 1) shares[i / 4][i % 4] = 0;
        }
        add_rows(sums, shares, TARGET == VALUE ? weighing[buffer] : scoring[buffer]);
        other = next;
    }
    store_rows(result, own, sums, operand);
}

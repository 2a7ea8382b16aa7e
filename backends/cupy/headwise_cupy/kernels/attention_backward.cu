// The gradient, or the exact AttnLRP relevance, of one operand of attention: TARGET is QUERY, KEY or VALUE.
//
// Relevance is the same walk over tiles. The gradient of each raw score s takes the factor s / (2s + eps sign(s)), and
// the result is multiplied by the operand.
#include "attention_tiles.cuh"

constexpr bool BY_KEY = TARGET != QUERY;

// x / stab(x)
DEVICE Real damping(Real x, Real epsilon) { return fabs(x) / (fabs(x) + epsilon); }

// signal and statistics come from attention_signal. For relevance epsilon is positive and `operand` is present.
KERNEL attention_backward(Index first_block, Call call, Tensor signal, Tensor statistics, double epsilon,
                          Tensor operand, Tensor result) {
    alignas(16) __shared__ Real left[TILE * PITCH];
    alignas(16) __shared__ Real right[TILE * PITCH];
    int column;
    const Rows own = block_rows(first_block + blockIdx.x, result, !BY_KEY, column);
    const Range range = BY_KEY ? call.queries_of(own.first, TILE) : call.keys_of(own.first, TILE);
    const int group = call.group(), first_head = BY_KEY ? own.head * group : own.head / group;

    Sums sums = {};
#pragma unroll 1
    for (int head = first_head; head < first_head + (BY_KEY ? group : 1); ++head) {
#pragma unroll 1
        for (int first = range.first; first < range.stop; first += TILE) {
            const Rows other = {own.n, head, first}, queries = BY_KEY ? other : own;
            Scores raw, scores, shares;
            dot_rows(raw, BY_KEY ? call.k : call.q, own, BY_KEY ? call.q : call.k, other, left, right);
            if (TARGET != VALUE)  // the gradient of the weights
                dot_rows(shares, BY_KEY ? call.v : signal, own, BY_KEY ? signal : call.v, other, left, right);
            score_tile<BY_KEY>(scores, raw, call, queries, BY_KEY ? own.first : first, left);
#pragma unroll
            for (int a = 0; a < PACK; ++a) {
                const int query = min(queries.first + (BY_KEY ? other_row(a) : own_row(a)), call.query_count() - 1);
                const Statistics row = *reinterpret_cast<const Statistics*>(
                    statistics.as<Real>() + statistics.at(own.n, queries.head, query));
#pragma unroll
                for (int b = 0; b < PACK; ++b) {
                    const int i = BY_KEY ? b : a, j = BY_KEY ? a : b;
                    Real share = exp(scores[i][j] - row.shift) * row.inverse;
                    if (TARGET != VALUE) {
                        share *= (shares[i][j] - row.along) * Real(call.scale);
                        if (OPTIONS) share *= call.cap_factor(raw[i][j], epsilon > 0 || call.modified);
                        if (epsilon > 0) share *= damping(2 * raw[i][j], epsilon) / 2;
                        if (epsilon > 0 && call.bias.data) share *= damping(scores[i][j], epsilon);
                    }
                    shares[i][j] = scores[i][j] == minus_infinity() ? 0 : share;
                }
            }
            const Tensor& summed = TARGET == QUERY ? call.k : TARGET == KEY ? call.q : signal;
            add_rows(sums, shares, summed, other, column, left, right);
        }
    }
    store_rows(result, own, column, sums, operand, left);
}

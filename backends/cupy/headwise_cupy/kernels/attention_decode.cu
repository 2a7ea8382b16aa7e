// Attention for a few queries over many keys. The keys are split among blocks, and a second kernel merges the parts.
//
// A block takes SPAN keys of one key/value head, and ROWS of the (head, query) pairs that read it, so each key is
// loaded once for all of them. With one wide head this is also the decode step of latent attention.
#include "attention.cuh"

constexpr int SPAN = 256, ROWS = 2 * PACK, MOST_WIDTH = 640;
constexpr int LANES = 8;  // that share a key's dot products
static_assert(ROWS * 32 <= THREADS && MOST_WIDTH <= 4 * THREADS, "a team for each row, and a thread for each quad");

// parts is (N * H, Lq, splits, Dv): unnormalised sums. part_statistics is (N * H, Lq, splits, 2): peak and total.
KERNEL attention_decode(Index first_block, Call call, Tensor parts, Tensor part_statistics) {
    __shared__ Quad queries[ROWS][MOST_WIDTH / 4], partial[THREADS];
    __shared__ Real weights[ROWS][SPAN];
    const int count = call.query_count(), pairs = call.group() * count;
    Index block = first_block + blockIdx.x;
    const int first_pair = take_digit(block, ceil_div(pairs, ROWS)) * ROWS, rows = min(ROWS, pairs - first_pair);
    const int split = take_digit(block, parts.shape[2]), kv_head = take_digit(block, call.k.shape[1]);
    const Index n = block;
    const int first_key = call.keys_of(0, count).first + split * SPAN, keys = min(SPAN, call.key_count() - first_key);
    const auto head_of = [&](int r) { return kv_head * call.group() + (first_pair + r) / count; };
    const auto query_of = [&](int r) { return (first_pair + r) % count; };
    const auto part_of = [&](const Tensor& t, int r) {
        return t.at(n * call.q.shape[1] + head_of(r), query_of(r), split);
    };

    const int quads = ceil_div(call.q.shape[3], 4);
    for (int e = threadIdx.x; e < rows * quads; e += THREADS) {
        const int r = e / quads, c = e % quads;
        queries[r][c] = load_quad(call.q, call.q.at(n, head_of(r), query_of(r)), 4 * c);
    }
    __syncthreads();

#pragma unroll 1
    for (int sweep = 0; sweep < keys; sweep += THREADS / LANES) {
        const int key = sweep + threadIdx.x / LANES, lane = threadIdx.x % LANES;
        const Index row = call.k.at(n, kv_head, first_key + min(key, keys - 1));
        Real dots[ROWS] = {};
#pragma unroll 1
        for (int first = lane; first < quads; first += 4 * LANES) {
            Quad k[4];
#pragma unroll
            for (int s = 0; s < 4; ++s) k[s] = load_quad(call.k, row, 4 * (first + s * LANES));
#pragma unroll
            for (int e = 0; e < 4 * ROWS; ++e) {
                const int s = e / ROWS, r = e % ROWS;
                if (r >= rows || first + s * LANES >= quads) continue;
                const Quad q = queries[r][first + s * LANES];
                dots[r] += q.x[0] * k[s].x[0] + q.x[1] * k[s].x[1] + q.x[2] * k[s].x[2] + q.x[3] * k[s].x[3];
            }
        }
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            if (r >= rows) break;
            const Real raw = team_sum(dots[r], LANES);
            if (lane == 0) weights[r][key] = raw;
        }
    }
    __syncthreads();

    {  // the softmax of this part: 32 threads for each row
        const int r = threadIdx.x / 32, lane = threadIdx.x % 32, stop = r < rows ? keys : 0;
        Real peak = minus_infinity(), total = 0;
#pragma unroll 1
        for (int key = lane; key < stop; key += 32) {
            const Real raw = weights[r][key], offset = call.offset(n, head_of(r), query_of(r), first_key + key);
            weights[r][key] = call.cap != 0 ? call.capped_score(raw, offset) : call.score(raw, offset);
            peak = fmax(peak, weights[r][key]);
        }
        peak = team_max(peak, 32);
#pragma unroll 1
        for (int key = lane; key < stop; key += 32) total += weights[r][key] = exp(weights[r][key] - shift_of(peak));
        total = team_sum(total, 32);
        if (r < rows && lane == 0) {
            Real* pair = part_statistics.as<Real>() + part_of(part_statistics, r);
            pair[0] = peak;
            pair[1] = total;
        }
    }
    __syncthreads();

    // A thread sums one quad of columns over every `slices`-th key.
    const int columns = ceil_div(call.v.shape[3], 4), slices = THREADS / columns;
    const int column = threadIdx.x % columns, slice = threadIdx.x / columns;
    Quad sums[ROWS] = {};
#pragma unroll 1
    for (int first = slice; slice < slices && first < keys; first += 4 * slices) {
        Quad v[4];
#pragma unroll
        for (int s = 0; s < 4; ++s)
            v[s] = load_quad(call.v, call.v.at(n, kv_head, first_key + min(first + s * slices, keys - 1)), 4 * column);
#pragma unroll
        for (int e = 0; e < 4 * ROWS; ++e) {
            const int s = e / ROWS, r = e % ROWS;
            if (r >= rows || first + s * slices >= keys) continue;
#pragma unroll
            for (int c = 0; c < 4; ++c) sums[r].x[c] += weights[r][first + s * slices] * v[s].x[c];
        }
    }
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
        if (r >= rows) break;
        partial[threadIdx.x] = sums[r];
        __syncthreads();
#pragma unroll 1
        for (int c = threadIdx.x; c < parts.shape[3]; c += THREADS) {
            Real sum = 0;
#pragma unroll 1
            for (int s = 0; s < slices; ++s) sum += partial[s * columns + c / 4].x[c % 4];
            parts.as<Real>()[part_of(parts, r) + c] = sum;
        }
        __syncthreads();
    }
}

// One block for each row of out, (N, H, Lq, Dv).
KERNEL attention_merge(Index first_block, Tensor parts, Tensor part_statistics, Tensor sinks, Tensor out) {
    const Row row(first_block + blockIdx.x, out);
    const Index head = row.a * out.shape[1] + row.b;
    const Real* pairs = part_statistics.as<Real>() + part_statistics.at(head, row.c);
    const int splits = parts.shape[2];
    Real peak = minus_infinity();
    for (int s = threadIdx.x % 32; s < splits; s += 32) peak = fmax(peak, pairs[2 * s]);
    const Real shift = shift_of(team_max(peak, 32));
    for (int c = threadIdx.x; c < out.shape[3]; c += THREADS) {
        Real sum = 0, total = 0;
#pragma unroll 4
        for (int s = 0; s < splits; ++s) {
            const Real weight = exp(pairs[2 * s] - shift);
            total += weight * pairs[2 * s + 1];
            sum += weight * parts.as<Real>()[parts.at(head, row.c, s, c)];
        }
        store(out, row.in(out) + c * out.stride[3], normalised(sum, inverse_of(total, sinks, row.b, shift)));
    }
}

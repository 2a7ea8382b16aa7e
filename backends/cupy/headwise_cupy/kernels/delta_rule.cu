// The gated delta rule. Columns of the state never mix, so each block takes some columns of one head.
#include "tensor.cuh"

constexpr int STEP_COLUMNS = 32, SLICES = THREADS / STEP_COLUMNS;

// The sum over the threads that share a column. `partial` is shared, and used for this one sum.
DEVICE Real column_sum(Real x, Real* partial) {
    partial[threadIdx.x] = x;
    __syncthreads();
    Real total = 0;
#pragma unroll
    for (int s = 0; s < SLICES; ++s) total += partial[s * STEP_COLUMNS + threadIdx.x % STEP_COLUMNS];
    return total;
}

// One token: next = a S + b k (v - P^T k)^T and out = scale next^T q, where P is a S if `decay_first`, else S.
// The states are (N, H, Dk, Dv); q, k, v and out are (1, N, H, D); the gates are (1, 1, N, H). All are Real.
KERNEL delta_step(Index first_block, Tensor q, Tensor k, Tensor v, Tensor log_alpha, Tensor beta, Tensor state,
                  double scale, Index decay_first, Tensor out, Tensor next) {
    __shared__ Real predictions[THREADS], outputs[THREADS];
    Index n = first_block + blockIdx.x;
    const int width = state.shape[3], slice = threadIdx.x / STEP_COLUMNS;
    const int column = take_digit(n, ceil_div(width, STEP_COLUMNS)) * STEP_COLUMNS + threadIdx.x % STEP_COLUMNS;
    const Index head = take_digit(n, state.shape[1]);
    const int depth = column < width ? state.shape[2] : 0;
    const auto of = [&](const Tensor& t, int i) { return t.as<Real>()[t.at(0, n, head, i)]; };
    const Real alpha = exp(log_alpha.as<Real>()[log_alpha.at(0, 0, n, head)]);

    Real sum = 0;
#pragma unroll 4
    for (int d = slice; d < depth; d += SLICES) sum += of(k, d) * state.as<Real>()[state.at(n, head, d, column)];
    const Real prediction = column_sum(sum, predictions) * (decay_first ? alpha : 1);
    const Real update = beta.as<Real>()[beta.at(0, 0, n, head)] * (of(v, min(column, width - 1)) - prediction);

    sum = 0;
#pragma unroll 4
    for (int d = slice; d < depth; d += SLICES) {
        const Real entry = alpha * state.as<Real>()[state.at(n, head, d, column)] + of(k, d) * update;
        next.as<Real>()[next.at(n, head, d, column)] = entry;
        sum += of(q, d) * entry;
    }
    sum = column_sum(sum, outputs);
    if (slice == 0 && column < width) out.as<Real>()[out.at(0, n, head, column)] = Real(scale) * sum;
}

constexpr int COLUMNS = 16, CHUNK = 32, MOST_DEPTH = 256;
constexpr int SLAB = 8 * PACK * PACK, PITCH = SLAB + PACK;  // how much of Dk is staged at once
static_assert(CHUNK * COLUMNS == 2 * THREADS, "a thread has two tokens of one column");

// The sequential part of the chunked form, with the state in shared memory throughout. For each chunk c in turn,
//
//     updates[c] = base[c] + sign read[c] S[c]        S[c + 1] = decay[c] S[c] + added[c] - sign write[c]^T updates[c]
//
// Its reverse has the same form, on views that run backwards. read and write are (chunks, B, C, Dk), base and updates
// (chunks, B, C, Dv), decay (1, 1, chunks, B), first (1, B, Dk, Dv), added (chunks, B, Dk, Dv) or absent, and states
// (chunks + 1, B, Dk, Dv). All are Real.
KERNEL delta_scan(Index first_block, Tensor read, Tensor write, Tensor base, Tensor decay, Tensor added, Tensor first,
                  double sign, Tensor updates, Tensor states) {
    alignas(16) __shared__ Real slab[CHUNK * PITCH];
    __shared__ Real state[MOST_DEPTH][COLUMNS], update[CHUNK][COLUMNS];
    Index b = first_block + blockIdx.x;
    const int tokens = base.shape[2], depth = first.shape[2], width = first.shape[3];
    const int lane = threadIdx.x % COLUMNS, row = threadIdx.x / COLUMNS, ROWS = THREADS / COLUMNS;
    const int column = take_digit(b, ceil_div(width, COLUMNS)) * COLUMNS + lane;
    const bool live = column < width;

    for (int d = row; d < MOST_DEPTH; d += ROWS) {
        const bool inside = live && d < depth;
        const Real entry = inside ? first.as<Real>()[first.at(0, b, d, column)] : 0;
        state[d][lane] = entry;
        if (inside) states.as<Real>()[states.at(0, b, d, column)] = entry;
    }

#pragma unroll 1
    for (Index c = 0; c < base.shape[0]; ++c) {
        Real sums[2] = {};
#pragma unroll 1
        for (int start = 0; start < depth; start += SLAB) {
            __syncthreads();
            stage<CHUNK, SLAB>(slab, read, c, b, 0, start);
            __syncthreads();
#pragma unroll 2
            for (int d = 0; d < min(SLAB, depth - start); d += PACK) {
                const Pack upper = read_pack(slab + row * PITCH + d);
                const Pack lower = read_pack(slab + (row + ROWS) * PITCH + d);
#pragma unroll
                for (int e = 0; e < PACK; ++e) {
                    sums[0] += upper.x[e] * state[start + d + e][lane];
                    sums[1] += lower.x[e] * state[start + d + e][lane];
                }
            }
        }
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const int t = row + i * ROWS;
            const bool inside = live && t < tokens;
            const Real entry = inside ? base.as<Real>()[base.at(c, b, t, column)] + Real(sign) * sums[i] : 0;
            update[t][lane] = entry;
            if (inside) updates.as<Real>()[updates.at(c, b, t, column)] = entry;
        }

        const Real kept = decay.as<Real>()[decay.at(0, 0, c, b)];
#pragma unroll 1
        for (int start = 0; start < depth; start += SLAB) {
            __syncthreads();
            stage<CHUNK, SLAB>(slab, write, c, b, 0, start);
            __syncthreads();
#pragma unroll 1
            for (int d = row * PACK; d < min(SLAB, depth - start); d += ROWS * PACK) {
                Pack written = {};
#pragma unroll 4
                for (int t = 0; t < tokens; ++t) {
                    const Pack key = read_pack(slab + t * PITCH + d);
#pragma unroll
                    for (int e = 0; e < PACK; ++e) written.x[e] += key.x[e] * update[t][lane];
                }
#pragma unroll
                for (int e = 0; e < PACK; ++e) {
                    const int at = start + d + e;
                    if (!live || at >= depth) continue;
                    const Real extra = added.data ? added.as<Real>()[added.at(c, b, at, column)] : 0;
                    const Real entry = kept * state[at][lane] + extra - Real(sign) * written.x[e];
                    state[at][lane] = entry;
                    states.as<Real>()[states.at(c + 1, b, at, column)] = entry;
                }
            }
        }
    }
}

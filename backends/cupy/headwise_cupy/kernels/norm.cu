// RMSNorm, or LayerNorm with `center`. A team of `lanes` threads shares a row, and reads it again from the cache for
// each sum, so a row may have any width.
#include "tensor.cuh"

// This thread's part of a row.
struct Share {
    Row row;
    Index first, step, width;
    bool live;  // a thread past the last row still takes part in the sums
    int lanes;
    Real* sums;

    DEVICE Share(Index block, const Tensor& like, int lanes, Real* sums) : row(0, like), lanes(lanes), sums(sums) {
        const Index number = block * (THREADS / lanes) + threadIdx.x / lanes;
        live = number < like.rows();
        if (live) row = Row(number, like);
        width = like.shape[3];
        first = live ? threadIdx.x % lanes * 4 : width;
        step = 4 * lanes;
    }

    DEVICE Quad read(const Tensor& t, Index column) const { return load_quad(t, row.in(t), column); }

    // The row's mean of `term`, which maps a column to the quad there.
    template <typename Term>
    DEVICE Real mean(Term term) const {
        Real sum = 0;
        for (Index c = first; c < width; c += step) {
            const Quad q = term(c);
#pragma unroll
            for (int e = 0; e < 4; ++e) sum += c + e < width ? q.x[e] : 0;
        }
        return wide_team_sum(sum, lanes, sums) / width;
    }

    template <typename Term>
    DEVICE void write(const Tensor& t, Term term) const {
        for (Index c = first; c < width; c += step) store_quad(t, row.in(t), c, term(c));
    }
};

DEVICE Quad operator*(Quad a, Quad b) { return {{a.x[0] * b.x[0], a.x[1] * b.x[1], a.x[2] * b.x[2], a.x[3] * b.x[3]}}; }
DEVICE Quad operator+(Quad a, Quad b) { return {{a.x[0] + b.x[0], a.x[1] + b.x[1], a.x[2] + b.x[2], a.x[3] + b.x[3]}}; }
DEVICE Quad all(Real x) { return {{x, x, x, x}}; }

// weight and bias are (1, 1, 1, D), and bias may be absent. inverse_std is (..., 1).
KERNEL norm_forward(Index first_block, Index lanes, Tensor x, Tensor weight, Tensor bias, double eps, Index center,
                    Tensor y, Tensor inverse_std) {
    __shared__ Real sums[THREADS / 32];
    const Share share(first_block + blockIdx.x, x, lanes, sums);
    const Real mean = center ? share.mean([&](Index c) { return share.read(x, c); }) : 0;
    const auto centered = [&](Index c) { return share.read(x, c) + all(-mean); };
    const Real variance = share.mean([&](Index c) {
        const Quad q = centered(c);
        return q * q;
    });
    const Real inverse = 1 / sqrt(variance + Real(eps));
    share.write(y, [&](Index c) {
        const Quad scaled = centered(c) * all(inverse) * share.read(weight, c);
        return bias.data ? scaled + share.read(bias, c) : scaled;
    });
    if (share.live && share.first == 0) store(inverse_std, share.row.in(inverse_std), inverse);
}

// The gradient of x. Without x, the standard deviation is held constant.
KERNEL norm_backward(Index first_block, Index lanes, Tensor grad, Tensor x, Tensor weight, Tensor inverse_std,
                     Index center, Tensor d_x) {
    __shared__ Real sums[THREADS / 32];
    const Share share(first_block + blockIdx.x, grad, lanes, sums);
    const Real inverse = load(inverse_std, share.row.in(inverse_std));
    const auto scaled = [&](Index c) { return share.read(grad, c) * share.read(weight, c); };
    const Real scaled_mean = center ? share.mean(scaled) : 0;
    const Real mean = center && x.data ? share.mean([&](Index c) { return share.read(x, c); }) : 0;
    const auto unit = [&](Index c) { return (share.read(x, c) + all(-mean)) * all(inverse); };
    const Real along = x.data ? share.mean([&](Index c) { return scaled(c) * unit(c); }) : 0;
    share.write(d_x, [&](Index c) {
        const Quad direct = scaled(c) + all(-scaled_mean);
        return (x.data ? direct + unit(c) * all(-along) : direct) * all(inverse);
    });
}

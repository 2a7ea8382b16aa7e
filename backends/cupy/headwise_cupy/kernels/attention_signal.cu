// The first step of both reverse passes: the upstream signal, and each query's Statistics.
#include "attention.cuh"

// With epsilon > 0, `incoming` is relevance and the signal is R / stab(2 O). Otherwise it is the gradient itself.
// A query that sees no key gets zeros. saved is (N, H, Lq, 2) and statistics (N, H, Lq, 4). 32 threads share a row.
KERNEL attention_signal(Index first_block, Tensor incoming, Tensor out, Tensor saved, Tensor sinks, double epsilon,
                        Tensor signal, Tensor statistics) {
    const Index number = (first_block + blockIdx.x) * (THREADS / 32) + threadIdx.x / 32;
    const bool live = number < out.rows();
    const Row row(live ? number : 0, out);
    const Real shift = saved.as<Real>()[row.in(saved)], inverse = saved.as<Real>()[row.in(saved) + 1];
    Real along = 0;
    for (Index c = threadIdx.x % 32; live && c < out.shape[3]; c += 32) {
        const Real o = load(out, row.in(out) + c * out.stride[3]);
        Real g = load(incoming, row.in(incoming) + c * incoming.stride[3]);
        if (epsilon > 0) g /= 2 * o + Real(o >= 0 ? epsilon : -epsilon);
        const Index at = row.in(signal) + c * signal.stride[3];
        store(signal, at, inverse == 0 ? 0 : g);
        along += load(signal, at) * o;  // as rounded, so that it cancels against the products of the next kernel
    }
    along = team_sum(along, 32);
    const Real sunk = sinks.data && inverse != 0 ? -sink_term(sinks, row.b, shift) * inverse * along : 0;
    if (live && threadIdx.x % 32 == 0)
        write_four(statistics.as<Real>() + row.in(statistics), {{shift, inverse, along, sunk}});
}

// RoPE: (a, b) -> (a cos - b sin, a sin + b cos). A `direction` of -1 rotates the other way, which is the gradient.
#include "tensor.cuh"

// cosines and sines broadcast to (..., P). A thread takes one pair, or two of the channels that pass through.
KERNEL rope(Index first_block, Tensor x, Tensor cosines, Tensor sines, Index interleaved, double direction, Tensor y) {
    const Index pairs = cosines.shape[3], width = x.shape[3];
    Index number = (first_block + blockIdx.x) * THREADS + threadIdx.x;
    const Index i = take_digit(number, (width + 1) / 2);
    if (number >= x.rows()) return;
    const Row row(number, x);
    const bool halves = i < pairs && !interleaved;
    const Index first = halves ? i : 2 * i, second = halves ? i + pairs : 2 * i + 1;
    const Index from = row.in(x), to = row.in(y);
    Real a = load(x, from + first * x.stride[3]), b = second < width ? load(x, from + second * x.stride[3]) : 0;
    if (i < pairs) {
        const Real cosine = load(cosines, row.in(cosines) + i * cosines.stride[3]);
        const Real sine = load(sines, row.in(sines) + i * sines.stride[3]) * Real(direction);
        const Real rotated = a * cosine - b * sine;
        b = a * sine + b * cosine;
        a = rotated;
    }
    store(y, to + first * y.stride[3], a);
    if (second < width) store(y, to + second * y.stride[3], b);
}

// f(gate) * up and its reverse. Without `up` it is the plain activation. A thread takes one quad.
#include "tensor.cuh"

enum Kind { SILU, GELU, GELU_TANH, RELU, SIGMOID, TANH, ERF };  // as `_KINDS` in _elementwise.py

// f(x), f'(x) and f(x) / x
struct Curve { Real value, slope, ratio; };

DEVICE Curve self_gated(Real x, Real gate, Real gate_slope) { return {x * gate, gate + x * gate_slope, gate}; }

DEVICE Curve squashing(Real x, Real value, Real slope) {
    return {value, slope, value / (x + Real(x >= 0 ? 1e-10 : -1e-10))};
}

DEVICE Curve curve(Index kind, Real x) {
    if (kind == RELU) return {x < 0 ? 0 : x, Real(x > 0), Real(x > 0)};
    if (kind == SILU || kind == SIGMOID) {
        const Real small = exp(-fabs(x)), large = 1 / (1 + small);  // cannot overflow
        const Real sigmoid = x >= 0 ? large : small * large, slope = small * large * large;
        return kind == SILU ? self_gated(x, sigmoid, slope) : squashing(x, sigmoid, slope);
    }
    if (kind == GELU || kind == ERF) {
        const Real e = erf(kind == ERF ? x : x * Real(0.7071067811865476));
        if (kind == ERF) return {e, 0, 0};  // only its value is ever asked for
        return self_gated(x, (1 + e) / 2, exp(-x * x / 2) * Real(0.3989422804014327));
    }
    const Real root = 0.7978845608028654, cubic = 0.044715;  // root = sqrt(2 / pi)
    const Real t = tanh(kind == TANH ? x : root * x * (1 + cubic * x * x));
    if (kind == TANH) return squashing(x, t, 1 - t * t);
    return self_gated(x, (1 + t) / 2, (1 - t * t) / 2 * root * (1 + 3 * cubic * x * x));
}

KERNEL activation_forward(Index first_block, Index kind, Tensor gate, Tensor up, Tensor y) {
    Index number = (first_block + blockIdx.x) * THREADS + threadIdx.x;
    const Index column = 4 * take_digit(number, (gate.shape[3] + 3) / 4);
    if (number >= gate.rows()) return;
    const Row row(number, gate);
    const Quad x = load_quad(gate, row.in(gate), column);
    Quad out = up.data ? load_quad(up, row.in(up), column) : Quad{{1, 1, 1, 1}};
#pragma unroll
    for (int e = 0; e < 4; ++e) out.x[e] *= curve(kind, x.x[e]).value;
    store_quad(y, row.in(y), column, out);
}

// If `modified`, f(x) / x stands for f'(x), and the two factors of a product get half each.
KERNEL activation_backward(Index first_block, Index kind, Tensor grad, Tensor gate, Tensor up, Index modified,
                           Tensor d_gate, Tensor d_up) {
    Index number = (first_block + blockIdx.x) * THREADS + threadIdx.x;
    const Index column = 4 * take_digit(number, (gate.shape[3] + 3) / 4);
    if (number >= gate.rows()) return;
    const Row row(number, gate);
    const Quad x = load_quad(gate, row.in(gate), column);
    Quad to_up = load_quad(grad, row.in(grad), column);
    Quad to_gate = up.data ? load_quad(up, row.in(up), column) : Quad{{1, 1, 1, 1}};
#pragma unroll
    for (int e = 0; e < 4; ++e) {
        const Curve f = curve(kind, x.x[e]);
        const Real signal = modified && up.data ? to_up.x[e] / 2 : to_up.x[e];
        to_gate.x[e] *= signal * (modified ? f.ratio : f.slope);
        to_up.x[e] = signal * f.value;
    }
    store_quad(d_gate, row.in(d_gate), column, to_gate);
    if (up.data) store_quad(d_up, row.in(d_up), column, to_up);
}

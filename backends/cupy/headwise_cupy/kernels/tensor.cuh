// Strided arrays. Their dtype is a run-time value, so one program serves every mix of float32, float16 and bfloat16.
#pragma once
#include "platform.cuh"

enum Type { REAL, FLOAT16, BFLOAT16 };

// `pack_tensor` in _arguments.py writes this layout.
struct Tensor {
    char* data;  // null for an absent array
    Index shape[4];
    Index stride[4];  // in elements; 0 along an axis of size 1, which therefore broadcasts
    Index type;
    Index packed;  // rows are contiguous, start on 16 bytes, and hold whole quads

    DEVICE Index at(Index a, Index b, Index c = 0, Index d = 0) const {
        return a * stride[0] + b * stride[1] + c * stride[2] + d * stride[3];
    }
    DEVICE Index rows() const { return shape[0] * shape[1] * shape[2]; }
    template <typename T>
    DEVICE T* as() const { return reinterpret_cast<T*>(data); }
};

// The first three indices of the row that has this number in `like`.
struct Row {
    Index a, b, c;
    DEVICE Row(Index number, const Tensor& like) {
        c = take_digit(number, like.shape[2]);
        b = take_digit(number, like.shape[1]);
        a = number;
    }
    DEVICE Index in(const Tensor& t) const { return t.at(a, b, c); }
};

template <typename T>
struct alignas(sizeof(T) < 4 ? 8 : 16) Four { T x[4]; };
using Quad = Four<Real>;

// Call `use` with the data as a pointer of its own type. The branch is the same in every thread.
template <typename Use>
DEVICE void with_data(const Tensor& t, Use use) {
    if constexpr (sizeof(Real) == 4) {
        if (t.type == FLOAT16) return use(t.as<Half>());
        if (t.type == BFLOAT16) return use(t.as<BFloat>());
    }
    use(t.as<Real>());
}

template <typename T>
DEVICE Quad widen(Four<T> q) { return {{widen(q.x[0]), widen(q.x[1]), widen(q.x[2]), widen(q.x[3])}}; }

template <typename T>
DEVICE Four<T> read_four(const T* from) { return *reinterpret_cast<const Four<T>*>(from); }

template <typename T>
DEVICE void write_four(T* to, Quad q) {
    Four<T> out;
#pragma unroll
    for (int e = 0; e < 4; ++e) narrow(q.x[e], out.x[e]);
    *reinterpret_cast<Four<T>*>(to) = out;
}

DEVICE Real load(const Tensor& t, Index at) {
    Real x;
    with_data(t, [&](auto* data) { x = widen(data[at]); });
    return x;
}

DEVICE void store(const Tensor& t, Index at, Real x) {
    with_data(t, [&](auto* data) { narrow(x, data[at]); });
}

// Four elements from `column`, a multiple of 4, of the row at offset `row`. Past the row's end they are zeros.
DEVICE Quad load_quad(const Tensor& t, Index row, Index column) {
    Quad q = {};
    if (!t.packed) {
#pragma unroll
        for (int e = 0; e < 4; ++e)
            if (column + e < t.shape[3]) q.x[e] = load(t, row + (column + e) * t.stride[3]);
    } else if (column < t.shape[3]) {
        with_data(t, [&](auto* data) { q = widen(read_four(data + row + column)); });
    }
    return q;
}

DEVICE void store_quad(const Tensor& t, Index row, Index column, Quad q) {
    if (!t.packed) {
#pragma unroll
        for (int e = 0; e < 4; ++e)
            if (column + e < t.shape[3]) store(t, row + (column + e) * t.stride[3], q.x[e]);
    } else if (column < t.shape[3]) {
        with_data(t, [&](auto* data) { write_four(data + row + column, q); });
    }
}

// 16 bytes: the widest read of shared memory. Rows of a shared tile are padded by one, to spread them over the banks.
constexpr int PACK = 16 / sizeof(Real);
struct alignas(16) Pack { Real x[PACK]; };

DEVICE Pack read_pack(const Real* from) { return *reinterpret_cast<const Pack*>(from); }

// The block copies t[a, b, row:, column:] into a shared tile, with zeros past the ends. `column` is a multiple of 4.
template <int ROWS, int COLUMNS>
DEVICE void stage(Real* tile, const Tensor& t, Index a, Index b, int row, int column) {
    constexpr int QUADS = COLUMNS / 4, SWEEP = THREADS / QUADS, SWEEPS = ROWS / SWEEP, PITCH = COLUMNS + PACK;
    static_assert(SWEEPS * THREADS == ROWS * QUADS, "every thread copies the same number of quads");
    const Index corner = t.at(a, b, row, column);
    const int rows = t.shape[2] - row, columns = t.shape[3] - column;
    if (!t.packed) {
#pragma unroll 1
        for (int i = threadIdx.x; i < ROWS * COLUMNS; i += THREADS) {
            const int r = i / COLUMNS, c = i % COLUMNS;
            tile[r * PITCH + c] = r < rows && c < columns ? load(t, corner + t.at(0, 0, r, c)) : 0;
        }
        return;
    }
    const int r = threadIdx.x / QUADS, c = threadIdx.x % QUADS * 4;
    with_data(t, [&](auto* data) {
        decltype(read_four(data)) held[SWEEPS] = {};  // all loads are in flight before the first is used
#pragma unroll
        for (int s = 0; s < SWEEPS; ++s)
            if (r + s * SWEEP < rows && c < columns)
                held[s] = read_four(data + corner + (r + s * SWEEP) * t.stride[2] + c);
#pragma unroll
        for (int s = 0; s < SWEEPS; ++s) write_four(tile + (r + s * SWEEP) * PITCH + c, widen(held[s]));
    });
}

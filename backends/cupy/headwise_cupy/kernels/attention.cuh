// What the attention kernels share: the call, which keys a query sees, and the arithmetic of one score.
#pragma once
#include "tensor.cuh"

struct Range { int first, stop; };

// `_call_struct` in _attention.py writes this layout. Lengths are below 2^30, so sums of two fit an int.
struct Call {
    Tensor q, k, v;
    Tensor bias, mask;      // broadcast to (N, H, Lq, Lk)
    Tensor key_mask;        // (1, 1, N, Lk)
    Tensor first_key;       // (1, 1, N, Lq)
    Tensor last_key;        // the same
    Tensor sinks;           // (1, 1, 1, H)
    Index lowest, highest;  // `causal` and the window as a band: lowest <= key - query <= highest
    double scale;
    double cap, to_cap;     // the soft cap, or 0; and the scale over it
    Index modified;         // whether a gradient takes tanh(x) / x for the cap's slope

    DEVICE int query_count() const { return q.shape[2]; }
    DEVICE int key_count() const { return k.shape[2]; }
#ifdef OPTIONS  // without them, the tiles have no register to spare
    DEVICE bool has_last_key() const { return OPTIONS && last_key.data; }
#else
    DEVICE bool has_last_key() const { return last_key.data; }
#endif
    DEVICE int group() const { return int(q.shape[1]) / int(k.shape[1]); }

    // The keys that the band shows to any of `count` queries from `first`, and the other way round.
    DEVICE Range keys_of(int first, int count) const {
        return {max(first + int(lowest), 0), min(min(first + count, query_count()) + int(highest), key_count())};
    }
    DEVICE Range queries_of(int first, int count) const {
        return {max(first - int(highest), 0), min(min(first + count, key_count()) - int(lowest), query_count())};
    }

    // Whether a whole tile is visible and has no bias.
    DEVICE bool is_plain(int query, int queries, int key, int keys) const {
        return !bias.data && !mask.data && !key_mask.data && !first_key.data && !has_last_key() &&
               query + queries <= query_count() && key + keys <= key_count() &&
               key - (query + queries - 1) >= lowest && key + keys - 1 - query <= highest;
    }

    DEVICE bool sees(Index n, int head, int query, int key) const {
        if (query >= query_count() || key >= key_count() || key - query < lowest || key - query > highest) return false;
        if (key_mask.data && !key_mask.as<bool>()[key_mask.at(0, 0, n, key)]) return false;
        if (first_key.data && key < first_key.as<Index>()[first_key.at(0, 0, n, query)]) return false;
        if (has_last_key() && key > last_key.as<Index>()[last_key.at(0, 0, n, query)]) return false;
        return !mask.data || mask.as<bool>()[mask.at(n, head, query, key)];
    }

    // What is added to the scaled score: the bias, or -inf for a hidden key.
    DEVICE Real offset(Index n, int head, int query, int key) const {
        if (!sees(n, head, query, key)) return minus_infinity();
        return bias.data ? load(bias, bias.at(n, head, query, key)) : 0;
    }

    // An explicit fma, so that the reverse kernels get the very same bits as the forward did.
    DEVICE Real score(Real raw, Real offset) const {
        return offset == minus_infinity() ? offset : fma(raw, Real(scale), offset);
    }
    DEVICE Real capped_score(Real raw, Real offset) const {
        return offset == minus_infinity() ? offset : fma(tanh(raw * Real(to_cap)), Real(cap), offset);
    }

    // What a signal takes on its way back through the cap. Relevance follows the identity rule.
    DEVICE Real cap_factor(Real raw, bool identity) const {
        const Real x = raw * Real(to_cap), y = tanh(x);
        return !identity ? 1 - y * y : fabs(x) < Real(1e-15) ? 1 : y / x;
    }
};

// A sink's term in the total of a row. Past e^60 it leaves the keys nothing, and must not overflow.
DEVICE Real sink_term(const Tensor& sinks, Index head, Real shift) {
    const Real above = load(sinks, sinks.at(0, 0, 0, head)) - shift;
    return exp(above > 60 ? 60 : above);
}

// What is subtracted before the exponential. A row that has seen no key yet must not compute -inf - -inf.
DEVICE Real shift_of(Real peak) { return peak == minus_infinity() ? 0 : peak; }

// A row's statistics are its shift and the inverse of its total, which is 0 if it sees no key. They stay apart, as a
// log-sum-exp would lose the total beside a bias of -1e9.
DEVICE Real inverse_of(Real total, const Tensor& sinks, Index head, Real shift) {
    return total == 0 ? 0 : 1 / (sinks.data ? total + sink_term(sinks, head, shift) : total);
}

DEVICE Real normalised(Real sum, Real inverse) { return inverse == 0 ? 0 : sum * inverse; }

// The reverse kernels read one of these for each query. `along` is the dot product of its signal and its output,
// and `sunk` is its share of the signal of its sink.
struct alignas(16) Statistics { Real shift, inverse, along, sunk; };

// Which operand a reverse kernel computes the signal of. With one each, no two blocks ever add to the same element.
enum Target { QUERY, KEY, VALUE };

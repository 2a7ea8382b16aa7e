"""Soft-capping, sinks, two-sided windows, the relative bias and dropout, against torch's autograd."""

import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import headwise as hw
from headwise.backend import ReferenceBackend, TiledBackend
from headwise.ops import AttentionOp, Pass, Tape
from support import relative_error

F = hw.functional


class SmallTiles(TiledBackend, ReferenceBackend):
    """Short inputs cross the edges of its tiles, jobs and stripes."""

    tile_rows, tile_scores = 16, 512

    def worker_count(self):
        return 4


def kept_weights(shape, **dropout):
    """With q = k = 0 and v the identity, the output is the mask."""
    batch, heads, queries, keys = shape
    q, k = np.zeros((batch, heads, queries, 1)), np.zeros((batch, 1, keys, 1))
    return F.attention(q, k, np.broadcast_to(np.eye(keys), (batch, 1, keys, keys)), device="reference", **dropout) > 0


def restated(
    q, k, v, bias=None, sinks=None, relative_bias=None, *, causal, window, softcap, dropout, seed, identity=False
):
    group, (queries, keys) = q.shape[1] // k.shape[1], (q.shape[2], k.shape[2])
    scores = q @ k.repeat_interleave(group, 1).mT / q.shape[3] ** 0.5
    if softcap:
        capped = softcap * torch.tanh(scores / softcap)
        scores = scores * (capped / scores).detach() if identity else capped
    distance = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
    if bias is not None:
        scores = scores + bias
    if relative_bias is not None:
        reach = relative_bias.shape[1] // 2
        scores = scores + relative_bias[:, distance.clamp(-reach, reach) + reach]
    left, right = (1000 if side is None else side for side in window or (None, None))
    seen = (distance >= -left) & (distance <= (0 if causal else right))
    terms = scores.exp() * seen
    total = terms.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    weights = terms / torch.where(total == 0, 1.0, total)
    if dropout:
        weights = weights * torch.from_numpy(kept_weights(weights.shape, dropout=dropout, seed=seed)) / (1 - dropout)
    return weights @ v.repeat_interleave(group, 1)


SIDES = st.none() | st.integers(0, 20)


@settings(max_examples=60)
@given(
    device=st.sampled_from(["reference", SmallTiles(), "torch"]),
    lengths=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    extras=st.sets(st.sampled_from(["bias", "sinks", "relative_bias"])).map(sorted),
    reach=st.sampled_from([0, 3, 50]),
    options=st.fixed_dictionaries(
        {
            "causal": st.booleans(),
            "window": st.none() | st.tuples(SIDES, SIDES),
            "softcap": st.sampled_from([None, 0.7]),
            "dropout": st.sampled_from([0.0, 0.3]),
            "seed": st.integers(0, 2**64 - 1),
        }
    ),
)
def test_every_pass_of_any_mixture_of_options(device, lengths, extras, reach, options):
    rng, (queries, keys) = np.random.default_rng(lengths), lengths
    shapes = {"q": (2, 6, queries, 4), "k": (2, 2, keys, 4), "v": (2, 2, keys, 3)}
    more = {"bias": (1, 6, 1, keys), "sinks": (6,), "relative_bias": (6, 2 * reach + 1)}
    host = {name: rng.normal(size=shape) for name, shape in (shapes | {name: more[name] for name in extras}).items()}
    upstream = rng.normal(size=(2, 6, queries, 3))

    def autograd(identity):
        leaves = {name: torch.tensor(array, requires_grad=True) for name, array in host.items()}
        out = restated(**leaves, **options, identity=identity)
        return out, torch.autograd.grad(out, list(leaves.values()), torch.from_numpy(upstream))

    def close(found, expected):
        return np.allclose(hw.to_numpy(found), hw.to_numpy(expected), rtol=1e-8, atol=1e-9)

    q, k, v, *rest, grad = (hw.asarray(x, device=device, dtype="float64") for x in (*host.values(), upstream))
    out, pull = F.vjp(
        F.attention, q, k, v, wrt=extras, device=device, **dict(zip(extras, rest, strict=True)), **options
    )
    expected, gradients = autograd(False)
    assert close(out, expected)
    assert all(map(close, pull.backward(grad), gradients))

    # As epsilon vanishes, exact relevance is the input times the gradient form.
    shares = zip(autograd(True)[1], (0.25, 0.25, *[0.5] * 4), strict=False)
    modified = [gradient.numpy() * share for gradient, share in shares]
    assert all(map(close, pull.record.reverse(Pass.MODIFIED_GRADIENT, [grad]).signals, modified))
    exact = pull.propagate_relevance(grad * out, hw.LRPConfig(epsilon=1e-20))
    assert all(map(close, exact, (x * signal for x, signal in zip(host.values(), modified, strict=True))))
    held = pull.propagate_relevance(grad * out, hw.LRPConfig(epsilon=1e-20, attention="cplrp"))
    assert close(held[2], host["v"] * gradients[2].numpy())
    assert not any(hw.to_numpy(r).any() for r in held[:2] + held[3:])


def test_dropout_masks_are_even_and_unrelated():
    kept = kept_weights((4, 4, 128, 128), dropout=0.25, seed=0)
    assert abs(kept.mean() - 0.75) < 0.003
    others = [np.roll(kept, 1, axis) for axis in range(4)] + [kept.swapaxes(0, 1), kept.swapaxes(2, 3)]
    others += [kept_weights(kept.shape, dropout=0.25, seed=seed) for seed in (1, 2**32)]
    same_place = [0] * 4 + [1 / 4, 1 / 128, 0, 0]
    for other, expected in zip(others, same_place, strict=True):
        assert abs(np.corrcoef(kept.ravel(), other.ravel())[0, 1] - expected) < 0.01
    assert np.array_equal(kept_weights((2, 3, 5, 7), dropout=0.25, seed=0), kept[:2, :3, :5, :7])
    assert not np.array_equal(*(kept_weights((1, 1, 16, 16), dropout=0.5) for _ in range(2)))


def test_dropout_without_a_seed_follows_torchs_generator():
    x, runs = torch.randn(1, 2, 9, 4), []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        runs.append(F.attention(x, x, x, dropout=0.5))
    assert (torch.equal(runs[0], runs[1]), torch.equal(runs[0], runs[2])) == (True, False)


def test_no_option_makes_an_array_of_every_score(rng):
    class Tiles(TiledBackend, ReferenceBackend):
        tile_rows = 16

    x, table = rng.normal(size=(1, 1, 1536, 4)).astype(np.float32), np.ones((1, 65), np.float32)
    options = {"softcap": 2.0, "sinks": table[:, 0], "relative_bias": table, "dropout": 0.1, "window": (None, 700)}
    tracemalloc.start()
    out, pull = F.vjp(F.attention, x, x, x, wrt=("sinks", "relative_bias"), device=Tiles(), **options)
    pull.backward(out), pull.propagate_relevance(out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1536**2


def test_extreme_sinks_and_scores(device):
    q, k, v = (hw.asarray(np.full((1, 3, 2, 1), x), device=device) for x in (1e4, 1e4, 1.0))
    sinks = hw.asarray([-np.inf, 5.0, 1e4], device=device, dtype="float64")
    out, pull = F.vjp(F.attention, q, k, v, sinks=sinks, softcap=5.0, wrt=("sinks",), device=device)
    assert relative_error(out[0, :, 0, 0], np.array([1, 2 / 3, 0])) < 1e-6
    assert all(np.isfinite(hw.to_numpy(x)).all() for x in (*pull.backward(out), *pull.propagate_relevance(out)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"softcap": 0}, "softcap must be positive"),
        ({"softcap": float("inf")}, "softcap must be a finite"),
        ({"dropout": 1}, "dropout must be at least 0 and below 1"),
        ({"dropout": -0.1}, "dropout must be at least 0"),
        ({"seed": -1}, "seed must be"),
        ({"seed": 2**64, "dropout": 0.1}, "seed must be below"),
        ({"window": (1, 2, 3)}, "a count or a pair"),
        ({"window": (-1, 2)}, "each side of window"),
        ({"window": 2}, "needs causal=True"),
        ({"sinks": np.zeros(3)}, r"sinks must have shape \(2\)"),
        ({"relative_bias": np.zeros((2, 4))}, r"relative_bias must have shape \(2, 2R \+ 1\)"),
    ],
)
def test_bad_options_are_refused_by_name(options, message):
    x = np.zeros((1, 2, 3, 4))
    with pytest.raises(hw.HeadwiseError, match=message):
        F.attention(x, x, x, **options)


def test_the_op_takes_four_inputs_or_six(rng):
    tape = Tape(hw.get_backend("reference"))
    x = tape.input(rng.normal(size=(1, 2, 3, 4)))
    outs = [tape.apply("", AttentionOp(1.0, hw.backend.Visibility()), x, x, x, *[None] * count) for count in (1, 3)]
    assert np.array_equal(*(tape.reverse(Pass.GRADIENT, [(out, x.data)], [x]).signals[0] for out in outs))

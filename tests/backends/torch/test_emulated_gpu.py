"""What torch does on a GPU, emulated on the CPU."""

import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import headwise as hw
import headwise_conformance as conformance
from headwise_torch._backend import TorchBackend

MATMUL = torch.backends.cuda.matmul
SDPA = functional.scaled_dot_product_attention


def masking_with(hidden):
    def attend(q, k, v, mask=None, *, is_causal, scale, enable_gqa):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1).double() for x in (k, v))
        scores = q.double() @ k.mT * scale + (0 if mask is None else torch.where(mask, 0, hidden))
        if is_causal:
            scores = scores.masked_fill(torch.ones(scores.shape[2:], dtype=torch.bool).triu(1), -np.inf)
        return (scores.softmax(-1) @ v).to(q.dtype)

    return attend


@pytest.mark.parametrize("hidden", [-65504.0, -np.inf], ids=["the mean", "NaN"])
def test_a_blind_row_is_zero_whatever_the_kernel_gives(hidden, monkeypatch):
    monkeypatch.setattr(functional, "scaled_dot_product_attention", masking_with(hidden))
    q, v = torch.zeros(1, 1, 2, 1), torch.tensor([[[[1.0], [2.0]]]])
    out, pull = hw.functional.vjp(hw.functional.attention, q, q, v, mask=[[False, False], [True, True]])
    assert out.ravel().tolist() == [0, 1.5]
    assert pull.backward(torch.ones_like(out))[2].ravel().tolist() == [0.5, 0.5]
    assert conformance.run("torch", ["masks/*/float32", "kernel.attention.masked*/float16"], max_size=16).failures == []


@pytest.mark.large
@pytest.mark.parametrize("hidden", [-65504.0, -np.inf])
def test_such_a_kernel_passes_conformance(hidden, monkeypatch):
    monkeypatch.setattr(functional, "scaled_dot_product_attention", masking_with(hidden))
    assert conformance.run("torch", max_size=1025).failures == []


def test_the_kernel_gets_aligned_rows_both_ways(monkeypatch):
    monkeypatch.setattr("headwise_torch._sdpa.runs_in_float32", lambda call: False)
    addresses = []

    def note(x):
        addresses.extend([x.data_ptr(), *(step * x.element_size() for step in x.stride()[:3])])
        assert x.stride(3) == 1

    def attend(q, k, v, *rest, **options):
        out = SDPA(q, k, v, *rest, **options)
        for x in (q, k, v):
            note(x)
        if out.requires_grad:
            out.register_hook(note)
        return out

    monkeypatch.setattr(functional, "scaled_dot_product_attention", attend)
    x = torch.linspace(-1, 1, 2 * 3 * 66, dtype=torch.float16).view(1, 2, 3, 66)[..., 1:65]
    hw.functional.vjp(hw.functional.attention, x, x, x)[1].backward(x)
    assert len(addresses) == 16
    assert conformance.run("torch", ["strides/*attention*unaligned", "strides/*attention*inset/float16"]).ok
    assert not any(address % 16 for address in addresses)


class OnTheGpu:
    """A NumPy array that says that it is on GPU 0, and has DLPack alone."""

    def __init__(self, array):
        self._array = array

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream=None, **options):
        return self._array.__dlpack__(**options)


class LikeCupy(OnTheGpu):
    strides = property(lambda self: self._array.strides)

    def __array__(self, *_, **__):
        raise TypeError("no implicit conversion")


class Adopting(TorchBackend):
    def adopt(self, array):
        gpu = TorchBackend()
        gpu.device = torch.device("cuda:0")
        return gpu.adopt(array)


@given(st.sampled_from([OnTheGpu, LikeCupy]), st.tuples(*[st.sampled_from([1, 2, -1, -2])] * 3))
def test_a_reversed_view_is_copied_and_any_other_is_shared(kind, steps):
    view = np.arange(60, dtype=np.float32).reshape(3, 4, 5)[tuple(slice(None, None, step) for step in steps)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "current_stream", lambda _: type("Stream", (), {"cuda_stream": 0}))
        found = hw.asarray(kind(view), device=Adopting()).numpy()
    assert np.array_equal(found, view)
    assert np.shares_memory(found, view) == (min(steps) > 0)


def switches():
    return {
        "float16": MATMUL.allow_fp16_reduced_precision_reduction,
        "bfloat16": MATMUL.allow_bf16_reduced_precision_reduction,
        "accumulation": MATMUL.allow_fp16_accumulation,
        "tf32": MATMUL.fp32_precision not in ("none", "ieee"),
        "cpu": torch.backends.mkldnn.matmul.fp32_precision not in ("none", "ieee"),
        "cudnn": torch.backends.cuda.cudnn_sdp_enabled(),
    }


class Products(TorchFunctionMode):
    """Notes the switches that were on during each kind of product."""

    def __init__(self):
        self.seen = {}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("linear", "matmul", "scaled_dot_product_attention"):
            self.seen.setdefault(func.__name__, set()).update(name for name, on in switches().items() if on)
            assert not MATMUL.allow_tf32  # it raises if the older switch and the newer one disagree
        return func(*args, **(kwargs or {}))


@pytest.fixture
def _loose_switches():
    MATMUL.allow_fp16_accumulation = True
    yield
    MATMUL.allow_fp16_accumulation = False
    torch.set_float32_matmul_precision("highest")
    torch.backends.fp32_precision = MATMUL.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"


@pytest.mark.usefixtures("_loose_switches")
@pytest.mark.parametrize(
    "loosen",
    [
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(MATMUL, "allow_tf32", True),
        lambda: setattr(MATMUL, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    ],
)
def test_products_run_at_full_precision_and_the_switches_are_put_back(loosen):
    loosen()
    layer = hw.MultiHeadAttention(8, 2, seed=0, device="torch", dtype="bfloat16")
    x, before = torch.ones(1, 3, 8, dtype=torch.bfloat16), switches()
    with Products() as products:
        layer.backward(layer(x))
        layer.propagate_relevance(x)
        layer.last_attention_weights()
        layer.backend.linear(x, x[0], None)
    assert products.seen == {"linear": set(), "matmul": set(), "scaled_dot_product_attention": set()}
    with pytest.raises(ZeroDivisionError), layer.backend.guard():
        _ = 1 / 0
    assert switches() == before
    assert all(before[name] for name in ("float16", "bfloat16", "accumulation", "tf32", "cudnn"))


@pytest.mark.usefixtures("_loose_switches")
def test_both_forms_of_the_float32_switch_survive():
    layer, x = hw.Linear(2, 2, seed=0, device="torch"), torch.ones(2)
    torch.backends.fp32_precision = "tf32"
    layer(x)
    torch.backends.fp32_precision = "ieee"
    assert MATMUL.fp32_precision == "ieee"
    torch.set_float32_matmul_precision("medium")
    layer(x)
    assert torch.get_float32_matmul_precision() == "medium"


@pytest.mark.usefixtures("_loose_switches")
def test_threads_that_overlap_leave_the_switches_as_found():
    torch.set_float32_matmul_precision("medium")
    backend, before, entered, leave = hw.get_backend("torch"), switches(), threading.Event(), threading.Event()

    def hold():
        with backend.guard():
            entered.set()
            leave.wait()

    with backend.guard():
        (thread := threading.Thread(target=hold)).start()
        entered.wait()
    during = switches()
    leave.set()
    thread.join()
    assert not any(during.values())
    assert switches() == before

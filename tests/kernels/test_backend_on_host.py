"""Devices, transfers and errors, on the stand-in for CuPy's arrays."""

import itertools
import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

import headwise as hw
from headwise_models import load
from support import ROOT, on, relative_error

cupy = pytest.importorskip("cupy")

LAYERS = {
    "multi_head": lambda **place: hw.MultiHeadAttention(16, 2, causal=True, window=4, use_qk_norm=True, **place),
    "mla": lambda **place: hw.MLA(16, 8, 2, causal=True, rope_dim=4, **place),
    "egmla": lambda **place: hw.EGMLA(16, 8, 2, 2, causal=True, **place),
    "shifted_window": lambda **place: hw.ShiftedWindowAttention(16, 2, 3, 1, mask_wrapped=True, **place),
    "gated_delta": lambda **place: hw.GatedDeltaNet(16, 8, 8, num_heads=2, **place),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("layer", LAYERS)
def test_no_pass_copies_to_the_host_or_needs_its_gpu_made_current(machine, rng, layer, dtype):
    module = LAYERS[layer](device="cupy:1", dtype=dtype, seed=0)
    x, mask = on(module, rng.normal(size=(2, 6, 16))), np.arange(6) >= np.array([[0], [2]])
    calls = [
        lambda: module(x, padding_mask=mask),
        lambda: module.backward(x),
        lambda: module.backward(x),
        lambda: module.propagate_relevance(x),
        lambda: module.propagate_relevance(x, hw.LRPConfig(attention="cplrp")),
    ]
    if layer != "shifted_window":
        cache = module.new_cache()
        calls += [lambda: module(x, cache=cache), lambda: module(x[:, :1], cache=cache.copy().select([1, 0]))]
    before = machine.downloads
    for call in calls:
        machine.current = 0
        assert call().device.id == 1
    assert machine.downloads == before


def test_a_model_agrees_with_the_reference(machine, rng, tmp_path):
    shapes = {"embed_tokens": (32, 16), "norm": (16,)}
    for block in ("layers.0", "layers.1"):
        shapes |= {f"{block}.self_attn.{x}_proj": (8 if x in "kv" else 16, 16) for x in "qkvo"}
        shapes |= {f"{block}.mlp.{x}_proj": (16, 24) if x == "down" else (24, 16) for x in ("gate", "up", "down")}
        shapes |= {f"{block}.{x}_layernorm": (16,) for x in ("input", "post_attention")}
    weights = {f"model.{name}.weight": rng.normal(0, 0.4, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(weights, tmp_path / "model.safetensors")
    config = {"model_type": "llama", "vocab_size": 32, "hidden_size": 16, "intermediate_size": 24}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    ours, reference, prompt = load(tmp_path, device="cupy:1"), load(tmp_path, device="reference"), [*range(3, 15)]
    machine.current = 0
    assert relative_error(ours.explain(prompt).relevance, reference.explain(prompt).relevance) < 2e-4
    machine.current = 0
    assert ours.generate(prompt, max_new_tokens=3).token_ids == reference.generate(prompt, max_new_tokens=3).token_ids


def test_names(machine):
    names = ["cupy", "CuPy:0", "cupy:1", "cupy:0:tensor-cores", "cupy:1:tensor-cores"]
    expected = ["cupy", "cupy", "cupy:1", "cupy:tensor-cores", "cupy:1:tensor-cores"]
    assert [hw.get_backend(name).name for name in names] == expected
    assert machine.current == 0  # making a backend does not move the caller


def test_an_array_on_another_gpu_is_refused_and_can_be_moved(machine):
    x = hw.asarray(np.ones((1, 4)), device="cupy:1", dtype="float32")
    module = hw.Linear(4, 2, device="cupy")
    with pytest.raises(hw.DeviceError, match="on device 'cupy'"):
        module(x)
    assert module(hw.asarray(x, device="cupy")).device.id == 0


def test_reasons(machine, monkeypatch):
    with pytest.raises(hw.BackendUnavailableError, match="there is no GPU 2: CuPy finds 2"):
        hw.get_backend("cupy:2")
    machine.capability = "75"
    with pytest.raises(hw.BackendUnavailableError, match="sm_80 or later, got sm_75"):
        hw.get_backend("cupy:tensor-cores")
    monkeypatch.setattr(cupy.cuda.runtime, "is_hip", True)
    with pytest.raises(hw.BackendUnavailableError, match="got a ROCm GPU"):
        hw.get_backend("cupy:tensor-cores")
    with pytest.raises(hw.BackendUnavailableError, match=r"built for hip.*cupy-cuda13x"):
        hw.get_backend("cuda")
    assert hw.get_backend("rocm:1").name == "cupy:1"


def test_the_real_cupy_says_whether_it_can_run():
    done = subprocess.run([sys.executable, "-m", "headwise", "devices", "--json"], capture_output=True, check=True)
    records = {record["name"]: record for record in json.loads(done.stdout)}
    assert records["reference"]["available"]
    assert records["cupy"]["available"] or records["cupy"]["reason"].startswith("CuPy 14.2.0 ")


def test_running_out_of_memory_says_what_to_try_and_changes_nothing(machine, rng):
    module = hw.MultiHeadAttention(8, 2, causal=True, use_cache=True, device="cupy")
    x = on(module, rng.normal(size=(1, 40, 8)))
    machine.most_bytes = 2000  # the cache's first buffers are larger
    with pytest.raises(MemoryError, match=r"GPU 0 is full.*2,560 bytes.*smaller batch") as caught:
        module(x)
    assert isinstance(caught.value, hw.HeadwiseError)
    assert module.offset == 0


def test_a_tensor_on_the_same_gpu_comes_by_dlpack(machine, monkeypatch):
    shared = hw.asarray([1.0, 2.0], device="cupy:1")
    monkeypatch.setattr(cupy, "from_dlpack", lambda tensor: tensor.exported)

    def tensor(place):
        detached = SimpleNamespace(exported=shared)
        return SimpleNamespace(__dlpack_device__=lambda: place, requires_grad=True, detach=lambda: detached)

    assert hw.asarray(tensor((2, 1)), device="cupy:1") is shared
    assert [hw.get_backend("cupy:1").adopt(tensor(place)) for place in ((2, 0), (1, 1))] == [None, None]


def test_the_benchmarks_run_and_agree_with_their_dense_peer(machine, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.gpu import measure, report

    pool = SimpleNamespace(free_all_blocks=list, total_bytes=itertools.count().__next__)
    monkeypatch.setattr(cupy, "get_default_memory_pool", lambda: pool)
    monkeypatch.setattr(measure, "HEADS", 1)
    monkeypatch.setattr(measure, "_ROUNDS", 1)
    found = {each["name"]: each for each in measure.measurements("cupy", 4)}
    assert [each for each in found.values() if "error" in each] == []
    verdicts = [row.verdict for row in report.rows({"cupy": found}, 4) if "torch" not in row.work][1:]
    assert len(verdicts) == 3
    assert set(verdicts) <= {"met", "missed"}


@pytest.mark.parametrize("capability", ["75", "90"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_bias_is_added_before_the_product_is_rounded(machine, dtype, capability):
    machine.capability = capability
    x, weight, bias = (hw.asarray(a, device="cupy", dtype=dtype) for a in ([[1, 2**-12]] * 2, [[1, 1]], [-1]))
    y = hw.get_backend("cupy").linear(x, weight, bias)
    assert (y.dtype.name, hw.to_numpy(y).tolist()) == (dtype, [[2**-12]] * 2)


def test_the_namespace_keeps_bfloat16_and_waits_for_nothing(machine):
    xp, x = hw.get_backend("cupy").xp, hw.asarray([-3.0, 0.0, np.nan], device="cupy", dtype="bfloat16")
    before = machine.downloads
    signs, kept = xp.sign(x), xp.where(x < 0, x, 1.0)
    assert (machine.downloads, signs.dtype, kept.dtype, xp.finfo(x).bits) == (before, xp.bfloat16, xp.bfloat16, 16)
    np.testing.assert_array_equal([hw.to_numpy(signs), hw.to_numpy(kept)], [[-1, 0, np.nan], [-3, 1, 1]])

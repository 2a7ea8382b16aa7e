"""A 16-bit checkpoint stays 16-bit in memory on NumPy, and nobody can tell but by the memory and the speed."""

import copy
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import headwise as hw
from headwise.backend import NarrowWeight, ReferenceBackend
from headwise_models import Set, load
from headwise_numpy._backend import NumpyBackend
from support import cached_logits, logits_check, relative_error
from tiny_models import save_random

IDS = [5, 9, 200, 31, 77, 140, 8]
LLAMA = {"vocab_size": 301, "hidden_size": 264, "intermediate_size": 803, "num_hidden_layers": 2, "mlp_bias": True}
LLAMA |= {"num_attention_heads": 6, "num_key_value_heads": 2, "tie_word_embeddings": True}
GPT2 = {"vocab_size": 301, "n_embd": 264, "n_head": 3, "n_layer": 1, "n_positions": 256}  # transposed, and fused


def save(folder, family="Llama", dtype=torch.bfloat16):
    config = getattr(transformers, f"{family}Config")(
        bos_token_id=None, eos_token_id=None, **(LLAMA if family == "Llama" else GPT2)
    )
    return save_random(lambda c: transformers.AutoModelForCausalLM.from_config(c).to(dtype), config, folder, 0.05)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    save(folder := tmp_path_factory.mktemp("bfloat16"))
    return folder


def widened(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def in_16_bits(model):
    return {name for name, p in model.pipeline.engine.network.named_parameters() if isinstance(p.stored, NarrowWeight)}


@pytest.mark.parametrize("family", ["Llama", "GPT2"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_call_gives_what_float32_gives_and_widens_nothing(tmp_path, family, dtype):
    save(tmp_path, family, dtype)
    peer = widened(tmp_path)
    model, wide = load(tmp_path, device="numpy"), load(tmp_path, device="reference")
    kept = in_16_bits(model)
    assert len(kept) > 6
    logits_check(peer, [IDS])(model.logits([IDS]))
    for count in (2, 20):
        assert model.generate(IDS, count) == wide.generate(IDS, count)
    for options in ({}, {"recompute": True}, {"attention": "cplrp"}, {"exact": hw.LRPConfig(epsilon=0.1)}):
        assert relative_error(model.explain(IDS, **options).relevance, wide.explain(IDS, **options).relevance) < 1e-4
    state = wide.pipeline.engine.network.state_dict()
    for name, array in model.pipeline.engine.network.state_dict().items():
        assert (type(array), array.dtype, array.flags.writeable) == (np.ndarray, np.float32, True)
        np.testing.assert_array_equal(array, state[name])
    assert in_16_bits(model) == kept


@pytest.mark.parametrize("in_place", [True, False])
def test_a_write_takes_effect_even_between_two_tokens(saved, in_place):
    def tokens(device):
        model = load(saved, device=device)
        stream = model.stream(IDS, 20, no_repeat_ngram_size=1)
        found = [next(stream).id for _ in range(4)]
        for block in model.pipeline.engine.network.layers:
            weight = block.mlp.down_proj.weight
            if in_place:
                weight.data[::2] *= -3
            else:
                weight.data = -weight.data
            found += [next(stream).id for _ in range(3)]
            weight.data[1::2] = 0
            found += [next(stream).id for _ in range(3)]
        return found

    assert tokens("numpy") == tokens("reference")
    assert tokens("numpy") != load(saved, device="numpy").generate(IDS, 16, no_repeat_ngram_size=1).token_ids


def test_edits_reach_every_step_of_a_long_generation(saved):
    models, edit = (
        [load(saved, device=device) for device in ("numpy", "reference")],
        Set("layers.0.mlp.activation", 0.0),
    )
    ours, expected = (model.generate(IDS, 20, edit=[edit], no_repeat_ngram_size=1) for model in models)
    assert ours == expected != models[0].generate(IDS, 20, no_repeat_ngram_size=1)
    assert len(in_16_bits(models[0])) > 6


@pytest.mark.parametrize("rule", ["epsilon", "gamma", "alpha_beta"])
def test_a_layer_of_it_trains_and_takes_any_rule(saved, rule, rng):
    x, found = rng.standard_normal((3, 264), np.float32), []
    for device in ("numpy", "reference"):
        layer = load(saved, device=device).pipeline.engine.network.layers[0].mlp.up_proj
        layer.set_requires_grad(True)
        y = layer(x)
        found.append([layer.propagate_relevance(y, hw.LRPConfig(rule=rule)), layer.backward(y), layer.weight.grad])
    assert max(map(relative_error, *found)) < 1e-4


@pytest.mark.parametrize("base", [ReferenceBackend, NumpyBackend])
def test_a_backend_that_did_not_ask_for_one_never_gets_one(saved, base):
    seen = set()

    class Older(base):
        def linear(self, x, weight, bias):
            seen.add((type(weight), weight.dtype.name))
            return super().linear(x, weight, bias)

    moved = load(saved, device="numpy")
    expected = moved.generate(IDS, 20)
    moved.pipeline.engine.network.to(Older())
    for model in (load(saved, device=Older()), moved):
        assert model.generate(IDS, 20) == expected
        assert not in_16_bits(model)
    assert seen == {(np.ndarray, "float32")}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_model_in_memory_is_copied(tmp_path, dtype):
    peer = save(tmp_path, dtype=dtype)
    model = load(peer, device="numpy")
    peer.get_input_embeddings().weight.data.zero_()
    logits_check(widened(tmp_path), [IDS])(model.logits([IDS]))


def test_copies_and_other_devices(saved):
    model = load(saved, device="numpy")
    expected = model.logits([IDS])
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(twin.logits([IDS]), expected)
        twin.pipeline.engine.network.embedding.data[:] = 0
    np.testing.assert_array_equal(model.logits([IDS]), expected)
    for device, dtype in (("torch", "float32"), ("numpy", "float64")):
        model = load(saved, device="numpy")
        model.pipeline.engine.network.to(device, dtype)
        logits_check(widened(saved), [IDS])(cached_logits(model, np.array([IDS]), None))


def test_a_file_that_is_saved_over_does_not_change_the_model(saved, tmp_path):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").chmod(0o444)
    model = load(tmp_path, device="numpy")
    expected = model.logits([IDS])
    (tmp_path / "model.safetensors").chmod(0o644)
    (tmp_path / "model.safetensors").write_bytes(b"")
    np.testing.assert_array_equal(model.logits([IDS]), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_file_of_the_hubs_cache_is_mapped_once(saved, tmp_path):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    file = tmp_path / "model.safetensors"
    (tmp_path / "blobs").mkdir()
    file.symlink_to(file.rename(tmp_path / "blobs" / ("ab" * 32)))
    model = load(tmp_path, device="numpy")
    assert Path("/proc/self/maps").read_text().count(str(file.resolve())) == 1
    before, written = file.read_bytes(), load(tmp_path, device="numpy")
    for parameter in written.pipeline.engine.network.parameters():
        parameter.data[...] = 0
    assert not written.logits([IDS]).any()
    assert file.read_bytes() == before
    file.resolve().unlink()
    np.testing.assert_array_equal(model.logits([IDS]), load(saved, device="numpy").logits([IDS]))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_bit_pattern_widens_exactly(dtype):
    bits = np.arange(1 << 16).astype(np.uint16)
    exact = torch.from_numpy(bits.view(np.int16)).view(getattr(torch, dtype)).float().numpy()
    backend, one = hw.get_backend("numpy"), np.ones((1, 1), np.float32)
    np.testing.assert_array_equal(NarrowWeight(bits[None], dtype).widened()[0], exact)
    np.testing.assert_array_equal(backend.linear_backward(one, NarrowWeight(bits[None], dtype))[0], exact)


def test_to_other_code_it_is_a_read_only_array():
    weight = NarrowWeight(np.uint16([[0x3F80, 0xC020]]), "bfloat16")
    assert [(2 * weight).tolist(), np.abs(weight).tolist(), weight.T.shape] == [[[2, -5]], [[1, 2.5]], (2, 1)]
    with pytest.raises(ValueError, match="read-only"):
        weight += 1
    with pytest.raises(ValueError, match="read-only"):
        weight[0][0] = 0

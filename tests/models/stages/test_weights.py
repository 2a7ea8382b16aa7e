"""Weights, by head too, and what each writer adds directly to a logit."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch

import headwise as hw
from headwise_models import Activation, Add, Scores, Set
from models.stages import hooked
from models.stages.test_targets import CLOSE, EXACT, IDS, OUTPUT, SHORT
from models.stages.zoo import LANGUAGE, PICTURE, SEQ2SEQ
from support import relative_error


@pytest.mark.parametrize("kind", ["GPT2", "Qwen3", "GPTNeoX", "Gemma2", "Bert", "t5", "ViT"])
def test_the_weights_of_each_head_make_what_it_reads_and_writes(tiny, device, kind):
    model, prompt = tiny(kind, device), PICTURE if kind == "ViT" else IDS
    out, w, state = model.run(prompt, read="layers.*"), model.head_weights(1), model.state_dict()
    x = out[OUTPUT if kind == "Bert" else "layers.1.attention_norm"][0]

    def unbiased(name):
        return out[f"layers.1.attention.{name}"][0] - state.get(f"layers.1.attention.{name}.bias", 0)

    for side, weights in zip("qkv", w, strict=False):
        by_head = unbiased(f"{side}_proj").reshape(len(x), -1, weights.shape[2])
        expected = np.repeat(by_head, len(weights) // by_head.shape[1], axis=1)
        assert relative_error(np.einsum("lw,hwd->lhd", x, weights), expected) < EXACT
    written = np.einsum("lhd,hdw->lw", out["layers.1.attention.context"][0], w.o)
    assert relative_error(written, unbiased("out_proj")) < EXACT


def test_weights_are_copies_of_those_of_transformers(saved, tiny, device):
    model, theirs = tiny("GPT2", device), {name: x.numpy() for name, x in saved("GPT2")[1].state_dict().items()}
    before, state, w = model.run(IDS).logits, model.state_dict(), model.head_weights(-1)
    fused, out = (theirs[f"transformer.h.1.attn.{name}.weight"] for name in ("c_attn", "c_proj"))
    assert np.array_equal(w.v[2] @ w.o[2], fused[:, 64:72] @ out[16:24])
    assert np.array_equal(state["embedding"], theirs["transformer.wte.weight"])
    assert sum(x.size for x in state.values()) == saved("GPT2")[1].num_parameters()
    for array in (*state.values(), *w):
        array[...] = 0
    assert np.array_equal(model.run(IDS).logits, before)


def test_a_decoder_block_lists_its_own_heads_and_then_those_that_read_the_source(tiny):
    w, state = tiny("t5").head_weights(2), tiny("t5").state_dict()
    assert np.array_equal(w.q[4], state["layers.2.cross_attention.q_proj.weight"][6:12].T)


@pytest.mark.parametrize(
    ("kind", "layer", "message"),
    [("GPT2", 2, "no layer 2"), ("GPT2", "0", "layer"), ("Qwen3_5", 0, "GatedDeltaNet"), ("DeepseekV2", 0, "MLA")],
)
def test_a_layer_without_such_weights_is_refused(tiny, kind, layer, message):
    with pytest.raises(hw.ConfigError, match=message):
        tiny(kind).head_weights(layer)


@pytest.mark.parametrize("kind", ["GPT2", "Qwen3", "GPTNeoX", "DeepseekV2"])
def test_direct_attribution_equals_each_output_through_the_final_norm(saved, tiny, device, kind):
    peer, kept = saved(kind)[1], {}
    norm = next(m for name, m in peer.base_model.named_children() if name in ("ln_f", "norm", "final_layer_norm"))
    blocks = hooked.blocks_of(peer)

    def keep(name):
        return lambda module, x, y=None: kept.update({name: (module, (x[0] if y is None else y)[0, -1])})

    with ExitStack() as hooks, torch.no_grad():
        hooks.enter_context(blocks[0].register_forward_pre_hook(keep("input")))
        hooks.enter_context(norm.register_forward_pre_hook(keep("end")))
        for layer, block in enumerate(blocks):
            hooks.enter_context(hooked.part(block, "attention.context").register_forward_pre_hook(keep(f"a{layer}")))
            hooks.enter_context(block.mlp.register_forward_hook(keep(f"m{layer}")))
        logits = peer(torch.tensor([IDS])).logits[0, -1]
    head, heads, end = peer.get_output_embeddings().weight, peer.config.num_attention_heads, kept.pop("end")[1]

    def share(x):
        is_centered, eps = isinstance(norm, torch.nn.LayerNorm), getattr(norm, "eps", None) or norm.variance_epsilon
        x, whole = (each - is_centered * each.mean() for each in (x, end))
        return (x / (whole.square().mean() + eps).sqrt() * norm.weight @ (head[4] - head[9])).item()

    expected = {}
    for name, (module, x) in kept.items():
        masks = torch.eye(heads).repeat_interleave(len(x) // heads, 1)
        own = {f"{name}.h{h}": module(x * masks[h]) - module(x * 0) for h in range(heads * (name[0] == "a"))}
        expected |= {name: share(output) for name, output in (own or {name: x}).items()}
    found = tiny(kind, device).logit_attribution(IDS, 4, 9)
    assert list(found) == [*expected, "biases"]
    assert relative_error([found[name] for name in expected], list(expected.values())) < CLOSE
    assert sum(found.values()) == pytest.approx((logits[4] - logits[9]).item(), rel=CLOSE)


@pytest.mark.parametrize("kind", [*LANGUAGE, "Gemma2", *SEQ2SEQ])
def test_direct_attribution_adds_up_to_the_score_of_the_edited_run(tiny, kind, tmp_path):
    model, edit = tiny(kind), [Set("a1.h1", 0), Add("m0", 0.3), Add("layers.1.output", 0.2)]
    found = model.logit_attribution(SHORT, edit=edit)
    assert sum(found.values()) == pytest.approx(model.explain(SHORT, edit=edit).score)
    assert found["a1.h1"] == 0
    if kind in ("Qwen3", "Gemma2", "DeepseekV2", "Qwen3_5", "t5"):
        assert found["biases"] == pytest.approx(0, abs=1e-8)
    found.save(tmp_path / "scores.json")
    assert dict(Scores.load(tmp_path / "scores.json")) == dict(found)


def test_a_probe_has_the_direct_shares_of_the_writers_before_it(tiny, rng):
    model, direction = tiny("GPT2"), rng.normal(size=24)
    found, out = (
        model.logit_attribution(IDS, Activation(OUTPUT, direction=direction)),
        model.run(IDS, read=["input", "m0"]),
    )
    assert list(found) == ["input", "a0.h0", "a0.h1", "a0.h2", "m0", "biases"]
    assert [found[name] for name in out] == pytest.approx([out[name][0, -1] @ direction for name in out])

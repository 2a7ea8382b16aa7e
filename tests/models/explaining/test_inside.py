"""Relevance by layer and head, attention maps, and the account, against transformers' model under torch's autograd."""

import dataclasses
import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
import transformers

import headwise as hw
from headwise_models import PromptError, load
from support import relative_error, run_command
from tiny_models import save_tiny

IDS = [5, 17, 200, 3, 99, 41, 8]
TARGET = 12
CLOSE = 1e-5  # transformers' Llama works out its rotation in float32


def share(x, part):
    """`x`, which lets only `part` of a gradient through."""
    return part * x + (1 - part) * x.detach()


def restated(folder, rule):
    """AttnLRP as autograd's gradient of a network with the same values."""
    contexts, maps, scores, outputs, soft = [], [], [], [], rule == "attnlrp"

    def attention(module, q, k, v, mask, scaling, **_):
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
        scores.append(share(q @ k.mT, 0.5) * scaling)
        hidden = torch.ones(len(IDS), len(IDS), dtype=torch.bool).triu(1)
        maps.append(scores[-1].masked_fill(hidden, -torch.inf).softmax(-1))
        contexts.append(share(maps[-1] @ v, 0.5) if soft else maps[-1].detach() @ v)
        return contexts[-1].transpose(1, 2), None

    def identity_rule(f, x):
        return x * (f(x) / x).detach()

    def norm(module, x):
        centred = isinstance(module, torch.nn.LayerNorm)
        x = x - x.mean(-1, keepdim=True) if centred else x
        eps = module.eps if centred else module.variance_epsilon
        y = x / (x.pow(2).mean(-1, keepdim=True) + eps).sqrt().detach() * module.weight
        return y + module.bias if centred else y

    def mlp(module, x):
        if hasattr(module, "c_fc"):
            return module.c_proj(identity_rule(module.act, module.c_fc(x)))
        gate, up = identity_rule(module.act_fn, module.gate_proj(x)), module.up_proj(x)
        return module.down_proj(share(gate * up, 0.5) if soft else gate.detach() * up)

    transformers.AttentionInterface.register("restated", attention)
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="restated").double().eval()
    for module in peer.modules():
        kind = type(module).__name__
        if kind.endswith(("Norm", "MLP")):
            module.forward = partial(norm if kind.endswith("Norm") else mlp, module)
        elif kind.endswith(("Block", "DecoderLayer")):
            module.register_forward_hook(lambda _, __, output: outputs.append(output))

    x = peer.get_input_embeddings()(torch.tensor([IDS]))
    logits = peer(inputs_embeds=x).logits[0, -1]
    score = logits[TARGET] - logits.mean()

    def relevance(tensor):
        return (tensor * torch.autograd.grad(score, tensor, retain_graph=True, materialize_grads=True)[0]).detach()

    def of_parameters(ending):
        return sum(float(relevance(p).sum()) for name, p in peer.named_parameters() if name.endswith(ending))

    lost = [relevance(weights).sum() - relevance(raw).sum() for weights, raw in zip(maps, scores, strict=True) if soft]
    arrays = {
        "relevance": relevance(x)[0].sum(-1),
        "layer_relevance": torch.stack([relevance(output)[0].sum(-1) for output in outputs]),
        "head_relevance": torch.stack([relevance(context)[0].sum((1, 2)) for context in contexts]),
        "attention_maps": torch.cat(maps).detach(),
    }
    account = {
        "answers": 0.0,
        "edits": 0.0,
        "tokens": float(arrays["relevance"].sum()),
        "positions": of_parameters("wpe.weight"),
        "softmax": float(sum(lost)),
        "biases": of_parameters(".bias"),
    }
    return arrays, account


@pytest.mark.parametrize("rule", ["attnlrp", "cplrp"])
def test_layers_heads_maps_and_account_equal_autograds(checkpoint, rule, device):
    arrays, account = restated(checkpoint, rule)
    model = load(checkpoint, device=device, dtype="float64")
    exact = hw.LRPConfig(epsilon=1e-14, bias_in_denominator=True, attention=rule)
    for options in ({}, {"recompute": True}, {"exact": exact}):
        for maps in (False, True):
            e = model.explain(IDS, target=TARGET, attention=rule, attention_maps=maps, **options)
            assert (e.attention_maps is not None) == maps
            for name in list(arrays)[: 3 + maps]:
                assert relative_error(np.array(getattr(e, name)), arrays[name]) < CLOSE, (name, options)
            assert vars(e.account) == pytest.approx(account | {"image": 0, "audio": 0}, abs=CLOSE)


def test_top_heads_are_ranked_by_size(model):
    e = model.explain("abc")
    ranked = e.top_heads(100)
    assert e.head_counts == [6, 6, 6]
    assert [abs(value) for _, _, value in ranked] == sorted(np.abs(e.head_relevance).ravel(), reverse=True)
    assert all(e.head_relevance[layer, head] == value for layer, head, value in ranked)


@pytest.mark.filterwarnings("ignore:matplotlib has no font")
def test_layers_may_be_recurrent_and_differ_in_heads(hybrid, tmp_path):
    model = load(hybrid, dtype="float64")
    e, padded = model.explain("abc", attention_maps=True), model.explain_batch(["abc", "longer"], recompute=True)[0]
    assert (e.head_counts, e.attention_maps[0], e.attention_maps[1].shape) == ([4, 6], None, (6, 3, 3))
    assert (e.head_relevance != 0).tolist() == [[True] * 4 + [False] * 2, [True] * 6]
    assert len(e.top_heads(100)) == 10
    assert relative_error(padded.head_relevance, e.head_relevance) < 1e-9
    assert abs(e.account.biases) < 1e-9  # it has none, so the other parts must leave nothing over
    files = ("--html", tmp_path / "a.html", "--png", tmp_path / "a.png")
    assert run_command("explain", hybrid, "abc", "--attention-maps", *files).stdout.count("(recurrent)") == 4
    assert (tmp_path / "a.html").read_text(encoding="utf-8").count("<td data-row") == 10


def test_attention_maps_past_their_limits_are_refused(model):
    with pytest.raises(PromptError, match="limit of 1,073,741,824 in memory"):
        model.explain_batch([[1] * 1024] * 60, attention_maps=True)
    huge = dataclasses.replace(model.explain("a"), attention_maps=[np.broadcast_to(0.0, (65, 1024, 1024))])
    with pytest.raises(PromptError, match="limit of 67,108,864 in JSON"):
        huge.to_dict()


def test_narrow_floats_give_float32_relevance(llama):
    wide, narrow = (
        load(llama, device="torch", dtype=dtype).explain_answer("abc", "de", attention_maps=True)
        for dtype in ("float32", "bfloat16")
    )
    for name in ("matrix", "layer_relevance", "head_relevance", "attention_maps"):
        assert np.array(getattr(narrow, name)).dtype == np.float32
        assert relative_error(np.array(getattr(narrow, name)), np.array(getattr(wide, name))) < 0.1


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_recomputing_holds_one_array_for_each_layer(tmp_path):
    length, width, peaks = 128, 192, []
    for layers in (2, 10):
        save_tiny("Llama", tmp_path / str(layers), hidden_size=width, num_hidden_layers=layers)
        model = load(tmp_path / str(layers), device="reference")
        peaks.append(peak_bytes(partial(model.explain, list(range(length)), recompute=True)))
    assert (peaks[1] - peaks[0]) / 8 < 1.5 * length * width * 4


def test_memory_grows_with_length_and_not_with_its_square(tmp_path):
    save_tiny("Llama", tmp_path, max_position_embeddings=4096)
    model = load(tmp_path, device="numpy")
    short, long = (peak_bytes(partial(model.explain, [7] * length)) for length in (1024, 4096))
    assert long < 5 * short

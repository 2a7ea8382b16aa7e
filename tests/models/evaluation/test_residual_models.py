"""The residual rule on whole models: against hooks on transformers' own, and against `headwise_torch.relevance`."""

import contextlib
import re
import sys
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers

import headwise as hw
import headwise_torch
from headwise_models import load
from models.families import autograd_rules
from models.families.tiny_seq2seq import save_seq2seq
from models.heads import restated
from support import relative_error
from tiny_models import LLAMA_SIZES, save_random, save_tiny

IDS, TARGET = [5, 9, 7, 11, 6, 13, 8], 2
IMAGE = np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8)
# Pre-norm, post-norm and parallel blocks, encoder-decoders of both orders, and vision; with their residual sums.
SUMS = {"Llama": 4, "GPT2": 4, "Bert": 4, "GPTNeoX": 2, "flan": 13, "bart": 13, "ViT": 4, "Swin": 12}
_BLOCK = re.compile(r"(Layer|Block|Output|LayerFF|LayerSelfAttention|LayerCrossAttention)$")


class Saved(NamedTuple):
    family: str
    folder: object
    peer: object

    @property
    def prompt(self):
        return IMAGE if self.family in ("ViT", "Swin") else IDS

    def explain(self, device="numpy", **options):
        options = {"gamma": 0, "score": "logit", "target": TARGET} | options
        return load(self.folder, device=device, dtype="float64").explain(self.prompt, **options)


@pytest.fixture(scope="module", params=SUMS)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(family := request.param)
    if family in ("Bert", "ViT", "Swin"):
        peer = restated.save_classifier(family, folder)
    elif family in ("flan", "bart"):
        peer = save_seq2seq(family, folder)
    elif family == "GPTNeoX":
        sizes = {name: size for name, size in LLAMA_SIZES.items() if "heads" not in name}
        config = transformers.GPTNeoXConfig(**sizes, num_attention_heads=3, use_parallel_residual=True)
        peer = save_random(transformers.GPTNeoXForCausalLM, config, folder)
    else:
        peer = save_tiny(family, folder)
    return Saved(family, folder, peer.double())


def inputs_and_logit(saved, explained):
    """The peer's inputs, the target's logit as a function of them, and the way to the explanation's shape."""
    peer = saved.peer
    if saved.prompt is IMAGE:
        inputs = {"pixel_values": torch.tensor(load(saved.folder, device="numpy", dtype="float64").preprocess(IMAGE))}
    else:
        ids = {"inputs_embeds": IDS, "decoder_inputs_embeds": explained.token_ids[len(IDS) :]}
        embed = (peer.get_encoder() if peer.config.is_encoder_decoder else peer).get_input_embeddings()
        inputs = {name: embed(torch.tensor([own])) for name, own in ids.items() if own}

    def logit(*arrays):
        return peer(**dict(zip(inputs, arrays, strict=True))).logits.flatten(0, -2)[-1, TARGET]

    def summed(parts):
        if saved.prompt is IMAGE:
            return np.array(restated.by_patch(parts[0][0].sum(0).detach().numpy(), explained))
        return torch.cat([part[0].sum(-1) for part in parts]).detach().numpy()

    return [x.detach().requires_grad_() for x in inputs.values()], logit, summed


@contextlib.contextmanager
def residual_rule(gamma):
    """A residual sum is known here by where it is written: in a block's own `forward`. It yields those that it met."""
    add, met = torch.Tensor.__add__, []

    def with_rule(a, b):
        caller, y = sys._getframe(1), add(a, b)
        block = type(caller.f_locals.get("self")).__name__
        if not (caller.f_code.co_name == "forward" and _BLOCK.search(block)):
            return y
        if block == "GPTNeoXLayer" and b is not caller.f_locals["hidden_states"]:  # the two branches
            return y
        met.append(block)
        a, b = (z * (1 + gamma * (z * y > 0).double()) for z in (a, b))
        return autograd_rules.identity_rule(y, add(a, b))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "__add__", with_rule)
        yield met


@contextlib.contextmanager
def other_rules(saved, attention, gamma):
    if saved.prompt is IMAGE or saved.family == "Bert":
        with restated.rules(saved.peer, attention, gamma):
            yield
        return
    with autograd_rules.rules(saved.peer, attention), contextlib.ExitStack() as hooks:
        shares = (
            torch.tensor([0.25, 0.25, 0.5] if attention == "attnlrp" else [0, 0, 1.0]).repeat_interleave(8).repeat(3)
        )
        for name, module in saved.peer.named_modules():
            if name.endswith("query_key_value"):  # q, k and v of each head in turn
                hooks.enter_context(module.register_forward_hook(lambda _, x, y: autograd_rules.share_of(y, shares)))
        yield


def tolerance(saved):
    """transformers computes these families' norms or rotations in float32, whatever it is given."""
    return 1e-4 if saved.family in ("Llama", "GPTNeoX", "flan") else 1e-8


@pytest.mark.parametrize(("attention", "residual_gamma", "gamma"), [("attnlrp", 1.0, 0.25), ("cplrp", 0.3, 0.0)])
def test_it_equals_the_rule_restated_on_transformers(saved, attention, residual_gamma, gamma):
    gamma *= saved.prompt is IMAGE
    found = saved.explain(attention=attention, residual_gamma=residual_gamma, gamma=gamma)
    inputs, logit, summed = inputs_and_logit(saved, found)
    with other_rules(saved, attention, gamma), residual_rule(residual_gamma) as met:
        gradients = torch.autograd.grad(logit(*inputs), inputs)
    assert len(met) == SUMS[saved.family]
    expected = summed([x * g for x, g in zip(inputs, gradients, strict=True)])
    assert relative_error(found.relevance, expected) < tolerance(saved)
    assert relative_error(saved.explain(attention=attention, residual_gamma=0, gamma=gamma).relevance, expected) > 1e-2


def test_it_equals_the_rules_on_torchs_operations(saved):
    found = saved.explain("torch", residual_gamma=1)
    inputs, logit, summed = inputs_and_logit(saved, found)
    expected = headwise_torch.relevance(logit, *inputs, residual_gamma=1)
    assert relative_error(found.relevance, summed(expected if inputs[1:] else [expected])) < tolerance(saved)


def test_the_exact_form_recompute_and_a_batch_give_the_same(saved):
    expected, limit = saved.explain(residual_gamma=1), hw.LRPConfig(epsilon=1e-13, bias_in_denominator=True)
    model = load(saved.folder, dtype="float64")
    prompts = [saved.prompt, IMAGE[::-1] if saved.prompt is IMAGE else IDS + IDS]
    for found in (
        saved.explain(residual_gamma=1, recompute=True),
        saved.explain("reference", residual_gamma=1, exact=limit),
        saved.explain(exact=replace(limit, residual_gamma=1)),
        model.explain_batch(prompts, targets=[TARGET] * 2, score="logit", residual_gamma=1, gamma=0)[0],
    ):
        assert found.residual_gamma == 1
        assert relative_error(found.relevance, expected.relevance) < 1e-7
        assert relative_error(found.layer_relevance, expected.layer_relevance) < 1e-7


@pytest.mark.parametrize("residual_gamma", [1e-9, 1, 1e30])
def test_it_conserves_under_cplrp_without_biases(tiny, residual_gamma):
    found = load(tiny).explain(IDS, attention="cplrp", residual_gamma=residual_gamma)
    assert found.relevance.sum() == pytest.approx(found.score, rel=1e-4)

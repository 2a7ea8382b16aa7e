"""Edits that are modules or functions, against transformers with hooks."""

from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import torch

import headwise as hw
from headwise import ops
from headwise_models import Activation, Apply, Set
from headwise_models._running import memory
from models.stages import hooked
from models.stages.test_targets import CLOSE, CONTEXT, EXACT, IDS, NO_EPSILON, OUTPUT, SHORT, UNITS, prompt_of
from models.stages.zoo import SEQ2SEQ
from support import DEVICES, perturbed, relative_error

WIDE = {"dtype": "float64", "device": "reference"}


class Adapter(hw.Module):
    """`x + up(gelu(down(memory)))`, where memory is x itself unless there is an `input_stage`."""

    def __init__(self, width, input_stage=None, bias=True):
        super().__init__(**WIDE)
        self.down, self.up = hw.Linear(width, 5, bias, seed=0, **WIDE), hw.Linear(5, width, bias, seed=1, **WIDE)
        self.input_stage = input_stage
        perturbed(self)

    def wire(self, tape, x, memory=None):
        units = tape.apply("units", ops.ActivationOp("gelu"), tape.run("down", self.down, memory or x))
        return tape.apply("sum", ops.AddOp(), x, tape.run("up", self.up, units))

    def in_torch(self, x, memory=None):
        w, linear = {name: torch.tensor(x) for name, x in self.state_dict().items()}, torch.nn.functional.linear
        units = torch.nn.functional.gelu(linear(x if memory is None else memory, w["down.weight"], w["down.bias"]))
        return x + linear(units, w["up.weight"], w["up.bias"])


class RunningSum(hw.Module):
    """It mixes tokens, and nothing about it says so."""

    def wire(self, tape, x):
        return ops.Value(tape.backend.xp.cumulative_sum(x.data, axis=1))


def width_of(model, prompt, stage):
    return model.run(prompt, read=stage)[stage].shape[-1]


@pytest.mark.parametrize("kind", ["GPT2", "Qwen3", "GPTNeoX", "Qwen3_5", "Bert", *SEQ2SEQ, "ViT", "Swin"])
def test_a_module_takes_part_in_every_pass(saved, tiny, kind):
    prompt, late = prompt_of(kind), "layers.3.output" if kind in SEQ2SEQ else "layers.1.output"
    modules = {stage: Adapter(width_of(tiny(kind), prompt, stage)) for stage in (UNITS, late)}
    hooks = [(stage, module.in_torch) for stage, module in modules.items()]
    expected = hooked.run(tiny(kind), saved(kind)[1], prompt, hooked.logit(2), edits=hooks)
    edit = [Apply(*pair) for pair in modules.items()]
    for device, options in zip(DEVICES, ({"exact": NO_EPSILON}, {"recompute": True}, {}), strict=True):
        model = tiny(kind, device)
        e = model.explain(prompt, target=2, score="logit", edit=edit, gamma=0, **options)
        assert relative_error(e.relevance, hooked.like(e, expected.relevance)) < CLOSE, device
        assert relative_error(model.run(prompt, edit=edit).logits[0], np.atleast_2d(expected.logits)[-1]) < CLOSE
    assert all(module.device == "reference" for module in modules.values())


@pytest.mark.parametrize("source", [OUTPUT, "layers.0.mlp.down_proj"])
@pytest.mark.parametrize("options", [{}, {"exact": NO_EPSILON}, {"recompute": True}])
def test_a_module_reads_a_stage_of_an_earlier_block(saved, tiny, device, source, options):
    module, kept, stage = Adapter(24, source), [], "layers.1.mlp.down_proj"
    hooks = [(source, lambda x: kept.append(x) or x), (stage, lambda x: module.in_torch(x, kept[0]))]
    expected = hooked.run(tiny("GPT2"), saved("GPT2")[1], IDS, hooked.logit(2), edits=hooks)
    e = tiny("GPT2", device).explain(IDS, target=2, score="logit", edit=Apply(stage, module), **options)
    assert e.score == pytest.approx(expected.score)
    assert relative_error(e.relevance, expected.relevance) < CLOSE


def test_a_module_changes_one_head_at_some_tokens(saved, tiny, device):
    module, model = Adapter(8), tiny("GPT2", device)
    chosen = torch.zeros(7, 3, 1, dtype=torch.bool)
    chosen[[2, 6], 1] = True

    def change(x):
        return torch.where(chosen, module.in_torch(x := x.unflatten(-1, (3, 8))), x).flatten(-2)

    expected = hooked.run(model, saved("GPT2")[1], IDS, hooked.logit(2), edits=[(CONTEXT, change)])
    for edit, shape in (
        (Apply(CONTEXT, module, heads=1, tokens=[2, -1]), (7, 3, 5)),
        (Apply("a1.h1", module, tokens=[2, -1]), (7, 5)),
    ):
        for options in ({}, {"exact": NO_EPSILON}):
            e = model.explain(IDS, target=2, score="logit", edit=edit, read=f"{edit.stage}.units", **options)
            assert relative_error(e.relevance, expected.relevance) < CLOSE
            assert e.activations[f"{edit.stage}.units"].shape == shape


@pytest.mark.parametrize("kind", ["GPT2", "DeepseekV2", "t5"])
def test_generation_equals_that_of_transformers_with_hooks(saved, tiny, kind):
    peer, late = saved(kind)[1], "layers.3.output" if kind == "t5" else "layers.1.output"
    module = Adapter(width_of(tiny(kind), IDS, late))
    with ExitStack() as hooks:
        hooks.enter_context(hooked.hook(peer, UNITS, lambda x: x * abs(x)))
        hooks.enter_context(hooked.hook(peer, late, module.in_torch))
        expected = [
            peer.generate(torch.tensor([IDS]), max_new_tokens=6, eos_token_id=None, num_beams=beams)[0, -6:].tolist()
            for beams in (1, 2)
        ]
    edit = [Apply(UNITS, lambda x: x * abs(x)), Apply(late, module)]
    for device in DEVICES:
        generate = partial(tiny(kind, device).generate, IDS, 6, edit=edit, eos_token_id=None)
        assert [generate(num_beams=beams).token_ids for beams in (1, 2)] == expected
    assert expected[0] != tiny(kind).generate(IDS, 6, eos_token_id=None).token_ids


@pytest.mark.parametrize("module", [hw.MultiHeadAttention(24, 2, causal=True, seed=0), RunningSum()], ids=type)
def test_a_module_that_mixes_tokens_sees_them_all_in_generation(tiny, module):
    model, edit = tiny("GPT2", "numpy"), Apply(OUTPUT, module)
    new = model.generate(SHORT, 8, edit=edit, stop_at_eos=False).token_ids
    assert model.run(SHORT + new[:-1], read="logits", edit=edit)["logits"][0, 3:].argmax(axis=1).tolist() == new


@pytest.mark.parametrize("in_pieces", [False, True])
def test_each_row_of_a_batch_is_as_it_is_alone(tiny, device, in_pieces, monkeypatch):
    model, prompts = tiny("GPT2", device), [IDS, SHORT, IDS[2:]]
    edit = [
        Apply(OUTPUT, hw.MultiHeadAttention(24, 2, seed=0)),
        Apply("m1", Adapter(24, "embedding"), tokens=[1, -1]),
        Set("m1.units", 2.0, units=1),
    ]
    alone = [model.explain(prompt, edit=edit, read="m1.units", score="logit") for prompt in prompts]
    if in_pieces:
        monkeypatch.setattr(memory, "_SMALL", 0)
        monkeypatch.setattr(memory, "_PIECE", 1)
        monkeypatch.setattr(type(model.pipeline.engine.backend), "free_memory", lambda _: 1_000_000)
    together = model.explain_batch(prompts, edit=edit, read="m1.units", score="logit")
    assert model.run(prompts, edit=edit).logits.max(axis=1) == pytest.approx([e.score for e in alone])
    for found, expected in zip(together, alone, strict=True):
        assert found.head_counts == [3, 3]
        assert relative_error(found.stage_relevance["m1.units"], expected.stage_relevance["m1.units"]) < EXACT
        assert relative_error(found.relevance, expected.relevance) < EXACT
        assert vars(found.account) == pytest.approx(vars(expected.account), abs=EXACT)


def test_wide_stages_of_a_module_count_towards_memory(tiny):
    pipeline, wide = tiny("GPT2").pipeline, hw.Sequential(hw.Linear(24, 50_000), hw.Linear(50_000, 24))
    inputs = pipeline.process_all([[1] * 100] * 400)
    items, plan = [[each] for each in inputs], pipeline.plan(Apply(OUTPUT, wide), inputs)
    most = max(len(piece.items) for piece in memory.pieces(pipeline.engine, items, None, None, plan=plan))
    assert most * 100 * 50_000 * 8 < pipeline.engine.backend.free_memory() // 4


@pytest.mark.parametrize("options", [{}, {"exact": NO_EPSILON}, {"recompute": True}])
@pytest.mark.parametrize("target", [None, Activation("m1.up", unit=3)])
def test_what_an_edit_absorbs_is_counted_once(tiny, options, target):
    """The model has no biases, so nothing may be left for them."""
    edit = [
        Apply(OUTPUT, perturbed(hw.MultiHeadAttention(24, 2, seed=0))),
        Apply("m1", Adapter(24, "embedding")),
        Set("m1.units", 2.0, units=1),
        Apply("m1.down", perturbed(hw.Linear(5, 5, seed=0))),
    ]
    account = tiny("Qwen3").explain(IDS, target=target, edit=edit, **options).account
    assert abs(account.biases) < 1e-8 < abs(account.edits)


def test_a_module_without_biases_absorbs_nothing_and_leaves_positions_their_share(tiny):
    model = tiny("GPT2")
    e = model.explain(IDS, edit=Apply("m1", Adapter(24, "embedding", bias=False)), read=["embedding", "positions"])
    added = e.activations["positions"] - e.activations["embedding"]
    on_positions = (e.stage_relevance["positions"] / e.activations["positions"] * added).sum()
    assert (e.account.edits, e.account.positions) == pytest.approx((0, on_positions), abs=EXACT)


def test_two_modules_at_one_stage_have_names_of_their_own(tiny):
    model, edit = tiny("GPT2"), [Apply(OUTPUT, Adapter(24)), Apply(OUTPUT, Adapter(24))]
    out = model.run(IDS, edit=edit, read=[OUTPUT, "*.sum"])
    assert list(out) == [OUTPUT, f"{OUTPUT}.sum", f"{OUTPUT}#2.sum"]
    assert relative_error(out[OUTPUT], out[f"{OUTPUT}#2.sum"]) == 0 < relative_error(out[OUTPUT], out[f"{OUTPUT}.sum"])
    assert {stage.role for stage in set(model.stages(edit)) - set(model.stages())} == {ops.Role.APPLIED}


def test_a_function_gets_the_part_that_is_named_and_may_work_in_place(tiny, device):
    model, shapes = tiny("GPT2", device), []

    def silence(x):
        shapes.append(tuple(x.shape))
        x *= 0
        return x

    for name in ("a1.h2", "m0.n5", "m0"):
        found, expected = (model.run([IDS, SHORT], edit=e(name, x, tokens=-1)) for e, x in ((Apply, silence), (Set, 0)))
        assert relative_error(found.logits, expected.logits) < EXACT
    assert shapes == [(2, 7, 8), (2, 7, 1), (2, 7, 24)]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m.explain(IDS, edit=Apply(OUTPUT, np.tanh)), hw.ConfigError, "tanh.*plain function"),
        (lambda m: m.explain_answer(IDS, [1], edit=Apply(OUTPUT, np.tanh)), hw.ConfigError, "plain function"),
        (lambda m: m.stream(IDS, edit=Apply(OUTPUT, hw.Linear(9, 9))), hw.ShapeError, "24 wide, and does not fit"),
        (lambda m: m.stream(IDS, edit=Apply(OUTPUT, hw.Linear(24, 9))), hw.ShapeError, "keep the stage's shape"),
        (lambda m: m.run(IDS, edit=Apply(OUTPUT, lambda x: x[0])), hw.ShapeError, "keep the stage's shape"),
        (lambda m: m.run(IDS, edit=Apply(OUTPUT, lambda x: None)), hw.ConfigError, "must return an array"),
        (lambda m: m.run(IDS, edit=Apply(OUTPUT, hw.Linear)), hw.ConfigError, "takes a headwise module or a function"),
        (lambda m: m.run(IDS, edit=Apply("layers.0.outpt", Adapter(24))), hw.ConfigError, "nearest names"),
        (lambda m: m.run(IDS, edit=Apply(OUTPUT, Adapter(24, "m1"))), hw.ConfigError, "does not come before"),
        (lambda m: m.run(IDS, edit=Apply(OUTPUT, Adapter(24, 3))), hw.ConfigError, "must be a stage's name"),
        (lambda m: m.run([IDS, SHORT], edit=Apply(OUTPUT, RunningSum())), hw.ConfigError, "must take padding_mask"),
        (lambda m: m.run(IDS, edit=Apply("a0.h1", Adapter(8), heads=0)), hw.ConfigError, "which head already"),
        (lambda m: m.run(IDS, read="*.weights").mean("layers.0.attention.weights"), hw.ConfigError, "no mean"),
    ],
)
def test_bad_input_is_refused_by_name(tiny, call, error, message):
    with pytest.raises(error, match=message):
        call(tiny("GPT2"))


def test_a_module_that_looks_ahead_cannot_explain_several_tokens_in_one_pass(tiny):
    model = tiny("GPT2")
    width = model.run(IDS, read=OUTPUT)[OUTPUT].shape[-1]
    causal, both_ways = (
        Apply(OUTPUT, hw.MultiHeadAttention(width, 2, causal=c, seed=0, **WIDE)) for c in (True, False)
    )
    for edit, answer in ((causal, [5, 6, 7]), (both_ways, [5])):
        first = model.explain_answer(IDS, answer, edit=edit).probabilities[0]
        assert first == pytest.approx(model.explain(IDS, target=5, edit=edit).probability)
    with pytest.raises(hw.ConfigError, match="see those after it"):
        model.explain_answer(IDS, [5, 6], edit=both_ways)


def test_a_function_of_another_library_is_told_the_device(tiny):
    with pytest.raises(TypeError, match="arrays of the model's device, 'reference'"):
        tiny("GPT2").run(IDS, edit=Apply(OUTPUT, torch.tanh))

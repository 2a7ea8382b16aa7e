"""Activations as targets, and the relevance on stages, against transformers with hooks."""

from functools import partial

import numpy as np
import pytest
import torch

import headwise as hw
from headwise_models import Activation, Add, Explanation, PromptError, Set, load
from headwise_models._running import memory
from models.heads.encoders import save_encoder
from models.stages import hooked
from models.stages.zoo import LANGUAGE, PICTURE, PICTURES, SEQ2SEQ
from support import DEVICES, relative_error

CLOSE, EXACT = 2e-5, 1e-9  # transformers keeps its norms, rotations and softmax in float32
IDS, SHORT = [5, 9, 3, 17, 8, 11, 6], [7, 4, 13, 12]
CONTEXT, UNITS, OUTPUT = "layers.1.attention.context", "layers.0.mlp.activation", "layers.0.output"
NO_EPSILON = hw.LRPConfig(epsilon=1e-15, bias_in_denominator=True)
KINDS = [*LANGUAGE, "Gemma2", "Bert", *SEQ2SEQ, *PICTURES]


def prompt_of(kind):
    return PICTURE if kind in PICTURES else IDS


def stages_of(kind):
    """A recurrent layer's heads, and those in windows, are no input of a module in transformers."""
    heads = [] if kind in ("Qwen3_5", "Swin") else [CONTEXT]
    return [UNITS, OUTPUT, *heads, *(["layers.2.output", "layers.3.mlp.activation"] if kind in SEQ2SEQ else [])]


@pytest.mark.parametrize("kind", KINDS)
def test_a_direction_in_a_stage_is_explained_as_with_hooks(saved, tiny, rng, kind):
    prompt = prompt_of(kind)
    for stage in stages_of(kind):
        shape = tiny(kind).run(prompt, read=stage)[stage].shape
        direction, token = rng.normal(size=shape[2:]), min(3, shape[1] - 1)

        def score(_, values, stage=stage, direction=direction, token=token):
            return values[stage][token] @ torch.tensor(direction.ravel())

        expected = hooked.run(tiny(kind), saved(kind)[1], prompt, score, [stage])
        for device in DEVICES:
            e = tiny(kind, device).explain(prompt, target=Activation(stage, direction=direction, token=token), gamma=0)
            assert e.score == pytest.approx(expected.score, rel=CLOSE), (stage, device)
            assert relative_error(e.relevance, hooked.like(e, expected.relevance)) < CLOSE, (stage, device)


@pytest.mark.parametrize("kind", KINDS)
def test_stages_are_read_with_their_relevance_as_with_hooks(saved, tiny, kind):
    prompt, stages = prompt_of(kind), stages_of(kind)
    expected = hooked.run(tiny(kind), saved(kind)[1], prompt, hooked.logit(2), stages)
    for device, options in zip(DEVICES, ({"exact": NO_EPSILON}, {"recompute": True}, {}), strict=True):
        e = tiny(kind, device).explain(prompt, target=2, score="logit", read=stages, gamma=0, **options)
        for stage in stages:
            ours = [x[stage].reshape(len(x[stage]), -1) for x in (e.activations, e.stage_relevance)]
            assert relative_error(ours[0], expected.values[stage]) < CLOSE, (stage, device)
            assert relative_error(ours[1], expected.on_stages[stage]) < CLOSE, (stage, device)


@pytest.mark.parametrize("kind", ["GPT2", "Qwen3_5", "DeepseekV2", "bart", "Swin"])
def test_every_stage_can_be_a_target(tiny, kind, tmp_path):
    model, prompt = tiny(kind, "numpy"), prompt_of(kind)
    out = model.run(prompt, read="*")
    for stage in model.stages():
        if "keys" in stage.axes or stage.name == "logits" or len(out[stage.name]) > 1 or (stage.layer or 0) > 2:
            continue
        options = {"exact": NO_EPSILON} if kind == "GPT2" else {"recompute": True}
        explain = partial(model.explain, prompt, target=Activation(stage.name, unit=1), read=stage.name, **options)
        if stage.name.endswith("log_alpha"):  # relevance holds a decay constant, so it has no way back from one
            with pytest.raises(hw.UnsupportedRuleError, match="DecayOp has no relevance rule"):
                explain()
            continue
        e = explain()
        x = out[stage.name][0]
        assert e.score == pytest.approx((x[-1] if "tokens" in stage.axes else x).ravel()[1]), stage.name
        assert e.stage_relevance[stage.name].sum() == pytest.approx(e.score), stage.name
    for name in ("embedding", UNITS):
        e = model.explain(prompt, target=Activation(name, unit=1))
        e.save(tmp_path / "e.json")
        assert Explanation.load(tmp_path / "e.json").subject == e.subject
        assert f"unit 1 of {name}" in e.subject


@pytest.mark.parametrize("kind", ["GPT2", "Qwen3_5", "Bert", "t5"])
@pytest.mark.parametrize("in_pieces", [False, True])
def test_each_row_of_a_batch_is_as_it_is_alone(tiny, kind, in_pieces, monkeypatch):
    model, prompts = tiny(kind, "numpy"), [IDS, SHORT, IDS[1:], SHORT[::-1]]
    targets = [Activation("m1.n3", token=2), Activation("m1.n2", token=-2), 2, Activation("a1.h1", unit=1, token=0)]
    options = {"read": ["layers.0.*", "m0.n4", "a0.h1"], "edit": Add("input", 0.1, tokens=1)}
    alone = [model.explain(prompt, target=target, **options) for prompt, target in zip(prompts, targets, strict=True)]
    if in_pieces:
        monkeypatch.setattr(memory, "_SMALL", 0)
        monkeypatch.setattr(memory, "_PIECE", 1)
        monkeypatch.setattr(type(model.pipeline.engine.backend), "free_memory", lambda _: 1_000_000)
    for found, expected in zip(model.explain_batch(prompts, targets=targets, **options), alone, strict=True):
        assert found.at == expected.at
        assert vars(found.account) == pytest.approx(vars(expected.account), abs=EXACT)
        assert relative_error(found.relevance, expected.relevance) < EXACT
        for name in expected.activations:
            np.testing.assert_allclose(found.activations[name], expected.activations[name], atol=EXACT)
            np.testing.assert_allclose(found.stage_relevance[name], expected.stage_relevance[name], atol=EXACT)


@pytest.mark.parametrize("kind", ["Qwen3", "bart"])
def test_a_step_of_an_answer_has_the_stages_of_its_own_tokens(saved, tiny, kind):
    model, answer, last = tiny(kind), [8, 3, 21], "layers.3" if kind == "bart" else "layers.1"
    read = [OUTPUT, f"{last}.mlp.activation", f"{last}.*.weights"]
    whole = model.explain_answer(SHORT, answer, read=read, score="logit", recompute=True)
    for index, step in enumerate(whole.steps):
        expected = hooked.run(model, saved(kind)[1], SHORT, hooked.logit(answer[index]), read[:2], (), answer[:index])
        for stage in read[:2]:
            assert relative_error(step.activations[stage], expected.values[stage]) < CLOSE
            assert relative_error(step.stage_relevance[stage], expected.on_stages[stage]) < CLOSE
        assert step.activations[f"{last}.attention.weights"].shape[1:] == (len(step.activations[read[1]]),) * 2
    assert whole.stage_relevance[OUTPUT].sum() == pytest.approx(
        sum(s.stage_relevance[OUTPUT].sum() for s in whole.steps)
    )


@pytest.mark.parametrize("options", [{}, {"exact": NO_EPSILON}, {"recompute": True}])
def test_attention_weights_have_half_of_what_each_key_adds(tiny, device, options):
    model, names = tiny("Qwen3", device), [f"layers.0.attention.{name}" for name in ("v_proj", "weights", "context")]
    e = model.explain(IDS, read=names, **options)
    values, weights, context = (e.activations[name] for name in names)
    gradient, by_query_head = e.stage_relevance[names[2]] / context, np.repeat(values.reshape(7, 2, 4), 3, axis=1)
    expected = np.einsum("qhd,hqk,khd->hqk", gradient, weights, by_query_head) / 2
    assert relative_error(e.stage_relevance[names[1]], expected) < 1e-8
    assert not model.explain(IDS, read=names, attention="cplrp").stage_relevance[names[1]].any()


@pytest.mark.parametrize("kind", ["GPT2", "ViT"])
def test_the_token_can_be_the_one_where_it_is_highest(tiny, kind):
    model, prompts = tiny(kind), [PICTURE] if kind == "ViT" else [IDS, SHORT]
    together = model.explain_batch(prompts, targets=[Activation("m1.n2", token="max")] * len(prompts))
    for found, prompt in zip(together, prompts, strict=True):
        token = model.run(prompt, read="m1.n2")["m1.n2"][0].argmax()
        expected = model.explain(prompt, target=Activation("m1.n2", token=token))
        assert (found.at, found.score) == (expected.at, pytest.approx(expected.score))
        assert relative_error(found.relevance, expected.relevance) < EXACT


def test_an_edit_before_the_target_has_its_own_share(tiny):
    e = tiny("GPT2").explain(IDS, target=Activation("embedding", unit=2), edit=Add("embedding", 0.5))
    assert (e.account.edits, e.account.positions, e.account.biases) == pytest.approx((0.5, 0, 0), abs=EXACT)


def test_circuit_names_are_stages(tiny):
    model = tiny("Gemma2")
    out = model.run([IDS, SHORT], read=["*", "a1.h2", "a1", "m0", "m0.n3", "input"])
    same = {"m0": "layers.0.mlp_output_norm", "a1": "layers.1.attention_output_norm", "input": "embedding"}
    assert all(np.array_equal(out[name], out[stage]) for name, stage in same.items())
    for name, stage, part, index in (("a1.h2", CONTEXT, {"heads": 2}, 2), ("m0.n3", UNITS, {"units": 3}, 3)):
        assert np.array_equal(out[name], out[stage][:, :, index])
        expected = model.run(IDS[::-1], edit=Set(stage, out[stage][:1], **part)).logits
        for value in (out[name][:1], out[name][0], out[stage][:1]):
            assert np.array_equal(model.run(IDS[::-1], edit=Set(name, value)).logits, expected)
        assert relative_error(out.mean(name), out.mean(stage)[index]) < EXACT


def test_head_numbers_run_on_into_cross_attention(tiny):
    model, crossing = tiny("t5"), "layers.2.cross_attention.context"
    value = model.run(IDS, read=crossing)[crossing][0, -1, 1, 2]
    for target in (Activation("a2.h4", unit=2), Activation("layers.2.attention.context", head=4, unit=2)):
        assert model.explain(IDS, target=target).score == pytest.approx(value)
    assert model.explain(IDS, edit=Set("a2.h4", 0)).head_relevance[2, 4] == 0 != model.explain(IDS).head_relevance[2, 4]


def test_a_mean_is_over_real_tokens_whatever_the_shapes(tiny):
    bert, prompts = tiny("Bert"), [IDS + IDS[:5], SHORT]  # as many tokens as the model is wide
    out, rows = bert.run(prompts, read=[OUTPUT, "pool.dense"]), [bert.run(p, read="*") for p in prompts]
    assert relative_error(out.mean(OUTPUT), np.concatenate([row[OUTPUT][0] for row in rows]).mean(0)) < EXACT
    assert relative_error(out.mean("pool.dense"), np.mean([row["pool.dense"][0] for row in rows], 0)) < EXACT
    out = tiny("bart").run([[5, 6], [7]], read="layers.3.output")  # the decoder has two tokens too, and no pad
    assert relative_error(out.mean("layers.3.output"), out["layers.3.output"].mean((0, 1))) < EXACT
    assert tiny("ViT").run([PICTURE, PICTURE[::-1]], read="m0.n1").mean("m0.n1").shape == ()


def test_an_embedder_explains_an_activation_and_reads_both_texts(tmp_path):
    save_encoder("Bert", "Model", tmp_path)
    model = load(tmp_path, dtype="float64")
    value = model.run(SHORT, read="m0.n3")["m0.n3"][0]
    assert model.explain(SHORT, target=Activation("m0.n3")).score == pytest.approx(value[-1])
    assert relative_error(model.explain(IDS, pair=SHORT, read="m0.n3").activations["m0.n3"][7:], value) < EXACT


def test_units_are_ranked_by_their_relevance_over_all_tokens(tiny):
    e = tiny("GPT2").explain(IDS, read=UNITS)
    sums = e.stage_relevance[UNITS].sum(axis=0)
    assert e.top_units(UNITS, 3) == [(unit, pytest.approx(sums[unit])) for unit in np.argsort(-np.abs(sums))[:3]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: {"target": Activation("layers.0.outpt", unit=0)}, hw.ConfigError, "nearest names are layers.0.output"),
        (lambda: {"target": Activation(OUTPUT, unit=24)}, hw.ConfigError, "no unit 24; the stage has 24"),
        (lambda: {"target": Activation("m0.n96")}, hw.ConfigError, "no unit 96"),
        (lambda: {"target": Activation("a0.h3", unit=0)}, hw.ConfigError, "no head 3"),
        (lambda: {"target": Activation("m2.n0")}, hw.ConfigError, "no stage matches 'm2.n0'"),
        (lambda: {"target": Activation("a0.n1")}, hw.ConfigError, "no stage matches"),
        (lambda: {"target": Activation("m0.n1", unit=2)}, hw.ConfigError, "which unit already"),
        (lambda: {"target": Activation("a0.h1", head=2, unit=0)}, hw.ConfigError, "which head already"),
        (lambda: {"target": Activation(OUTPUT, head=0, unit=0)}, hw.ConfigError, "has no heads"),
        (lambda: {"target": Activation(OUTPUT)}, hw.ConfigError, "either unit or direction"),
        (lambda: {"target": Activation(OUTPUT, direction=np.ones(23))}, hw.ShapeError, r"\(23,\).*width is 24"),
        (lambda: {"target": Activation(OUTPUT, direction=[np.nan] * 24)}, hw.ConfigError, "finite"),
        (lambda: {"target": Activation(OUTPUT, unit=1.5)}, hw.ConfigError, "unit must be one index"),
        (lambda: {"target": Activation(OUTPUT, unit=0, token=7)}, PromptError, "no token 7; the prompt has 7"),
        (lambda: {"target": Activation("logits", unit=0)}, hw.ConfigError, "cannot be an Activation"),
        (lambda: {"target": Activation("m0.n1"), "contrast": 3}, hw.ConfigError, "contrast does not go with"),
        (lambda: {"target": Activation("m0.n1"), "read": CONTEXT}, hw.ConfigError, "does not come before"),
        (lambda: {"read": "logits"}, hw.ConfigError, "run reads it"),
        (lambda: {"read": "layers.2.*"}, hw.ConfigError, "no stage matches"),
    ],
)
def test_bad_input_is_refused_by_name(tiny, call, error, message):
    with pytest.raises(error, match=message):
        tiny("GPT2").explain(IDS, **call())


@pytest.mark.parametrize("kind", ["GPT2", "ViT", "Swin"])
def test_every_stage_ranks_units_of_its_last_axes_or_is_refused(tiny, kind):
    model = tiny(kind)
    e = model.explain(prompt_of(kind), read=["layers.0.*", "m0.n1"])
    axes = {stage.name: stage.axes for stage in model.stages()}
    for name, x in e.stage_relevance.items():
        if name == "m0.n1" or "keys" in axes[name]:
            with pytest.raises(hw.ConfigError, match="no units"):
                e.top_units(name)
            continue
        sums = x.sum(axis=tuple(range(x.ndim - 1 - ("heads" in axes[name])))).ravel()
        assert dict(e.top_units(name, 10**6)) == pytest.approx(dict(enumerate(sums))), name


def test_the_highest_token_of_an_image_is_named(tiny):
    e = tiny("ViT").explain(PICTURE, target=Activation("m0.n1", token="max"))
    assert e.at == [tiny("ViT").run(PICTURE, read="m0.n1")["m0.n1"].argmax()]
    assert f"at its token {e.at[0]}" in e._repr_html_()

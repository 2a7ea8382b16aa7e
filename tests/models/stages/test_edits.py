"""Reads and edits, against transformers with hooks, finite differences, and one another."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import headwise as hw
from headwise.ops import Pass
from headwise_models import Add, Explanation, Hide, PromptError, Set
from headwise_models._explaining.recorded import RecordedPass
from headwise_models._options import ExplainOptions
from models.stages.zoo import LANGUAGE, PICTURE, PICTURES
from support import relative_error

EXACT = 1e-9
IDS, SHORT = [5, 9, 3, 17, 8, 11, 6], [7, 4, 13, 12]
CONTEXT, UNITS, OUTPUT = "layers.1.attention.context", "layers.0.mlp.activation", "layers.0.output"


def mixed_edits(model, hides=True):
    width = model.run(IDS, read=OUTPUT)[OUTPUT].shape[-1]
    return [
        Add("embedding", 0.1, tokens=1),
        Add(OUTPUT, np.linspace(-1, 1, width)),
        Set(UNITS, 0.7, units=[2, -1], tokens=[0, -1]),
        Set(CONTEXT, -0.3, heads=[1]),
        Add("layers.0.attention.context", 0.2, heads=[0], tokens=[-2]),
        *([Hide(1, [1, 2], queries=[-1], heads=[0, 2]), Hide(1, 0, heads=2)] if hides else []),
    ]


def test_reads_and_edits_equal_transformers_with_hooks(saved, tiny, device, rng):
    peer, model, steer = saved("GPT2")[1], tiny("GPT2", device), rng.normal(size=24)
    other = model.run(IDS[::-1], read=CONTEXT)[CONTEXT]
    assert other.shape == (1, 7, 3, 8)
    blocks, visible = peer.transformer.h, torch.ones(1, 3, 7, 7).tril().bool()
    visible[0, 2, 5:, 1] = False

    def patch(_, inputs):
        inputs[0][:, 3:, 8:16] = torch.tensor(other[:, 3:, 1])

    def silence(_, inputs):
        inputs[0][..., 5] = 0

    def hide(_, inputs, options):
        return inputs, options | {"attention_mask": torch.where(visible, 0.0, -torch.inf).double()}

    peer.set_attn_implementation("eager")
    with ExitStack() as hooks, torch.no_grad():
        hooks.enter_context(blocks[1].attn.c_proj.register_forward_pre_hook(patch))
        hooks.enter_context(blocks[0].mlp.c_proj.register_forward_pre_hook(silence))
        hooks.enter_context(blocks[0].mlp.register_forward_hook(lambda _, x, y: y + torch.tensor(steer)))
        hooks.enter_context(blocks[1].attn.register_forward_pre_hook(hide, with_kwargs=True))
        expected = peer(torch.tensor([IDS]), output_attentions=True, output_hidden_states=True)
    edit = [
        Set(CONTEXT, other, heads=[1], tokens=range(3, 7)),
        Set(UNITS, 0, units=5),
        Add(OUTPUT, steer),
        Hide(1, [1], queries=[-2, -1], heads=[2]),
    ]
    found = model.run(IDS, read=["logits", "*.weights", OUTPUT], edit=edit)
    assert relative_error(found["logits"], expected.logits) < EXACT
    assert relative_error(found.logits, expected.logits[:, -1]) < EXACT
    assert relative_error(found[OUTPUT], expected.hidden_states[1]) < EXACT
    assert relative_error(found["layers.1.attention.weights"], expected.attentions[1]) < 1e-6  # its softmax is float32
    assert relative_error(model.logits([IDS], edit=edit), expected.logits) < EXACT
    assert relative_error(model.run(IDS, edit=edit).logits, expected.logits[:, -1]) < EXACT


@pytest.mark.parametrize("kind", [*LANGUAGE, "Bert", *PICTURES])
def test_every_stage_can_be_read_and_set(tiny, kind):
    model = tiny(kind)
    first, second = (PICTURE, PICTURE[::-1]) if kind in PICTURES else ([IDS, SHORT], [IDS[::-1], SHORT[::-1]])
    own, other = model.run(first, read="*"), model.run(second, read="*")
    assert list(own) == [stage.name for stage in model.stages()]
    assert all(own[stage.name].ndim == len(stage.axes) for stage in model.stages())
    names = [stage.name for stage in model.stages() if "keys" not in stage.axes]
    assert relative_error(model.run(first, edit=[Set(name, own[name]) for name in names]).logits, own.logits) < EXACT
    patched = model.run(first, read="*", edit=[Set(name, other[name]) for name in names])
    assert all(relative_error(patched[name][:, -1], other[name][:, -1]) < EXACT for name in names)
    assert relative_error(model.run(first, edit=Set(OUTPUT, other[OUTPUT])).logits, other.logits) < EXACT
    last = model.lens(first if kind in PICTURES else IDS, top=2)[-1]
    assert relative_error(last.logits, own.logits[0]) < EXACT
    assert last.ids == np.argsort(-own.logits[0])[:2].tolist()


def test_the_lens_is_the_final_norm_and_the_head(saved, tiny):
    peer = saved("GPT2")[1]
    with torch.no_grad():
        hidden = peer(torch.tensor([IDS]), output_hidden_states=True).hidden_states[1]
        expected = peer.lm_head(peer.transformer.ln_f(hidden))[0, 2]
    found = tiny("GPT2").lens(IDS, top=3, at=2)[0]
    assert relative_error(found.logits, expected) < EXACT
    assert found.probabilities == pytest.approx(expected.softmax(0).topk(3).values.tolist())


@pytest.mark.parametrize("kind", [*LANGUAGE, "Bert"])
def test_the_gradient_of_an_edited_run_equals_finite_differences(tiny, rng, kind):
    model, step = tiny(kind), 1e-6
    edit = mixed_edits(model)
    request, options = model.pipeline.request(IDS, target=2), ExplainOptions(score="logit", recompute=True)
    plan = model.pipeline.plan(edit, request.inputs)
    with RecordedPass(model.pipeline, [request], options, plan, true_gradient=True) as recorded:
        found = recorded.attribute(recorded.scores([request]), kind=Pass.GRADIENT)[request.inputs[0]].tokens
    along, weights = model.run(IDS, read="embedding")["embedding"], rng.normal(size=len(IDS))
    above, below = (
        model.run(IDS, edit=[Add("embedding", sign * step * along * weights[:, None]), *edit]).logits[0, 2]
        for sign in (1, -1)
    )
    assert found @ weights == pytest.approx((above - below) / (2 * step), rel=1e-6, abs=1e-8)


@pytest.mark.parametrize("kind", [*LANGUAGE, "Bert"])
def test_an_edited_explanation_is_the_same_in_a_batch_and_recomputed(tiny, kind):
    model = tiny(kind)
    edit = mixed_edits(model)
    together = model.explain_batch([IDS, SHORT], edit=edit, recompute=True, score="logit")
    for prompt, found in zip([IDS, SHORT], together, strict=True):
        alone = model.explain(prompt, edit=edit, score="logit")
        assert alone.score == pytest.approx(model.run(prompt, edit=edit).logits.max())
        assert relative_error(found.relevance, alone.relevance) < EXACT
        assert vars(found.account) == pytest.approx(vars(alone.account), abs=EXACT)
        assert alone.head_relevance[1, 1] == 0 != alone.account.edits


@pytest.mark.parametrize("exact", [None, hw.LRPConfig(epsilon=1e-13, bias_in_denominator=True)])
def test_the_account_of_a_model_without_biases_leaves_nothing_over(tiny, device, exact):
    model = tiny("Qwen3", device)
    e = model.explain(IDS, edit=mixed_edits(model), exact=exact)
    assert abs(e.account.biases) < 1e-7 < abs(e.account.edits)
    cut = model.explain(IDS, edit=Set(OUTPUT, model.run(IDS, read=OUTPUT)[OUTPUT]), exact=exact, attention="attnlrp")
    assert not cut.relevance.any()
    assert cut.account.edits == pytest.approx(model.explain(IDS).layer_relevance[0].sum())


def test_an_edit_of_the_embedding_is_not_counted_as_positions(tiny):
    model = tiny("GPT2")
    plain, same = model.explain(IDS), Set("embedding", model.run(IDS, read="embedding")["embedding"])
    assert vars(model.explain(IDS, edit=same).account) == pytest.approx(
        vars(plain.account) | {"tokens": 0, "edits": plain.account.tokens}
    )
    stored = plain.to_dict()
    del stored["account"]["edits"]
    assert Explanation.from_dict(stored).account == plain.account


@pytest.mark.parametrize("kind", PICTURES)
def test_pictures_are_explained_under_edits(tiny, kind):
    model, edit = tiny(kind), [Set(CONTEXT, 0.5, heads=[1]), Add(OUTPUT, 0.5, tokens=[3])]
    e = model.explain(PICTURE, edit=edit, score="logit")
    assert e.score == pytest.approx(model.logits(model.preprocess(PICTURE), edit=edit).max())
    assert e.head_relevance[1, 1] == 0 != e.account.edits


@pytest.mark.parametrize("kind", LANGUAGE)
def test_generation_with_a_cache_equals_whole_runs(tiny, kind):
    model = tiny(kind)
    values = next(stage.name for stage in model.stages() if stage.role == "values")
    for extra in ([], [Add(values, 0.5, heads=[1])]):

        def edits(last, extra=extra):
            return [Add(OUTPUT, 0.3, units=[1]), Set(UNITS, 2.0, tokens=[last]), Hide(1, [last, 0], heads=[0]), *extra]

        answer = model.explain_answer(SHORT, max_new_tokens=5, edit=edits(-1), settings={"stop_at_eos": False})
        steps = model.run(SHORT + answer.answer_ids[:-1], read="logits", edit=edits(3))["logits"][0, 3:]
        assert steps.argmax(axis=1).tolist() == answer.answer_ids
        assert answer.probabilities == pytest.approx(torch.tensor(steps).softmax(1).max(1).values.numpy())
        assert model.generate(SHORT, 5, edit=edits(-1), stop_at_eos=False).token_ids == answer.answer_ids
    assert model.generate(SHORT, 3, edit=Add("logits", 1e3, units=42)).token_ids == [42] * 3


@settings(max_examples=15)
@given(*(st.none() | st.lists(st.integers(-size, size - 1), max_size=3) for size in (3, 4, 8)))
def test_an_edit_changes_the_chosen_part_alone(tiny, heads, tokens, units):
    model = tiny("GPT2")
    for name in (CONTEXT, "layers.1.attention.q_proj"):
        before = model.run([IDS, SHORT], read=name)[name].reshape(2, 7, 3, 8)
        found = model.run([IDS, SHORT], read=name, edit=Add(name, 1, heads=heads or [0], tokens=tokens, units=units))
        for row, count in enumerate((7, 4)):
            chosen = [range(n) if given is None else given for given, n in ((tokens, count), (units, 8))]
            before[row, -count:][np.ix_(chosen[0], heads or [0], chosen[1])] += 1
        np.testing.assert_allclose(found[name].reshape(before.shape), before, atol=EXACT)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m.run(IDS, read="layers.1.atention.context"), hw.ConfigError, "nearest names are layers.1.att"),
        (lambda m: m.run(IDS)[OUTPUT], KeyError, "was not read"),
        (lambda m: m.run(IDS, edit=Set(CONTEXT, 0, heads=[3])), hw.ConfigError, "no head 3; the stage has 3"),
        (lambda m: m.run(IDS, edit=Set(OUTPUT, 0, heads=[0])), hw.ConfigError, "has no heads"),
        (lambda m: m.run([IDS, SHORT], edit=Set(OUTPUT, 0, tokens=4)), PromptError, r"no token 4; prompts\[1\] has 4"),
        (lambda m: m.run(IDS, edit=Set(OUTPUT, np.ones(5))), hw.ShapeError, r"\(5,\).*\(1, 7, 24\)"),
        (lambda m: m.run(IDS, edit=Set(OUTPUT, np.nan)), hw.ConfigError, "finite"),
        (lambda m: m.run(IDS, edit=Set(OUTPUT, "0")), hw.ConfigError, "finite numbers"),
        (lambda m: m.run(IDS, edit=Set(OUTPUT, 0, tokens=[True])), hw.ConfigError, "tokens must be an index"),
        (lambda m: m.run(IDS, edit=Set("layers.0.attention.weights", 0)), hw.ConfigError, "only be read"),
        (lambda m: m.run(IDS, edit=Hide(2, [0])), hw.ConfigError, "layers are 0 to 1"),
        (lambda m: m.run(IDS, edit=OUTPUT), hw.ConfigError, "edit must be"),
        (lambda m: m.run([]), PromptError, "empty"),
        (lambda m: m.stream(IDS, edit=Set(OUTPUT, np.ones((7, 24)))), hw.ShapeError, r"tokens=range\(7\)"),
        (lambda m: m.explain(IDS, edit=Add("logits", 1)), hw.ConfigError, "starts from the logits"),
        (lambda m: m.lens(IDS, at=7), PromptError, "from -7 to 6"),
    ],
)
def test_bad_input_is_refused_by_name(tiny, call, error, message):
    with pytest.raises(error, match=message):
        call(tiny("GPT2"))


def test_hide_refuses_layers_that_have_no_keys_to_hide(tiny):
    with pytest.raises(hw.ConfigError, match="needs softmax attention"):
        tiny("Qwen3_5").run(IDS, edit=Hide(0, [1]))
    with pytest.raises(hw.ConfigError, match="within windows"):
        tiny("Swin").run(PICTURE, edit=Hide(0, [1]))

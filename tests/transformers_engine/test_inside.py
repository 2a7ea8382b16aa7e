"""Reads, edits, lenses and generation on the transformers engine, against the native one on the same weights."""

import numpy as np
import pytest
import torch

import headwise as hw
from headwise_models import Activation, Add, Apply, Hide, NumericError, PromptError, Set, load
from support import relative_error
from tiny_models import edit_json, save_tiny
from transformers_engine.tiny_architectures import tiny_ids, tiny_model

TEXT = "a red fox"


@pytest.fixture(scope="module", params=["Gemma2", "GPT2"])
def engines(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny(request.param, folder, **({"head_dim": 4} if request.param == "Gemma2" else {}))
    edit_json(folder / "tokenizer_config.json", tokenizer_class="TokenizersBackend")
    return [load(folder, engine=engine) for engine in ("native", "transformers")]


def test_every_stage_is_the_native_one_of_that_name(engines):
    names = [stage.name for stage in engines[1].stages()]
    assert {"embedding", "layers.1.output", "layers.0.attention.context", "layers.0.mlp.activation"} <= {*names}
    ours, theirs = (model.run([TEXT, "cat"], read=[*names, "m0", "a1", "a1.h2"]) for model in engines)
    for name, expected in ours.stages.items():
        assert relative_error(theirs.stages[name], expected) < 1e-4, name
    ours, theirs = (model.explain(TEXT, read="layers.0.mlp.activation") for model in engines)
    assert relative_error(*(e.stage_relevance["layers.0.mlp.activation"] for e in (theirs, ours))) < 1e-3


@pytest.mark.parametrize("recompute", [False, True])
def test_edits_and_inner_targets(engines, recompute):
    module = hw.Linear(24, 24, seed=0)
    cases = [
        {"edit": [Set("m0", 0.5, tokens=[1]), Add("layers.0.output", np.linspace(-1, 1, 24))]},
        {"edit": Set("embedding", 0, tokens=[2])},
        {"edit": Apply("layers.0.output", module)},
        {"target": Activation("layers.1.mlp.activation", unit=3)},
        {"residual_gamma": 1.0},
    ]
    for options in cases:
        ours, theirs = (model.explain(TEXT, recompute=recompute, **options) for model in engines)
        assert relative_error(theirs.relevance, ours.relevance) < 1e-3, options
        assert theirs.account.edits == pytest.approx(ours.account.edits, rel=1e-3, abs=1e-5), options


def test_answers_citations_lenses_and_direct_effects(engines):
    ours, theirs = (model.explain_answer(TEXT, " ran", per_token=True) for model in engines)
    for a, b in zip([theirs, *theirs.steps], [ours, *ours.steps], strict=True):
        assert relative_error(a.relevance, b.relevance) < 1e-3
    ours, theirs = (model.cite("Who?", ["One.", "Two."], "Two.") for model in engines)
    assert relative_error(theirs.passage_relevance, ours.passage_relevance) < 1e-3
    for a, b in zip(*(model.lens(TEXT) for model in engines), strict=True):
        assert relative_error(b.logits, a.logits) < 1e-4
    ours, theirs = (model.logit_attribution(TEXT).scores for model in engines)
    assert theirs == pytest.approx(ours, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_beams": 3},
        {"repetition_penalty": 1.5, "stop_strings": ["e"]},
        {"edit": Set("a0.h1", 1.0, tokens=[-1])},
    ],
    ids=str,
)
def test_generation(engines, settings):
    ours, theirs = (model.generate(TEXT, 8, **settings) for model in engines)
    assert theirs == ours
    assert "".join(token.text for token in engines[1].stream(TEXT, 8, **settings)) == ours.text


def test_sampling_is_transformers_own_and_a_stream_can_be_dropped():
    model, ids = load(peer := tiny_model("olmo2")), tiny_ids()
    torch.manual_seed(3)
    expected = peer.generate(ids, max_new_tokens=5, do_sample=True, top_k=9)[0, -5:].tolist()
    assert model.generate(ids[0].tolist(), 5, top_k=9, seed=3).token_ids == expected
    stream = model.stream(ids[0].tolist(), 200)
    assert next(stream).id == model.explain(ids[0].tolist()).target_id
    stream.close()
    with pytest.raises(hw.ConfigError, match="top_q is not a setting"):
        model.generate([5], top_q=1)


def test_a_stage_that_was_not_found_is_refused_by_name():
    model, ids = load(tiny_model("mamba2")), tiny_ids()[0].tolist()
    e = model.explain(ids)
    assert (e.layer_relevance.shape, e.head_relevance.size) == ((4, 9), 0)
    with pytest.raises(hw.ConfigError, match=r"no stage matches 'a0\.h0'"):
        model.explain(ids, edit=Set("a0.h0", 0))
    with pytest.raises(hw.ConfigError, match="Hide needs softmax attention"):
        model.explain(ids, edit=Hide(0, keys=[1]))
    with pytest.raises(hw.ConfigError, match=r"misses backbone\.layers\.0\.mixer"):
        model.logit_attribution(ids)


def test_an_answer_is_refused_where_a_token_would_see_those_after_it():
    model = load(tiny_model("gemma3_text", use_bidirectional_attention=True), engine="transformers")
    with pytest.raises(PromptError, match="reads its input both ways"):
        model.explain_answer([40, 41], [42, 43, 44])


@pytest.mark.parametrize("settings", [{}, {"temperature": 1.0}, {"num_beams": 2}])
def test_nan_is_not_generated_as_text(engines, settings):
    for model in engines:
        with pytest.raises(NumericError, match="an edit"):
            model.generate(TEXT, 3, edit=Apply("m0", lambda x: x * np.nan), **settings)

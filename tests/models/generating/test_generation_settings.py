"""generation_config.json, against transformers' ids and chances."""

import json

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import headwise as hw
from headwise_models import CheckpointError, load
from headwise_models._checkpoints.generation_settings import KEYS
from headwise_models._generating.sampling import Sampler
from support import run_command
from tiny_models import edit_json, save_random

PROMPT, COUNT = [5, 9, 200, 31, 9], 20
TOKENS = st.integers(0, 255)


@pytest.fixture(scope="module")
def model(tiny):
    return load(tiny)


@pytest.fixture(scope="module")
def peer(tiny):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny)


def their_ids(peer, prompt=PROMPT, **settings):
    settings = {"max_new_tokens": COUNT, "do_sample": False, **settings}
    return peer.generate(torch.tensor([prompt]), **settings)[0, len(prompt) :].tolist()


# Each is made from the ids of a plain run, so that it changes them.
FOLLOWED = {
    "repetition_penalty": lambda ids: {"repetition_penalty": 1.1},
    "a reward for repeating": lambda ids: {"repetition_penalty": 0.5},
    "encoder_repetition_penalty": lambda ids: {"encoder_repetition_penalty": 3.0},
    "no_repeat_ngram_size": lambda ids: {"no_repeat_ngram_size": 1},
    "encoder_no_repeat_ngram_size": lambda ids: {"encoder_no_repeat_ngram_size": 2, "sequence_bias": [[[9], 2.0]]},
    "bad_words_ids": lambda ids: {"bad_words_ids": [ids[1:3], [ids[5]], [0]]},
    "sequence_bias": lambda ids: {"sequence_bias": [[[*PROMPT[-2:], 77], 9.0], [[77, 3], 9.0], [[3], -1.0]]},
    "min_length": lambda ids: {"min_length": len(PROMPT) + 3, "eos_token_id": [ids[2], ids[7]]},
    "min_new_tokens": lambda ids: {"min_new_tokens": 3, "min_length": 22, "eos_token_id": ids[2]},
    "forced_eos_token_id": lambda ids: {"forced_eos_token_id": [8, 7]},
    "exponential_decay": lambda ids: {"exponential_decay_length_penalty": [3, 1.6], "eos_token_id": 4},
    "suppress_tokens": lambda ids: {"suppress_tokens": [ids[0], ids[4], 999]},
    "begin_suppress_tokens": lambda ids: {"begin_suppress_tokens": ids[:3]},
    "max_time": lambda ids: {"max_time": 0.0},
}


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
@pytest.mark.parametrize("name", FOLLOWED)
@pytest.mark.filterwarnings("error::UserWarning:headwise_models")
def test_a_setting_gives_transformers_ids(model, folder, name, file):
    plain = model.generate(PROMPT, COUNT).token_ids
    settings = FOLLOWED[name](plain)
    (folder / "generation_config.json").unlink()
    edit_json(folder / file, **{"eos_token_id": 0, **settings})
    loaded, expected = load(folder), their_ids(transformers.AutoModelForCausalLM.from_pretrained(folder))
    assert loaded.generate(PROMPT, COUNT).token_ids == expected != plain
    assert loaded.explain_answer(PROMPT, max_new_tokens=COUNT, per_token=False).answer_ids == expected
    assert model.generate(PROMPT, COUNT, **settings).token_ids == expected
    assert loaded.generate(PROMPT, COUNT, **dict.fromkeys(settings)).token_ids == plain


@given(
    prompt=st.lists(TOKENS, min_size=1, max_size=3),
    settings=st.fixed_dictionaries(
        {
            "sequence_bias": st.lists(
                st.tuples(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.just(3.0)).map(list),
                min_size=1,
                max_size=4,
            )
        },
        optional={
            "repetition_penalty": st.sampled_from([0.8, 1.3]),
            "no_repeat_ngram_size": st.integers(0, 3),
            "encoder_no_repeat_ngram_size": st.integers(0, 2),
            "bad_words_ids": st.lists(st.lists(st.integers(1, 4), min_size=1, max_size=2), min_size=1, max_size=2),
            "eos_token_id": st.integers(1, 4),
            "min_length": st.integers(0, 8),
            "min_new_tokens": st.integers(0, 8),
            "forced_bos_token_id": st.integers(5, 9),
            "forced_eos_token_id": st.integers(5, 9),
            "begin_suppress_tokens": st.just([1, 2, 3]),
            "exponential_decay_length_penalty": st.just([2, 1.2]),
        },
    ),
)
def test_settings_together_give_transformers_ids(model, peer, prompt, settings):
    assert model.generate(prompt, 8, **settings).token_ids == their_ids(peer, prompt, max_new_tokens=8, **settings)


def test_config_json_gives_way_to_a_generation_config(model, folder):
    edit_json(folder / "config.json", repetition_penalty=0.5, num_beams=4)
    expected = their_ids(transformers.AutoModelForCausalLM.from_pretrained(folder))
    assert load(folder).generate(PROMPT, COUNT).token_ids == expected == model.generate(PROMPT, COUNT).token_ids


def test_the_old_spelling_of_a_forced_first_token(folder):
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", force_bos_token_to_be_generated=True, bos_token_id=17)
    expected = their_ids(transformers.AutoModelForCausalLM.from_pretrained(folder), [3])
    assert load(folder).generate([3], COUNT).token_ids == expected
    assert expected[0] == 17


def test_the_loop_serves_an_encoder_decoder(tmp_path):
    sizes = {"d_model": 8, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = transformers.BartConfig(vocab_size=12, encoder_attention_heads=2, decoder_attention_heads=2, **sizes)
    bart, source = save_random(transformers.BartForConditionalGeneration, config, tmp_path), [3, 4, 5, 4, 6]
    asked = {"forced_bos_token_id": 0, "forced_eos_token_id": 2, "min_length": 12, "no_repeat_ngram_size": 2}
    asked |= {"encoder_no_repeat_ngram_size": 2, "encoder_repetition_penalty": 2.0}
    expected = bart.generate(torch.tensor([source]), max_new_tokens=14, **asked)[0, 1:].tolist()
    assert load(tmp_path).generate(source, 14, **asked).token_ids == expected


@pytest.mark.parametrize("stops", [["c"], ["zz", "bcé"], "ia", ["Hi"], ["é", "ab"]])
def test_stop_strings_end_where_transformers_ends(folder, stops):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    ids = tokenizer("Hiabcéd").input_ids
    script = [[ids[: end + 1], 50.0] for end in range(2, len(ids))]
    edit_json(folder / "generation_config.json", stop_strings=stops, sequence_bias=script)
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = their_ids(peer, ids[:2], max_new_tokens=6, tokenizer=tokenizer)
    found = load(folder).generate("Hi", 6)
    assert (found.token_ids, found.text) == (expected, tokenizer.decode(expected))
    assert (len(expected) == 6) == (stops == ["Hi"])


@given(
    settings=st.fixed_dictionaries(
        {"temperature": st.sampled_from([0.3, 1.0, 1.7])},
        optional={
            "top_k": st.integers(1, 300),
            "top_p": st.sampled_from([0.1, 0.9, 1.0]),
            "top_h": st.sampled_from([0.2, 0.8]),
            "min_p": st.sampled_from([0.0, 0.2, 1.0]),
            "typical_p": st.sampled_from([0.2, 0.9, 1.0]),
            "epsilon_cutoff": st.sampled_from([0.0, 0.01, 0.9]),
            "eta_cutoff": st.sampled_from([0.0, 0.01, 0.9]),
        },
    ),
    token=TOKENS,
)
def test_sampling_has_transformers_chances(model, peer, settings, token):
    options = {"do_sample": True, "output_scores": True, "return_dict_in_generate": True, "max_new_tokens": 1}
    expected = peer.generate(torch.tensor([[token]]), **{"top_k": 0, **settings}, **options).scores[0][0].softmax(0)
    tokens, chances = Sampler(model.pipeline.engine.generation.under(settings), 0).candidates(
        model.logits([[token]])[0, 0]
    )
    np.testing.assert_allclose(np.bincount(tokens, chances, 256), expected, atol=1e-5)


def test_a_checkpoints_sampling_waits_to_be_asked_for(model, folder):
    stored = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.3}
    edit_json(folder / "generation_config.json", do_sample=True, max_new_tokens=3, max_length=7, **stored)
    loaded = load(folder)
    assert loaded.generate(PROMPT) == loaded.generate(PROMPT, temperature=0) == model.generate(PROMPT)
    assert loaded.generate(PROMPT, do_sample=True, seed=0) == model.generate(PROMPT, seed=0, **stored)
    for asked in ({"temperature": 2.0}, {"top_k": 256, "min_p": None}, {"typical_p": 0.5}):
        found = loaded.generate(PROMPT, seed=0, **asked)
        assert found == model.generate(PROMPT, seed=0, **stored | asked) != model.generate(PROMPT, seed=0, **asked)


@pytest.mark.parametrize(
    "setting",
    [
        {"num_beam_groups": 4},
        {"penalty_alpha": 0.6},
        {"guidance_scale": 1.5},
        {"dola_layers": "high"},
        {"force_words_ids": [[3]]},
        {"token_healing": True},
        {"watermarking_config": {"bias": 2.0}},
        {"cache_implementation": "quantized"},
        {"repetition_penalty": "strong"},
        {"bad_words_ids": [[256]]},
        {"sequence_bias": [[3, 1.0]]},
    ],
    ids=str,
)
@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_what_cannot_be_followed_is_refused_by_name_when_generating(model, folder, setting, file):
    (folder / "generation_config.json").unlink()
    edit_json(folder / file, **setting)
    (key,), loaded, plain = setting, load(folder), model.generate(PROMPT, 4)
    assert loaded.explain(PROMPT).score == model.explain(PROMPT).score
    with pytest.raises(CheckpointError, match=f"in {file} .*{key}.*pass {key}=None"):
        loaded.stream(PROMPT)
    with pytest.raises(hw.ConfigError, match=key):
        model.stream(PROMPT, **setting)
    assert loaded.generate(PROMPT, 4, **{key: None}) == plain
    with pytest.raises(CheckpointError, match=key):
        loaded.explain_answer(PROMPT, max_new_tokens=4)


def test_settings_that_are_off_are_not_refused(model, folder):
    off = {"num_beams": 1, "penalty_alpha": 0.0, "guidance_scale": 1.0, "token_healing": False, "top_k": 0}
    edit_json(folder / "generation_config.json", cache_implementation="static", suppress_tokens=[], **off)
    assert load(folder).generate(PROMPT, top_p=0.9, seed=0) == model.generate(PROMPT, top_p=0.9, seed=0)


def test_every_key_that_transformers_has_is_accounted_for():
    callers = "max_length max_new_tokens do_sample num_return_sequences"
    beams = "early_stopping length_penalty diversity_penalty num_beam_groups low_memory"  # num_beams is refused
    speed = """use_cache cache_config max_cache_len compile_config disable_compile continuous_batching_config use_mtp
        prefill_chunk_size num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
        prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit assistant_lookbehind target_lookbehind
        speculation_type"""
    other = "pad_token_id bos_token_id decoder_start_token_id return_dict_in_generate transformers_version"
    theirs = {key for key in vars(transformers.GenerationConfig()) if not key.startswith(("_", "output_"))}
    assert theirs - {*KEYS, *f"{callers} {beams} {speed} {other}".split()} == set()


@pytest.mark.parametrize(
    "asked", [{"repetiton_penalty": 2}, {"min_p": 2}, {"stop_strings": [""]}, {"suppress_tokens": list(range(256))}]
)
def test_a_callers_bad_setting_is_named(model, asked):
    with pytest.raises(hw.ConfigError, match=next(iter(asked))):
        model.generate(PROMPT, **asked)


def test_settings_on_the_command_line(model, folder, tmp_path):
    edit_json(folder / "generation_config.json", penalty_alpha=0.6)
    refused = run_command("generate", folder, "hi")
    assert (refused.exit_code, "--setting penalty_alpha=none" in refused.stderr) == (2, True)
    expected = model.generate("hi", 6, repetition_penalty=0.5, suppress_tokens=[1, 2]).token_ids
    flags = ["--json", "--setting", "penalty_alpha=None", "--setting", "repetition_penalty=0.5"]
    flags += ["--setting", "suppress_tokens=[1, 2]"]
    (tmp_path / "in.txt").write_text("hi\n")
    for key, command in [
        ("token_ids", ["generate", folder, "hi", "--max-new-tokens", 6]),
        ("answer_ids", ["explain", folder, "hi", "--generate", 6]),
        ("answer_ids", ["explain", folder, "--input", tmp_path / "in.txt", "--generate", 6]),
    ]:
        assert json.loads(run_command(*command, *flags).stdout)[key] == expected
    for command, bad in [("generate", "seed=1"), ("generate", "min_p"), ("generate", "a=[1,"), ("explain", "min_p=0")]:
        result = run_command(command, folder, "hi", "--setting", bad)
        assert (result.exit_code, "--setting" in result.stderr) == (2, True)

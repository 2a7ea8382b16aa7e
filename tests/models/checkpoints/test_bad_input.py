"""Bad input gets one clear message and exit status 2."""

import json
import os
import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from headwise_models import CheckpointError, UnsupportedModelError, load
from support import run_command

NORM = "model.norm.weight"


def assert_refused(message, *arguments):
    result = run_command(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert re.fullmatch(f"Error: .*{message}.*\n", result.stderr), result.stderr


def edit_config(folder, change):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hi", "--device", "tpu"], "'tpu'.*unknown"),
        (["hi", "--device", "cuda:99"], "no backend has cuda GPU 99"),
        (["hi", "--dtype", "float16"], "dtype must be one of float32, float64"),
        ([""], "the prompt is empty"),
        (["a" * 129], "129 tokens, more than the model's context of 128"),
        (["a" * 10**6], "1000000 characters, more than the model's context"),
        (["a\udcff"], "not valid Unicode"),
        (["--ids", "1 256"], r"the id 256, outside the vocabulary \(0 to 255\)"),
        (["--ids", "1 -1"], "the id -1"),
        (["--ids", "1 x"], "whole numbers"),
        (["--ids", "1", "--target", "300"], "target is the id 300"),
        (["hi", "--target", "ab"], r"\['a', 'b'\].*leading space"),
        (["hi", "--target", "a", "--contrast", "a"], "must differ"),
    ],
    ids=lambda value: str(value)[:30].encode("ascii", "replace").decode(),
)
def test_arguments(tiny, arguments, message):
    assert_refused(message, "explain", tiny, *arguments)


def test_generation_past_the_context(tiny):
    assert_refused("room for 29 new ones", "generate", tiny, "a" * 100)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "'mamba'.*not supported.*gpt2.*llama.*qwen3"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "LlamaForQuestionAnswering.*not supported"),
        ({"hidden_act": "mish"}, "hidden_act.*'mish'"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"is_causal": False}, "is_causal"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_theta": 5.0}, "rope_theta is given twice"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "'spiral'"),
        ({"hidden_size": "24"}, "hidden_size must be a positive integer"),
        ({"hidden_size": None}, "has no hidden_size"),
        ({"num_hidden_layers": 1}, r"no use for 9 of the tensors, such as model\.layers\.1"),
        ({"num_hidden_layers": 10**9}, "at most"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
    ],
)
def test_configs(folder, change, message):
    edit_config(folder, change)
    assert_refused(message, "explain", folder, "hi")
    with pytest.raises(CheckpointError) as raised:
        load(folder)
    is_damage = change.keys() & {"rope_theta", "hidden_size", "num_hidden_layers"}
    assert isinstance(raised.value, UnsupportedModelError) == (not is_damage)


def test_an_unknown_option_is_not_dropped_silently(folder):
    edit_config(folder, {"flavour": "mint"})
    with pytest.warns(UserWarning, match="flavour"):
        load(folder)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({NORM: None}, f"{NORM} is missing"),
        ({NORM: np.ones(23, np.float32)}, rf"{NORM} has shape \(23,\), but the config needs \(24,\)"),
        ({NORM: np.ones(24, np.int8)}, f"{NORM} has dtype I8"),
        ({NORM: np.full(24, np.nan, np.float32)}, "NaN"),
        ({"model.norm.bias": np.ones(24, np.float32)}, "no use for.*model.norm.bias"),
    ],
)
def test_tensors(folder, change, message):
    tensors = load_file(folder / "model.safetensors") | change
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors")
    assert_refused(message, "explain", folder, "hi")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_truncated_files(folder, name, kept):
    os.truncate(folder / name, int((folder / name).stat().st_size * kept))
    assert_refused(name, "explain", folder, "hi")


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_clone_made_without_git_lfs(folder, name):
    (folder / name).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 548105171\n")
    assert_refused(f"{name} is only a Git LFS pointer; run `git lfs pull`", "explain", folder, "hi")


def test_an_adapter_alone(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert_refused("no adapter_model.safetensors", "explain", tmp_path, "hi")


def test_missing_files(folder):
    (folder / "tokenizer.json").unlink()
    assert_refused("no tokenizer", "explain", folder, "hi")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert_refused("only in a pickle", "explain", folder, "hi")
    for shard, message in (("a.safetensors", "a.safetensors is missing"), ("../a.safetensors", "beside it")):
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {NORM: shard}}))
        assert_refused(message, "explain", folder, "hi")
    assert_refused("is a file", "explain", folder / "config.json", "hi")
    assert_refused("no config.json", "explain", folder.parent, "hi")
    assert_refused("neither a folder nor a hub name", "explain", folder / "absent", "hi")

import json

import pytest
import transformers

from headwise_models import load
from tiny_models import LLAMA_SIZES, save_byte_tokenizer, save_random, save_tiny

_TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}[assistant] "


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a Llama with biases, a chat template, and one token for each byte. Leave it unchanged."""
    folder = tmp_path_factory.mktemp("llama")
    save_tiny("Llama", folder, attention_bias=True, mlp_bias=True, num_hidden_layers=3, max_position_embeddings=1024)
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": _TEMPLATE}))
    return folder


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    save_tiny("GPT2", folder)
    return folder


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    """A recurrent layer of 4 heads, and then a softmax layer of 6."""
    folder = tmp_path_factory.mktemp("hybrid")
    sizes = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "head_dim": 16}
    config = transformers.Qwen3_5TextConfig(
        layer_types=["linear_attention", "full_attention"], linear_num_value_heads=4, **sizes, **LLAMA_SIZES
    )
    save_random(transformers.Qwen3_5ForCausalLM, config, folder)
    save_byte_tokenizer(folder)
    return folder


@pytest.fixture(params=["llama", "gpt2"])
def checkpoint(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def model(llama):
    return load(llama, device="numpy")

import pytest

from headwise_models import load
from tiny_models import edit_json, save_tiny


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A Llama of three layers, with biases, a chat template, and one token for each byte."""
    folder = tmp_path_factory.mktemp("pages")
    save_tiny("Llama", folder, attention_bias=True, mlp_bias=True, num_hidden_layers=3, max_position_embeddings=1024)
    template = "{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}[assistant] "
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    return folder


@pytest.fixture(scope="session")
def model(checkpoint):
    return load(checkpoint, device="numpy")

import json

import pytest

from headwise_models import load
from tiny_models import save_tiny

_TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}[assistant] "


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a Llama with a chat template, and one token for each byte. Leave it unchanged."""
    folder = tmp_path_factory.mktemp("llama")
    save_tiny("Llama", folder, max_position_embeddings=1024)
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": _TEMPLATE}))
    return folder


@pytest.fixture(scope="session")
def model(llama):
    return load(llama, device="numpy")

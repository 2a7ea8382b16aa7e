import json
import shutil

import pytest
import transformers

from headwise_models import load
from models.report.browser import Browser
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


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A bias-free Llama with one token for each byte. Leave it unchanged."""
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny("Llama", folder)
    return folder


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    if (program := shutil.which("chromium")) is None:
        pytest.skip("chromium is not on PATH, so the page is NOT tested in a browser")
    browser = Browser(program, tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a result's page, or any HTML. After the test, it must have raised no error and fetched nothing."""
    path = tmp_path / "page.html"

    def open_page(content, **options):
        if isinstance(content, str):
            path.write_text(f"<meta charset='utf-8'>{content}", encoding="utf-8")
        else:
            content.save_html(path, **options)
        browser.open(path)
        return browser

    yield open_page
    browser.resize(1100, 900)
    browser.theme("light")
    browser.value("new Promise(requestAnimationFrame)")
    assert browser.reported("Runtime.exceptionThrown") == browser.reported("Log.entryAdded") == []
    fetched = {sent["request"]["url"] for sent in browser.reported("Network.requestWillBeSent")}
    assert {url for url in fetched if not url.startswith("data:")} <= {path.as_uri()}

"""Loading through a local mock of the hub, with the cache in every state."""

import hashlib
import json
import random
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import numpy as np
import peft
import pytest
import torch
import transformers
from huggingface_hub import constants, hf_hub_download, snapshot_download
from huggingface_hub.utils import _http

import headwise as hw
from headwise_models import CheckpointError, ModelNotFoundError, PromptError, UnsupportedModelError, load
from support import run_command
from tiny_models import edit_json, save_tiny

pytestmark = pytest.mark.filterwarnings("error::UserWarning:headwise_models")
NAME, IDS = "owner/tiny", [[5, 9, 7, 11]]


class Hub(BaseHTTPRequestHandler):
    """Serves `server.commits`, of which the last is main. `server.fault` is a status for every request, or "drop"."""

    def do_HEAD(self):
        server, path = self.server, unquote(self.path.partition("?")[0])
        if server.fault == "drop":
            return b""
        if server.fault or NAME not in path:
            return self.answer(server.fault or 401, error="GatedRepo" if "gated" in path else "RepoNotFound")
        action, revision, name = re.match(rf".*{NAME}/?(\w*)/?([^/]*)/?(.*)", path).groups()
        commit = list(server.commits)[-1] if revision in ("", "main") else revision
        if (files := server.commits.get(commit)) is None:
            return self.answer(404, error="RevisionNotFound")
        if action == "tree":
            listing = [{"type": "file", "path": n, "size": len(c), "oid": sha(c)} for n, c in files.items()]
            return self.answer(200, json.dumps(listing).encode())
        if action != "resolve":
            siblings = [{"rfilename": name} for name in files]
            return self.answer(200, json.dumps({"id": NAME, "sha": commit, "siblings": siblings}).encode())
        server.asked.append(name)
        if name not in files:
            return self.answer(404, commit=commit, error="EntryNotFound")
        return self.answer(200, files[name], commit)

    def answer(self, status, body=b"", commit=None, error=None):
        self.send_response(status)
        headers = {"X-Repo-Commit": commit, "ETag": sha(body), "Content-Length": len(body)}
        for name, value in (headers | {"X-Error-Code": error if status < 405 else None}).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def push(self, folder):
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        self.commits[commit := sha(str(len(self.commits)).encode())] = files
        return commit


def sha(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Server(("127.0.0.1", 0), Hub) as server:
        server.commits, server.fault, server.asked, server.cache = {}, None, [], tmp_path / "cache"
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        settings = {"HUGGINGFACE_CO_URL_TEMPLATE": template, "ENDPOINT": endpoint, "HF_HUB_CACHE": str(server.cache)}
        for name, value in (settings | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)  # the client's pauses between tries
        _http.close_session()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
    _http.close_session()


def behaviour(model):
    """All that the files decide."""
    try:
        chat = model.explain("Hi", chat=True).token_ids if hasattr(model, "generate") else None
    except PromptError:
        chat = None
    text = model.generate("Hi", 3).token_ids if hasattr(model, "generate") else None
    return type(model), hw.to_numpy(model.run(IDS[0]).logits).tolist(), chat, text


@pytest.fixture(scope="module")
def repositories(tmp_path_factory):
    """A folder of each kind, and what it gives when it is loaded as a folder."""
    root = tmp_path_factory.mktemp("repositories")
    peer = save_tiny("Llama", root / "plain")
    for kind in ("chat", "shards", "adapter beside its base", "embedder"):
        shutil.copytree(root / "plain", root / kind)
    (root / "chat/chat_template.jinja").write_text("<{{ messages[0].content }}>")
    edit_json(root / "chat/generation_config.json", repetition_penalty=9.0)
    (root / "shards/model.safetensors").unlink()
    save_tiny("Llama", root / "other", intermediate_size=8).save_pretrained(root / "shards", max_shard_size="30KB")
    shutil.copytree(root / "shards", root / "stale shards")
    for name in ("config.json", "model.safetensors"):
        shutil.copy(root / "plain" / name, root / "stale shards")
    parts = {"Transformer": "", "Pooling": "1_Pooling"}
    modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in parts.items()]
    (root / "embedder/modules.json").write_text(json.dumps(modules))
    (root / "embedder/1_Pooling").mkdir()
    edit_json(root / "embedder/1_Pooling/config.json", pooling_mode="max")
    tuned = peft.get_peft_model(peer, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    tuned.save_pretrained(adapter := root / "adapter beside its base")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=NAME)
    given = {folder: load(folder, base=folder if folder == adapter else None) for folder in sorted(root.iterdir())}
    return {folder: behaviour(model) for folder, model in given.items()}


@pytest.mark.parametrize("seed", range(4))
def test_the_model_is_the_same_whatever_is_cached(hub, repositories, seed, monkeypatch):
    """A random history of pushes, of downloads by other programs, and of files that leave the cache."""
    rng = random.Random(seed)
    for folder in rng.sample(list(repositories), len(repositories)):
        files = hub.commits[hub.push(folder)]
        for name in rng.sample(list(files), rng.randrange(3)):
            hf_hub_download(NAME, name)
        if rng.random() < 0.3:
            snapshot_download(NAME, allow_patterns=rng.choice(["*", "model-*", "*.json"]))
        assert behaviour(load(NAME, revision=rng.choice([None, "main"]))) == repositories[folder], folder.name
        with monkeypatch.context() as patch:
            if fault := rng.choice([None, 503, "drop"]):
                patch.setattr(hub, "fault", fault)
            else:
                patch.setattr(constants, "HF_HUB_OFFLINE", True)
            assert behaviour(load(NAME)) == repositories[folder], folder.name
            lost = rng.choice([p for p in sorted(hub.cache.glob(f"*/snapshots/{[*hub.commits][-1]}/*")) if p.is_file()])
            lost.unlink()
            try:
                assert behaviour(load(NAME)) == repositories[folder], (folder.name, lost.name)
            except ModelNotFoundError as error:
                assert "the cache lacks files" in str(error)  # noqa: PT017


def test_a_revision_keeps_its_weights_after_a_push(hub, repositories):
    first, second = list(repositories)[1:3]
    commit = hub.push(first)
    hub.push(second)
    assert behaviour(load(NAME, revision=commit)) == repositories[first]
    with pytest.raises(ModelNotFoundError, match="no revision 'v9'"):
        load(NAME, revision="v9")


def test_a_cached_model_downloads_nothing_and_prints_nothing(hub, repositories, capfd):
    for folder in repositories:
        hub.push(folder)
        load(NAME)
        hub.asked.clear(), capfd.readouterr()
        load(NAME)
        assert (hub.asked, *capfd.readouterr()) == ([], "", "")


def test_a_cache_that_transformers_filled_serves_offline(hub, folder, monkeypatch):
    hub.push(folder)
    peer = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    transformers.PreTrainedTokenizerFast.from_pretrained(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert behaviour(load(NAME)) == behaviour(load(folder))
    assert np.argmax(load(NAME).logits(IDS)[0, -1]) == peer(torch.tensor(IDS)).logits[0, -1].argmax()


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "mamba"},
        {"hidden_act": "mish"},
        {"quantization_config": {"quant_method": "fp8"}},
        {"auto_map": {"AutoModel": "mine.Model"}},
    ],
    ids=str,
)
def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub, folder, change):
    edit_json(folder / "config.json", **change)
    hub.push(folder)
    with pytest.raises(UnsupportedModelError):
        load(NAME)
    assert "model.safetensors" not in hub.asked


def test_a_pickle_is_never_downloaded(hub, folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    hub.push(folder)
    with pytest.raises(CheckpointError, match="only in a pickle") as raised:
        load(NAME)
    assert not isinstance(raised.value, UnsupportedModelError)
    assert "pytorch_model.bin" not in hub.asked


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        ("owner/gated", None, "is gated.*HF_TOKEN"),
        ("owner/absent", None, "nor a model on the hub"),
        (NAME, 503, "could not be fetched.*503"),
        (NAME, "drop", "could not be fetched"),
    ],
)
def test_a_model_that_cannot_be_had(hub, name, fault, message):
    hub.fault = fault
    result = run_command("explain", name, "hi")
    assert result.exit_code == 2
    assert re.fullmatch(f"Error: .*{message}.*\n", result.stderr), result.stderr

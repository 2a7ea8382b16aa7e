"""Loading through a local mock of the hub, which can be busy, drop a connection or go away."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from headwise_models import ModelNotFoundError, PromptError, load

NAME, DROP = "owner/tiny", 0


class Hub(BaseHTTPRequestHandler):
    """Serves `server.folder`. The first requests get the statuses in `server.faults`."""

    def do_HEAD(self):
        path = self.server.folder / self.path.split("/", 5)[-1]
        self.server.asked.append(path.name)
        status = self.server.faults.pop(0) if self.server.faults else 200 if path.is_file() else 404
        if status == DROP:
            return b""
        body = path.read_bytes() if status == 200 else b""
        self.send_response(status)
        headers = {"X-Repo-Commit": "12345" * 8, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
        for name, value in (headers | ({"X-Error-Code": "EntryNotFound"} if status == 404 else {})).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.faults, server.asked, server.cache = folder, [], [], tmp_path / "cache"
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        for name, value in (
            ("HUGGINGFACE_CO_URL_TEMPLATE", template),
            ("ENDPOINT", endpoint),
            ("HF_HUB_CACHE", str(server.cache)),
        ):
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)  # the client's pauses between tries
        _http.close_session()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
    _http.close_session()


def forget(hub, name):
    (path,) = hub.cache.glob(f"*/snapshots/*/{name}")
    path.unlink()


@pytest.mark.filterwarnings("error::UserWarning:headwise_models")
@pytest.mark.parametrize("faults", [[503], [429], [502, 503, 504], [DROP]], ids=str)
def test_a_hiccup_is_retried(hub, folder, faults):
    expected, hub.faults = load(folder).generate("hi", 3), list(faults)
    assert load(NAME).generate("hi", 3) == expected
    forget(hub, "tokenizer.json")
    hub.faults = list(faults)
    assert load(NAME).generate("hi", 3) == expected
    assert not hub.faults


def test_a_hub_that_stays_busy(hub):
    hub.faults = [503] * 99
    with pytest.raises(ModelNotFoundError, match="503"):
        load(NAME)
    hub.faults = []
    load(NAME)
    forget(hub, "generation_config.json")
    hub.faults = [503] * 99
    with pytest.warns(UserWarning, match="only the files in the cache.*503"):
        load(NAME)


def test_a_template_file_works_offline_or_is_said_to_be_missing(hub, folder, monkeypatch):
    (folder / "chat_template.jinja").write_text("<{{ messages[0].content }}>")
    load(NAME)
    hub.asked.clear()
    load(NAME)
    assert hub.asked == []
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "".join(load(NAME).explain("Hi", chat=True).tokens) == "<Hi>"
    forget(hub, "chat_template.jinja")
    with pytest.raises(PromptError, match="has no chat template"):
        load(NAME).explain("Hi", chat=True)


def test_a_template_that_is_known_not_to_exist(hub, monkeypatch):
    load(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(PromptError, match="has no chat template"):
        load(NAME).explain("Hi", chat=True)

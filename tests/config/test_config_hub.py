"""Hub ids, through the real client and a server on this machine."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from torch_rope import from_config

hub = pytest.importorskip("huggingface_hub")

FILES = {
    "a/converted/config.json": {"model_type": "mistral", "rope_theta": 500.0},
    "a/original/params.json": {"dim": 64, "n_heads": 4, "multiple_of": 8, "norm_eps": 1e-5},
    "a/adapter/adapter_config.json": {"peft_type": "LORA", "base_model_name_or_path": "a/converted"},
}
FAILURES = {
    "a/gated": (401, {"X-Error-Code": "GatedRepo"}),
    "a/absent": (401, {}),  # what a visitor without a token gets
    "a/deleted": (404, {"X-Error-Code": "RepoNotFound"}),
    "a/expired": (401, {"X-Error-Message": "Invalid credentials in Authorization header"}),
    "a/forbidden": (403, {}),
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        repository, _, name = self.path[1:].partition("/resolve/main/")
        config = FILES.get(f"{repository}/{name}")
        lacking = (404, {"X-Error-Code": "EntryNotFound"})
        status, headers = (200, {"ETag": '"1"'}) if config else FAILURES.get(repository, lacking)
        content = json.dumps(config).encode()
        self.send_response(status)
        for header, value in {**headers, "X-Repo-Commit": "0" * 40, "Content-Length": len(content)}.items():
            self.send_header(header, str(value))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    download, endpoint = hub.hf_hub_download, f"http://127.0.0.1:{server.server_port}"
    options = {"endpoint": endpoint, "cache_dir": tmp_path, "token": False}
    monkeypatch.setattr(hub, "hf_hub_download", lambda *arguments: download(*arguments, **options))
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.shutdown()
    server.server_close()


def test_a_repository_gives_its_config_or_else_its_params(server):
    converted, original = from_config("a/converted"), from_config("a/original")
    assert (converted.theta, converted.interleaved) == (500.0, False)
    assert (original.head_dim, original.interleaved) == (16, True)
    with pytest.raises(ValueError, match="PEFT adapter"):
        from_config("a/adapter")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("a/gated", "is gated"),
        ("a/absent", "does not exist"),
        ("a/deleted", "does not exist"),
        ("a/expired", "refused your token"),
        ("a/forbidden", "refused your token"),
        ("a/empty", "repository with no config.json"),
        ("a/b--c", "not a valid Hub id"),
    ],
)
def test_a_failure_says_which_it_is(server, name, cause):
    with pytest.raises(FileNotFoundError, match=cause):
        from_config(name)


def test_an_unreachable_hub_says_so_and_the_cache_still_serves(server):
    from_config("a/converted")
    server.shutdown()
    server.server_close()
    assert from_config("a/converted").theta == 500.0
    with pytest.raises(FileNotFoundError, match="could not be reached"):
        from_config("a/gated")

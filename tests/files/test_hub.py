"""The real huggingface_hub, against a hub on loopback."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download, hf_api

from tritonkern.files import hub as locating
from tritonkern.files.hub import locate
from tritonkern.files.model_file import open_model
from tritonkern.runtime.errors import ModelFileError

PARTS = ["Q8_0/M-Q8_0-00001-of-00002.gguf", "Q8_0/M-Q8_0-00002-of-00002.gguf"]
FILES = [
    "README.md",
    "M-Q4_K_M.gguf",
    "M-UD-Q4_K_XL.gguf",
    "M-F16.gguf",
    "M-BF16.gguf",
    "mmproj-F16.gguf",
    "M-Q6_K.gguf",
    "M-UD-Q6_K.gguf",
    "M-Q5_0.gguf",
    "N\x1b[2J-Q5_0.gguf",
    "UD-Q8_0/M-UD-Q8_0.gguf",
    *PARTS,
]


class Handler(BaseHTTPRequestHandler):
    """A file holds its name and its commit."""

    def do_GET(self):
        state = self.server.state
        if self.path.startswith("/api/models/owner/repo"):
            siblings = [{"rfilename": file} for file in FILES]
            body = json.dumps({"id": "owner/repo", "sha": state.commit * 40, "siblings": siblings}).encode()
        elif (file := self.path.removeprefix("/owner/repo/resolve/main/")) in FILES:
            body = f"{file} at {state.commit}".encode()
            state.downloads += [file] * (self.command == "GET")
        else:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Repo-Commit", state.commit * 40)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """huggingface_hub reads its variables at import, so what it made of them is replaced."""

    def use(port):
        endpoint = f"http://127.0.0.1:{port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        for module in constants, file_download:
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    for name, value in {"OFFLINE": False, "DISABLE_IMPLICIT_TOKEN": True, "DISABLE_TELEMETRY": True}.items():
        monkeypatch.setattr(constants, f"HF_HUB_{name}", value)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.state = SimpleNamespace(commit="a", downloads=[], use=use)
        use(server.server_port)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server.state
        server.shutdown()


@pytest.fixture(params=["refusing", "silent"])
def lose_hub(request, hub, monkeypatch):
    """A port that refuses connections, or one that accepts them and never answers."""

    def lose():
        hub.use(port.getsockname()[1])
        monkeypatch.setattr(locating, "CACHED_TIMEOUT_SECONDS", 0.05)
        monkeypatch.setattr(locating, "TIMEOUT_SECONDS", 0.05)

    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if request.param == "silent":
            port.listen()
        yield lose


@pytest.mark.parametrize(
    ("wanted", "files"),
    [
        ("q4_k_m", ["M-Q4_K_M.gguf"]),
        ("F16", ["M-F16.gguf"]),
        ("Q6_K", ["M-Q6_K.gguf"]),
        ("UD-Q6_K", ["M-UD-Q6_K.gguf"]),
        ("Q4_K_XL", ["M-UD-Q4_K_XL.gguf"]),
        ("M-Q5_0.gguf", ["M-Q5_0.gguf"]),
        ("Q8_0", PARTS),
        (PARTS[1], PARTS),
    ],
)
def test_a_quant_or_a_file_names_all_its_parts(wanted, files, hub):
    for _ in range(2):
        assert locate(f"owner/repo:{wanted}").read_text() == f"{files[0]} at a"
    assert hub.downloads == files


@pytest.mark.parametrize(
    ("wanted", "message"), [("Q5_0", r"2 models .* M-Q5_0.gguf, N\\x1b"), ("Q2_K", "0 models .*BF16")]
)
def test_no_or_several_matches_list_the_choices(wanted, message, hub):
    with pytest.raises(ModelFileError, match=message):
        open_model(f"owner/repo:{wanted}")
    assert not hub.downloads


def test_local_paths_are_never_looked_up(tmp_path, monkeypatch, hub):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "owner").mkdir()
    (tmp_path / "owner/repo:F16").touch()
    for name in "owner/repo:F16", "owner/absent.gguf":
        assert str(locate(name)) == name
    assert not hub.downloads


def test_the_newest_whole_copy_opens_with_no_hub(hub, lose_hub):
    for hub.commit, wanted in ("c", "Q4_K_M"), ("c", "Q8_0"), ("c", "F16"), ("b", "F16"), ("b", "UD-Q8_0"):
        locate(f"owner/repo:{wanted}")
    file_download.hf_hub_download("owner/repo", PARTS[0])
    lose_hub()
    found = [locate(f"owner/repo:{wanted}").read_text() for wanted in ("Q4_K_M", "Q8_0", "F16")]
    assert found == ["M-Q4_K_M.gguf at c", f"{PARTS[0]} at c", "M-F16.gguf at b"]


def test_what_is_not_cached_whole_fails_in_one_line(hub, lose_hub):
    file_download.hf_hub_download("owner/repo", PARTS[0])
    lose_hub()
    for name in "owner/repo:Q8_0", "owner/other:F16":
        with pytest.raises(ModelFileError, match=rf"\A{name} is not cached, and fetching it .* failed: .+\Z"):
            locate(name)

"""What the recipe tests share: a private module cache, copies of the test-bed models, and a stand-in for the Hub."""

import base64
import hashlib
import json
import shutil
import sys
import threading
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import transformers
from huggingface_hub import constants
from testbed import MIXED, MODELS, run

TOKEN = "hf_test"
# Every test-bed model accepts some of these drafts and rejects others.
QUESTIONS = tuple(MIXED[:3])
STORED, BUDGET = {"tau_a": 0.01, "tau_r": 0.003, "max_thinking_tokens": 16}, {"max_new_tokens": 160}


@cache
def direct_call(name, questions=QUESTIONS):
    """What every recipe must equal."""
    return run(name, questions, **STORED, **BUDGET)


def copy_model(name, tmp_path):
    return shutil.copytree(MODELS / name, tmp_path / name)


def snapshot(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module", autouse=True)
def module_cache(tmp_path_factory):
    """transformers copies a recipe into a cache and imports it from there. Keep that out of the user's own."""

    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] == "transformers_modules"]:
            del sys.modules[name]

    folder = str(tmp_path_factory.mktemp("modules"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", folder)
        patch.syspath_prepend(folder)
        forget()
        yield
        forget()


class MockHub(ThreadingHTTPServer):
    """The Hub's calls to create, list, download from and commit to one repository, on loopback."""

    repo = "owner/copt"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.private, self.commits = None, False, 0

    @property
    def sha(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        name = path.partition("/resolve/")[2].partition("/")[2]
        if path.startswith(f"/api/models/{hub.repo}"):
            siblings = [{"rfilename": name} for name in hub.files]
            self.reply({"id": hub.repo, "sha": hub.sha, "private": hub.private, "siblings": siblings})
        elif name in (hub.files or ()):
            self.reply(hub.files[name], X_Repo_Commit=hub.sha, ETag=hashlib.sha1(hub.files[name]).hexdigest())
        else:
            self.reply({}, 404, X_Error_Code="EntryNotFound")

    do_HEAD = do_GET

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.reply({"error": "Invalid token"}, 401)
        elif self.path == "/api/repos/create":
            exists, request = hub.files is not None, json.loads(body)
            if not exists:
                hub.files = {".gitattributes": b""}
                hub.private = bool(request.get("private")) or request.get("visibility") == "private"
            self.reply({"url": f"{hub.url}/{hub.repo}"}, 409 if exists else 200)
        elif "/preupload/" in self.path:
            modes = [file | {"uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
            self.reply({"files": modes})
        elif "/commit/" in self.path:
            self.commit(*map(json.loads, body.splitlines()))
        else:
            self.reply({})

    def commit(self, header, *operations):
        hub = self.server
        if header["value"]["parentCommit"] != hub.sha:
            return self.reply({"error": "A commit has happened since"}, 412)
        for operation in operations:
            if operation["key"] == "deletedFile":
                del hub.files[operation["value"]["path"]]
            else:
                hub.files[operation["value"]["path"]] = base64.b64decode(operation["value"]["content"])
        hub.commits += 1
        return self.reply({"commitUrl": f"{hub.url}/{hub.repo}/commit/{hub.sha}", "commitOid": hub.sha})


@pytest.fixture
def hub(monkeypatch):
    """A running MockHub, to which huggingface-hub is pointed with a token that it accepts."""
    with MockHub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        downloads = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", downloads)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server
        server.shutdown()

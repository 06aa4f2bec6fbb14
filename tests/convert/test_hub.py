"""The command line and the real Hub client, against a stand-in for the Hub on loopback."""

import hashlib
import json
import os
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from typer.testing import CliRunner

import kev_convert
from kev_convert import RELEASES
from kev_convert.store.cache import cached_entries
from kev_mlx.cli import app
from tests.convert.support import edit_json, run, same_tensors
from tests.support.golden import MANIFEST

BASE, BASE_COMMIT = MANIFEST["qwen35-lora"]["base"], MANIFEST["qwen35-lora"]["base_revision"]
TRY_EACH = """
import sys, kev_convert
for model in {}:
    try:
        kev_convert.resolve(model)
    except kev_convert.CheckpointError as error:
        print(error, file=sys.stderr)
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(f"{self.command} {path}")
        if hub.hanging:
            hub.closing.wait()
            return None
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?", path)
        match = listing or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        if not match or match[1] not in hub.repos:
            return self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        folder, commit = hub.repos[match[1]]
        if match[2] not in (None, "main", commit):
            return self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        if listing:
            files = [{"rfilename": file.name, "size": file.stat().st_size} for file in folder.iterdir()]
            info = {"id": match[1], "sha": commit, "lastModified": "2026-03-04T05:06:07.000Z", "siblings": files}
            return self.answer(200, json.dumps(info).encode(), {})
        if match[3] in hub.forbidden:
            return self.answer(403, b"{}", {})
        data = (folder / match[3]).read_bytes()
        return self.answer(200, data, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, downloads):
        super().__init__(("127.0.0.1", 0), Handler)
        self.downloads, self.repos, self.requests, self.forbidden = downloads, {}, [], set()
        self.hanging, self.closing = False, threading.Event()

    def run(self, *arguments, setup="", **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": str(self.downloads)}
        environment |= {"no_proxy": "*", "NO_PROXY": "*", "HF_HUB_DISABLE_TELEMETRY": "1"}
        return run(*arguments, setup=setup, env=environment | variables)

    def fetched(self):
        return {line.rpartition("/")[2] for line in self.requests if line.startswith("GET") and "/resolve/" in line}


@pytest.fixture
def hub(lora, tmp_path):
    with Hub(tmp_path / "downloads") as hub:
        hub.repos = {"someone/kev": (lora.folder, "a" * 40), BASE: (lora.base, BASE_COMMIT)}
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.closing.set()
        hub.shutdown()


def test_a_release_is_fetched_sparingly_and_then_needs_neither_hub_nor_download(hub, lora):
    release = RELEASES["0.8b"]
    hub.repos[release.repo] = lora.folder, release.revision
    index = lora.base / "model.safetensors.index.json"
    weight_map = json.loads(index.read_text())["weight_map"]
    edit_json(index, weight_map=weight_map | {"lm_head.weight": "model-head.safetensors"})
    (lora.base / "model-head.safetensors").write_bytes(b"not needed")

    assert hub.run("convert", "0.8b").returncode == 0
    own = {"head.pt", "adapter_config.json", "adapter_model.safetensors", "tokenizer.json"}
    assert hub.fetched() == own | {"config.json", index.name, *weight_map.values()}
    assert f"GET /api/models/{release.repo}/revision/{release.revision}" in hub.requests
    assert f"GET /api/models/{BASE}/revision/{BASE_COMMIT}" in hub.requests
    converted = kev_convert.resolve("kev-0.8b")
    manifest = converted.manifest
    assert (manifest.source, manifest.release_date) == ("kev-0.8b", "2026-03-04")
    assert (manifest.provenance.commit, manifest.provenance.base_commit) == (release.revision, BASE_COMMIT)
    assert same_tensors(converted, lora.resolve(dtype=None))

    shutil.rmtree(hub.downloads)
    hub.hanging, hub.requests = True, []
    assert "noul" in hub.run("ask", "--model", "0.8b", "--state", "Hello", "--noul", "Polite?").stdout
    assert re.search(r"^0\.8b .* ready$", CliRunner().invoke(app, ["models"]).stdout, re.MULTILINE)
    assert hub.requests == []


def test_a_converted_folder_is_loaded_by_its_hub_id(hub, lora, tmp_path):
    published = lora.convert(tmp_path / "published", dtype="bfloat16", bits=8)
    hub.repos["someone/kev-mlx"] = published.folder, "b" * 40
    assert hub.run("convert", "someone/kev-mlx").returncode == 0
    shutil.rmtree(hub.downloads)
    converted = kev_convert.resolve("someone/kev-mlx")
    assert converted.manifest.precision == published.manifest.precision
    assert same_tensors(converted, published)
    assert kev_convert.resolve("someone/kev-mlx", dtype="float32").manifest.provenance.rounded_to == "bfloat16"


def test_a_branch_that_has_moved_is_followed_only_on_refresh(hub, lora):
    hub.run("convert", "someone/kev")
    lora.edit_head(temperature=3.0)
    hub.repos["someone/kev"] = lora.folder, "c" * 40
    assert kev_convert.resolve("someone/kev").manifest.temperature != 3
    assert hub.run("models", "--refresh", "someone/kev").returncode == 0
    assert kev_convert.resolve("someone/kev").manifest.temperature == 3


def test_a_failed_download_keeps_finished_files_which_then_serve_offline(hub):
    shard = "model.safetensors-00002-of-00002.safetensors"
    hub.forbidden = {shard}
    assert f"Could not download {shard}" in hub.run("convert", "someone/kev").stderr
    assert cached_entries() == []
    hub.forbidden, hub.requests = set(), []
    assert hub.run("convert", "someone/kev").returncode == 0
    assert hub.fetched() == {shard}
    assert hub.run("convert", "someone/kev", "--dtype", "bfloat16", HF_HUB_OFFLINE="1").returncode == 0


@pytest.mark.parametrize("converted", [False, True])
def test_a_model_that_would_not_fit_is_refused_before_its_weights_are_fetched(converted, hub, lora, tmp_path):
    if converted:
        hub.repos["someone/kev"] = lora.convert(tmp_path / "published").folder, "b" * 40
    small = "from kev_convert.store import budget; budget.usable_memory = lambda: 1"
    result = hub.run("convert", "someone/kev", "--out", tmp_path / "out", setup=small)
    assert "of memory" in result.stderr
    assert not any(name.endswith(".safetensors") for name in hub.fetched())


def test_what_the_hub_does_not_know_gets_one_line_each(hub):
    hub.repos["someone/plain"] = hub.repos.pop(BASE)
    faults = {
        "someone/kevv": "Check the spelling",
        "someone/kev@v9": "no revision 'v9'",
        "someone/plain": "not a whole Kev model",
        "someone/kev": "--base DIR",
    }
    *others, last = faults
    result = hub.run("convert", last, setup=TRY_EACH.format(others))
    assert result.returncode == 1
    for words, line in zip(faults.values(), result.stderr.splitlines(), strict=True):
        assert words in line


def test_a_hanging_hub_ends_with_a_message_that_names_the_demo(hub):
    hub.hanging = True
    impatient = "import kev_convert.store.hub; kev_convert.store.hub.TIMEOUT_SECONDS = 0.3"
    result = hub.run("convert", "0.8b", setup=impatient, HF_HUB_ETAG_TIMEOUT="1500000000")
    assert result.returncode == 1
    assert re.search("cannot be reached .* `--model demo` .* not Kev", result.stderr)

"""The command line and the real Hub client, against a Hub on loopback."""

import json
import re
import shutil
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from filelock import FileLock
from typer.testing import CliRunner

import kev_convert
from kev_convert import RELEASES, CheckpointError, Precision
from kev_convert.store import budget
from kev_convert.store.cache import cached_entries
from kev_mlx.cli import app
from tests.convert.loopback import BASE, BASE_COMMIT
from tests.convert.support import edit_json, same_tensors, zero_some

SHARD = "model.safetensors-00002-of-00002.safetensors"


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
    assert re.search(r"^ 0\.8b .* ready$", CliRunner().invoke(app, ["models"]).stdout, re.MULTILINE)
    assert hub.requests == []


def test_a_converted_folder_is_loaded_by_its_hub_id(hub, lora, tmp_path):
    published = lora.convert(tmp_path / "published", dtype="bfloat16", bits=8)
    hub.repos["someone/kev-mlx"] = published.folder, "b" * 40
    kev_convert.resolve("someone/kev-mlx")
    shutil.rmtree(hub.downloads)
    hub.repos.clear()
    converted = kev_convert.resolve("someone/kev-mlx")
    assert converted.manifest.precision == published.manifest.precision
    assert same_tensors(converted, published)
    assert converted.fingerprint == published.fingerprint
    assert kev_convert.resolve("someone/kev-mlx", dtype="float32").manifest.provenance.rounded_to == "bfloat16"


def test_a_branch_that_has_moved_is_followed_only_on_refresh(hub, lora):
    kev_convert.resolve("someone/kev")
    lora.edit_head(temperature=3.0)
    hub.repos["someone/kev"] = lora.folder, "c" * 40
    assert kev_convert.resolve("someone/kev").manifest.temperature != 3
    assert CliRunner().invoke(app, ["models", "--refresh", "someone/kev"]).exit_code == 0
    assert kev_convert.resolve("someone/kev").manifest.temperature == 3


def test_a_failed_download_keeps_finished_files_which_then_serve_offline(hub):
    hub.refuse(SHARD, 403)
    with pytest.raises(CheckpointError, match=f"Could not download {SHARD}.*403: access is forbidden"):
        kev_convert.resolve("someone/kev")
    assert cached_entries() == []
    hub.faults, hub.requests = [], []
    kev_convert.resolve("someone/kev")
    assert hub.fetched() == {SHARD}
    assert hub.run("convert", "someone/kev", "--dtype", "bfloat16", HF_HUB_OFFLINE="1").returncode == 0


@pytest.mark.parametrize(
    "name", ["head.pt", "adapter_config.json", "adapter_model.safetensors", "tokenizer.json", "config.json", SHARD]
)
def test_a_half_filled_cache_is_not_taken_for_the_repository(name, hub, lora):
    hub.refuse(f"/{name}", 403)
    with pytest.raises(CheckpointError):
        kev_convert.resolve("someone/kev")
    hub.faults = []
    hub.refuse("/api/models/", 429)
    with pytest.raises(CheckpointError, match="answered 429: too many requests"):
        kev_convert.resolve("someone/kev")
    hub.faults = []
    assert kev_convert.resolve("someone/kev").fingerprint == lora.resolve(dtype=None).fingerprint


@pytest.mark.parametrize("where", ["GET /api/models/", f"HEAD .*{SHARD}", f"GET .*{SHARD}"])
@pytest.mark.parametrize("status", [429, 503])
def test_a_passing_refusal_is_waited_out(where, status, hub, waits):
    hub.refuse(where, status, times=2, headers={"Retry-After": "7"})
    kev_convert.resolve("someone/kev")
    assert hub.faults[0].times == 0
    assert max(waits) in (7, 8)  # the client adds a second to its own waits


@pytest.mark.parametrize(("seconds", "expected"), [(200, [201]), (3000, [])])
def test_a_rate_limit_is_waited_out_unless_that_would_take_too_long(seconds, expected, hub, waits):
    hub.refuse("/api/models/", 429, times=1, headers={"RateLimit": f'"api";r=0;t={seconds}'})
    with nullcontext() if expected else pytest.raises(CheckpointError, match="too many requests"):
        kev_convert.resolve("someone/kev")
    assert waits == expected


@pytest.mark.parametrize("where", ["/api/models/", SHARD])
@pytest.mark.parametrize(
    ("status", "headers", "words"),
    [
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "401: it rejects your token"),
        (401, {"X-Error-Code": "RepoNotFound"}, "set HF_TOKEN if it is private"),
        (403, {"X-Error-Code": "GatedRepo"}, "is gated"),
        (403, {}, "403: access is forbidden"),
        (404, {}, "404: it does not have this"),
        (429, {}, "429: too many requests"),
        (503, {}, "503: it is failing"),
    ],
)
def test_each_refusal_names_its_cause(where, status, headers, words, hub):
    hub.refuse(where, status, headers=headers)
    with pytest.raises(CheckpointError, match=words) as refusal:
        kev_convert.resolve("someone/kev")
    assert "cannot be reached" not in str(refusal.value)


def test_a_dropped_connection_resumes_where_it_was(hub, lora, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE", 4096)
    hub.cut_off(SHARD, hold=False)
    assert same_tensors(kev_convert.resolve("someone/kev"), lora.resolve(dtype=None))
    assert hub.resumed == [SHARD]


@pytest.mark.parametrize("listed", [True, False])
def test_downloads_count_against_the_disk_even_if_the_listing_has_no_sizes(listed, hub, lora, monkeypatch):
    hub.lists_sizes = listed
    result = budget.disk_needed(lora.open().geometry, Precision("float32"))
    files = [
        *lora.base.glob("*.safetensors"),
        lora.folder / "adapter_model.safetensors",
        lora.folder / "tokenizer.json",
    ]
    disk = SimpleNamespace(free=result + sum(path.stat().st_size for path in files) - 1)
    monkeypatch.setattr("shutil.disk_usage", lambda _: disk)
    with pytest.raises(CheckpointError, match="of disk"):
        kev_convert.resolve("someone/kev", dtype="float32")
    assert not any(name.endswith(".safetensors") for name in hub.fetched())
    disk.free += 1
    kev_convert.resolve("someone/kev", dtype="float32")


def test_a_full_disk_is_not_blamed_on_the_hub(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.file_download.http_get", Mock(side_effect=OSError(28, "No space left")))
    with pytest.raises(CheckpointError, match=r"Cannot write in .*No space left.* HF_HOME"):
        kev_convert.resolve("someone/kev")


def test_only_the_partial_files_of_killed_downloads_are_deleted(hub):
    cache = hub.downloads / "hub" / "models--someone--kev"
    (cache / "blobs").mkdir(parents=True)
    names = "killed.0123abcd.incomplete", "live.0123abcd.incomplete", "resumable-by-an-older-client.incomplete"
    for name in names:
        (cache / "blobs" / name).touch()
    with FileLock(cache.parent / ".locks" / cache.name / "live.lock"):
        kev_convert.resolve("someone/kev")
    assert {path.name for path in cache.rglob("*.incomplete")} == set(names[1:])


def test_a_damaged_download_is_fetched_again(hub, lora):
    kev_convert.resolve("someone/kev", dtype="float16")
    zero_some(next(hub.downloads.rglob(SHARD)))
    hub.requests = []
    assert kev_convert.resolve("someone/kev", dtype="float32").fingerprint == lora.resolve().fingerprint
    assert hub.fetched() == {SHARD}


@pytest.mark.parametrize("converted", [False, True])
def test_a_model_that_would_not_fit_is_refused_before_its_weights_are_fetched(
    converted, hub, lora, tmp_path, monkeypatch
):
    if converted:
        hub.repos["someone/kev"] = lora.convert(tmp_path / "published").folder, "b" * 40
    monkeypatch.setattr(budget, "usable_memory", lambda: 1)
    with pytest.raises(CheckpointError, match="of memory"):
        kev_convert.convert("someone/kev", tmp_path / "out")
    assert not any(name.endswith(".safetensors") for name in hub.fetched())


def test_what_the_hub_does_not_know_gets_one_line_each(hub):
    hub.repos["someone/plain"] = hub.repos.pop(BASE)
    faults = {
        "someone/kevv": "Check the spelling",
        "someone/kev@v9": "no revision 'v9'",
        "someone/plain": "not a whole Kev model",
        "someone/kev": "--base DIR",
    }
    for model, words in faults.items():
        with pytest.raises(CheckpointError, match=rf"\A.*{words}.*\Z"):
            kev_convert.resolve(model)


def test_a_hanging_hub_ends_with_a_message_that_names_the_demo(hub):
    hub.hanging = True
    impatient = "import kev_convert.store.hub; kev_convert.store.hub.TIMEOUT_SECONDS = 0.3"
    result = hub.run("convert", "0.8b", setup=impatient, HF_HUB_ETAG_TIMEOUT="1500000000")
    assert result.returncode == 1
    assert re.search("cannot be reached .* `--model demo` .* not Kev", result.stderr)

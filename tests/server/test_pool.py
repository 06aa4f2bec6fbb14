"""Unloading, taking turns and reloading, through the app and in this process."""

import asyncio
import shutil
import threading
import time
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import count
from unittest.mock import Mock

import httpx2
import mlx.core as mx
import pytest

import kev_convert
import kev_mlx
from kev_convert import Converted
from kev_convert.formats.head import read_head, write_head
from kev_convert.formats.tensors import open_tensors, write_tensors
from kev_convert.store.budget import WORKING_BYTES, weight_bytes
from kev_mlx.engine.thread import EXITING
from kev_mlx.settings import Settings
from kev_server import pool as pool_module
from kev_server import sources
from kev_server.app import build_app
from kev_server.config import Access
from kev_server.health import Health
from tests.fitting.material import QUESTIONS, ROWS
from tests.server.harness import ANSWER, NOUL, refusal, state_of
from tests.support import golden

OLD, NEW = "qwen2-lora", "qwen3-lora"
STATES = [f"Parcel {number} is late." for number in range(8)]


@pytest.fixture(autouse=True)
def quick_maintenance(monkeypatch):
    monkeypatch.setattr(pool_module, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(pool_module, "SETTLE_SECONDS", 0.1)


@pytest.fixture(scope="module")
def truth(converted):
    """Each model's name and its answers to STATES, by fingerprint."""
    found = {}
    for name in (OLD, NEW):
        with kev_mlx.load(converted[name], dtype="float32") as kev:
            found[kev.fingerprint] = name, [kev.decide(state, NOUL).nouls["q"].noul for state in STATES]
    (_, old), (_, new) = found.values()
    assert all(abs(one - other) > 1e-3 for one, other in zip(old, new, strict=True))
    return found


@pytest.fixture
def live(converted, tmp_path):
    return shutil.copytree(converted[OLD], tmp_path / "live")


@pytest.fixture
def room_for_one(converted, monkeypatch):
    sizes = [weight_bytes(m.geometry, m.manifest.precision) for m in (Converted.open(converted[n]) for n in (OLD, NEW))]
    monkeypatch.setattr(kev_convert, "usable_memory", lambda: WORKING_BYTES + max(sizes))


class Caller:
    def __init__(self, pool, client, truth):
        self.pool, self.client, self.truth, self.heard = pool, client, truth, Counter()

    async def ask(self, number=0, **fields):
        """The name of the model that answered, once the answer is found to be wholly that model's."""
        number %= len(STATES)
        response = await self.client.post(ANSWER, json={"state": STATES[number], "questions": NOUL, **fields})
        assert response.status_code == 200, response.text
        name, answers = self.truth[response.headers["x-kev-fingerprint"]]
        assert response.json()["answers"]["q"]["noul"] == pytest.approx(answers[number], abs=1.0001e-4)
        self.heard[name] += 1
        return name

    async def card(self):
        return (await self.client.get("/v1/models")).json()["models"][0]

    async def until_answered_by(self, name):
        async with asyncio.timeout(60):
            while await self.ask() != name:
                await asyncio.sleep(0.02)


@asynccontextmanager
async def serving(truth, *folders, keep_alive=None, base=None):
    pool = pool_module.pool_of(list(map(str, folders)), base, None, Settings(dtype="float32"), keep_alive)
    transport = httpx2.ASGITransport(build_app(Health(pool), Access(), None))
    pool.load_all()
    with pool.maintenance():
        async with httpx2.AsyncClient(transport=transport, base_url="http://localhost") as client:
            yield Caller(pool, client, truth)


async def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.01)


def overwrite(folder, source):
    """As `cp source/* folder/` does it."""
    for file in source.iterdir():
        shutil.copyfile(file, folder / file.name)


def swap(folder, source):
    shutil.rmtree(folder)
    shutil.copytree(source, folder.with_name("next")).rename(folder)


@pytest.fixture
def anyio_backend():
    return "asyncio"


pytestmark = pytest.mark.anyio


async def test_idle_model_is_unloaded_and_the_next_request_loads_it(truth, live):
    async with serving(truth, live, keep_alive=0.2) as caller:
        [model] = caller.pool.models
        await caller.ask()
        card, loaded_bytes = await caller.card(), mx.get_active_memory()
        weights = sum(model.copies[0].weights.values())
        await until(lambda: mx.get_active_memory() <= loaded_bytes - weights and not mx.get_cache_memory())
        unloaded = await caller.card()
        assert (unloaded["loaded"], unloaded["fingerprint"]) == (False, card["fingerprint"])
        assert unloaded["batches"]["requests"] == 1
        assert (await caller.client.get("/healthz")).json() == {"status": "ok"}
        assert 'kev_model_loaded{model="live"} 0' in (await caller.client.get("/metrics")).text
        loads = model.loads
        assert refusal(await caller.client.post(ANSWER, json={"state": ""}), 422)
        assert not model.loading and model.loads == loads  # none of that woke it
        assert await caller.ask() == OLD and model.loads == loads + 1
        assert (await caller.card())["batches"]["requests"] == 2


async def test_model_stays_loaded_by_default_and_gives_back_its_buffers(truth, live, monkeypatch):
    monkeypatch.setattr(pool_module, "RELEASE_SECONDS", 0.3)
    async with serving(truth, live) as caller:
        await caller.ask()
        mx.eval(mx.ones(2**20))  # a freed buffer, on any route
        await until(lambda: not mx.get_cache_memory())
        assert (await caller.card())["loaded"]


async def test_models_that_fit_only_apart_take_turns(truth, converted, room_for_one):
    async with serving(truth, converted[OLD], converted[NEW]) as caller:
        models, most = caller.pool.models, []
        assert [bool(model.loaded) for model in models] == [True, False]
        caller.pool.on_load = lambda name, kev: most.append(sum(len(model.copies) for model in models))
        names = [OLD, NEW] * 8
        for _ in range(3):
            assert await asyncio.gather(*(caller.ask(n, model=name) for n, name in enumerate(names))) == names
        assert len(most) >= 3 and not any(most)  # none was in memory when another arrived


@pytest.mark.parametrize("tight", [False, True], ids=["side-by-side", "one-at-a-time"])
async def test_64_callers_through_unloads_and_reloads(truth, converted, live, tight, request):
    if tight:
        request.getfixturevalue("room_for_one")
    async with serving(truth, live, keep_alive=0) as caller:
        [model], running, stop = caller.pool.models, asyncio.Event(), False

        async def call(first):
            for number in count(first):
                await running.wait()
                if stop:
                    return
                await caller.ask(number)
                await asyncio.sleep(0.1)

        async with asyncio.TaskGroup() as callers:
            for number in range(64):
                callers.create_task(call(number))
            for change, name in [(overwrite, NEW), (swap, OLD), (overwrite, NEW)]:
                running.clear()
                await until(lambda: not model.copies)
                running.set()
                await until(lambda: model.loaded)
                await asyncio.to_thread(change, live, converted[name])
                await caller.until_answered_by(name)
                loads = model.loads
                caller.pool.reload()
                await until(lambda loads=loads: model.loads > loads)
            stop = True
        assert min(caller.heard[OLD], caller.heard[NEW]) >= 64


async def test_full_cache_makes_room_before_more_weights_are_loaded(truth, converted, live, monkeypatch):
    async with serving(truth, live) as caller:
        [model] = caller.pool.models
        await caller.client.post(ANSWER, json={"state": state_of(200), "questions": NOUL})
        cache, old_weights, when_loaded = model.loaded.kev.engine.cache, sum(model.loaded.weights.values()), []
        await until(lambda: cache.nbytes)
        full = cache.nbytes
        monkeypatch.setattr(pool_module, "cache_capacity", lambda used: full if used <= old_weights else full // 2)
        caller.pool.on_load = lambda name, kev: when_loaded.append(cache.nbytes)
        swap(live, converted[NEW])
        await until(lambda: when_loaded)
        assert when_loaded == [0]


def test_maintenance_ends_quietly_when_python_exits(monkeypatch):
    pool = pool_module.ModelPool([])
    pool._release_at = 0
    monkeypatch.setattr(pool_module, "on_mlx_thread", too_late := Mock(side_effect=kev_mlx.KevError(EXITING)))
    pool._maintain(threading.Event())
    assert too_late.called


async def test_touching_a_folder_reloads_nothing(truth, live):
    async with serving(truth, live) as caller:
        [model] = caller.pool.models
        stamp = model.stamp
        (live / "model.safetensors").touch()
        await until(lambda: model.stamp != stamp and not model.loading)
        assert await caller.ask() == OLD and model.loads == 1


async def test_moving_a_link_reloads(truth, converted, tmp_path):
    link = tmp_path / "current"
    link.symlink_to(converted[OLD])
    async with serving(truth, link) as caller:
        assert await caller.ask() == OLD
        link.unlink()
        link.symlink_to(converted[NEW])
        await caller.until_answered_by(NEW)
        await until(lambda: len(caller.pool.models[0].copies) == 1)


@pytest.mark.parametrize("damage", ["cut", "mixed", "deleted"])
async def test_bad_replacement_is_logged_and_the_old_model_serves(truth, converted, live, damage, caplog, room_for_one):
    async with serving(truth, live) as caller:
        await until(lambda: not any(thread.name == "model-detacher" for thread in threading.enumerate()))
        if damage == "deleted":
            shutil.rmtree(live)
        else:
            (live / "model.safetensors").write_bytes(
                (converted[NEW] / "model.safetensors").read_bytes()[: 999 if damage == "cut" else None]
            )
        await until(lambda: "Could not load live" in caplog.text)
        assert "goes on serving" in caplog.text and "Traceback" not in caplog.text
        assert [await caller.ask(number) for number in range(3)] == [OLD] * 3
        shutil.copytree(converted[NEW], live, dirs_exist_ok=True)
        await caller.until_answered_by(NEW)


@pytest.mark.parametrize("name", ["runs/mine", "kev-4b"])
async def test_deleted_folder_is_not_replaced_by_its_namesake_on_the_hub(truth, live, name, monkeypatch, caplog):
    monkeypatch.chdir(live.parent)
    monkeypatch.setattr("kev_convert.store.hub.open_repository", open_repository := Mock(side_effect=OSError))
    shutil.copytree(live, name)
    async with serving(truth, name) as caller:
        shutil.rmtree(name)
        await until(lambda: "Could not load" in caplog.text)
        assert await caller.ask() == OLD and not open_repository.called


async def test_overwritten_model_with_no_private_copy_is_replaced_unnoticed(truth, converted, live, monkeypatch):
    monkeypatch.setattr(sources, "_detach", lambda converted: None)  # as on a full disk
    monkeypatch.setattr(pool_module, "TICK_SECONDS", 600)
    async with serving(truth, live) as caller:
        overwrite(live, converted[NEW])
        assert await caller.ask() == NEW


async def test_unloaded_release_comes_back_from_its_conversion_if_its_folder_goes_bad(truth, tmp_path):
    folder = shutil.copytree(golden.checkpoint_folder(OLD), tmp_path / "trained")
    async with serving(truth, folder, keep_alive=0, base=golden.base_folder(OLD)) as caller:
        await until(lambda: not caller.pool.models[0].copies)
        (folder / "head.pt").write_text("not a checkpoint")
        assert await caller.ask() == OLD


def retrain(folder):
    """Change every trained file of a release."""
    head = read_head(folder / "head.pt")
    write_head(folder / "head.pt", replace(head, tensors={name: 2 * x for name, x in head.tensors.items()}))
    for path in folder.glob("*.safetensors"):
        write_tensors(path, {name: tensor.read() / 2 for name, tensor in open_tensors([path]).items()})


@pytest.mark.parametrize(
    ("name", "first"),
    [(OLD, "head.pt"), (OLD, "adapter_model.safetensors"), ("qwen35-full", "model-00001-of-00003.safetensors")],
)
@pytest.mark.parametrize("keep_alive", [None, 0])
async def test_half_copied_release_is_not_served(name, first, keep_alive, tmp_path, caplog):
    folder, new = (shutil.copytree(golden.checkpoint_folder(name), tmp_path / place) for place in ("live", "new"))
    retrain(new)
    base, truth = golden.base_folder(OLD) if name == OLD else None, {}
    for path in (folder, new):
        with kev_mlx.load(path, base=base, dtype="float32") as kev:
            truth[kev.fingerprint] = path.name, [kev.decide(state, NOUL).nouls["q"].noul for state in STATES]
    async with serving(truth, folder, keep_alive=keep_alive, base=base) as caller:
        shutil.copyfile(new / first, folder / first)
        await until(lambda: "half copied" in caplog.text)
        assert await caller.ask() == "live"
        overwrite(folder, new)
        await caller.until_answered_by("new")


async def test_release_with_only_a_new_temperature_is_reloaded(truth, tmp_path):
    folder = shutil.copytree(golden.checkpoint_folder(OLD), tmp_path / "trained")
    async with serving(truth, folder, base=golden.base_folder(OLD)) as caller:
        write_head(folder / "head.pt", replace(read_head(folder / "head.pt"), temperature=3.0))
        await until(lambda: caller.pool.models[0].info.temperature == 3.0)


async def test_request_just_after_a_restored_model_is_unloaded_is_answered(truth, tmp_path, monkeypatch):
    folder, go_on = shutil.copytree(golden.checkpoint_folder(OLD), tmp_path / "trained"), threading.Event()
    monkeypatch.setattr(pool_module.log, "error", lambda *_, **__: go_on.wait(60))  # holds the loader at its end
    async with serving(truth, folder, keep_alive=0, base=golden.base_folder(OLD)) as caller:
        [model] = caller.pool.models
        await until(lambda: not model.copies)
        (folder / "head.pt").write_text("not a checkpoint")
        await until(lambda: model.loads == 2 and not model.copies)
        asking = asyncio.create_task(caller.ask())
        await until(lambda: model.waiting)
        go_on.set()
        assert await asking == OLD


async def test_model_that_cannot_come_back_gets_503_until_it_can(truth, converted, live):
    async with serving(truth, live, keep_alive=0) as caller:
        await until(lambda: not caller.pool.models[0].copies)
        shutil.rmtree(live)
        response = await caller.client.post(ANSWER, json={"state": "", "questions": NOUL})
        assert "could not be loaded" in refusal(response, 503) and str(live) not in response.text
        shutil.copytree(converted[NEW], live)
        assert await caller.ask() == NEW


async def test_fit_shares_its_parents_weights_and_says_which_stage_answered(truth, tmp_path, monkeypatch):
    folder = tmp_path / "router"
    kev_mlx.fit(ROWS[:60], folder, model="demo", questions=QUESTIONS)
    demo = kev_convert.resolve("demo", dtype="float32")
    room = WORKING_BYTES + weight_bytes(demo.geometry, demo.manifest.precision)
    monkeypatch.setattr(kev_convert, "usable_memory", lambda: room)
    async with serving(truth, folder, "demo") as caller:
        assert all(model.loaded for model in caller.pool.models)
        answers = (await caller.client.post(ANSWER, json={"state": "Hi.", "questions": QUESTIONS | NOUL})).json()[
            "answers"
        ]
        stages, metrics = Counter(answer["x_stage"] for answer in answers.values()), await caller.client.get("/metrics")
        assert set(stages) <= set((await caller.card())["stages"])
        for stage, number in stages.items():
            assert f'kev_answers_total{{model="router",stage="{stage}"}} {number}' in metrics.text
        question = {"type": "predicate", "instructions": "Late?"}
        for model, stage in (("router", "parent"), ("demo", None)):
            response = await caller.client.post(
                "/v1/decisions", json={"model": model, "input": "", "questions": [question]}
            )
            assert response.json()["answers"][0].get("x_stage") == stage


async def test_caller_that_leaves_during_a_load_holds_nothing(truth, live):
    async with serving(truth, live, keep_alive=0) as caller:
        [model] = caller.pool.models
        await until(lambda: not model.copies)
        with caller.pool._load_lock:  # the load waits here
            leaving = asyncio.create_task(caller.ask())
            await until(lambda: model.waiting)
            leaving.cancel()
            await until(lambda: not model.waiting)
        await until(lambda: model.loads == 2 and not model.copies)

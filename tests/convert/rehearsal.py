"""The first run, from empty caches to an answer, against a Hub on loopback.

The tests run it on a golden checkpoint. At Kev-0.8B's real size it takes minutes, 10 GB of disk and port 8009:

python -m tests.convert.rehearsal SHARED SCRATCH
"""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import typesafe_sdk

import kev_convert
from kev_bench.workloads import calls_of
from kev_kernels.metal import METAL
from kev_kernels.ops import OPS
from kev_mlx.loading import open_converted
from kev_mlx.settings import Settings
from tests.convert import real_layout
from tests.convert.loopback import Hub
from tests.support.emulator import running_metal
from tests.support.golden import probabilities

TICKET = json.loads((Path(__file__).parents[2] / "examples" / "ticket.json").read_text())
PATIENCE_SECONDS = 900


class FirstRun:
    """`kev-mlx serve` for a user who has nothing yet."""

    def __init__(self, hub, home, *arguments):
        self.hub, self.home, self.arguments, self.log = hub, home, arguments, home.with_suffix(".log")

    def answer(self):
        """Start it, and ask through the official SDK."""
        with self._serving() as wait_for:
            port = wait_for(lambda: re.search(r"Ready on \S+:(\d+)", self.log.read_text()))[1]
            with typesafe_sdk.TypeSafeClient(
                base_url=f"http://127.0.0.1:{port}", api_key="none", timeout=300
            ) as client:
                return client.system_one(TICKET["state"], TICKET["questions"]).answers

    def kill_when(self, condition):
        with self._serving() as wait_for:
            wait_for(condition)

    def debris(self):
        return [*self.hub.downloads.rglob("*.incomplete"), *self.home.rglob("*.partial")]

    def answer_after_trouble(self, shard):
        """SIGKILL in the middle of a shard; then a 503 and a 429, both on a listing and on that shard."""
        hub = self.hub
        hub.cut_off(shard, hold=True)
        self.kill_when(hub.halfway.is_set)
        assert any(path.suffix == ".incomplete" for path in self.debris())
        finished, hub.requests = hub.fetched() - {shard}, []
        for where in ("GET /api/models/", f"GET .*/{shard}"):
            hub.refuse(where, 503, times=1)
            hub.refuse(where, 429, times=1, headers={"Retry-After": "1"})
        answers = self.answer()
        assert [fault.times for fault in hub.faults] == [0] * 4
        assert len(finished) >= 6 and shard in hub.fetched() and not finished & hub.fetched()
        assert not self.debris()
        return answers

    @contextmanager
    def _serving(self):
        variables = {name: value for name, value in os.environ.items() if not name.startswith("KEV_")}
        variables |= self.hub.variables() | {"KEV_MLX_HOME": str(self.home)}
        command = [Path(sysconfig.get_path("scripts"), "kev-mlx"), "serve", *self.arguments]

        def wait_for(condition):
            found = wait_until(lambda: condition() or process.poll() is not None, PATIENCE_SECONDS)
            assert process.poll() is None, self.log.read_text()
            return found

        with self.log.open("w") as log, subprocess.Popen(command, env=variables, stdout=log, stderr=log) as process:
            try:
                yield wait_for
            finally:
                process.kill()


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def metal_against_ops(converted, layers):
    """The largest difference in a probability, in float16, on the example ticket and the benchmark's."""
    geometry = replace(converted.geometry, layer_types=converted.geometry.layer_types[:layers])
    cut = replace(
        converted, geometry=geometry, stored={name: converted.stored[name] for name in geometry.tensor_shapes()}
    )
    requests, found = [TICKET, *next(calls_of("ticket", converted.tokenizer()))], []
    with running_metal():
        for route in (OPS, METAL):
            with open_converted(cut, Settings(dtype="float16"), route) as kev:
                found.append(np.concatenate(probabilities(kev, *requests)))
    print(f"{layers} layers, Metal route: {found[1].round(3)}")
    return float(np.abs(found[0] - found[1]).max())


def main(shared, folder):
    repos = real_layout.write_repositories(shared, folder / "hub")
    with Hub(folder / "downloads") as hub:
        hub.repos, run = repos, FirstRun(hub, folder / "home")
        hub.digest(repos[real_layout.RELEASE.base][0] / real_layout.SHARD)  # now, or the first listing may time out

        def start_afresh(title):
            print(run.log.read_text() if run.log.exists() else "", f"\n== {title}", flush=True)
            for cache in (hub.downloads, run.home):
                shutil.rmtree(cache, ignore_errors=True)
            hub.requests = []

        start_afresh("From empty caches")
        expected = run.answer()
        print(expected)
        start_afresh("SIGKILL during the shard, then a 503 and a 429 on a listing and on the shard")
        assert run.answer_after_trouble(real_layout.SHARD) == expected
        print(run.log.read_text(), "\n== SIGKILL during the conversion", flush=True)
        shutil.rmtree(run.home)
        run.kill_when(lambda: list(run.home.glob("models/*/.*.partial/new/model.safetensors")))
        assert run.debris() and run.answer() == expected and not run.debris()
        print("== The Metal route against the ops route", flush=True)
        shutil.rmtree(run.home)
        arguments = "convert", "0.8b", "--dtype", "float16", "--out", folder / "float16"
        assert hub.run(*arguments, KEV_MLX_HOME=str(run.home)).returncode == 0
    converted = kev_convert.Converted.open(folder / "float16")
    # The head of SHARED/real gives nearly equal probabilities, which would hide an error.
    head = kev_convert.RandomModel(converted.geometry).head_tensors
    converted = replace(converted, head_tensors=head, manifest=replace(converted.manifest, temperature=1.0))
    for layers in (4, 24):
        worst = metal_against_ops(converted, layers)
        print(f"{layers} layers: worst difference {worst:.5f}", flush=True)
        assert worst < 0.01


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[2]) as scratch:
        os.environ["KEV_MLX_HOME"] = f"{scratch}/own-home"
        main(Path(sys.argv[1]), Path(scratch))

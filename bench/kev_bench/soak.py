"""The soak: many clients send mixed requests to a real server and drop a tenth of them midway.

    python -m kev_bench.soak --model demo

It fails unless every answer matches the same request alone, the queue ends empty and memory levels off.
"""

import json
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from random import Random
from typing import Annotated, Any, NamedTuple

import typer

from kev_bench.server_process import ServerProcess
from kev_mlx.cli.options import Base, Dtype
from kev_mlx.errors import KevError

TOLERANCE = 1e-4  # answers have 4 decimals, so this is one step of the last
MOST_GROWTH = 1.05  # of the last quarter's peak memory over the second's
DROP_EVERY = 10
MEMORY_SAMPLES = 100
REPEATS = 20  # of each request, on average, so a full run has many more states than the cache holds
WORDS = "order refund late parcel card charged twice broken login please today thanks wrong size café 返品 42"
UNCOMPARED = ("latency_ms", "output_tokens", "confidence", "score", "spread", "choice", "argmax_stable")  # derived


class SoakCall(NamedTuple):
    path: str
    request: dict[str, Any]


def mixed_calls(count: int) -> list[SoakCall]:
    """Tickets, objects, a shared preamble, a growing transcript and a few documents, to all three routes."""
    random = Random(0)

    def text(words: int) -> str:
        return " ".join(random.choices(WORDS.split(), k=words))

    def question(kind: str) -> dict[str, Any]:
        options = random.sample(WORDS.split(), random.randint(2, 4))
        criteria = {"noul": None, "choice": dict.fromkeys(options), "score": options}[kind]
        return {"type": kind, "instructions": text(3), "criteria": criteria}

    preamble, transcript, calls = text(40), text(120), []
    for index in range(count):
        states = [
            text(random.randint(1, 20)),
            {"subject": text(3), "items": [random.random(), text(4)]},
            f"{preamble} {text(5)}",
            transcript[: random.randrange(len(transcript))],
        ]
        state = text(600) if index % 100 == 99 else random.choice(states)
        kinds = ["choice", *random.choices(["noul", "score"], k=random.randint(0, 2))]
        request = {"state": state, "questions": {f"q{number}": question(kind) for number, kind in enumerate(kinds)}}
        route = random.choices(["", "/separate", "/permute"], [8, 1, 1])[0]
        body = {"request": request, "question": "q0", "n_perm": 3} if route == "/permute" else request
        calls.append(SoakCall("/v1/systemone" + route, body))
    return calls


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict | list):
        yield path, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if key not in UNCOMPARED:
            yield from _leaves(item, f"{path}/{key}")


def distance(response: Any, expected: Any) -> float:
    """The largest change in a probability, or 1 if anything else differs."""
    one, other = dict(_leaves(response)), dict(_leaves(expected))
    if list(one) != list(other):
        return 1
    pairs = zip(one.values(), other.values(), strict=True)
    return round(max(abs(a - b) if isinstance(a, float) else float(a != b) for a, b in pairs), 8)


def drop(server: ServerProcess, connection: HTTPConnection, call: SoakCall, random: Random, patience: float) -> None:
    """Leave in the middle of the upload, or at some moment before the answer is due."""
    if random.random() < 0.2:
        body = json.dumps(call.request).encode()
        connection.request("POST", call.path, body[: len(body) // 2], {"content-length": str(len(body))})
    else:
        server.send(connection, *call)
        time.sleep(random.random() * patience)
    connection.close()


def megabytes(server: ServerProcess) -> dict[str, float]:
    kinds = {s.labels["kind"]: s.value / 1e6 for s in server.samples() if s.name == "kev_memory_bytes"}
    return kinds | {"outside_mlx": kinds["resident"] - kinds["mlx_active"] - kinds["mlx_pool"]}


def under_load(
    server: ServerProcess, calls: list[SoakCall], alone: list[Any], clients: int, requests: int
) -> tuple[list[float], list[dict[str, float]]]:
    """Each answer's distance from the same request alone, and the server's memory along the way."""
    distances, memory = [], []
    numbers = iter(range(requests))

    def client() -> None:
        connection, patience = server.connect(), 0.05
        for number in numbers:
            random = Random(number)
            index = random.randrange(len(calls))
            if number % DROP_EVERY == 0:
                drop(server, connection, calls[index], random, patience)
            else:
                reply = server.ask(connection, *calls[index])
                distances.append(distance(reply.body, alone[index]))
                patience = reply.round_trip_ms / 1000
            if number % max(DROP_EVERY, requests // MEMORY_SAMPLES) == 0:
                memory.append(megabytes(server))
        connection.close()

    with ThreadPoolExecutor(clients) as pool:
        for future in [pool.submit(client) for _ in range(clients)]:
            future.result()
    return distances, memory


def soak(arguments: list[str | Path], clients: int, requests: int) -> dict[str, Any]:
    calls = mixed_calls(max(1, requests // REPEATS))
    with ServerProcess(*arguments, env={"KEV_PREFIX_CACHE": "0"}) as server:
        connection = server.ready().connect()
        alone = [server.ask(connection, *call).body for call in calls]
        connection.close()
    # Few answers are remembered, or nearly all requests would be answered without a pass.
    with ServerProcess(*arguments, env={"KEV_REMEMBERED_ANSWERS": str(len(calls) // 2)}) as server:
        server.ready()
        began = time.perf_counter()
        distances, memory = under_load(server, calls, alone, clients, requests)
        seconds = time.perf_counter() - began
        time.sleep(1)  # for the server to notice the last callers who left
        quarters = [memory[len(memory) * part // 4 : len(memory) * (part + 1) // 4] for part in range(4)]
        return {
            "answered": len(distances),
            "dropped": requests - len(distances),
            "statuses": Counter(re.findall(r"POST \S+ (\d+)", server.log)),
            "requests_per_second": round(requests / seconds, 1),
            "worst_distance": max(distances),
            "queued_at_end": server.metric("kev_queue_requests") + server.metric("kev_queue_tokens"),
            "peak_mb_by_quarter": {
                kind: [round(max(sample[kind] for sample in quarter), 1) for quarter in quarters] for kind in memory[0]
            },
            "cache_hits": server.metric("kev_cache_hits_total"),
            "requests_per_pass": round(
                server.metric("kev_batch_requests_sum") / server.metric("kev_batch_requests_count"), 1
            ),
        }


def faults(report: dict[str, Any]) -> list[str]:
    # MLX's pool of freed buffers is left out: it creeps up to its own cap, and would hide a leak of its size.
    memory = report["peak_mb_by_quarter"]
    second, last = (memory["outside_mlx"][quarter] + memory["mlx_peak"][quarter] for quarter in (1, 3))
    checks = {
        "An answer differs from the same request alone.": report["worst_distance"] > TOLERANCE,
        "The queue did not end empty.": report["queued_at_end"] > 0,
        "Memory did not level off.": last > second * MOST_GROWTH,
    }
    return [fault for fault, found in checks.items() if found]


def main(
    model: Annotated[str, typer.Option(help="As for kev-mlx serve.")] = "demo",
    base: Base = None,
    dtype: Dtype = "float32",
    clients: Annotated[int, typer.Option(min=1)] = 64,
    requests: Annotated[int, typer.Option(min=100)] = 10_000,
) -> None:
    """Soak a real server, and print the figures as JSON. The tolerance is for float32."""
    try:
        report = soak(["--model", model, f"--dtype={dtype}", *([f"--base={base}"] if base else [])], clients, requests)
    except KevError as error:
        sys.exit(str(error))
    print(json.dumps(report, indent=2))
    sys.exit(" ".join(faults(report)) or None)


if __name__ == "__main__":
    typer.run(main)

"""What a running server says of itself, as text."""

import asyncio
from contextlib import aclosing, suppress
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from kev_convert.store.budget import gigabytes
from kev_mlx.clients.connection import Connection
from kev_mlx.errors import KevError
from kev_mlx.reports.table import format_table
from kev_mlx.text import excerpt

ANSWER_SECONDS = 10
NOT_READY = {"loading": "is loading its models", "draining": "is shutting down", "failed": "has failed, and will exit"}
MEMORY = {"resident": "resident", "mlx_active": "in MLX's arrays", "mlx_pool": "in its pool of freed buffers"}


async def describe(url: str, key: str | None) -> str:
    """The server's status. Raises `KevError` unless it is ready. Asking neither loads a model nor keeps one."""
    async with aclosing(Connection(url, key, retry=False)) as server:
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                health, cards, metrics = [await server.send("GET", p) for p in ("/healthz", "/v1/models", "/metrics")]
        except TimeoutError:
            raise KevError(f"No answer from {server.url} in {ANSWER_SECONDS} seconds") from None
    with suppress(ValueError, LookupError, TypeError):
        raise KevError(f"{server.url} {NOT_READY[health.json()['status']]}")
    if cards.status_code in (401, 403):
        raise KevError(f"{server.url} is running, but needs its key. Give it in KEV_API_KEY")
    try:
        models = {card.get("run", card["name"]): card for card in cards.json()["models"]}  # aliases share a `run`
        table = format_table(
            ["model", "state", "precision", "answered", "queued"], map(_row, models.items()), (0, 1, 2)
        )
    except (ValueError, LookupError, TypeError, AttributeError):
        raise KevError(f"{server.url} is no System One server: /v1/models gave {excerpt(cards.text, 100)}") from None
    memory = f"\n\nMemory: {_memory(metrics.text)}." if "kev_memory_bytes" in metrics.text else ""
    return f"{server.url} is ready.\n\n{table}{memory}"


def _row(named: tuple[str, dict[str, Any]]) -> list[str]:
    """Other servers' cards may lack any of these fields."""
    name, card = named
    batches = card.get("batches") or {}
    precision = f"{card['bits']} bits" if card.get("bits") else card.get("dtype", "")
    state = "loaded" if card.get("loaded", True) else "unloaded"
    return [str(cell) for cell in (name, state, precision, batches.get("requests", ""), batches.get("queued", ""))]


def _memory(metrics: str) -> str:
    [family] = [family for family in text_string_to_metric_families(metrics) if family.name == "kev_memory_bytes"]
    sizes = {sample.labels["kind"]: int(sample.value) for sample in family.samples}
    return ", ".join(f"{gigabytes(sizes[kind])} {words}" for kind, words in MEMORY.items())

"""A loaded model as a `Client`."""

from collections.abc import Generator, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

from kev_mlx.clients.client import Client, Reply
from kev_mlx.errors import KevError
from kev_mlx.fitted.model import FittedKev
from kev_mlx.kev import Kev
from kev_mlx.protocol.request import Request
from kev_mlx.records.seen import SeenRows, parse_digests
from kev_mlx.result import PreparedRequest, Result


class LocalModel(Client):
    def __init__(self, kev: Kev, base: str | Path | None = None) -> None:
        manifest, origin = kev.manifest, kev.manifest.provenance
        self.kev, self.name, self.fingerprint, self.temperature = kev, manifest.source, kev.fingerprint, kev.temperature
        self.demo = manifest.is_demo
        self.stages, self.seen = kev.stages, SeenRows.from_notes(manifest.temperature_fit)
        self.checkpoint = {
            "base": manifest.base,
            "head_sha256": origin.head_sha256,
            "adapter_sha256": origin.adapter_sha256,
            "lora_scale": origin.lora_scale,
            "temperature": manifest.temperature,
        }
        if isinstance(kev, FittedKev):
            self.checkpoint["fit"] = kev.fit_fingerprint
            self.seen = self.seen._replace(fitted=parse_digests(kev.fit.fitted_on))
        self.settings = {
            "dtype": kev.dtype,
            "bits": manifest.bits,
            "temperature": kev.temperature,
            **kev.settings.model_dump(include={"orders", "date_facts", "truncate_states"}),
            "base": base and str(Path(base).resolve()),
        }

    def respond(self, request: Request) -> dict[str, Any]:
        return self.kev.decide_many([request])[0].model_dump()

    def prepare(self, request: Request) -> PreparedRequest:
        return self.kev.prepare(request)

    def answer(self, requests: Iterable[Request | PreparedRequest]) -> Generator[Reply | KevError]:
        with closing(self.kev.results(requests)) as results:
            for result in results:
                yield result if isinstance(result, KevError) else _reply(result)


def _reply(result: Result) -> Reply:
    """A reply without the count of output tokens, which would take longer than reading and writing the row."""
    response: dict[str, Any] = {
        "answers": {name: answer.model_dump() for name, answer in result.answers().items()},
        "usage": {"input_tokens": result.prepared.prompt.tokens},
    }
    return Reply(response | {"truncated": True} if result.truncated else response, result.logits)

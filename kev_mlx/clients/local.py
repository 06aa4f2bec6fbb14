"""A loaded model as an `Answerer`."""

from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any

from kev_mlx.clients.answering import Reply
from kev_mlx.errors import KevError
from kev_mlx.kev import Kev
from kev_mlx.protocol.request import Request
from kev_mlx.result import Result


class LocalModel:
    def __init__(self, kev: Kev) -> None:
        manifest, origin = kev.manifest, kev.manifest.provenance
        self._kev, self.name, self.temperature = kev, manifest.source, kev.temperature
        self.checkpoint: dict[str, Any] = {
            "base": manifest.base,
            "head_sha256": origin.head_sha256,
            "adapter_sha256": origin.adapter_sha256,
            "lora_scale": origin.lora_scale,
            "temperature": manifest.temperature,
        }
        self.settings: dict[str, Any] = {
            "dtype": kev.settings.dtype or manifest.dtype,
            "bits": manifest.bits,
            "temperature": kev.temperature,
            **kev.settings.model_dump(include={"orders", "date_facts", "truncate_states"}),
        }

    def check(self, request: Request) -> None:
        self._kev.prepare(request)

    def answer(self, requests: Iterable[Request | KevError]) -> Generator[Reply | KevError]:
        with closing(self._kev.results(requests)) as results:
            for result in results:
                yield result if isinstance(result, KevError) else _reply(result)


def _reply(result: Result) -> Reply:
    """Not the whole response: counting its output tokens would cost more than reading and writing the row."""
    answers = {name: answer.model_dump() for name, answer in result.answers().items()}
    response: dict[str, Any] = {"answers": answers, "usage": {"input_tokens": result.prepared.prompt.tokens}}
    if result.truncated:
        response["truncated"] = True
    return Reply(response, lambda: result.logits)

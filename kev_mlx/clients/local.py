"""A loaded model as an `Answerer`."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any

from kev_mlx.clients.answering import Reply
from kev_mlx.decision import Decision
from kev_mlx.engine import Outcome
from kev_mlx.errors import KevError, ModelError, RequestError
from kev_mlx.kev import Kev
from kev_mlx.protocol.request import Request
from kev_mlx.protocol.response import answer

# A group is queued at once, so that it fills many passes, and the next is queued before it ends.
GROUP_REQUESTS = 512
GROUP_TOKENS = 32_768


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
        self._kev.plan(request)

    def answer(self, requests: Iterable[Request | KevError]) -> Generator[Reply | KevError]:
        queued: deque[Decision | KevError] = deque()
        futures: deque[Future[Outcome]] = deque()  # one for each decision in `queued`
        try:
            for group in self._groups(requests):
                futures += self._kev.engine.submit([item.prompt for item in group if isinstance(item, Decision)])
                queued += group
                while len(queued) > len(group):
                    yield self._reply(queued.popleft(), futures)
            while queued:
                yield self._reply(queued.popleft(), futures)
        finally:
            for future in futures:
                future.cancel()

    def _groups(self, requests: Iterable[Request | KevError]) -> Iterator[list[Decision | KevError]]:
        group: list[Decision | KevError] = []
        tokens = 0
        for request in requests:
            try:
                group.append(item := request if isinstance(request, KevError) else self._kev.plan(request))
                tokens += item.prompt.tokens if isinstance(item, Decision) else 0
            except RequestError as error:
                group.append(error)
            if len(group) == GROUP_REQUESTS or tokens >= GROUP_TOKENS:
                yield group
                group, tokens = [], 0
        if group:
            yield group

    def _reply(self, item: Decision | KevError, futures: deque[Future[Outcome]]) -> Reply | KevError:
        if isinstance(item, KevError):
            return item
        error = futures[0].exception()  # waits while it is still in the queue, where Ctrl-C cancels it
        future = futures.popleft()
        if isinstance(error, ModelError) and not self._kev.engine.failure:
            return error
        outcome = future.result()
        # Not the whole response: counting its output tokens would cost more than reading and writing the row.
        answers = {
            name: answer(item.questions[name], p).model_dump() for name, p in item.probabilities(outcome).items()
        }
        response: dict[str, Any] = {"answers": answers, "usage": {"input_tokens": item.prompt.tokens}}
        if item.prompt.state_tokens_sent > len(item.prompt.state):
            response["truncated"] = True
        return Reply(response, partial(item.logits, outcome))

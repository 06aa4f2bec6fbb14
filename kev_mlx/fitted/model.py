"""A fitted model: each question goes down its chain of stages until one is sure."""

import hashlib
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple, cast

import numpy as np

from kev_mlx.arrays import Doubles
from kev_mlx.engine import Engine, Outcome
from kev_mlx.engine.futures import then
from kev_mlx.fitted.folder import Fit, FittedQuestion, question_key
from kev_mlx.fitted.readouts import Chain, ModelStage, confidence, model_features
from kev_mlx.kev import Kev
from kev_mlx.protocol.encoder import Branch, Pooling, Prompt
from kev_mlx.protocol.render import RenderedQuestion
from kev_mlx.protocol.request import Request
from kev_mlx.protocol.response import Stage
from kev_mlx.result import PreparedRequest, Result


class _KnownQuestion(NamedTuple):
    """A fitted question. A model always reads its options in the fitted order."""

    chain: Chain
    positions: dict[str, int]  # of its options in that order
    branches: list[Branch]  # for the parent, and for any larger model


@dataclass(frozen=True)
class _NextPass:
    engine: Engine
    prompt: Prompt

    def __call__(self) -> Future[Outcome]:
        return self.engine.submit([self.prompt])[0]  # with no limit: the request has been admitted already


@dataclass(frozen=True)
class FittedRequest(PreparedRequest):
    known: dict[str, _KnownQuestion]
    larger_prompt: Prompt | None  # the state in the larger model's tokens, if a question may go there


@dataclass(frozen=True)
class FittedResult(Result):
    staged_logits: dict[str, Doubles] = field(default_factory=dict)

    @cached_property
    def logits(self) -> dict[str, Doubles]:
        return {name: self.staged_logits[name] for name in self.prepared.questions}


class FittedKev(Kev):
    def __init__(self, name: str, fit: Fit, fingerprint: str, parent: Kev, larger: Kev | None = None) -> None:
        models = [parent, larger] if larger else [parent]
        identity = " ".join([fingerprint, *(model.weights_fingerprint for model in models)])
        manifest, weights = replace(parent.manifest, source=name), hashlib.sha256(identity.encode()).hexdigest()
        super().__init__(manifest, parent.settings, parent.encoder, parent.engine, weights, parent.calibration)
        self.fit, self.fit_fingerprint, self._models = fit, fingerprint, models
        self._known = {question_key(fitted.question): _known(fitted, models) for fitted in fit.questions}
        blocks = max((len(chain.shortcut.readout.weights) for _, chain in fit.questions if chain.shortcut), default=0)
        self._shortcut_pooling = Pooling(fit.parent.pooled_depths[:blocks], state_only=True)

    @property
    def stages(self) -> tuple[Stage, ...]:
        chains = [fitted.chain for fitted in self.fit.questions]
        present: dict[Stage, bool] = {
            "shortcut": any(chain.shortcut for chain in chains),
            "fitted": any(chain.parent and chain.parent.correction for chain in chains),
            "parent": True,
            "escalated": any(chain.larger for chain in chains),
        }
        return tuple(stage for stage in present if present[stage])

    @property
    def engines(self) -> list[Engine]:
        return [model.engine for model in self._models]

    def submit(self, requests: Sequence[PreparedRequest], queue_limit: int | None = None) -> list[Future[Result]]:
        """The first passes are queued together. A later one joins whatever is waiting when it becomes needed."""
        runs = [self._run_stages(request) for request in requests]
        passes = [next(run) for run in runs]
        futures: dict[int, Future[Outcome]] = {}
        try:
            for engine in self.engines:
                if own := {index: first.prompt for index, first in enumerate(passes) if first.engine is engine}:
                    futures |= zip(own, engine.submit(list(own.values()), queue_limit), strict=True)
        except BaseException:
            for future in futures.values():
                future.cancel()
            raise
        return [then(futures[index], partial(_resume, run)) for index, run in enumerate(runs)]

    def _prepared(
        self, request: Request, questions: dict[str, RenderedQuestion], orders: dict[str, list[list[int]]]
    ) -> FittedRequest:
        prompt = super()._prepared(request, questions, orders).prompt
        known = {name: fitted for name, q in questions.items() if (fitted := self._known.get(question_key(q)))}
        larger_prompt = None
        if doubtful := {name: questions[name] for name in known if known[name].chain.larger}:
            larger_prompt = self._models[-1].encoder.encode(request.state, doubtful)
            self._models[-1].engine.prefetch(larger_prompt)
        return FittedRequest(request, questions, orders, prompt, self.encoder, known, larger_prompt)

    def _run_stages(self, request: PreparedRequest) -> Generator[_NextPass, Outcome, Result]:
        """Yields each pass that the request needs, and is sent its outcome."""
        if not isinstance(request, FittedRequest):
            request = self._prepared(request.request, request.questions, request.orders)
        answers = _PartialAnswers(request, self.temperature)
        yield from self._try_shortcuts(request, answers)
        yield from self._ask_parent(request, answers)
        yield from self._ask_larger(request, answers)
        return FittedResult(request, answers.cost, self.temperature, None, answers.stages, answers.logits)

    def _try_shortcuts(self, request: FittedRequest, answers: "_PartialAnswers") -> Generator[_NextPass, Outcome, None]:
        shortcuts = {
            name: shortcut
            for name, known in request.known.items()
            if (shortcut := known.chain.shortcut) and len(request.prompt.state) <= shortcut.longest_state
        }
        if not shortcuts:
            return
        # The branches do not run, but they count against the queue's limit, since they may have to.
        outcome = yield _NextPass(self.engine, replace(request.prompt, pooling=self._shortcut_pooling))
        answers.add_cost(outcome)
        assert outcome.state_means is not None
        for name, shortcut in shortcuts.items():
            if shortcut.accepts(outcome.state_means, logits := shortcut.readout(outcome.state_means)):
                answers.add(name, logits, "shortcut")

    def _ask_parent(self, request: FittedRequest, answers: "_PartialAnswers") -> Generator[_NextPass, Outcome, None]:
        """Run the parent once, on the fitted questions that are still open and on all the unfitted ones."""
        stages = {name: stage for name, known in answers.open_questions() if (stage := known.chain.parent)}
        others = {name: orders for name, orders in request.orders.items() if name not in request.known}
        if not stages and not others:
            return
        all_branches = iter(request.prompt.branches)
        by_name = {name: list(islice(all_branches, len(orders))) for name, orders in request.orders.items()}
        branches = [branch for name in others for branch in by_name[name]]
        result = yield from self._ask(0, request, replace(request.prompt, branches=branches), others, stages, answers)
        for name in others:
            answers.logits[name], answers.stages[name] = result.logits[name], "parent"

    def _ask_larger(self, request: FittedRequest, answers: "_PartialAnswers") -> Generator[_NextPass, Outcome, None]:
        stages = {name: stage for name, known in answers.open_questions() if (stage := known.chain.larger)}
        if stages and request.larger_prompt:
            yield from self._ask(1, request, replace(request.larger_prompt, branches=[]), {}, stages, answers)

    def _ask(
        self,
        number: int,
        request: FittedRequest,
        prompt: Prompt,
        orders: dict[str, list[list[int]]],
        stages: Mapping[str, ModelStage],
        answers: "_PartialAnswers",
    ) -> Generator[_NextPass, Outcome, Result]:
        """Add fitted questions to a prompt for the parent (0) or the larger model (1), and keep its sure answers."""
        model, reference = self._models[number], self.fit.larger if number and self.fit.larger else self.fit.parent
        branches = [*prompt.branches, *(request.known[name].branches[number] for name in stages)]
        # Every pass pools, so that whatever it leaves in the prefix cache serves every later one.
        prompt = replace(prompt, branches=branches, wants_hidden=True, pooling=Pooling(reference.pooled_depths))
        orders = orders | {name: [list(range(len(request.known[name].positions)))] for name in stages}
        outcome = yield _NextPass(model.engine, prompt)
        answers.add_cost(outcome)
        assert outcome.state_means is not None
        asked = PreparedRequest(request.request, request.questions, orders, prompt, model.encoder)
        result = Result(asked, outcome, model.temperature, model.calibration)
        for (name, stage), hidden in zip(stages.items(), outcome.hidden[len(branches) - len(stages) :], strict=True):
            features = model_features(outcome.state_means, hidden[1])
            logits = stage.logits(features, result.logits[name][0] / reference.temperature)
            if confidence(logits) >= stage.threshold:
                answers.add(name, logits, "escalated" if number else "fitted" if stage.correction else "parent")
        return result


@dataclass
class _PartialAnswers:
    """The answers that one request has had from the stages so far."""

    request: FittedRequest
    temperature: float
    logits: dict[str, Doubles] = field(default_factory=dict)  # as `Result.logits`
    stages: dict[str, Stage] = field(default_factory=dict)
    cost: Outcome = field(default_factory=Outcome)

    def open_questions(self) -> list[tuple[str, _KnownQuestion]]:
        return [(name, known) for name, known in self.request.known.items() if name not in self.stages]

    def add(self, name: str, logits: Doubles, stage: Stage) -> None:
        """Store an answer. `logits` are calibrated already, so undo the temperature that the result will apply."""
        positions = [self.request.known[name].positions[key] for key in self.request.questions[name].keys]
        self.logits[name] = np.repeat(logits[None, positions] * self.temperature, len(self.request.orders[name]), 0)
        self.stages[name] = stage

    def add_cost(self, outcome: Outcome) -> None:
        self.cost.cached_tokens = outcome.cached_tokens
        self.cost.model_seconds += outcome.model_seconds
        self.cost.queue_seconds += outcome.queue_seconds


def _resume(run: Generator[_NextPass, Outcome, Result], outcome: Outcome) -> Result | Future[Result]:
    """Send a request's generator its pass's outcome, and queue the next pass if it yields one."""
    try:
        next_pass = run.send(outcome)
    except StopIteration as end:
        return cast(Result, end.value)
    return then(next_pass(), partial(_resume, run))


def _known(fitted: FittedQuestion, models: Sequence[Kev]) -> _KnownQuestion:
    branches = [model.encoder.encode("", {"": fitted.question}).branches[0] for model in models]
    return _KnownQuestion(fitted.chain, {key: index for index, key in enumerate(fitted.question.keys)}, branches)

"""What a run changed: the temperature that it earned, and before against after on records that it never saw."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from kev_convert.console import progress
from kev_mlx.errors import KevError
from kev_mlx.evaluation.bootstrap import Difference, paired_differences
from kev_mlx.evaluation.scored import ScoredQuestion, indices_by, score_logits
from kev_mlx.evaluation.temperature import FEWEST_ERRORS, fit_temperature, is_safe
from kev_mlx.protocol.encoder import Encoder, Prompt
from kev_mlx.records.files import printable
from kev_mlx.records.record import Record
from kev_mlx.training.data import encode
from kev_mlx.training.network import Network, option_counts

PASS_TOKENS = 1024
METRICS = {"acc": ("accuracy", 1), "nll": ("log loss", -1), "brier": ("Brier score", -1)}  # name, and the good way


@dataclass(frozen=True)
class Change:
    data: str
    questions: int
    metrics: dict[str, Difference]
    accuracy_by_source: dict[str, Difference]  # empty if there is one source

    @property
    def verdict(self) -> str:
        """Accuracy alone would miss a model that grew overconfident."""
        moved: dict[bool, list[str]] = {True: [], False: []}
        for key in ("acc", "nll"):
            (name, good), change = METRICS[key], self.metrics[key]
            if not change.noise:
                moved[change.difference * good > 0].append(name)
        better, worse = " and ".join(moved[True]), " and ".join(moved[False])
        if worse:
            return f"WORSE than before in {worse}" + (f", though better in {better}." if better else ".")
        if better:
            rest = " The change in accuracy is within noise." if self.metrics["acc"].noise else ""
            return f"Better than before in {better}.{rest}"
        return "The change is within noise: these records do not show that training helped."

    def lines(self) -> Iterator[str]:
        yield printable(f"{self.data}, {self.questions:,} questions")
        yield f"  {'':24}{'before':>8}{'after':>8}{'change':>8}  95% interval"
        named = [(name, self.metrics[key]) for key, (name, _) in METRICS.items()]
        named[1:1] = [(f"  {printable(source)}", change) for source, change in self.accuracy_by_source.items()]
        for name, change in named:
            low, high = change.interval
            doubt = "  within noise" if low <= 0 <= high else "  too little to tell"
            yield (
                f"  {name:24}{change.reference:8.3f}{change.candidate:8.3f}{change.difference:+8.3f}"
                f"  {low:+.3f} to {high:+.3f}{doubt if change.noise else ''}"
            )
        yield f"  {self.verdict}"


@dataclass(frozen=True)
class Report:
    temperature: float
    fitted_temperature: float  # lower than `temperature` if too few answers were wrong to trust it
    changes: list[Change]  # the held-out records first
    losses: list[float]  # of each step
    tokens: int

    def __str__(self) -> str:
        note = "fitted on the held-out records"
        if self.temperature != self.fitted_temperature:
            note = f"as before: under {FEWEST_ERRORS} wrong answers cannot justify {self.fitted_temperature:.2f}"
        tables = ["\n".join(change.lines()) for change in self.changes]
        return "\n\n".join([*tables, f"Temperature {self.temperature:.2f}, {note}."])


def answer(
    network: Network, dtype: mx.Dtype, encoder: Encoder, records: Sequence[Record], title: str
) -> list[ScoredQuestion]:
    """The records' rows at temperature 1, from the network as it stands."""
    network.eval()
    logits = []
    with progress(title, len(records)) as advance:
        for prompts in _passes([encode(record, encoder) for record in records]):
            attempts = (np.array(network(prompts, kind)) for kind in dict.fromkeys([dtype, mx.float32]))
            if (values := next((values for values in attempts if np.isfinite(values).all()), None)) is None:
                raise KevError("The model's answers are not finite. Start again with a lower --lr.")
            logits += np.split(values, np.cumsum(option_counts(prompts))[:-1])
            advance(len(prompts))
    rows, remaining = [], iter(logits)
    for record in records:
        rows += score_logits(record, {name: next(remaining) for name in record.questions})
    return rows


def _passes(prompts: Sequence[Prompt]) -> list[list[Prompt]]:
    passes: list[list[Prompt]] = []
    for prompt in prompts:
        if not passes or sum(other.tokens for other in passes[-1]) + prompt.tokens > PASS_TOKENS:
            passes.append([])
        passes[-1].append(prompt)
    return passes


def choose_temperature(rows: Sequence[ScoredQuestion], previous: float) -> tuple[float, float]:
    """The temperature to ship, and the one that fits best."""
    fitted = fit_temperature(rows)
    return fitted if is_safe(rows, fitted, previous) else previous, fitted


def compare(data: str, before: Sequence[ScoredQuestion], after: Sequence[ScoredQuestion]) -> Change:
    sources = indices_by(before, lambda row: row.source)
    by_source = {
        source: paired_differences([before[i] for i in found], [after[i] for i in found], macro=False)["acc"]
        for source, found in sources.items()
        if len(sources) > 1
    }
    return Change(data, len(before), paired_differences(before, after, macro=False), by_source)

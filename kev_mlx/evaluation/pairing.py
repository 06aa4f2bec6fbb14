"""Two runs' answers matched by what was asked, never by position."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from kev_mlx.errors import KevError
from kev_mlx.evaluation.scored import ScoredQuestion

PLACE = ("line", "id", "source", "group", "task", "variant")
Scored = Sequence[ScoredQuestion]
PairingKey = Callable[[ScoredQuestion], tuple[str, str]]


def paired(reference: Scored, candidate: Scored) -> tuple[list[ScoredQuestion], list[ScoredQuestion]]:
    """Both runs in one order, with the reference's lines, ids, sources, groups and tasks.

    They must ask the same questions about the same states, with the same labels. The wording may differ.
    """
    reworded = is_reworded(reference, candidate) and all(one.state_digest for one in (*reference, *candidate))

    def content(one: ScoredQuestion) -> tuple[str, str]:
        return one.state_digest if reworded else one.digest or one.id, one.question

    _require_same_content(reference, candidate, content)
    first, second = (
        sorted(run, key=lambda one: (content(one), one.label_key or "", one.id)) for run in (reference, candidate)
    )
    pairs = sorted(zip(first, second, strict=True), key=lambda pair: (pair[0].id, pair[0].question))
    for a, b in pairs:
        if a.type != b.type or (a.type == "score" and a.keys != b.keys):
            raise _refusal(a, "is of another type, or has another number of levels, in the candidate")
        if a.label_key != b.label_key:
            raise _refusal(a, "has another label in the candidate")
    alike = [replace(b, **{name: getattr(a, name) for name in PLACE}) for a, b in pairs]
    return [a for a, _ in pairs], alike


def is_reworded(reference: Scored, candidate: Scored) -> bool:
    return Counter(one.digest for one in reference) != Counter(one.digest for one in candidate)


def _require_same_content(reference: Scored, candidate: Scored, content: PairingKey) -> None:
    for side, run, other in (("reference", reference, candidate), ("candidate", candidate, reference)):
        if surplus := Counter(map(content, run)) - Counter(map(content, other)):
            first = next(one for one in run if content(one) in surplus)
            reason = f"is one of {surplus.total():,} questions that only the {side} asks"
            if not all(one.state_digest for one in (*run, *other)):
                reason += ", or words so. A run saved by version 0.1.0 pairs only with its own wording"
            raise _refusal(first, reason)


def _refusal(one: ScoredQuestion, reason: str) -> KevError:
    return KevError(f"The runs are not of the same requests: {one.question!r} on line {one.line} {reason}.")

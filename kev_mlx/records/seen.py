"""The rows that a model has learned from. It does better on them than on new ones, so they cannot measure it."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

from kev_convert.console import say
from kev_mlx.errors import KevError
from kev_mlx.records.dataset import Dataset
from kev_mlx.records.record import Record
from kev_mlx.text import plural

DIGEST_LENGTH = 12  # hex digits; among 100,000 seen rows, a new row matches by chance once in 3 billion
MOST_REQUESTS_A_STATE = 10  # with more, it is shared background, such as a manual, and the questions make the row

Digests = frozenset[str]


class SeenRows(NamedTuple):
    """Short digests of the rows, by what they were used for."""

    trained: Digests = frozenset()
    calibrated: Digests = frozenset()
    fitted: Digests = frozenset()

    @classmethod
    def from_notes(cls, notes: Any) -> Self:
        """Read them from a model's `temperature_fit`, which every copy and conversion of it keeps."""
        notes = notes if isinstance(notes, Mapping) else {}
        return cls(*(parse_digests(str(notes.get(key, ""))) for key in ("trained_on", "calibrated_on")))

    def notes(self) -> dict[str, str]:
        return {"trained_on": join_digests(self.trained), "calibrated_on": join_digests(self.calibrated)}

    @property
    def all(self) -> Digests:
        return self.trained | self.calibrated | self.fitted


def digests_of(records: Iterable[Record]) -> Digests:
    """A digest of each record's state, by which it is recognised under other ids, labels and wordings."""
    states = {record.digest: record.state_digest for record in records}
    requests = Counter(states.values())
    return frozenset(
        (state if requests[state] <= MOST_REQUESTS_A_STATE else request)[:DIGEST_LENGTH]
        for request, state in states.items()
    )


def seen_digests(seen: Digests, row: Any) -> Digests:
    """The digests in `seen` that are of this record or scored question. None, if it is new."""
    return seen and seen & {row.state_digest[:DIGEST_LENGTH], row.digest[:DIGEST_LENGTH]}


def without_seen(dataset: Dataset, seen: Digests, where: str) -> Dataset:
    """Leave out the seen rows and say so, or refuse if no other is left. `where` names the data they were seen in."""
    new = [record for record in dataset if not seen_digests(seen, record)]
    reason = f"also in {where}, and a model does better on rows that it has seen"
    if not new:
        raise KevError(f"Every row of {dataset.name} is {reason}. Use other rows.")
    if count := len(dataset) - len(new):
        say(f"Left out {plural(count, 'row')} of {dataset.name}: {'they are' if count > 1 else 'it is'} {reason}.")
    return replace(dataset, records=new)


def learned_by(model: str) -> str:
    return f"the data that {model} was trained, calibrated or fitted on"


def join_digests(digests: Digests) -> str:
    return " ".join(sorted(digests))


def parse_digests(text: str) -> Digests:
    return frozenset(text.split())

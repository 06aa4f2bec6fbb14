"""One row of data: a request, its labels, and where it came from."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kev_mlx.errors import KevError
from kev_mlx.protocol.render import RenderedQuestion, render
from kev_mlx.protocol.request import Request
from kev_mlx.records.labels import Label, is_blank, option_index, soft_target
from kev_mlx.text import printable


@dataclass(frozen=True)
class Record:
    line: int  # counted from 1; the position, in a JSON array or in memory
    request: Request
    questions: dict[str, RenderedQuestion]
    labels: dict[str, Label]  # of the questions that have one
    id: str  # the row's own, else custom/N
    group: str  # records of one group are resampled together and share a fold
    source: str
    variant: str
    digest: str  # of the state and all the row's questions as the model reads them, however the file spells them
    augmentation_seed: str = ""  # `_meta.id`, else custom/N, as upstream has it
    cells: dict[str, Any] = field(default_factory=dict)  # the row's own columns; for a whole request, just its `id`
    response: Any = None  # the one logged beside the request

    @property
    def headline(self) -> bool:
        return is_headline(self.source, self.variant)

    @property
    def state_text(self) -> str:
        return render(self.request.state, ("state",))

    @property
    def state_digest(self) -> str:
        return digest(self.state_text)


def new_record(
    data: Mapping[str, Any],
    index: int,
    line: int,
    request: Request,
    questions: dict[str, RenderedQuestion],
    labels: dict[str, Label],
    name: Any,
    cells: dict[str, Any],
) -> Record:
    """`data` gives the row's `_meta` and any logged response, and `name` its own id."""
    meta = _meta(data)
    position = f"custom/{index}"  # counts records and not lines, so that a blank line changes no fold
    return Record(
        line,
        request,
        questions,
        labels,
        id=_name("id", name, position),
        group=_name("_meta.group_id", meta.get("group_id"), position),
        source=_name("_meta.source", meta.get("source"), "custom"),
        variant=_name("_meta.variant", meta.get("variant"), "clean"),
        digest=digest([render(request.state, ("state",)), sorted(questions.items())]),
        augmentation_seed=_name("_meta.id", meta.get("id"), position),
        cells=cells,
        response=data if "answers" in data else data.get("response"),
    )


def request_labels(
    data: Mapping[str, Any], questions: dict[str, RenderedQuestion], *, required: bool
) -> dict[str, Label]:
    """The labels of a whole request. Each is beside its question or, as in upstream's files, under `_meta.gold`."""
    labels, gold = {}, _meta(data).get("gold")
    for name, question in questions.items():
        where, given = f"questions.{name}", dict(data["questions"][name])
        if "label" not in given and isinstance(gold, dict) and isinstance(gold.get(name), dict):
            given["label"] = gold[name].get("label")
        if required and "label" not in given:
            raise KevError(f'{where} has no label. Write "label": null to leave it out')
        if not is_blank(given.get("label")):
            labels[name] = Label(
                option_index(f"{where}.label", question, given["label"]),
                None if given.get("target") is None else soft_target(f"{where}.target", question, given["target"]),
                _name(f"{where}.src", given.get("src"), f"custom_{question.type}"),
            )
    return labels


def read_id(data: Mapping[str, Any]) -> str | int | None:
    meta = data.get("_meta")
    names = (data.get("id"), meta.get("id") if isinstance(meta, dict) else None)
    return next((name for name in names if isinstance(name, str | int)), None)


def own_id(name: str) -> str:
    """A record's id or group, or nothing if the row had none and was given its position."""
    return "" if name.startswith("custom/") else name


def is_headline(source: str, variant: str) -> bool:
    return variant == "clean" and source != "unknowable"


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _meta(data: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(meta := data.get("_meta") or {}, dict):
        raise KevError("_meta must be an object")
    return meta


def _name(where: str, value: Any, default: str) -> str:
    if isinstance(value, dict | list):
        raise KevError(f"{where} must be a text or a number")
    return default if is_blank(value) else printable(str(value))

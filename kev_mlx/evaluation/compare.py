"""`kev_mlx.compare`: two models, wordings or saved runs on the same rows."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, cast

from kev_mlx.clients import Options, split_options
from kev_mlx.clients.client import Client, Reply
from kev_mlx.clients.opening import open_client
from kev_mlx.errors import KevError
from kev_mlx.evaluation.answering import answer_records, identify, score_reply
from kev_mlx.evaluation.comparison import AnsweredSide, Comparison, compare_sides, unseen
from kev_mlx.evaluation.pairing import paired
from kev_mlx.evaluation.scored import ScoredQuestion, score_probabilities
from kev_mlx.evaluation.summary import Evaluation, run_of
from kev_mlx.records import Data, ReadOptions
from kev_mlx.records.answers import read_answers
from kev_mlx.records.dataset import Dataset, read_labelled, read_records
from kev_mlx.records.loops import map_records
from kev_mlx.records.seen import parse_digests
from kev_mlx.text import listed

if TYPE_CHECKING:
    from kev_mlx.kev import Kev

LOGGED = "logged"


class Side(Options, total=False):
    """Options that apply to one side only."""

    answers: str | Path | Evaluation  # in place of a model: a saved run, a batch's output, or "logged"


def compare(
    reference: "Side | Evaluation | Kev | str | Path",
    candidate: "Side | Evaluation | Kev | str | Path",
    data: Data | None = None,
    *,
    threshold: float = 0.9,
    micro: bool = False,
    **options: Unpack[Options],
) -> Comparison:
    """Compare a candidate with a reference: where they disagree and, with labels, which is better.

    A side is a model, an `Evaluation`, the file of a saved run or of a batch's output, "logged" for the responses that
    `data` holds, or a dict of the options that set it apart, such as `{"questions": ...}` or `{"url": ...}`.
    """
    if not 0 <= threshold <= 1:
        raise KevError(f"The threshold must be a probability from 0 to 1, not {threshold:g}.")
    sides = [{**options, **_as_options(side)} for side in (reference, candidate)]
    given = [side.pop("answers", None) for side in sides]
    read_options, client_options = zip(*(split_options(cast(Options, side)) for side in sides), strict=True)
    if data is None and (not all(map(_is_saved, given)) or any(any(own.values()) for own in read_options)):
        raise KevError("Anything but two saved runs needs the requests too. Name their file first.")
    for answers, own in zip(given, client_options, strict=True):
        named = [name for name, value in own.items() if value is not None]
        if answers and named and (all(given) or {*named} - options.keys()):
            raise KevError(f"Answers that are already recorded need no model. Leave out: {', '.join(named)}.")

    answered = [_saved_side(answers) if _is_saved(answers) else None for answers in given]
    datasets = [] if data is None else _read_for_both(data, *read_options, labelled_only=any(answered))
    if datasets:
        seen = frozenset(found for side in answered if side for found in side.seen)
        asked = [side.scored if side else _uniform_answers(own) for side, own in zip(answered, datasets, strict=True)]
        paired(*(unseen(scored, seen) for scored in asked))  # refuses sides that differ before a model runs
        if saved := answered[0]:  # its lines are those of the file as it was
            renumbered = paired(unseen(_uniform_answers(datasets[0]), seen), unseen(saved.scored, seen))[1]
            answered[0] = saved._replace(scored=renumbered)

    with ExitStack() as opened:
        client = None
        for index, dataset in enumerate(datasets):
            if given[index]:
                answered[index] = answered[index] or _recorded_side(given[index], dataset)
                continue
            if client is None or client_options[0] != client_options[1]:
                opened.close()  # or two models would be in memory at once
                client = opened.enter_context(open_client(**client_options[index]))
            answered[index] = _model_side(client, dataset, _wording_note(read_options[index], read_options[1 - index]))
    first, second = (side for side in answered if side)
    return compare_sides(first, second, threshold, macro=not micro, records=datasets[0] if datasets else ())


def _read_for_both(data: Data, first: ReadOptions, second: ReadOptions, *, labelled_only: bool) -> list[Dataset]:
    """A saved run holds only labelled questions, so beside one the others are left out."""
    rows, read = list(data) if isinstance(data, Iterator) else data, read_labelled if labelled_only else read_records
    dataset = read(rows, **first)
    return [dataset, dataset if first == second else read(rows, **second)]


def _model_side(client: Client, dataset: Dataset, note: str) -> AnsweredSide:
    unseen(dataset, client.seen.all)  # refuses before the work if there are none
    scored, identity = answer_records(client, dataset.name, dataset), identify(client, dataset)
    return AnsweredSide(identity["model"] + note, scored, identity["fingerprint"], identity["demo"], client.seen.all)


def _as_options(side: object) -> dict[str, Any]:
    if isinstance(side, Mapping):
        return dict(side)
    is_file = isinstance(side, str | Path) and (Path(side).is_file() or Path(side).suffix in (".json", ".jsonl"))
    return {"answers" if is_file or isinstance(side, Evaluation) or side == LOGGED else "model": side}


def _is_saved(answers: Any) -> bool:
    return isinstance(answers, Evaluation) or Path(answers or "").suffix.lower() == ".json"


def _saved_side(answers: Evaluation | str | Path) -> AnsweredSide:
    run = run_of(answers)
    name = run.model if isinstance(answers, Evaluation) else f"{answers} ({run.model})"
    return AnsweredSide(name, run.rows, run.fingerprint, run.demo, parse_digests(run.seen_digests))


def _recorded_side(answers: str | Path, dataset: Dataset) -> AnsweredSide:
    name = f"the responses in {dataset.name}"
    if answers != LOGGED:
        name, dataset = str(answers), read_answers(Path(answers), dataset)
    by_record = map_records(dataset.name, dataset, lambda record: score_reply(record, Reply(record.response)))
    scored = [one for questions in by_record for one in questions]
    models = sorted({str(record.response["model"]) for record in dataset if record.response.get("model")})
    return AnsweredSide(f"{name} ({listed(models)})" if models else name, scored)


def _uniform_answers(dataset: Dataset) -> list[ScoredQuestion]:
    """The questions answered uniformly, so that they can be paired before any model runs."""
    return [
        one
        for record in dataset
        for one in score_probabilities(record, {name: [1.0] * len(q.keys) for name, q in record.questions.items()})
    ]


def _wording_note(own: ReadOptions, other: ReadOptions) -> str:
    questions = own.get("questions")
    return f", with {questions}" if isinstance(questions, str | Path) and questions != other.get("questions") else ""

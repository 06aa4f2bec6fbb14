"""`kev-mlx compare`: two models, servers or saved runs on the same requests."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Argument, Option

from kev_mlx.cli import answerers
from kev_mlx.cli.options import Bits, Concurrency, Dtype, Json, Orders
from kev_mlx.clients import KEY_VARIABLE
from kev_mlx.errors import KevError

Value = TypeVar("Value")


def compare(
    files: Annotated[
        list[Path],
        Argument(metavar="FILE...", help="JSONL requests, then any saved runs (.json) or batch outputs (.jsonl)."),
    ],
    model: Annotated[list[str] | None, Option("--model", "--run", metavar="MODEL", help="A local model.")] = None,
    url: Annotated[list[str] | None, Option("--url", metavar="URL", help="A System One server.")] = None,
    threshold: Annotated[
        float, Option(min=0, max=1, metavar="P", help="The reference's present threshold for automating a decision.")
    ] = 0.9,
    micro: Annotated[bool, Option("--micro", help="Pool all questions. Default: the mean over tasks.")] = False,
    json: Json = None,
    base: Annotated[list[Path] | None, Option(metavar="DIR", help="A local base model, for each or for both.")] = None,
    dtype: Dtype = None,
    bits: Bits = None,
    orders: Orders = None,
    api_key: Annotated[
        list[str] | None, Option(metavar="KEY", help=f"One for each --url. Default: {KEY_VARIABLE}, for the first.")
    ] = None,
    url_model: Annotated[list[str] | None, Option(metavar="NAME", help="The model to ask each server for.")] = None,
    concurrency: Concurrency = None,
) -> None:
    """Compare a candidate with a reference: with labels, which is better; without, where they disagree.

    The two sides are taken in this order, the reference first: responses logged beside the requests, files, servers,
    local models.

    \b
    Examples:
      kev-mlx compare labelled.jsonl --model 0.8b --model 4b
      kev-mlx compare jev-log.jsonl --model 4b
      kev-mlx compare before.json after.json
    """
    from kev_mlx.clients.opening import open_client
    from kev_mlx.evaluation.agreement import compare_answers
    from kev_mlx.evaluation.answering import answer_records, logged_rows
    from kev_mlx.evaluation.bootstrap import paired, paired_differences
    from kev_mlx.evaluation.metrics import headline_only
    from kev_mlx.evaluation.summary import read_run
    from kev_mlx.records.answers import read_answers
    from kev_mlx.records.dataset import read_records
    from kev_mlx.reports.tables import print_comparison, print_differences, say

    answerers.require_outputs([json], files)
    data = next((path for path in files if not _is_run(path)), None)
    saved = [path for index, path in enumerate(files) if data is None or index != files.index(data)]
    records: Any = read_records(data) if data else []
    responses = [record.response for record in records]
    if len({len(record.labels) / len(record.questions) for record in records} - {1}) and any(r.labels for r in records):
        raise KevError("No labels on some lines, though other lines have them")
    urls, models = url or [], list[str | None](model or [])
    named, logged = len(saved) + len(urls) + len(models), any(response is not None for response in responses)
    if data and named + logged == 1 and not models:
        models, named = [None], named + 1  # the default model is the candidate
    if named != 2 and not (named == 1 and logged):
        raise KevError(f"compare needs two sides, and got {named + logged}. See kev-mlx compare --help.")
    if data is None and (urls or models):
        raise KevError("A model or a server needs the requests too. Name their JSONL file first.")
    if not models and (base or dtype or bits or orders):
        raise KevError("--base, --dtype, --bits and --orders are for a local --model.")
    if api_key and len(api_key) != len(urls):
        raise KevError("Give one --api-key for each --url ('' for none), so that no server is sent another's key.")
    keys = list[str | None](api_key or [None, ""][: len(urls)])
    live: list[dict[str, Any]] = [
        {"url": address, "api_key": key, "url_model": name}
        for address, key, name in zip(urls, keys, _for_each("--url-model", url_model, urls), strict=True)
    ]
    local = {"url": None, "api_key": None, "url_model": None, "dtype": dtype, "bits": bits, "orders": orders}
    live += [local | {"model": m, "base": b} for m, b in zip(models, _for_each("--base", base, models), strict=True)]

    sides = [(f"the responses in {data}", logged_rows(data, records, responses))] if data and named == 1 else []
    sides += [
        (str(path), read_run(path) if _is_run(path) else logged_rows(path, records, read_answers(path, records)))
        for path in saved
    ]
    for options in live:
        assert data is not None
        with open_client(concurrency=concurrency, **options) as answerer:
            sides.append((answerer.name, answer_records(answerer, data, records)))
        del answerer  # or two models would be in memory at once

    (reference_name, reference), (candidate_name, candidate) = sides
    reference, candidate = paired(reference, candidate)
    comparison = compare_answers(reference, candidate, threshold)
    results: dict[str, Any] = {"reference": reference_name, "candidate": candidate_name}
    say(f"Reference: {reference_name}")
    say(f"Candidate: {candidate_name}")
    if reference[0].label is not None:
        counted = headline_only(reference)
        differences = paired_differences(counted, headline_only(candidate), macro=not micro)
        results |= {"average": "micro" if micro else "macro", "differences": differences}
        print_differences(differences)
        weighing = "pooled" if micro else "each task weighing equally (--micro pools them, as eval does)"
        say(f"On {len(counted):,} of {len(reference):,} questions, {weighing}. Noise is what chance could explain.")
    lines = {found.line for found in comparison.largest_disagreements}
    print_comparison(comparison, {record.line: record.state_text for record in records if record.line in lines})
    details = asdict(comparison)
    answerers.write_results(json, results | details.pop("overall") | details)


def _is_run(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _for_each(option: str, values: list[Value] | None, sides: Sequence[object]) -> Sequence[Value | None]:
    if not values:
        return [None] * len(sides)
    if not sides or len(values) not in (1, len(sides)):
        raise KevError(f"{option} is given {len(values)} times, for {len(sides)} sides that can use it.")
    return values * len(sides) if len(values) == 1 else values

"""`kev-mlx compare`: two models, wordings or saved runs on the same rows."""

from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Option

from kev_mlx.cli.options import Bits, Concurrency, Dtype, JsonFile, Orders, ReadGroup, with_groups
from kev_mlx.clients import KEY_VARIABLE
from kev_mlx.errors import KevError
from kev_mlx.records import Data

Sides = list[dict[str, Any]]


@with_groups
def compare(
    files: Annotated[
        list[Path], Argument(metavar="FILE...", help="The rows, then any saved runs (.json) or batch outputs (.jsonl).")
    ],
    model: Annotated[list[str] | None, Option("--model", "--run", metavar="MODEL", help="A local model.")] = None,
    url: Annotated[list[str] | None, Option("--url", metavar="URL", help="A System One server.")] = None,
    questions: Annotated[
        list[Path] | None, Option(metavar="FILE", help="JSON: the questions to ask. Twice, for two wordings.")
    ] = None,
    threshold: Annotated[
        float, Option(min=0, max=1, metavar="P", help="The reference's present threshold for automating a decision.")
    ] = 0.9,
    micro: Annotated[bool, Option("--micro", help="Pool all questions. Default: the mean over tasks.")] = False,
    json: JsonFile = None,
    base: Annotated[list[Path] | None, Option(metavar="DIR", help="A local base model, for each or for both.")] = None,
    dtype: Dtype = None,
    bits: Bits = None,
    orders: Orders = None,
    api_key: Annotated[
        list[str] | None, Option(metavar="KEY", help=f"One for each --url. Default: {KEY_VARIABLE}, for the first.")
    ] = None,
    url_model: Annotated[list[str] | None, Option(metavar="NAME", help="The model to ask each server for.")] = None,
    concurrency: Concurrency = None,
    *,
    read_options: ReadGroup,
) -> None:
    """Compare a candidate with a reference: with labels, which is better; without, where they disagree.

    The two sides are taken in this order, the reference first: responses logged beside the requests, files, servers,
    local models.

    \b
    Examples:
      kev-mlx compare before.json after.json
      kev-mlx compare export.csv --questions old.json --questions new.json
      kev-mlx compare labelled.jsonl --model 0.8b --model 4b
      kev-mlx compare jev-log.jsonl --model 4b
    """
    from kev_convert.files import ResultFile
    from kev_mlx.evaluation.compare import LOGGED, Side, compare
    from kev_mlx.evaluation.comparison import COMPARISON
    from kev_mlx.evaluation.saved import is_run
    from kev_mlx.records.dataset import read_records
    from kev_mlx.reports.comparison import print_comparison

    out = ResultFile(json, COMPARISON, [*files, *(questions or [])]) if json else None
    # The rows are in the first file that is not a saved run. A missing .json is taken for one, for its error's sake.
    not_runs = [path for path in files if not is_run(path) and (path.exists() or path.suffix != ".json")]
    data: Data | None = files.pop(files.index(not_runs[0])) if not_runs else None
    recorded: Sides = [{"answers": path} for path in files]
    servers: Sides = [{"url": address, "concurrency": concurrency} for address in url or []]
    models: Sides = [{"model": name} for name in model or []]
    two_wordings, named = len(questions or []) > 1, len(recorded + servers + models)
    if data is not None and named < 2 and not two_wordings:
        data = dataset = read_records(data, **read_options | {"questions": questions[0] if questions else None})
        if any(record.response is not None for record in dataset):
            recorded.insert(0, {"answers": LOGGED})
    lacks_a_side = len(recorded + servers) == (0 if two_wordings and not recorded else 1)
    if data is not None and not models and lacks_a_side:
        models = [{}]  # the default model

    if api_key and len(api_key) != len(servers):
        raise KevError("Give one --api-key for each --url ('' for none), so that no server is sent another's key.")
    if not models and (base or dtype or bits or orders):
        raise KevError("--base, --dtype, --bits and --orders are for a local --model.")
    _set_on_sides("api_key", api_key or [None, *[""] * len(servers)][: len(servers)], servers)
    _set_on_sides("url_model", url_model, servers)
    _set_on_sides("base", base, models)
    sides = recorded + servers + [side | {"dtype": dtype, "bits": bits, "orders": orders} for side in models]
    if two_wordings and len(sides) == 1:
        sides.append(dict(sides[0]))
    if len(sides) != 2:
        raise KevError(f"compare needs two sides, and got {len(sides)}. See kev-mlx compare --help.")
    _set_on_sides("questions", questions, sides)

    reference, candidate = cast(list[Side], sides)
    comparison = compare(reference, candidate, data, threshold=threshold, micro=micro, **read_options)
    print_comparison(comparison)
    if out:
        out.write(comparison.to_json())


def _set_on_sides(option: str, values: list[Any] | None, sides: Sides) -> None:
    """Set an option on each side. A single value applies to all of them; otherwise each takes its own."""
    if not values:
        return
    if not sides or len(values) not in (1, len(sides)):
        flag = "--" + option.replace("_", "-")
        raise KevError(f"{flag} is given {len(values)} times, for {len(sides)} sides that can use it.")
    for index, side in enumerate(sides):
        side[option] = values[index % len(values)]

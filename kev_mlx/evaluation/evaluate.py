"""`kev_mlx.evaluate`: answer labelled rows, and measure the answers."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Unpack

from kev_convert.console import say
from kev_convert.files import ResultFile
from kev_mlx.clients import Options, split_options
from kev_mlx.clients.opening import open_client
from kev_mlx.errors import KevError
from kev_mlx.evaluation.answering import answer_records, identify
from kev_mlx.evaluation.lock import ReadLock
from kev_mlx.evaluation.metrics import headline_only, source_groups
from kev_mlx.evaluation.order_check import check_order
from kev_mlx.evaluation.saved import SAVED_RUN, Run, is_run, read_run
from kev_mlx.evaluation.summary import Evaluation, summarize
from kev_mlx.protocol.render import RenderedQuestion
from kev_mlx.records import Data
from kev_mlx.records.dataset import Dataset, read_labelled
from kev_mlx.records.seen import join_digests, learned_by, seen_digests, without_seen


def evaluate(
    data: Data | Evaluation,
    *,
    error_budget: float | None = None,
    groups: Mapping[str, Sequence[str]] | None = None,
    order_check: int = 100,
    locked: bool = False,
    save: str | Path | None = None,
    **options: Unpack[Options],
) -> Evaluation:
    """Measure how often a model is right on labelled rows, and find a threshold for each question.

    `data` is a file, rows in memory, or a saved run or `Evaluation`, which is measured again without a model.
    `error_budget` is the share of automated answers that may be wrong: by default 0.05, or the earlier run's.
    `order_check` is how many rows to ask again with their options reordered. `save` is where to write the run.
    """
    if error_budget is not None and not 0 < error_budget < 1:
        raise KevError(f"--error-budget must be a share between 0 and 1, such as 0.05 for 5%, not {error_budget:g}.")
    sources = [Path(file) for file in (data, options.get("questions")) if isinstance(file, str | Path)]
    sources += data.sources if isinstance(data, Evaluation) else ()
    out = ResultFile(Path(save), SAVED_RUN, sources) if save else None
    lock = None
    if isinstance(data, Evaluation) or is_run(data):
        if extra := [name for name, value in {**options, "locked": locked}.items() if value]:
            raise KevError(f"A saved run is not answered again. Leave out: {', '.join(extra)}.")
        run = data.run.model_copy() if isinstance(data, Evaluation) else read_run(sources[0])
        dataset = data.dataset if isinstance(data, Evaluation) else None
    else:
        read_options, client_options = split_options(options)
        all_rows = read_labelled(data, **read_options)
        source_groups((record.source for record in headline_only(all_rows)), groups)
        with open_client(**client_options) as client:
            lock = ReadLock(client, all_rows)
            if locked:
                lock.require_unread()
            elif lock.path.exists():
                say("This checkpoint has had its one --locked read of this file. This is another.")
            seen = client.seen.all
            dataset = without_seen(all_rows, seen, learned_by(client.name))
            if client.stages and client_options.get("url"):
                say("A server does not say which rows its model was fitted on. Be sure that these are others.")
            scored = answer_records(client, dataset.name, dataset)
            ask_again = partial(answer_records, client, dataset.name, activity="Trying other option orders in")
            run = Run(
                **identify(client, dataset),
                data=dataset.name,
                columns=dataset.columns,
                wordings=_common_wordings(dataset),
                records=len(dataset),
                unlabelled=dataset.unlabelled,
                skipped=dataset.skipped + dataset.empty,
                seen=len(all_rows) - len(dataset),
                seen_digests=join_digests(frozenset().union(*(seen_digests(seen, row) for row in all_rows))),
                order_check=check_order(ask_again, headline_only(dataset), scored, order_check),
                rows=scored,
            )
    run.error_budget = error_budget or run.error_budget
    run.groups = {name: list(members) for name, members in (groups or run.groups).items()}
    evaluation = summarize(run, dataset, sources)
    with lock.record_read() if lock and locked else nullcontext():
        if out:
            out.write(evaluation.to_json())
    return evaluation


def _common_wordings(dataset: Dataset) -> dict[str, RenderedQuestion]:
    first: dict[str, RenderedQuestion] = {}
    varied = {name for record in dataset for name, q in record.questions.items() if first.setdefault(name, q) != q}
    return {name: question for name, question in first.items() if name not in varied}

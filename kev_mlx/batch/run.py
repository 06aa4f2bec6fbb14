"""Read, answer and write, as a stream."""

import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from itertools import islice, starmap
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from kev_convert.console import progress, say
from kev_mlx.batch.formats import JsonLayout, RowResult, SheetLayout, Thresholds, kept_fields
from kev_mlx.batch.job import BatchJob, request_key
from kev_mlx.batch.journal import Journal
from kev_mlx.clients import Options, split_options
from kev_mlx.clients.client import Client
from kev_mlx.clients.opening import open_client
from kev_mlx.errors import KevError
from kev_mlx.protocol.request import Request
from kev_mlx.records import Data
from kev_mlx.records.files import at_line
from kev_mlx.records.record import Record
from kev_mlx.records.table import BadRow, Table
from kev_mlx.records.writing import SHEET_FORMATS, encode_sheet, require_workbook_fits
from kev_mlx.text import listed

if TYPE_CHECKING:
    from kev_mlx.evaluation.summary import Evaluation

MOST_WAITING_ROWS = 4096

Answered = tuple[Record | BadRow, RowResult]


@dataclass
class BatchResult:
    identity: dict[str, Any]  # of the model
    rows: int
    answered: int = 0
    failed: int = 0
    resumed: int = 0  # of the answered, how many kept the answers of an earlier run
    seconds: float = 0.0


def answer_file(
    data: Data,
    out: str | Path | None = None,
    *,
    format: str | None = None,
    thresholds: "str | Path | Evaluation | None" = None,
    **options: Unpack[Options],
) -> BatchResult:
    """Answer every row into `out`, or onto standard output. Rows that an earlier run into `out` answered are kept."""
    read_options, client_options = split_options(options)
    out = None if out is None or str(out) == "-" else Path(out)
    format = _format(out, format)
    table = Table(data, **read_options)
    job = BatchJob(table, out) if out else None
    table.check()
    if not (rows := table.count()):
        raise KevError(f"{table.name} has no rows to answer.")
    if format == "xlsx":
        require_workbook_fits(rows)
    with open_client(**client_options) as client:
        limits = _thresholds(thresholds, table, client) if thresholds else {}
        result, began = BatchResult({}, rows), time.perf_counter()
        with job.open(client) if job else nullcontext():
            answered = _answer(table, client, job.journal if job else None, result)
            with closing(answered):
                write = job.write if job else _print
                for piece in _encode(answered, table, format, limits, staged=bool(client.stages), to_file=bool(job)):
                    write(piece)
        result.identity, result.seconds = client.identity(), time.perf_counter() - began
    return result


def _format(out: Path | None, given: str | None) -> str:
    suffix = out.suffix.lower()[1:].replace("ndjson", "jsonl") if out else given or "jsonl"
    if given and given != suffix:
        raise KevError("--format is for standard output. A file's format comes from its name.")
    if suffix not in ("jsonl", *SHEET_FORMATS) or (suffix == "xlsx" and not out):
        raise KevError("--out must end in .jsonl, .csv, .tsv or .xlsx." if out else "--format is jsonl, csv or tsv.")
    return suffix


def _thresholds(source: "str | Path | Evaluation", table: Table, client: Client) -> dict[str, float | None]:
    """Each question's threshold, from a run with this model, columns and wordings. None sends all to review."""
    from kev_mlx.evaluation.saved import SavedThresholds, read_thresholds

    found = Thresholds()
    if isinstance(source, str | Path):
        run, origin = read_thresholds(Path(source)), source
    else:
        run, origin = SavedThresholds.model_validate_json(source.to_json()), "The evaluation"
    for record in islice(table.good_records(), 1 if table.flat else None):  # flat rows all have the same questions
        run.require_same(client.fingerprint_for(record.request), table.state_columns if table.flat else [])
        unmeasured = record.questions.keys() - run.by_question.keys()
        found |= {name: None if name in unmeasured else run.of(name, q) for name, q in record.questions.items()}
    if found and not found.keys() & run.by_question.keys():
        raise KevError(f"{origin} measured none of these questions. Run `kev-mlx eval` with them.")
    if without := [name for name, threshold in found.items() if threshold is None]:
        say(f"{origin} has no threshold for {listed(without)}, so all those answers go to review.")
    return found


def _answer(table: Table, client: Client, journal: Journal | None, result: BatchResult) -> Generator[Answered]:
    """Each row with its response or error. Stores new answers in the journal, and keeps the counts in `result`."""

    def known(row: Record | BadRow) -> RowResult | None:
        if isinstance(row, BadRow):
            return row.error
        found = journal.find(request_key(client, row)) if journal else None
        result.resumed += found is not None
        return found

    with progress(f"Answering {result.rows:,} rows", result.rows) as advance:
        for row, outcome, is_new in _in_order(table.records(), known, client):
            if isinstance(outcome, KevError):
                result.failed += 1
                say(at_line(table.name, row.line, outcome))
            else:
                result.answered += 1
                if journal and is_new and isinstance(row, Record):
                    journal.add(request_key(client, row), outcome)
            yield row, outcome
            if journal:
                journal.commit()  # a workbook's rows are not written, and so not committed, until the end
            advance(1)


def _in_order(
    rows: Iterator[Record | BadRow], known: Callable[[Record | BadRow], RowResult | None], client: Client
) -> Iterator[tuple[Record | BadRow, RowResult, bool]]:
    """Each row in order, its outcome, and whether that is new. Only rows with no known outcome go to the client."""
    waiting: deque[tuple[Record | BadRow, RowResult | None]] = deque()
    more = True

    def unknown() -> Iterator[Request]:
        nonlocal more
        for row in rows:
            waiting.append((row, outcome := known(row)))
            if outcome is None and isinstance(row, Record):
                yield row.request
            elif len(waiting) >= MOST_WAITING_ROWS:
                return
        more = False

    def take_known() -> Iterator[tuple[Record | BadRow, RowResult, bool]]:
        while waiting and (outcome := waiting[0][1]) is not None:
            yield waiting.popleft()[0], outcome, False

    while more:
        with closing(client.answer(unknown())) as replies:
            for reply in replies:
                yield from take_known()
                yield waiting.popleft()[0], reply if isinstance(reply, KevError) else kept_fields(reply.response), True
                yield from take_known()
        yield from take_known()


def _encode(
    answered: Iterator[Answered], table: Table, format: str, thresholds: Thresholds, *, staged: bool, to_file: bool
) -> Iterator[bytes]:
    if format == "jsonl":
        yield from starmap(JsonLayout(table, thresholds).encode, answered)
        return
    layout = SheetLayout(table, thresholds, staged=staged)
    yield from encode_sheet(format, layout.header, starmap(layout.cells, answered), table.delimiter, bom=to_file)


def _print(piece: bytes) -> None:
    if hasattr(sys.stdout, "buffer"):
        sys.stdout.buffer.write(piece)
    else:  # a notebook's takes only text
        sys.stdout.write(piece.decode())
    sys.stdout.flush()

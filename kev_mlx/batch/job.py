"""An output file and the job that it belongs to: the same questions, columns and model, or a refusal."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from kev_convert.digests import sha256
from kev_convert.files import ResultFile, ResultKind, restrict
from kev_mlx.batch import migration
from kev_mlx.batch.journal import Journal, open_journal
from kev_mlx.clients.client import Client
from kev_mlx.errors import KevError
from kev_mlx.records.answers import job_file
from kev_mlx.records.files import read_object
from kev_mlx.records.record import Record, digest
from kev_mlx.records.table import Table

FORMAT = 2
ELSEWHERE = "Name another --out, or delete this one to start again."


def request_key(client: Client, record: Record) -> str:
    return f"{record.digest} {client.fingerprint_for(record.request)[:16]}"


class BatchJob:
    journal: Journal

    def __init__(self, table: Table, out: Path) -> None:
        """Makes every check that needs no model."""
        self._table, self._out, self._sources = table, out, table.files
        ResultFile(out, ResultKind("the output of a batch", lambda file: job_file(out).exists()), self._sources)
        self._job_file = ResultFile(job_file(out), ResultKind.json("a batch's job", "questions"), self._sources)
        earlier = self._earlier()
        if earlier.get("format", 1) > FORMAT:
            raise KevError(f"{out} was written by a newer kev-mlx. Upgrade, or name another --out.")
        if self._begun and (earlier.get("whole_rows") or ("format" not in earlier and not earlier.get("column"))):
            migration.read_whole_rows(table, out)

    @contextmanager
    def open(self, client: Client) -> Iterator[None]:
        with ExitStack() as self._closing:
            self.journal = self._closing.enter_context(open_journal(self._out, self._sources))
            self._file: BinaryIO | None = None
            self._claim(client)
            yield
            self.write(b"")

    def write(self, piece: bytes) -> None:
        """Append to the output, after noting the piece in the journal. A run's first piece replaces the old output."""
        if self._file is None:
            self._file = self._closing.enter_context(self._out.open("wb"))
            self.journal.forget_pieces()
        self.journal.add_piece(piece)
        self.journal.commit()
        self._file.write(piece)
        self._file.flush()

    @property
    def _begun(self) -> bool:
        return self._out.exists() and self._out.stat().st_size > 0

    def _earlier(self) -> dict[str, Any]:
        """The job of the earlier run, if its output is still there. Deleting the output starts a job again."""
        path = self._job_file.path
        return read_object(path) if self._out.exists() and path.exists() and path.stat().st_size else {}

    def _claim(self, client: Client) -> None:
        table, earlier = self._table, self._earlier()
        questions = table.template.questions if table.template else {}
        job = client.identity() | {
            "format": FORMAT,
            "input": sha256(table.files[0]) if table.files else None,
            "questions": digest({name: question.model_dump() for name, question in questions.items()}),
            "columns": table.state_columns if table.flat else None,
            "whole_rows": table.whole_rows,
        }
        changed = _differences(earlier, job) if "format" in earlier else migration.differences(earlier, job)
        has_answers = self.journal.earlier or "format" not in earlier  # a run may have failed at its first row
        if changed and self._begun and has_answers:
            raise KevError(f"{self._out} belongs to a batch that differs in: {', '.join(changed)}. {ELSEWHERE}")
        if changed:
            self.journal.forget_answers()
        if self._begun:
            self._require_replaceable_output(earlier, job, client)
        self.journal.commit()
        self._job_file.write(json.dumps(job, indent=2) + "\n")
        self._out.touch()
        restrict(self._out, self._sources)

    def _require_replaceable_output(self, earlier: dict[str, Any], job: dict[str, Any], client: Client) -> None:
        """Refuse an output whose replacement would lose something. The answers in one of format 1 join the journal."""
        with self._out.open("rb") as file:
            if "format" in earlier:
                intact = self.journal.wrote(file)
            else:
                intact = migration.import_output(file, self._table, self.journal, lambda r: request_key(client, r))
        if not intact:
            raise KevError(f"{self._out} has been changed since it was written, or its journal is lost. {ELSEWHERE}")
        same_file = job["input"] is not None and job["input"] == earlier["input"]
        answered_before = (self.journal.find(request_key(client, record)) for record in self._table.good_records())
        if self.journal.earlier and not same_file and not any(answered_before):
            raise KevError(f"{self._out} belongs to another input, with no row in common. {ELSEWHERE}")


def _differences(earlier: dict[str, Any], job: dict[str, Any]) -> list[str]:
    changed = [name for name in ("questions", "columns") if earlier.get(name) != job[name]]
    if earlier.get("fingerprint") != job["fingerprint"]:
        before = earlier.get("settings", {})
        changed += [name for name, value in job["settings"].items() if before.get(name) != value] or ["model"]
    return changed

"""Answer a file into a file, and carry on where an interrupted run stopped.

The output is its own record of progress. A small file beside it names the job that it belongs to.
"""

import fcntl
import os
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import tee
from pathlib import Path
from typing import Any, BinaryIO

from kev_convert.console import progress
from kev_convert.digests import sha256
from kev_convert.files import write_json
from kev_mlx.clients.answering import Answerer
from kev_mlx.errors import KevError
from kev_mlx.records.data import digest
from kev_mlx.records.files import at_line, read_object
from kev_mlx.records.inputs import Input
from kev_mlx.records.outputs import Format, format_for

ELSEWHERE = "Name another --out, or delete this one to start again."


@dataclass
class Tally:
    rows: int
    answered: int = 0
    failed: int = 0
    resumed: int = 0  # of those two, how many an earlier run wrote
    seconds: float = 0.0


class Batch:
    def __init__(self, source: Input, out: Path) -> None:
        """Makes every check that needs no model."""
        self._source, self._out, self._job_file = source, out, out.with_name(f"{out.name}.job")
        self._format: Format = format_for(out, source)
        if self._begun and not self._job_file.exists():
            raise KevError(f"{out} already exists, and is not the output of a batch that can be resumed. {ELSEWHERE}")
        self._rows = sum(1 for _ in source.lines())
        if not self._rows:
            raise KevError(f"{source.path} has no rows to answer.")

    def run(self, answerer: Answerer) -> Tally:
        tally, began = Tally(self._rows), time.perf_counter()
        with self._exclusive() as file:
            self._claim(self._job(answerer))
            entries, ahead = tee(self._source.entries(after_line=self._resume(file, tally)))
            replies, left = answerer.answer(entry.request for entry in ahead), tally.rows - tally.resumed
            with closing(replies), progress(f"Answering {left:,} of {tally.rows:,} rows", left) as advance:
                for entry, reply in zip(entries, replies, strict=True):
                    file.write(self._format.encode(entry, reply))
                    file.flush()
                    if isinstance(reply, KevError):
                        print(at_line(self._source.path, entry.line, reply), file=sys.stderr)
                        tally.failed += 1
                    else:
                        tally.answered += 1
                    advance(1)
        tally.seconds = time.perf_counter() - began
        return tally

    @property
    def _begun(self) -> bool:
        return self._out.exists() and self._out.stat().st_size > 0

    @contextmanager
    def _exclusive(self) -> Iterator[BinaryIO]:
        with self._out.open("a+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise KevError(f"Another batch is writing {self._out} now.") from None
            yield file

    def _job(self, answerer: Answerer) -> dict[str, Any]:
        questions = {name: question.model_dump() for name, question in (self._source.questions or {}).items()}
        job = {"input": sha256(self._source.path), "questions": digest(questions), "column": self._source.column}
        return job | {"model": answerer.checkpoint} | answerer.settings

    def _claim(self, job: dict[str, Any]) -> None:
        if not self._begun:
            write_json(self._job_file, job)
            return
        earlier = read_object(self._job_file)
        if changed := [name for name in job if earlier.get(name) != job[name]]:
            raise KevError(f"{self._out} belongs to a batch that differs in: {', '.join(changed)}. {ELSEWHERE}")

    def _resume(self, file: BinaryIO, tally: Tally) -> int:
        """Count the whole records, cut off a torn one, and return the last input line that is done."""
        header, expected, last = self._format.header, self._source.lines(), 0
        file.seek(0)
        start = file.read(size := len(header))
        try:
            if not header.startswith(start):
                raise ValueError("another header")
            for length, last, failed in self._format.whole_records(file):
                if last != next(expected, None):
                    raise ValueError("another row")
                size += length
                tally.failed += failed
                tally.answered += not failed
        except ValueError:
            raise KevError(f"{self._out} has been changed since the batch wrote it. {ELSEWHERE}") from None
        file.seek(0, os.SEEK_END)
        file.write(header[len(start) :])
        file.truncate(size)
        tally.resumed = tally.answered + tally.failed
        return last

"""Loops over records whose errors name the file and the line."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import TypeVar

from kev_convert.console import progress
from kev_mlx.errors import KevError
from kev_mlx.records.files import at_line, refuse_lines
from kev_mlx.records.record import Record

T = TypeVar("T")


def map_records(name: str, records: Iterable[Record], function: Callable[[Record], T]) -> list[T]:
    """Try every record, so that one error can name all those that fail."""
    values, errors = [], []
    for record in records:
        try:
            values.append(function(record))
        except KevError as error:
            errors.append((record.line, error))
    if errors:
        refuse_lines(name, errors)
    return values


def with_results(
    name: str, records: Sequence[Record], results: Generator[T | KevError], title: str
) -> Iterator[tuple[Record, T]]:
    """Each record with a model's result for it, under a progress bar. The first failure stops the run."""
    with closing(results), progress(title, len(records)) as advance:
        for record, result in zip(records, results, strict=True):
            if isinstance(result, KevError):
                raise KevError(at_line(name, record.line, result))
            yield record, result
            advance(1)

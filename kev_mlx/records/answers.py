"""The responses in a batch's output, each paired with the record that it answers."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kev_convert.digests import sha256
from kev_mlx.errors import KevError
from kev_mlx.records.dataset import Dataset
from kev_mlx.records.files import Source, at_line, read_object, refuse_lines
from kev_mlx.records.record import digest, own_id
from kev_mlx.records.rows import Objects


def job_file(out: Path) -> Path:
    return out.with_name(f"{out.name}.job")


def read_answers(path: Path, dataset: Dataset) -> list[Any]:
    """A response for each record, from JSONL. They are paired by content or by id, and never by position."""
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx"):
        raise KevError(f"{path} holds only the top answers. Have batch write .jsonl, which holds every probability.")
    lines: list[Mapping[str, Any]] = []
    for line, values in Objects.from_lines(Source(path)).rows():
        if isinstance(values, KevError):
            raise KevError(at_line(path, line, values))
        lines.append(values)
    wanted: list[Any]
    if any("digest" in line for line in lines):
        found, wanted = {line.get("digest"): line for line in lines}, [record.digest for record in dataset]
    elif _was_written_for(path, dataset):
        found, wanted = {line.get("line"): line for line in lines}, [record.line for record in dataset]
    else:
        ids = Counter(str(own_id(line)) for line in lines)
        if (
            job_file(path).exists()
            or "None" in ids
            or len(ids) < len(lines)
            or len({r.id for r in dataset}) < len(dataset)
        ):
            raise KevError(
                f"Nothing shows which request of {dataset.name} each response in {path} answers. Run batch on this "
                "file, give every request and its response an `id` of their own, or log each beside its request."
            )
        found, wanted = {str(own_id(line)): line for line in lines}, [record.id for record in dataset]
    errors = [
        (record.line, KevError(f"{path} has no answer to this state and these questions"))
        for record, key in zip(dataset, wanted, strict=True)
        if key not in found or "error" in found[key]
    ]
    if errors:
        refuse_lines(dataset.name, errors)
    return [found[key].get("response", found[key]) for key in wanted]


def _was_written_for(path: Path, dataset: Dataset) -> bool:
    """Outputs of format 1 have no digests, but their job names the very file of requests."""
    job = read_object(job_file(path)) if job_file(path).exists() else {}
    return bool(dataset.path and job.get("input") == sha256(dataset.path) and job.get("questions") == digest({}))

"""The responses in a batch's output, each paired with the record that it answers."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from kev_convert.digests import sha256
from kev_mlx.errors import KevError
from kev_mlx.records.dataset import Dataset
from kev_mlx.records.files import InputFile, at_line, read_object, refuse_lines
from kev_mlx.records.record import digest, read_id
from kev_mlx.records.rows import ObjectRows


def job_file(out: Path) -> Path:
    return out.with_name(f"{out.name}.job")


def read_answers(path: Path, dataset: Dataset) -> Dataset:
    """The records with their responses in a JSONL file, paired by content or by id, and never by position."""
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx"):
        raise KevError(f"{path} holds only the top answers. Have batch write .jsonl, which holds every probability.")
    lines: list[Mapping[str, Any]] = []
    for line, values in ObjectRows.from_lines(InputFile(path)).rows():
        if isinstance(values, KevError):
            raise KevError(at_line(path, line, values))
        lines.append(values)
    wanted: list[Any]
    if any("digest" in line for line in lines):
        found, wanted = {line.get("digest"): line for line in lines}, [record.digest for record in dataset]
    elif _job_names_input(path, dataset):
        found, wanted = {line.get("line"): line for line in lines}, [record.line for record in dataset]
    else:
        ids = Counter(str(read_id(line)) for line in lines)
        unique = "None" not in ids and len(ids) == len(lines) and len({r.id for r in dataset}) == len(dataset)
        if job_file(path).exists() or not unique:
            raise KevError(
                f"Nothing shows which request of {dataset.name} each response in {path} answers. Run batch on this "
                "file, give every request and its response an `id` of their own, or log each beside its request."
            )
        found, wanted = {str(read_id(line)): line for line in lines}, [record.id for record in dataset]
    errors = [
        (record.line, KevError(f"{path} has no answer to this state and these questions"))
        for record, key in zip(dataset, wanted, strict=True)
        if key not in found or "error" in found[key]
    ]
    if errors:
        refuse_lines(dataset.name, errors)
    responses = (found[key].get("response", found[key]) for key in wanted)
    records = [replace(record, response=response) for record, response in zip(dataset, responses, strict=True)]
    return replace(dataset, records=records)


def _job_names_input(path: Path, dataset: Dataset) -> bool:
    """Whether the output's job names this very input file. Outputs of format 1 have no digests to pair by."""
    job = read_object(job_file(path)) if job_file(path).exists() else {}
    return job.get("input") in [sha256(file) for file in dataset.files] and job.get("questions") == digest({})

"""`kev.json`: what a converted folder says about itself."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from kev_convert.errors import CheckpointError
from kev_convert.files import write_json
from kev_convert.formats.head import DEMO_BASE, checked_temperature
from kev_convert.formats.precision import GROUP_SIZE, Precision
from kev_convert.formats.reading import damaged, read_versioned, validated

MANIFEST = "kev.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Check:
    """The largest change in each question's probabilities, against the unquantized model in fp32."""

    questions: int
    worst: float
    mean: float
    changed_answers: int
    reference: str = "float32"  # the type that the reference's weights had been rounded to


@dataclass(frozen=True)
class Provenance:
    repo: str | None = None
    commit: str | None = None
    base_commit: str | None = None
    head_sha256: str | None = None
    adapter_sha256: str | None = None
    lora_scale: float = 1.0
    rounded_to: str | None = None  # a 16-bit type that the weights went through before the present one
    converter: str | None = None


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format_version: int = FORMAT_VERSION
    source: str
    base: str
    base_revision: str | None = None
    lora: int
    release_date: str
    temperature: float
    temperature_fit: dict[str, Any] | None = None
    dtype: str
    bits: int | None = None
    group_size: int = GROUP_SIZE
    check: Check | None = None
    provenance: Provenance = field(default_factory=Provenance)
    sha256: dict[str, str] = field(default_factory=dict)  # of each file that decides the answers; 0.1.0 wrote none

    @property
    def precision(self) -> Precision:
        return Precision(self.dtype, self.bits)

    @property
    def is_demo(self) -> bool:
        return self.base == DEMO_BASE


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    saved = read_versioned(path, FORMAT_VERSION, "convert the model again from its source")
    manifest = validated(TypeAdapter(Manifest), saved, path)
    try:
        Precision(manifest.dtype, manifest.bits)
    except CheckpointError as error:
        raise damaged(path, error) from None
    checked_temperature(manifest.temperature, path)
    return manifest


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_json(folder / MANIFEST, asdict(manifest))

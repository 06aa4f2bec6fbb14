"""Where a served model comes from, and how to tell that it has changed."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from threading import Thread

from kev_convert import Converted
from kev_convert.checkpoint import trained_digests
from kev_convert.store.budget import weight_bytes
from kev_convert.store.origin import locate, stamp
from kev_kernels.home import home
from kev_mlx.errors import CheckpointError, KevError
from kev_mlx.kev import Kev
from kev_mlx.loading import ResolvedModel, open_model, resolve_model
from kev_mlx.settings import Settings
from kev_server.log import log


@dataclass
class ModelSource:
    model: str  # as the user named it
    base: Path | None
    bits: int | None
    settings: Settings
    _trained: dict[str, str] = field(default_factory=dict)  # `trained_digests`, when a release was last resolved

    def resolve(self) -> ResolvedModel:
        """A release has no checksums. But training changes all its weights, so if only some did, it is half copied."""
        location, trained = locate(self.model), {}
        with suppress(CheckpointError):  # it is not a release, or it is damaged, which `resolve_model` will explain
            trained = trained_digests(location) if isinstance(location, Path) else {}
        if trained != self._trained and (unchanged := trained.items() & self._trained.items()):
            raise CheckpointError(
                f"{location} has new weights, but the same {min(unchanged)[0]}, so it seems to be half copied. "
                "Finish the copy or, if it is complete, restart the server."
            )
        resolved = resolve_model(self.model, self.base, self.settings.dtype, self.bits)
        self._trained = trained
        return resolved

    def stamp(self) -> str | None:
        """Changes when the folder's model does, or when a link to it is moved. None if there is no such folder."""
        try:
            location = locate(self.model)
            return f"{location} {stamp(location)}" if isinstance(location, Path) else None
        except (KevError, OSError):
            return None

    def open(self, resolved: ResolvedModel) -> Kev:
        """Load the model. `resolved` keeps no file open, and can be loaded again while its files are unchanged."""
        own = resolved._replace(models=[replace(converted) for converted in resolved.models])
        kev = open_model(own, self.settings)
        for converted in own.models:
            if not converted.folder.is_relative_to(home().resolve()):
                Thread(target=_detach, args=(converted,), name="model-detacher", daemon=True).start()
        return kev


def weights_of(resolved: ResolvedModel) -> dict[str, int]:
    """The bytes of each model's weights, by fingerprint. Models that have the same weights share one copy."""
    return {model.fingerprint: weight_bytes(model.geometry, model.manifest.precision) for model in resolved.models}


def is_same(one: ResolvedModel, other: ResolvedModel) -> bool:
    return (one.models, one.fit_fingerprint) == (other.models, other.fit_fingerprint)


def _detach(converted: Converted) -> None:
    """The embedding table is read from disk as it is needed, and a user may copy another model over it."""
    try:
        converted.embedding().detach()
    except (KevError, OSError) as error:
        log.warning("If %s is overwritten, its requests will wait for the new model: %s", converted.folder, error)

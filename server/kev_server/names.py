"""The names that models answer to. None shows a local path."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from kev_convert import RELEASES, Manifest, release_name
from kev_convert.store.origin import HubId, locate
from kev_mlx.errors import KevError
from kev_server.config import absolute

ALIASES = ("kev-latest", "jev-latest")  # of the default model
# Gateways put their own prefixes before Jev's names: typesafe/jev-1.13, ~typesafe/jev-latest, typesafe-ai/jev.
MEANS_DEFAULT = re.compile(r"|(.*[/:.~]|typesafe[-_])?(kev-latest|jev([-_.:@].*)?)", re.IGNORECASE)


def name_models(models: Sequence[str]) -> dict[str, str]:
    """Each model by the name that requests will use. Touches no network, so a mistyped one fails at once.

    A folder's path is made absolute. Otherwise, once it was deleted, `runs/mine` would be taken for a Hub id.
    """
    named: dict[str, str] = {}
    for model in models:
        name = public_name(model)
        if named and name.lower() in (*ALIASES, *map(str.lower, named)):
            raise KevError(
                f"Two models would answer to the name {name!r}. A folder is served under its own name: "
                "rename it, or give a symbolic link with another name."
            )
        named[name] = absolute(model) if locate(model) == Path(model).expanduser().resolve() else model
    return named


def public_name(model: str) -> str:
    if not is_hub_id(model):
        return Path(os.path.abspath(os.path.expanduser(model))).name  # noqa: PTH100, PTH111  (a link keeps its name)
    if release := release_name(model):
        revision = model.partition("@")[2]
        return f"kev-{release}" if revision in ("", RELEASES[release].revision) else f"kev-{release}@{revision}"
    return model


def is_hub_id(model: str) -> bool:
    with suppress(KevError):  # it was a folder, which has been renamed or deleted
        return isinstance(locate(model), HubId)
    return False


def is_release(wanted: str, name: str, manifest: Manifest) -> bool:
    """Whether the model served as `name` is the Kev release that `wanted` names, at the revision that it names."""
    if (release := release_name(wanted)) is None:
        return False
    source, origin = RELEASES[release], manifest.provenance
    if release != release_name(name) and (origin.repo, manifest.base) != (source.repo, source.base):
        return False
    revision = wanted.partition("@")[2]
    if revision in ("", name.partition("@")[2]) or release != release_name(wanted.partition("@")[0]):
        return True
    return (origin.commit or "").startswith(revision)

"""The names that `kev_convert` exports, imported when one of them is first used."""

# ruff: noqa: F401

from kev_convert.backbone import ArrayWeights, open_base
from kev_convert.calibrated import save_calibrated
from kev_convert.checkpoint import Checkpoint, open_checkpoint, write_release
from kev_convert.converted import Converted
from kev_convert.errors import CheckpointError
from kev_convert.files import home
from kev_convert.formats.adapter import Adapter
from kev_convert.formats.config import geometry_config, read_geometry
from kev_convert.formats.head import Head
from kev_convert.formats.manifest import Check, Manifest
from kev_convert.formats.precision import Precision
from kev_convert.formats.tensors import Weights
from kev_convert.geometry import Geometry
from kev_convert.resolving import convert, find_converted, open_source, resolve
from kev_convert.store.budget import default_dtype, default_model, memory_needed, usable_memory
from kev_convert.store.releases import RELEASES, release_name
from kev_convert.synthetic import RandomModel

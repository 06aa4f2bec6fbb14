"""Seeded random models of any geometry, for benchmarks and tests: on disk as a release, or in memory."""

import math
import zlib
from functools import cached_property
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from kev_convert.backbone import write_backbone
from kev_convert.checkpoint import write_release
from kev_convert.files import new_folder
from kev_convert.formats.adapter import Adapter
from kev_convert.formats.head import Head, head_shapes
from kev_convert.formats.tensors import ALL, Array, row_blocks
from kev_convert.formats.tokenizer import write_tokenizer
from kev_convert.geometry import EMBEDDING, Geometry

_RANK, _HEAD_DIM = 16, 256


def _uniform(seed: int, name: str, shape: tuple[int, ...], bound: float, rows: slice = ALL) -> Array:
    """Rows of a tensor within about ±bound: a random byte times a power of two, so exact in bf16 and cheap to draw."""
    start, stop, _ = rows.indices(shape[0])
    width = math.prod(shape[1:])
    skipped, first = divmod(start * width, 8)
    count = (stop - start) * width
    generator = np.random.PCG64([seed, zlib.crc32(name.encode())]).advance(skipped)
    values = generator.random_raw((first + count + 7) // 8).view(np.int8)[first : first + count].astype(np.float32)
    values *= 2.0 ** (round(math.log2(bound)) - 7)
    return values.reshape(stop - start, *shape[1:])


class _RandomBase:
    """Scaled so that every layer matters and nothing saturates: activations stay near 1 at any width or depth."""

    def __init__(self, geometry: Geometry, seed: int) -> None:
        self.geometry, self.seed, self.shapes = geometry, seed, geometry.tensor_shapes()

    def read(self, name: str, rows: slice = ALL) -> Array:
        shape = self.shapes[name]
        if name.endswith("norm.weight"):
            return 1 + np.round(_uniform(self.seed, name, shape, 32, rows)) / 128
        if name.endswith("dt_bias"):  # slow decay, so that the recurrent state carries far
            return np.round(_uniform(self.seed, name, shape, 32, rows)) / 16 - 4
        bound = 1.0 if name == EMBEDDING or len(shape) == 1 else math.sqrt(3 / shape[1])
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
            bound /= math.sqrt(len(self.geometry.layer_types))
        return _uniform(self.seed, name, shape, bound, rows)


class RandomModel:
    """A base, a rank-16 adapter on every projection, and a head."""

    def __init__(self, geometry: Geometry, seed: int = 0) -> None:
        self.geometry, self.seed, self.base = geometry, seed, _RandomBase(geometry, seed)

    @cached_property
    def adapter(self) -> Adapter:
        pairs = {
            name.removesuffix(".weight"): (
                _uniform(self.seed, f"{name}.A", (_RANK, shape[1]), math.sqrt(3 / shape[1])),
                _uniform(self.seed, f"{name}.B", (shape[0], _RANK), 0.02),
            )
            for name, shape in self.base.shapes.items()
            if len(shape) == 2 and name != EMBEDDING
        }
        return Adapter(pairs, scale=2.0)

    @cached_property
    def head_tensors(self) -> dict[str, Array]:
        hidden = self.geometry.hidden_size
        shapes = head_shapes(_HEAD_DIM, hidden)
        return {name: _uniform(self.seed, name, shape, math.sqrt(3 / hidden)) for name, shape in shapes.items()}

    def read(self, name: str, rows: slice = ALL) -> Array:
        return self.adapter.merged(name, rows, self.base.read(name, rows))

    def write(self, folder: Path, tokenizer: Tokenizer, *, full: bool = False) -> Path:
        """Write `folder/checkpoint`, which is returned, and the base that it names, `folder/base`.

        With `full` there is no base: the checkpoint holds the merged weights, rounded to bf16.
        """
        base = folder.resolve() / "base"
        if not full:
            with new_folder(base) as draft:
                write_backbone(draft, self.base, as_base=True)
                write_tokenizer(draft, tokenizer)
        head = Head(self.head_tensors, "random weights" if full else str(base))
        write_release(folder / "checkpoint", head, tokenizer, self if full else self.adapter)
        return folder / "checkpoint"

    def embedding(self, dtype: str = "float32") -> Array:
        """What `Converted.embedding` would give, without a file."""
        table = np.empty(self.base.shapes[EMBEDDING], dtype)
        for rows in row_blocks(table.shape):
            table[rows] = self.read(EMBEDDING, rows)
        return table

"""The model under test: one set of weights, random or real, from which every engine is built."""

import gc
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, product
from string import ascii_lowercase
from typing import Any, Self

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from kev_convert import Converted, Geometry, Manifest, Precision, RandomModel
from kev_convert.formats.precision import to_mlx
from kev_convert.geometry import EMBEDDING
from kev_mlx.engine import on_mlx_thread
from kev_mlx.models import Backbone, DiskEmbedding
from kev_mlx.protocol.encoder import DELIMITERS

VOCABULARY = 4096  # of a random model in memory: a pass only gathers rows of the table, so its height costs no time
DRAWING_THREADS = 4


@dataclass(frozen=True)
class BenchModel:
    geometry: Geometry
    manifest: Manifest
    tokenizer: Tokenizer
    embedding: NDArray[Any]
    head: dict[str, NDArray[Any]]
    weights: dict[str, mx.array]  # all but the embedding table

    @classmethod
    def random(cls, geometry: Geometry, dtype: str) -> Self:
        """The values are exact in float16 and in bfloat16, so engines of either type hold the very same weights."""
        base, precision = RandomModel(replace(geometry, vocab_size=VOCABULARY)).base, Precision(dtype)
        names = [name for name in base.shapes if name != EMBEDDING]

        def draw() -> dict[str, mx.array]:
            with ThreadPoolExecutor(DRAWING_THREADS) as pool:
                tensors = pool.map(lambda name: list(precision.encode(name, base.read(name))), names)
                return {name: to_mlx(values) for name, values in chain.from_iterable(tensors)}

        return cls.with_weights(on_mlx_thread(draw), geometry, dtype)

    @classmethod
    def with_weights(cls, weights: dict[str, mx.array], geometry: Geometry, dtype: str) -> Self:
        """These weights, with a random head and a small random vocabulary."""
        model = RandomModel(replace(geometry, vocab_size=VOCABULARY))
        manifest = Manifest(source="random", base="random", lora=0, release_date="", temperature=1.0, dtype=dtype)
        tokenizer = word_tokenizer(VOCABULARY)
        return cls(model.geometry, manifest, tokenizer, model.embedding(dtype), model.head_tensors, weights)

    @classmethod
    def converted(cls, model: Converted) -> Self:
        weights, embedding = on_mlx_thread(model.weights), np.asarray(model.embedding())
        return cls(model.geometry, model.manifest, model.tokenizer(), embedding, model.head_tensors, weights)

    @property
    def weight_bytes(self) -> int:
        return sum(array.nbytes for array in self.weights.values())

    def backbone(self) -> Backbone:
        return Backbone(self.geometry, DiskEmbedding(self.embedding), self.weights, self.manifest.bits)

    def cut(self, layers: int) -> Self:
        geometry = first_layers(self.geometry, layers)
        wanted = self.manifest.precision.plan(geometry)
        return replace(self, geometry=geometry, weights={k: v for k, v in self.weights.items() if k in wanted})

    def numpy_weights(self) -> Iterator[tuple[str, NDArray[np.float32]]]:
        """The weights in fp32, one at a time, for an engine in another process."""

        def widen(array: mx.array) -> NDArray[np.float32]:
            return np.array(array.astype(mx.float32))

        yield EMBEDDING, np.array(self.embedding, np.float32)
        for name, array in self.weights.items():
            yield name, on_mlx_thread(partial(widen, array))


def first_layers(geometry: Geometry, layers: int | None) -> Geometry:
    return replace(geometry, layer_types=geometry.layer_types[:layers])


def word_tokenizer(size: int) -> Tokenizer:
    """A byte-level BPE, like Qwen's, of `size` entries. Its words are a space and then a, b, ... aa, ab, ..."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    answers = [("n", "o"), ("y", "e"), ("ye", "s")]
    spellings = ("Ġ" + "".join(letters) for n in range(1, 5) for letters in product(ascii_lowercase, repeat=n))
    words = islice(spellings, size - len(alphabet) - len(answers) - len(DELIMITERS))
    merges = [*((word[:-1], word[-1]) for word in words), *answers]
    entries = [*alphabet, *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({entry: token for token, entry in enumerate(entries)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(DELIMITERS))
    return tokenizer


def release_memory() -> None:
    """Give back the models that have gone out of use, before the next is built."""
    on_mlx_thread(gc.collect)
    on_mlx_thread(mx.clear_cache)

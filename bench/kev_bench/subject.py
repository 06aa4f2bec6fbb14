"""The model under test: one set of weights, random or real, from which every engine is built."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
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
from kev_kernels.choice import choose_route
from kev_kernels.route import Route
from kev_mlx.engine import Engine, on_mlx_thread
from kev_mlx.kev import Kev
from kev_mlx.loading import start_engine
from kev_mlx.models import Backbone, DiskEmbedding
from kev_mlx.protocol.encoder import DELIMITERS, Encoder
from kev_mlx.settings import Settings

VOCABULARY = 4096  # of a random model in memory: a pass only gathers rows of the table, so its height costs no time
DRAWING_THREADS = 4


@dataclass(frozen=True)
class Subject:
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

        return cls.around(on_mlx_thread(draw), geometry, dtype)

    @classmethod
    def around(cls, weights: dict[str, mx.array], geometry: Geometry, dtype: str) -> Self:
        """These weights, with a random head and a small random vocabulary."""
        model = RandomModel(replace(geometry, vocab_size=VOCABULARY))
        manifest = Manifest(source="random", base="random", lora=0, release_date="", temperature=1.0, dtype=dtype)
        tokenizer = word_tokenizer(VOCABULARY)
        return cls(model.geometry, manifest, tokenizer, model.embedding(dtype), model.head_tensors, weights)

    @classmethod
    def converted(cls, model: Converted, geometry: Geometry) -> Self:
        """`geometry` is the model's own, or that of its first layers."""
        wanted = model.manifest.precision.plan(geometry)
        weights = on_mlx_thread(lambda: {name: array for name, array in model.weights().items() if name in wanted})
        return cls(
            geometry, model.manifest, model.tokenizer(), np.asarray(model.embedding()), model.head_tensors, weights
        )

    @property
    def weight_bytes(self) -> int:
        return sum(array.nbytes for array in self.weights.values())

    def start(self, route: Route | None = None) -> Kev:
        """Our engine, as `kev_mlx.load` starts it."""
        settings, dtype = Settings.from_environment(), getattr(mx, self.manifest.dtype)
        chosen = route or choose_route(self.geometry.kernel_shapes(), dtype)

        def build() -> Engine:
            backbone = Backbone(self.geometry, DiskEmbedding(self.embedding), self.weights, self.manifest.bits)
            head = {name: mx.array(tensor) for name, tensor in self.head.items()}
            return start_engine(backbone, head, dtype, chosen, settings)

        return Kev(self.manifest, settings, Encoder(self.tokenizer), on_mlx_thread(build))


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

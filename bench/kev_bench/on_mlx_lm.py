"""Upstream's method on mlx-lm's own model and cache classes. Use all of it on the MLX thread."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from kev_bench.model import BenchModel
from kev_bench.two_pass import Tokens, TwoPass
from kev_convert import geometry_config
from kev_convert.formats.precision import to_mlx
from kev_convert.geometry import EMBEDDING
from kev_kernels.device import on_gpu
from kev_kernels.tree import Floats


class OnMlxLm(TwoPass):
    def __init__(self, model: BenchModel, dtype: str) -> None:
        super().__init__()
        if not (on_gpu() or shutil.which("g++")):
            mx.disable_compile()  # on a CPU, mlx-lm's compiled functions need a C++ compiler
        classes = import_module(f"mlx_lm.models.{model.geometry.architecture}")
        self._language_model = classes.Model(classes.ModelArgs.from_dict(geometry_config(model.geometry)))
        self._language_model.eval()  # in training mode DeltaNet does without its kernel
        self.backbone = self._language_model.model  # Kev has no use for the LM head

        weights = model.weights | {EMBEDDING: to_mlx(np.asarray(model.embedding))}
        if bits := model.manifest.bits:
            nn.quantize(
                self.backbone,
                model.manifest.group_size,
                bits,
                class_predicate=lambda name, _: f"{name}.scales" in weights,
            )
        for name, array in weights.items():
            if array.dtype != mx.uint32 and not name.endswith("A_log"):  # which mlx-lm keeps in fp32
                weights[name] = array.astype(getattr(mx, dtype))
        self.backbone.load_weights(list(weights.items()))
        mx.eval(self.backbone.parameters())
        self.weight_bytes = sum(array.nbytes for array in weights.values())

    def read_state(self, chunks: list[Tokens]) -> Any:
        cache = make_prompt_cache(self._language_model)
        for chunk in chunks:
            self.backbone(mx.array(chunk[None]), cache=cache)
            mx.eval([layer.state for layer in cache])  # not the output, so the last layer stops at its keys and values
        return cache

    def read_questions(self, cache: Any, tokens: Tokens, rows: list[int], offsets: list[int]) -> Floats:
        copies = [layer.merge([layer] * len(tokens)) for layer in cache]
        hidden = self.backbone(mx.array(tokens), cache=copies)[mx.array(rows), mx.array(offsets)].astype(mx.float32)
        mx.eval(hidden)
        return np.array(hidden)


@contextmanager
def without_token_loop() -> Iterator[None]:
    """Replace mlx-lm's per-token CPU loop by what its Metal kernel allocates: two outputs. Answers are then wrong."""

    def outputs_only(
        q: mx.array, k: mx.array, v: mx.array, g: mx.array, beta: mx.array, state: mx.array, mask: None
    ) -> Any:
        outputs = [v * beta[..., None], state * g[:, -1, :, None, None]]
        return mx.depends(outputs, [q, k, v, g, beta, state])

    with patch("mlx_lm.models.gated_delta.gated_delta_ops", outputs_only):
        yield

"""How far a converted model's probabilities are from those of the unquantized model in fp32.

Both models go through the ordinary forward pass with one layer in memory at a time, so neither has to fit.
"""

import json
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any

import mlx.core as mx
import numpy as np

from kev_convert import Check, Checkpoint, Converted, Weights
from kev_convert.geometry import EMBEDDING
from kev_kernels.tree import Indices, Tree
from kev_mlx.arrays import Doubles, softmax
from kev_mlx.engine import on_mlx_thread
from kev_mlx.errors import KevError
from kev_mlx.models import Backbone, PointerHead
from kev_mlx.models.backbone import LayerRunner
from kev_mlx.models.layers import Hidden, Layer, LayerState, PassContext
from kev_mlx.models.prompts import option_counts, prompt_tree
from kev_mlx.protocol.encoder import Encoder
from kev_mlx.protocol.render import render_questions
from kev_mlx.protocol.request import Request


def shipped_requests() -> list[dict[str, Any]]:
    """The requests of the check: model-written, unlabelled, and often ambiguous, since a sure answer hides errors."""
    lines = files("kev_mlx.evaluation").joinpath("fidelity_requests.jsonl").read_bytes().splitlines()
    return [json.loads(line) for line in lines]


def measure(
    converted: Converted, source: Checkpoint | Converted, on_layer: Callable[[], object] = lambda: None
) -> Check:
    """Compare a model with what it was converted from. `on_layer` is called after each layer of each model."""
    reference = _reference_type(converted, source)
    encoder, requests = Encoder(converted.tokenizer()), map(Request.parse, shipped_requests())
    prompts = [encoder.encode(request.state, render_questions(request.questions)) for request in requests]
    tree, counts = prompt_tree(prompts), option_counts(prompts)

    def run_and_drop(layer: Layer, hidden: Hidden, context: PassContext) -> tuple[Hidden, None]:
        hidden, _ = layer(hidden, context)
        mx.eval(hidden)
        layer.clear()
        mx.clear_cache()
        on_layer()
        return hidden, None

    def result(dtype: mx.Dtype) -> list[Doubles]:
        backbone = Backbone.from_converted(converted)  # lazy: a layer is read when it first runs
        return _probabilities(converted, counts, backbone(tree, dtype, run_layer=run_and_drop).readouts)

    def both() -> tuple[list[Doubles], list[Doubles]]:
        actual = result(getattr(mx, converted.manifest.dtype))
        if not np.isfinite(np.concatenate(actual)).all():  # as the engine does when fp16 overflows
            actual = result(mx.float32)
        return _probabilities(converted, counts, _reference_readouts(source, tree, run_and_drop)), actual

    expected, actual = on_mlx_thread(both)
    converted.require_unchanged()
    source.require_unchanged()
    return compare(expected, actual, reference)


def compare(expected: Sequence[Doubles], actual: Sequence[Doubles], reference: str = "float32") -> Check:
    pairs = list(zip(expected, actual, strict=True))
    changes = np.array([np.abs(before - after).max() for before, after in pairs])
    if not np.isfinite(changes).all():
        raise KevError("The model's answers are not finite, even in float32. Its weights are damaged.")
    changed = sum(int(before.argmax() != after.argmax()) for before, after in pairs)
    return Check(len(pairs), float(changes.max()), float(changes.mean()), changed, reference)


def _reference_type(converted: Converted, source: Checkpoint | Converted) -> str:
    if isinstance(source, Checkpoint):
        made_from = converted.manifest.provenance
        if source.digests() != (made_from.head_sha256, made_from.adapter_sha256):
            name = converted.manifest.source
            raise KevError(f"{name} has changed since it was converted. Run `kev-mlx models --refresh {name}`.")
        return "float32"
    if source.manifest.bits:
        raise KevError(
            f"{source.folder} is itself quantized, so there is nothing to check it against. "
            f"Run --check on the model it came from, {source.manifest.source}."
        )
    return source.manifest.provenance.rounded_to or source.manifest.dtype


def _probabilities(converted: Converted, counts: list[int], readouts: mx.array) -> list[Doubles]:
    logits = np.array(PointerHead.from_weights(converted.head_tensors)(readouts, counts), np.float64)
    with np.errstate(invalid="ignore"):
        return [softmax(part / converted.manifest.temperature) for part in np.split(logits, np.cumsum(counts[:-1]))]


def _reference_readouts(source: Weights, tree: Tree, run_layer: LayerRunner) -> mx.array:
    def embed(tokens: Indices) -> mx.array:
        return mx.array(np.concatenate([source.read(EMBEDDING, slice(token, token + 1)) for token in tokens.tolist()]))

    def load_and_run(layer: Layer, hidden: Hidden, context: PassContext) -> tuple[Hidden, LayerState]:
        prefix = f"layers.{layer.number}."
        names = [name for name in source.geometry.tensor_shapes() if name.startswith(prefix)]
        layer.load_weights([(name.removeprefix(prefix), mx.array(source.read(name))) for name in names])
        return run_layer(layer, hidden, context)

    backbone = Backbone(source.geometry, embed)
    backbone.norm.weight = mx.array(source.read("norm.weight"))
    return backbone(tree, run_layer=load_and_run).readouts

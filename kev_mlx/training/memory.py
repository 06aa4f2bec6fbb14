"""Estimates of a run's memory: whether it fits, and which passes must recompute their layers to do so."""

import math
from collections.abc import Sequence

import mlx.core as mx

from kev_convert import Geometry, Precision, usable_memory
from kev_convert.store.budget import gigabytes, weight_bytes
from kev_mlx.errors import KevError
from kev_mlx.protocol.encoder import Prompt
from kev_mlx.training.adapters import projections
from kev_mlx.training.recipe import Recipe

COPIES = 7  # of what is trained: itself and Adam's two moments, before and after a step, and its gradient


def pass_bytes(geometry: Geometry, prompts: Sequence[Prompt], recompute: bool) -> int:
    """The memory that a pass holds for its backward pass. The factors are fitted to peaks measured in fp32."""
    tokens = sum(prompt.tokens for prompt in prompts)
    pairs = sum(
        len(prompt.state) ** 2 // 2 + sum(len(b.tokens) * (len(prompt.state) + len(b.tokens)) for b in prompt.branches)
        for prompt in prompts
    )
    mixers = {"full_attention": geometry.query_heads * (6 * tokens * geometry.head_dim + 2 * pairs)}
    if delta := geometry.delta:
        mixers["linear_attention"] = tokens * (8 * delta.channels + 16 * delta.value_heads * delta.value_dim)
    layers = [mixers[kind] + tokens * 7 * (geometry.hidden_size + geometry.mlp_size) for kind in geometry.layer_types]
    kept = len(layers) * 2 * tokens * geometry.hidden_size + max(layers) if recompute else sum(layers)
    return 4 * (kept + max(layers) // 2)


def needs_recomputing(geometry: Geometry, prompts: Sequence[Prompt]) -> bool:
    """A pass may take half of the memory that is left; the estimate is rough, and other programs need some."""
    return pass_bytes(geometry, prompts, recompute=False) > (usable_memory() - mx.get_active_memory()) // 2


def resident_bytes(geometry: Geometry, recipe: Recipe) -> int:
    shapes, head = geometry.tensor_shapes(), 2 * recipe.head_dim * geometry.hidden_size
    if not recipe.lora:
        return 4 * COPIES * (head + sum(map(math.prod, shapes.values())))
    adapter = recipe.lora * sum(sum(shapes[f"{name}.weight"]) for name in projections(geometry, recipe.lora_targets))
    return 4 * COPIES * (head + adapter) + weight_bytes(geometry, Precision(recipe.dtype, recipe.bits))


def require_memory(geometry: Geometry, recipe: Recipe, longest: Sequence[Prompt]) -> None:
    """Refuse a run that cannot hold a pass of its `longest` prompts even with recomputation."""
    working = pass_bytes(geometry, longest, recompute=True)
    resident, usable = resident_bytes(geometry, recipe), usable_memory()
    if resident + working <= usable:
        return
    advice = ["--batch 1"] if len(longest) > 1 else []
    for bits in (8, 4) if recipe.lora else ():
        if resident_bytes(geometry, recipe.model_copy(update={"bits": bits})) + working <= usable:
            advice.append(f"--bits {bits}")
            break
    raise KevError(
        f"This run needs about {gigabytes(resident + working)} of memory, {gigabytes(working)} of it for a pass of "
        f"{sum(prompt.tokens for prompt in longest):,} tokens, and this machine can give it {gigabytes(usable)}. "
        f"Try {', '.join([*advice, 'shorter records'])} or a smaller model."
    )

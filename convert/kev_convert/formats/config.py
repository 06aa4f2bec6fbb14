"""Between a Hugging Face `config.json` and a Geometry."""

import math
from pathlib import Path
from typing import Any, get_args

from kev_convert.errors import CheckpointError
from kev_convert.formats.reading import read_json
from kev_convert.geometry import Architecture, Geometry
from kev_kernels.shapes import DeltaShape

CONFIG = "config.json"
_ARCHITECTURES: dict[str, Architecture] = {name: name for name in get_args(Architecture)} | {"qwen3_5_text": "qwen3_5"}
_SIZES = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "mlp_size": "intermediate_size",
    "query_heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
}
_DELTA_SIZES = {
    "key_heads": "linear_num_key_heads",
    "value_heads": "linear_num_value_heads",
    "key_dim": "linear_key_head_dim",
    "value_dim": "linear_value_head_dim",
    "conv_width": "linear_conv_kernel_dim",
}


def load_geometry(folder: Path) -> Geometry:
    config = read_json(folder / CONFIG)
    try:
        return read_geometry(config)
    except (CheckpointError, AttributeError, TypeError, ValueError) as error:
        raise CheckpointError(f"{folder / CONFIG} cannot be used: {error}") from None


def read_geometry(config: dict[str, Any]) -> Geometry:
    """A setting that would change the forward pass is refused by name."""
    architecture = _ARCHITECTURES.get(config.get("model_type", ""))
    if architecture is None:
        raise CheckpointError(f"model_type is {config.get('model_type')!r}; supported are qwen3_5, qwen3 and qwen2.")
    text = config.get("text_config") or config
    hybrid = architecture == "qwen3_5"
    rope = text | (text.get("rope_scaling") or text.get("rope_parameters") or {})
    settings = {
        "hidden_act": (text.get("hidden_act", "silu"), ("silu", "swish")),
        "rope_type": (rope.get("rope_type", rope.get("type", "default")), ("default",)),
        "use_sliding_window": (text.get("use_sliding_window"), (None, False)),
        "attention_bias": (architecture != "qwen2" and text.get("attention_bias"), (None, False)),
    }
    for key, (value, supported) in settings.items():
        if value not in supported:
            raise CheckpointError(f"{key} = {value!r} is not supported.")

    sizes = {field: _size(text, key) for field, key in _SIZES.items()}
    implied = {"qwen3_5": 256, "qwen3": 128, "qwen2": sizes["hidden_size"] // sizes["query_heads"]}[architecture]
    head_dim = _size(text, "head_dim", implied)
    geometry = Geometry(
        architecture=architecture,
        layer_types=_layer_types(text, hybrid),
        head_dim=head_dim,
        rotary_dim=int(head_dim * rope.get("partial_rotary_factor", 0.25)) if hybrid else head_dim,
        rope_theta=float(rope.get("rope_theta", 10_000)),
        norm_eps=float(text.get("rms_norm_eps", 1e-6)),
        delta=DeltaShape(**{field: _size(text, key) for field, key in _DELTA_SIZES.items()}) if hybrid else None,
        **sizes,
    )
    if geometry.query_heads % geometry.kv_heads or (
        geometry.delta and geometry.delta.value_heads % geometry.delta.key_heads
    ):
        raise CheckpointError("its heads cannot be shared evenly among its key heads.")
    if not (0 < geometry.rope_theta < math.inf and 0 <= geometry.norm_eps < math.inf):
        raise CheckpointError("rope_theta and rms_norm_eps must be positive numbers.")
    return geometry


def geometry_config(geometry: Geometry) -> dict[str, Any]:
    """A flat config that `read_geometry` and mlx-lm read as this geometry."""
    config: dict[str, Any] = {
        "model_type": geometry.architecture,
        **{key: getattr(geometry, field) for field, key in _SIZES.items()},
        "num_hidden_layers": len(geometry.layer_types),
        "head_dim": geometry.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": geometry.norm_eps,
        "tie_word_embeddings": True,  # no LM head is stored
    }
    if geometry.delta is None:
        return config | {"rope_theta": geometry.rope_theta, "max_position_embeddings": 32_768}
    return config | {
        **{key: getattr(geometry.delta, field) for field, key in _DELTA_SIZES.items()},
        "layer_types": list(geometry.layer_types),
        "full_attention_interval": geometry.layer_types.index("full_attention") + 1,
        "max_position_embeddings": 262_144,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": geometry.rope_theta,
            "partial_rotary_factor": geometry.rotary_dim / geometry.head_dim,
        },
    }


def _size(config: dict[str, Any], key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or value < 1:
        raise CheckpointError(f"{key} is {'missing' if value is None else repr(value)}; it must be a positive integer.")
    return value


def _layer_types(config: dict[str, Any], hybrid: bool) -> tuple[Any, ...]:
    count = _size(config, "num_hidden_layers")
    interval = _size(config, "full_attention_interval", 4) if hybrid else 1
    regular = ["linear_attention" if (index + 1) % interval else "full_attention" for index in range(count)]
    types = tuple(config.get("layer_types") or regular)
    if len(types) != count:
        raise CheckpointError(f"layer_types lists {len(types)} layers, but num_hidden_layers is {count}.")
    if unknown := set(types) - ({"full_attention", "linear_attention"} if hybrid else {"full_attention"}):
        raise CheckpointError(f"layer_types names {unknown.pop()!r}, which is not supported.")
    if "full_attention" not in types:
        raise CheckpointError("it has no attention layer, which is not supported.")
    return types

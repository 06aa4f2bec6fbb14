"""A backbone's dimensions, and the tensors that follow from them."""

from dataclasses import dataclass
from typing import Literal

from kev_kernels.shapes import AttentionShape, DeltaShape, KernelShape, NormShape, RopeShape

Architecture = Literal["qwen3_5", "qwen3", "qwen2"]
LayerType = Literal["linear_attention", "full_attention"]
Shapes = dict[str, tuple[int, ...]]
EMBEDDING = "embed_tokens.weight"


@dataclass(frozen=True)
class Geometry:
    architecture: Architecture
    layer_types: tuple[LayerType, ...]
    vocab_size: int
    hidden_size: int
    mlp_size: int
    query_heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int
    rope_theta: float
    norm_eps: float
    delta: DeltaShape | None = None

    @property
    def gated_attention(self) -> bool:
        return self.architecture == "qwen3_5"

    @property
    def qkv_bias(self) -> bool:
        return self.architecture == "qwen2"

    @property
    def qk_norm(self) -> bool:
        return self.architecture != "qwen2"

    def kernel_shapes(self) -> list[KernelShape]:
        """The sizes at which this model calls each Metal kernel."""
        attention = AttentionShape(self.query_heads, self.kv_heads, self.head_dim)
        rope = RopeShape(self.head_dim, self.rotary_dim, self.qk_norm)
        return [*filter(None, [self.delta]), attention, NormShape(self.hidden_size), rope]

    def tensor_shapes(self) -> Shapes:
        """Every backbone tensor, by its name without a prefix, in MLX's layout."""
        hidden = self.hidden_size
        shapes: Shapes = {EMBEDDING: (self.vocab_size, hidden), "norm.weight": (hidden,)}
        common: Shapes = {
            "input_layernorm.weight": (hidden,),
            "post_attention_layernorm.weight": (hidden,),
            "mlp.gate_proj.weight": (self.mlp_size, hidden),
            "mlp.up_proj.weight": (self.mlp_size, hidden),
            "mlp.down_proj.weight": (hidden, self.mlp_size),
        }
        for index, kind in enumerate(self.layer_types):
            mixer = self._delta_shapes() if kind == "linear_attention" else self._attention_shapes()
            shapes |= {f"layers.{index}.{name}": shape for name, shape in (mixer | common).items()}
        return shapes

    def _attention_shapes(self) -> Shapes:
        queries, keys = self.query_heads * self.head_dim, self.kv_heads * self.head_dim
        widths = {"q_proj": queries * (1 + self.gated_attention), "k_proj": keys, "v_proj": keys}
        shapes: Shapes = {f"{name}.weight": (width, self.hidden_size) for name, width in widths.items()}
        shapes["o_proj.weight"] = (self.hidden_size, queries)
        if self.qkv_bias:
            shapes |= {f"{name}.bias": (width,) for name, width in widths.items()}
        if self.qk_norm:
            shapes |= {"q_norm.weight": (self.head_dim,), "k_norm.weight": (self.head_dim,)}
        return {f"self_attn.{name}": shape for name, shape in shapes.items()}

    def _delta_shapes(self) -> Shapes:
        delta, hidden = self.delta, self.hidden_size
        assert delta is not None
        values = delta.value_heads * delta.value_dim
        shapes: Shapes = {
            "in_proj_qkv.weight": (delta.channels, hidden),
            "in_proj_z.weight": (values, hidden),
            "in_proj_a.weight": (delta.value_heads, hidden),
            "in_proj_b.weight": (delta.value_heads, hidden),
            "conv1d.weight": (delta.channels, delta.conv_width, 1),
            "A_log": (delta.value_heads,),
            "dt_bias": (delta.value_heads,),
            "norm.weight": (delta.value_dim,),
            "out_proj.weight": (hidden, values),
        }
        return {f"linear_attn.{name}": shape for name, shape in shapes.items()}

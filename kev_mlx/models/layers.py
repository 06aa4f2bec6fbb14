"""One decoder layer. Attributes carry the checkpoint's names; only the two mixers know of the tree."""

from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn

from kev_convert.geometry import DeltaGeometry, Geometry
from kev_kernels.ops.elementwise import add_and_norm, normed, sigmoid_gated, silu_gated
from kev_kernels.route import DeltaInputs, DeltaWeights, Route
from kev_kernels.tree import Recurrent, Tree
from kev_mlx.models.linear import Linear


class Pass(NamedTuple):
    """What every layer of one forward pass shares."""

    tree: Tree
    route: Route
    positions: mx.array  # [T]
    readout_rows: mx.array


class KeysAndValues(NamedTuple):
    keys: mx.array  # [T, Hkv, D]
    values: mx.array


class Attention(nn.Module):
    def __init__(self, geometry: Geometry, index: int) -> None:
        super().__init__()
        self.geometry, self.index = geometry, index  # among the attention layers
        hidden, width = geometry.hidden_size, geometry.head_dim
        queries, keys = geometry.query_heads * width, geometry.kv_heads * width
        self.q_proj = Linear(hidden, queries * (1 + geometry.gated_attention), bias=geometry.qkv_bias)
        self.k_proj = Linear(hidden, keys, bias=geometry.qkv_bias)
        self.v_proj = Linear(hidden, keys, bias=geometry.qkv_bias)
        self.o_proj = Linear(queries, hidden, bias=False)
        if geometry.qk_norm:
            self.q_norm = nn.RMSNorm(width, geometry.norm_eps)
            self.k_norm = nn.RMSNorm(width, geometry.norm_eps)

    def __call__(self, x: mx.array, step: Pass, readouts_only: bool) -> tuple[mx.array, KeysAndValues]:
        tree, geometry = step.tree, self.geometry
        keys = self._encode(self.k_proj(x).reshape(len(x), geometry.kv_heads, -1), "k_norm", step.positions)
        new = KeysAndValues(keys, self.v_proj(x).reshape(keys.shape))
        reach, positions = tree.reach, step.positions
        if readouts_only:
            reach, positions, x = tree.readout_reach, positions[step.readout_rows], x[step.readout_rows]
        if len(x) == 0:
            return x, new

        queries = self.q_proj(x).reshape(len(x), geometry.query_heads, -1)
        if geometry.gated_attention:
            queries, gate = mx.split(queries, 2, axis=-1)
        output = step.route.attention(
            reach,
            self._encode(queries, "q_norm", positions),
            # `[i, ...]` is a view, where `[i]` would copy. A block left by an fp32 repeat is wider than this pass.
            mx.concatenate([*(block.keys[self.index, ...].astype(x.dtype) for block in tree.blocks), new.keys]),
            mx.concatenate([*(block.values[self.index, ...].astype(x.dtype) for block in tree.blocks), new.values]),
        )
        if geometry.gated_attention:
            output = sigmoid_gated(output, gate)
        return self.o_proj(output.reshape(len(x), -1)), new

    def _encode(self, heads: mx.array, norm: str, positions: mx.array) -> mx.array:
        """Norm and rotate [T, H, D]. Each row goes in as a sequence of one token, so that it has its own position."""
        geometry = self.geometry
        if geometry.qk_norm:
            heads = normed(heads, self[norm].weight, geometry.norm_eps)
        return mx.fast.rope(
            heads[:, :, None],
            geometry.rotary_dim,
            traditional=False,
            base=geometry.rope_theta,
            scale=1,
            offset=positions,
        ).squeeze(2)


class GatedDeltaNet(nn.Module):
    def __init__(self, hidden: int, delta: DeltaGeometry, eps: float, index: int) -> None:
        super().__init__()
        self.key_heads, self.index = delta.key_heads, index  # among the DeltaNet layers
        values = delta.value_heads * delta.value_dim
        self.in_proj_qkv = Linear(hidden, delta.channels, bias=False)
        self.in_proj_z = Linear(hidden, values, bias=False)
        self.in_proj_a = Linear(hidden, delta.value_heads, bias=False)
        self.in_proj_b = Linear(hidden, delta.value_heads, bias=False)
        self.conv1d = nn.Conv1d(delta.channels, delta.channels, delta.conv_width, groups=delta.channels, bias=False)
        self.A_log = mx.zeros(delta.value_heads)
        self.dt_bias = mx.zeros(delta.value_heads)
        self.norm = nn.RMSNorm(delta.value_dim, eps)
        self.out_proj = Linear(values, hidden, bias=False)

    def __call__(self, x: mx.array, step: Pass, readouts_only: bool) -> tuple[mx.array, Recurrent | None]:
        inputs = DeltaInputs(self.in_proj_qkv(x), self.in_proj_z(x), self.in_proj_a(x), self.in_proj_b(x))
        weights = DeltaWeights(
            self.conv1d.weight, self.A_log, self.dt_bias, self.norm.weight, self.key_heads, self.norm.eps
        )
        past = None
        if cached := [prefix.recurrent for prefix in step.tree.prefixes if prefix.recurrent]:
            past = Recurrent(
                mx.stack([state.matrices[self.index, ...] for state in cached]),
                mx.stack([state.tails[self.index, ...].astype(x.dtype) for state in cached]),
            )
        output, kept = step.route.gated_delta(step.tree, inputs, weights, past)
        return self.out_proj(output[step.readout_rows] if readouts_only else output), kept


class MLP(nn.Module):
    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.gate_proj = Linear(hidden, width, bias=False)
        self.up_proj = Linear(hidden, width, bias=False)
        self.down_proj = Linear(width, hidden, bias=False)

    def __call__(self, x: mx.array) -> mx.array:
        return self.down_proj(silu_gated(self.up_proj(x), self.gate_proj(x)))


class Layer(nn.Module):
    def __init__(self, geometry: Geometry, number: int) -> None:
        super().__init__()
        kind, hidden, eps = geometry.layer_types[number], geometry.hidden_size, geometry.norm_eps
        index = geometry.layer_types[:number].count(kind)
        self.is_last = number == len(geometry.layer_types) - 1
        if kind == "linear_attention":
            assert geometry.delta is not None
            self.linear_attn = GatedDeltaNet(hidden, geometry.delta, eps, index)
        else:
            self.self_attn = Attention(geometry, index)
        self.input_layernorm = nn.RMSNorm(hidden, eps)
        self.post_attention_layernorm = nn.RMSNorm(hidden, eps)
        self.mlp = MLP(hidden, geometry.mlp_size)

    def __call__(
        self, residual: mx.array, update: mx.array, step: Pass
    ) -> tuple[mx.array, mx.array, KeysAndValues | Recurrent | None]:
        """The hidden state is `residual + update`, fp32 and the matmul type; the next norm adds them in passing.

        The last layer returns the read-out rows alone.
        """
        mixer = self.linear_attn if "linear_attn" in self else self.self_attn
        residual, x = add_and_norm(residual, update, self.input_layernorm.weight, self.input_layernorm.eps)
        update, memory = mixer(x, step, readouts_only=self.is_last)
        if self.is_last:
            residual = residual[step.readout_rows]
        norm = self.post_attention_layernorm
        residual, x = add_and_norm(residual, update, norm.weight, norm.eps)
        return residual, self.mlp(x), memory

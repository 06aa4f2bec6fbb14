"""One decoder layer. Attributes carry the checkpoint's names; only DeltaNet and attention read the tree."""

from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn

from kev_convert.geometry import Geometry
from kev_kernels.route import DeltaInputs, DeltaWeights, Rope, Route
from kev_kernels.shapes import DeltaShape
from kev_kernels.tree import DeltaState, Tree
from kev_mlx.models.linear import Linear


class PassContext(NamedTuple):
    """What every layer of one forward pass shares."""

    tree: Tree
    route: Route
    positions: mx.array  # [T]
    readout_rows: mx.array | None = None  # if set, the layer returns only these rows


class Hidden(NamedTuple):
    """The hidden state is the sum of these two. The next norm adds them, which saves a pass over memory."""

    residual: mx.array  # [T, H], fp32
    update: mx.array  # [T, H], in the matmuls' type


class KeysAndValues(NamedTuple):
    keys: mx.array  # [T, Hkv, D]
    values: mx.array


LayerState = KeysAndValues | DeltaState | None  # what a layer leaves for later passes


class Attention(nn.Module):
    def __init__(self, geometry: Geometry, index: int) -> None:
        super().__init__()
        self.geometry, self.index = geometry, index  # among the attention layers
        self.rope = Rope(geometry.head_dim, geometry.rotary_dim, geometry.rope_theta, geometry.norm_eps)
        hidden, width = geometry.hidden_size, geometry.head_dim
        queries, keys = geometry.query_heads * width, geometry.kv_heads * width
        self.q_proj = Linear(hidden, queries * (1 + geometry.gated_attention), bias=geometry.qkv_bias)
        self.k_proj = Linear(hidden, keys, bias=geometry.qkv_bias)
        self.v_proj = Linear(hidden, keys, bias=geometry.qkv_bias)
        self.o_proj = Linear(queries, hidden, bias=False)
        if geometry.qk_norm:
            self.q_norm = nn.RMSNorm(width, geometry.norm_eps)
            self.k_norm = nn.RMSNorm(width, geometry.norm_eps)

    def __call__(self, x: mx.array, context: PassContext) -> tuple[mx.array, KeysAndValues]:
        (tree, route, positions, rows), geometry = context, self.geometry
        q_norm, k_norm = (self.q_norm.weight, self.k_norm.weight) if geometry.qk_norm else (None, None)
        keys, values = (y.reshape(len(x), geometry.kv_heads, -1) for y in route.project(x, self.k_proj, self.v_proj))
        new = KeysAndValues(route.norm_rope(keys, k_norm, positions, self.rope), values)
        mask = tree.mask
        if rows is not None:
            mask, positions, x = tree.readout_mask, mx.array(tree.positions[tree.readout_rows]), x[rows]
        if len(x) == 0:
            return x, new

        queries = route.project(x, self.q_proj)[0].reshape(len(x), geometry.query_heads, -1)  # query, then any gate
        output = route.attention(
            mask,
            route.norm_rope(queries, q_norm, positions, self.rope),
            # `[i, ...]` is a view, where `[i]` would copy. The cast is for a block that an fp32 retry left.
            mx.concatenate([*(block.keys[self.index, ...].astype(x.dtype) for block in tree.blocks), new.keys]),
            mx.concatenate([*(block.values[self.index, ...].astype(x.dtype) for block in tree.blocks), new.values]),
        )
        if geometry.gated_attention:
            output = route.sigmoid_gated(output, queries[..., geometry.head_dim :])
        return route.project(output.reshape(len(x), -1), self.o_proj)[0], new


class GatedDeltaNet(nn.Module):
    def __init__(self, hidden: int, delta: DeltaShape, eps: float, index: int) -> None:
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

    def __call__(self, x: mx.array, context: PassContext) -> tuple[mx.array, DeltaState | None]:
        projections = self.in_proj_qkv, self.in_proj_z, self.in_proj_a, self.in_proj_b
        inputs = DeltaInputs(*context.route.project(x, *projections))
        weights = DeltaWeights(
            self.conv1d.weight, self.A_log, self.dt_bias, self.norm.weight, self.key_heads, self.norm.eps
        )
        past = None
        if cached := [prefix.recurrent for prefix in context.tree.prefixes if prefix.recurrent]:
            past = DeltaState(
                mx.stack([state.matrices[self.index, ...] for state in cached]),
                mx.stack([state.tails[self.index, ...].astype(x.dtype) for state in cached]),
            )
        output, kept = context.route.gated_delta(context.tree, inputs, weights, past)
        if context.readout_rows is not None:
            output = output[context.readout_rows]
        return context.route.project(output, self.out_proj)[0], kept


class MLP(nn.Module):
    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.gate_proj = Linear(hidden, width, bias=False)
        self.up_proj = Linear(hidden, width, bias=False)
        self.down_proj = Linear(width, hidden, bias=False)

    def __call__(self, x: mx.array, route: Route) -> mx.array:
        gated = route.silu_gated(*route.project(x, self.up_proj, self.gate_proj))
        return route.project(gated, self.down_proj)[0]


class Layer(nn.Module):
    def __init__(self, geometry: Geometry, number: int) -> None:
        super().__init__()
        kind, hidden, eps = geometry.layer_types[number], geometry.hidden_size, geometry.norm_eps
        index = geometry.layer_types[:number].count(kind)
        self.number = number
        if kind == "linear_attention":
            assert geometry.delta is not None
            self.linear_attn = GatedDeltaNet(hidden, geometry.delta, eps, index)
        else:
            self.self_attn = Attention(geometry, index)
        self.input_layernorm = nn.RMSNorm(hidden, eps)
        self.post_attention_layernorm = nn.RMSNorm(hidden, eps)
        self.mlp = MLP(hidden, geometry.mlp_size)

    def __call__(self, hidden: Hidden, context: PassContext) -> tuple[Hidden, LayerState]:
        mixer = self.linear_attn if "linear_attn" in self else self.self_attn
        before, after = self.input_layernorm, self.post_attention_layernorm
        residual, x = context.route.add_norm(*hidden, before.weight, before.eps)
        update, state = mixer(x, context)
        if context.readout_rows is not None:
            residual = residual[context.readout_rows]
        if len(residual) == 0:  # the last layer of a pass with no read-outs
            return Hidden(residual, update), state
        residual, x = context.route.add_norm(residual, update, after.weight, after.eps)
        return Hidden(residual, self.mlp(x, context.route)), state

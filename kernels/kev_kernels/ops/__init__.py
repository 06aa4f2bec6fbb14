"""The ops route: every operation of a `Route` in MLX operations. It runs everywhere and is differentiable."""

from kev_kernels.ops.attention import attention
from kev_kernels.ops.delta import gated_delta
from kev_kernels.ops.elementwise import add_norm, norm_rope, sigmoid_gated, silu_gated
from kev_kernels.route import Route

OPS = Route(gated_delta, attention, add_norm, norm_rope, silu_gated, sigmoid_gated)

"""The ops route: both mixers in MLX operations. It runs everywhere and is differentiable."""

from kev_kernels.ops.attention import attention
from kev_kernels.ops.delta import gated_delta
from kev_kernels.route import Route

OPS = Route(gated_delta, attention)

"""The CPU route: numpy on views of MLX's arrays, on several threads. It computes at once, and has no gradients.

MLX's CPU back end takes exponentials one at a time, and runs all but its matmuls on one core.
"""

from kev_kernels.cpu import attention, delta, rows
from kev_kernels.route import Route

CPU = Route(
    delta.gated_delta,
    attention.attention,
    rows.add_norm,
    rows.norm_rope,
    rows.silu_gated,
    rows.sigmoid_gated,
    rows.project,
)

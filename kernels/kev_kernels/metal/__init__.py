"""The Metal route: our own kernels. `kev_kernels.choice` decides whether a machine uses them."""

from kev_kernels.metal import attention, delta
from kev_kernels.ops import OPS

METAL = OPS._replace(gated_delta=delta.gated_delta, attention=attention.attention)

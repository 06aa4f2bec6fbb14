"""The Metal route: our own kernels. `kev_kernels.choice` decides whether a machine uses them."""

from kev_kernels.metal import attention, delta
from kev_kernels.route import Route

METAL = Route(delta.gated_delta, attention.attention)

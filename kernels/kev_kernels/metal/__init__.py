"""The Metal route: our own kernels. `kev_kernels.choice` decides whether a machine uses them."""

from kev_kernels.metal import attention, delta, norms
from kev_kernels.ops import OPS

# The gated activations are one launch on the ops route already.
METAL = OPS._replace(
    gated_delta=delta.gated_delta, attention=attention.attention, add_norm=norms.add_norm, norm_rope=norms.norm_rope
)

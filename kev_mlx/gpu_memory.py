"""What MLX keeps in memory between requests."""

import ctypes

import mlx.core as mx

from kev_kernels.device import working_set_bytes

# Uncapped, MLX keeps a freed buffer of every size that it has ever used. Between these, the cap is the weights' size.
MIN_POOL_BYTES, MAX_POOL_BYTES = 2**26, 2**30
WIRING_MARGIN = 2**24  # Metal also wires MLX's heap of small buffers, and rounds each other buffer up


def wire_weights() -> None:
    """Cap the buffer pool, and stop macOS from paging out what is in memory now. Call it after loading or freeing.

    MLX wires any buffer that fits under its limit, so the limit leaves no room for activations: wiring and unwiring
    those as they come and go has been reported to panic macOS.
    """
    mx.set_cache_limit(min(max(mx.get_active_memory(), MIN_POOL_BYTES), MAX_POOL_BYTES))
    if working_set := working_set_bytes():
        mx.synchronize()
        mx.clear_cache()
        mx.set_wired_limit(min(mx.get_active_memory() + WIRING_MARGIN, working_set))


def release_free_memory() -> None:
    """Return the memory that MLX and malloc keep for reuse to the system. Call this on the MLX thread."""
    # Building a layer splits the thread's random key, lazily. Nothing evaluates that chain, so each load lengthens it.
    mx.random.seed(0)
    mx.clear_cache()
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):  # glibc
        libc.malloc_trim(ctypes.c_size_t(0))
    elif hasattr(libc, "malloc_zone_pressure_relief"):  # macOS: of every zone, as much as it can
        libc.malloc_zone_pressure_relief(None, ctypes.c_size_t(0))

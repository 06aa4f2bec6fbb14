"""Giving memory back to the system."""

import ctypes
import gc

import mlx.core as mx

from kev_mlx.engine import on_mlx_thread


def release_free_memory() -> None:
    """Python, MLX and malloc each keep what has been freed, to use it again."""
    gc.collect()
    # Building a layer splits MLX's random key, lazily. Nothing evaluates that chain, so each load would lengthen it.
    on_mlx_thread(lambda: mx.random.seed(0))
    on_mlx_thread(mx.clear_cache)
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):  # glibc
        libc.malloc_trim(ctypes.c_size_t(0))
    elif hasattr(libc, "malloc_zone_pressure_relief"):  # macOS: of every zone, as much as it can
        libc.malloc_zone_pressure_relief(None, ctypes.c_size_t(0))

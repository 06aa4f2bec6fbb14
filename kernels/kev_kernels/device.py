"""The device that MLX runs on. MLX is imported on first use, so this module is quick to import."""


def on_gpu() -> bool:
    import mlx.core as mx

    return mx.default_device().type == mx.gpu


def working_set_bytes() -> int | None:
    """How much memory Metal recommends that a process give the GPU. None on any other device."""
    import mlx.core as mx

    size = mx.device_info().get("max_recommended_working_set_size")
    return int(size) if size else None

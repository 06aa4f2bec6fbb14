"""What differs between MLX's GPU and CPU back ends."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import mlx.core as mx

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def on_gpu() -> bool:
    return mx.default_device().type == mx.gpu


def fused(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Compile a function for any number of rows, on a GPU. On the CPU that costs a C++ build and gains nothing."""
    compiled: Callable[Arguments, Result] = mx.compile(function, shapeless=True)

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return (compiled if on_gpu() else function)(*args, **kwargs)

    return call

"""How each tensor is stored at a given precision."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from kev_convert.errors import CheckpointError
from kev_convert.formats.tensors import BFLOAT16, FLOAT32, UINT32, Array, TensorSpec, Weights, row_blocks
from kev_convert.geometry import EMBEDDING, Geometry

if TYPE_CHECKING:
    import mlx.core as mx

DTYPES = ("float16", "bfloat16", "float32")
BITS = (8, 6, 4)
GROUP_SIZE = 64
# The embedding table stays on disk. The DeltaNet gates are tiny, and their errors compound along the sequence.
_NEVER_QUANTIZED = (EMBEDDING, "in_proj_a.weight", "in_proj_b.weight")


@dataclass(frozen=True)
class Precision:
    dtype: str
    bits: int | None = None

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise CheckpointError(f"The dtype {self.dtype!r} is not one of {', '.join(DTYPES)}.")
        if self.bits not in (None, *BITS):
            raise CheckpointError(f"Weights can be quantized to 8, 6 or 4 bits, not {self.bits!r}.")

    def __str__(self) -> str:
        return f"{self.dtype}-{self.bits}bit" if self.bits else self.dtype

    @classmethod
    def parse(cls, text: str) -> Self:
        dtype, _, bits = text.removesuffix("bit").partition("-")
        return cls(dtype, int(bits) if bits else None)

    def quantizes(self, name: str, shape: tuple[int, ...]) -> bool:
        return (
            bool(self.bits) and len(shape) == 2 and shape[1] % GROUP_SIZE == 0 and not name.endswith(_NEVER_QUANTIZED)
        )

    def parts(self, name: str, shape: tuple[int, ...]) -> dict[str, TensorSpec]:
        """The tensors that store this one: itself, or if quantized its packed values, scales and biases."""
        in_matmul = len(shape) == 2 or name.endswith("_proj.bias")  # one fp32 operand would widen the whole product
        dtype = np.dtype(self.dtype) if in_matmul else FLOAT32
        if not (self.bits and self.quantizes(name, shape)):
            return {name: TensorSpec(dtype, shape)}
        module, groups = name.removesuffix(".weight"), TensorSpec(dtype, (shape[0], shape[1] // GROUP_SIZE))
        packed = TensorSpec(UINT32, (shape[0], shape[1] * self.bits // 32))
        return {name: packed, f"{module}.scales": groups, f"{module}.biases": groups}

    def plan(self, geometry: Geometry) -> dict[str, TensorSpec]:
        shapes = geometry.tensor_shapes()
        return {part: spec for name, shape in shapes.items() for part, spec in self.parts(name, shape).items()}

    def encode(self, name: str, values: Array) -> Iterator[tuple[str, Array]]:
        """Rows of an fp32 tensor, as rows of each of its parts."""
        if not np.isfinite(values).all():
            raise CheckpointError(f"{name} holds values that are not finite: the checkpoint or its base is damaged.")
        arrays = quantize(values, self.bits) if self.bits and self.quantizes(name, values.shape) else (values,)
        for (part, spec), array in zip(self.parts(name, values.shape).items(), arrays, strict=True):
            yield part, narrowed(part, array, spec)

    def blocks(self, weights: Weights) -> Iterator[tuple[str, Array]]:
        for name, shape in weights.geometry.tensor_shapes().items():
            for rows in row_blocks(shape):
                yield from self.encode(name, weights.read(name, rows))


def quantize(values: Array, bits: int) -> tuple[Array, Array, Array]:
    """fp32 [N, K] -> packed values, scales and biases, exactly as `mx.quantize` gives them on the CPU.

    It is in NumPy so that any thread can convert a model while the MLX thread answers with another.
    """
    groups, top = values.reshape(len(values), -1, GROUP_SIZE), np.float32(2**bits - 1)
    low, high = (f.reduce(groups, -1, keepdims=True) for f in (np.fmin, np.fmax))  # much faster than `min` and `max`
    # Level 0 is the value furthest from zero, and the step is adjusted so that zero falls on a level too.
    from_low, step = abs(low) > abs(high), np.maximum((high - low) / top, np.float32(1e-7))
    edge, step = np.where(from_low, low, high), np.where(from_low, step, -step)
    steps_to_zero = np.rint(edge / step)
    scales = np.divide(edge, steps_to_zero, out=step, where=steps_to_zero != 0)
    biases = np.where(steps_to_zero != 0, edge, np.float32(0))
    levels = groups - biases
    levels /= scales
    np.rint(levels, out=levels).clip(0, top, out=levels)
    return _packed(levels.astype(np.uint8), bits).reshape(len(values), -1), scales[..., 0], biases[..., 0]


def _packed(levels: Array, bits: int) -> Array:
    """A stream of `bits`-bit values, the first in the lowest bits, as uint32."""
    size = math.lcm(bits, 8) // 8  # the fewest bytes that hold whole values
    columns = levels.reshape(-1, size * 8 // bits).T
    packed = np.zeros((columns.shape[1], size), np.uint8)
    for index, column in enumerate(columns):
        byte, shift = divmod(index * bits, 8)
        packed[:, byte] |= column << shift
        if shift + bits > 8:
            packed[:, byte + 1] |= column >> (8 - shift)
    return packed.reshape(-1).view(UINT32)


def narrowed(name: str, values: Array, spec: TensorSpec) -> Array:
    try:
        with np.errstate(over="raise"):
            return (values.astype(FLOAT32) if values.dtype == BFLOAT16 else values).astype(spec.dtype, copy=False)
    except FloatingPointError:
        raise CheckpointError(f"{name} holds values too large for {spec.dtype}. Use --dtype bfloat16.") from None


def to_mlx(values: Array) -> "mx.array":
    import mlx.core as mx

    return mx.array(values.view(np.uint16)).view(mx.bfloat16) if values.dtype == BFLOAT16 else mx.array(values)

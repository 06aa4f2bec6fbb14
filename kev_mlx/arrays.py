"""Array types and the softmax, for code that needs numpy and no MLX."""

import numpy as np
from numpy.typing import NDArray

Doubles = NDArray[np.float64]
Integers = NDArray[np.intp]
Mask = NDArray[np.bool_]


def softmax(logits: Doubles) -> Doubles:
    weights: Doubles = np.exp(logits - logits.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    return weights

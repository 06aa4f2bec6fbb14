"""Recent answers, so that a duplicate row or a retry is not computed again. Holds digests and numbers, never text."""

from collections import OrderedDict
from typing import NamedTuple

from kev_kernels.tree import Floats

ANSWER_BYTES = 1024  # an answer with hidden rows counts as one more answer for each this many bytes of them


class BranchOutput(NamedTuple):
    logits: Floats  # at temperature 1
    # If the prompt asks, [2, H]: the options' mean row, and the last token's. For a state's means, [depths, H].
    hidden: Floats | None = None

    @property
    def size(self) -> int:
        return 1 if self.hidden is None else 1 + self.hidden.nbytes // ANSWER_BYTES


class AnswerCache:
    def __init__(self, capacity: int) -> None:
        self.capacity, self.size = capacity, 0
        self._outputs: OrderedDict[bytes, BranchOutput] = OrderedDict()  # least recently used first

    def __contains__(self, key: bytes) -> bool:
        return key in self._outputs

    def recall(self, key: bytes) -> BranchOutput:
        self._outputs.move_to_end(key)
        return self._outputs[key]

    def store(self, key: bytes, output: BranchOutput) -> None:
        if key not in self._outputs:
            self._outputs[key] = output
            self.size += output.size
        while self.size > self.capacity:
            self.size -= self._outputs.popitem(last=False)[1].size

    def clear(self) -> None:
        self._outputs, self.size = OrderedDict(), 0

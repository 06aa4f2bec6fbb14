"""A request's questions in the order that they are computed, with the beginnings that they share marked."""

from hashlib import blake2b
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kev_kernels.tree import Indices
from kev_mlx.protocol.encoder import Branch, Prompt

# A shared beginning costs a DeltaNet matrix in each layer, and each level of them a launch.
MIN_SAVED_ROWS = 16
MAX_LEVELS = 3


class Task(NamedTuple):
    """A branch to compute or, if that has no tokens, the state's means."""

    key: bytes  # a digest of the state and the branch
    branch: Branch
    forks: tuple[int, ...]  # the lengths of the prefixes that it shares with other tasks, ascending
    new_rows: int  # its rows, less the beginning that an earlier task computes


def branch_keys(prompt: Prompt) -> list[bytes]:
    state_digest = blake2b(prompt.state.tobytes(), digest_size=32, salt=bytes([prompt.wants_hidden])).digest()
    return [blake2b(branch.tokens.tobytes(), digest_size=16, key=state_digest).digest() for branch in prompt.branches]


def pooling_task(prompt: Prompt) -> Task:
    key = blake2b(prompt.state.tobytes(), digest_size=16, key=repr(prompt.pooling.depths).encode()).digest()
    return Task(key, Branch(prompt.state[:0], []), (), 0)


def plan_tasks(branches: dict[bytes, Branch]) -> list[Task]:
    """A task for each branch, sorted by tokens so that branches with a common prefix are adjacent."""
    ordered = sorted(branches.items(), key=lambda item: item[1].tokens.tobytes())
    # A beginning ends before the first read-out row, so that each branch computes its own.
    beginnings = [tokens[: readouts[0]] for _, (tokens, readouts) in ordered]
    common = [0, *(common_length(*pair) for pair in pairwise(beginnings))]  # with the branch before
    tasks = []
    for (key, branch), forks, inherited in zip(ordered, _forks(common), common, strict=True):
        computed = max([fork for fork in forks if fork <= inherited], default=0)
        tasks.append(Task(key, branch, forks, len(branch.tokens) - computed))
    return tasks


def common_length(one: Indices, other: Indices) -> int:
    length = min(len(one), len(other))
    differs = np.flatnonzero(one[:length] != other[:length])
    return int(differs[0]) if len(differs) else length


def _forks(common: list[int]) -> list[tuple[int, ...]]:
    """Each branch's `Task.forks`. Walks down the branches' trie, and forks wherever that saves enough rows."""
    found: list[tuple[int, ...]] = [()] * len(common)
    groups: list[tuple[int, int, tuple[int, ...]]] = [(0, len(common), ())]
    while groups:
        start, stop, forks = groups.pop()
        if stop - start == 1 or len(forks) == MAX_LEVELS:
            found[start:stop] = [forks] * (stop - start)
            continue
        shared = min(common[start + 1 : stop])
        if (stop - start - 1) * (shared - max(forks, default=0)) >= MIN_SAVED_ROWS:
            forks = (*forks, shared)
        splits = [start, *(index for index in range(start + 1, stop) if common[index] == shared), stop]
        groups += [(first, last, forks) for first, last in pairwise(splits)]
    return found

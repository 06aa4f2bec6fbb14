"""Whole prompts as the input of one pass, for callers that do not go through the engine."""

from collections.abc import Sequence

from kev_kernels.tree import Segment, Tree
from kev_mlx.protocol.encoder import Prompt


def prompt_tree(prompts: Sequence[Prompt]) -> Tree:
    """A tree in which each state is a trunk, computed once for all of its questions."""
    segments = []
    for prompt in prompts:
        trunk = Segment(prompt.state)
        segments += [trunk, *(Segment(tokens, trunk, readouts) for tokens, readouts in prompt.branches)]
    return Tree(segments)


def option_counts(prompts: Sequence[Prompt]) -> list[int]:
    return [len(branch.readouts) - 1 for prompt in prompts for branch in prompt.branches]

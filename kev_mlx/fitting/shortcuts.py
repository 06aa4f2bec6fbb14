"""Puts a shortcut before each chain for which one is safe: a read-out of the state alone, after the first layers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import log_softmax

from kev_mlx.arrays import Doubles, Mask
from kev_mlx.fitted.readouts import Familiarity, Shortcut, confidence
from kev_mlx.fitting.chains import ChosenChain, Examples, work_by_stage
from kev_mlx.fitting.correction import FEWEST_ROWS
from kev_mlx.fitting.familiarity import fit_familiarity
from kev_mlx.fitting.regression import Candidate, calibrate_probes, fit_probes
from kev_mlx.fitting.tolerance import RISK, fewest_rows
from kev_mlx.protocol.response import DECIMALS

LOG_FLOOR = np.log(10.0**-DECIMALS)  # the least probability that a logged response shows
MOST_WORK = 0.9  # of the full path's; a shortcut that saves less is not worth its errors
LONGER_STATES = 2  # a shortcut tries states up to this many times as long as the longest that it has seen


def add_shortcuts(
    questions: Sequence[Examples],
    choices: Sequence[ChosenChain],
    depths: Sequence[int],
    layers: int,
    tolerance: float,
    larger_cost: float = 1.0,
) -> list[ChosenChain]:
    """Add shortcuts at the depth that leaves the least work, if one saves enough. All questions use one depth."""
    candidates = [list(choices) for _ in depths[1:]]
    for numbers in _group_by_rows(questions, rows_for_a_shortcut(tolerance, len(depths))):
        found = _shortcuts([(questions[number], choices[number]) for number in numbers], len(depths), tolerance)
        for candidate, at_depth in zip(candidates, found, strict=True):
            for number, chosen in zip(numbers, at_depth, strict=True):
                candidate[number] = chosen

    def cost(candidate: Sequence[ChosenChain], depth: int) -> float:
        work = work_by_stage(questions, candidate)
        return work.shortcut * depth / layers + work.parent + work.larger * larger_cost

    best, depth = min(zip(candidates, depths[1:], strict=True), key=lambda pair: cost(*pair))
    return best if cost(best, depth) <= MOST_WORK * cost(choices, 0) else list(choices)


def rows_for_a_shortcut(tolerance: float, depths: int) -> int:
    return max(FEWEST_ROWS, fewest_rows(tolerance, RISK / (depths - 1)))


def _group_by_rows(questions: Sequence[Examples], fewest: int) -> list[list[int]]:
    """The numbers of the questions that have enough rows, grouped where those are the same rows."""
    found = defaultdict(list)
    for number, examples in enumerate(questions):
        split = examples.split.subset(examples.tested)
        if split.group_count >= fewest:
            found[np.stack([examples.rows[examples.tested], split.groups, split.folds]).tobytes()].append(number)
    return list(found.values())


def _shortcuts(
    questions: Sequence[tuple[Examples, ChosenChain]], depths: int, tolerance: float
) -> Iterator[list[ChosenChain]]:
    """For each depth after the embeddings, each question's chain with a safe shortcut there, or else unchanged."""
    first = questions[0][0]
    state_means, split = first.parent.state_means[first.rows[first.tested]], first.split.subset(first.tested)
    familiarity, familiar = fit_familiarity(state_means, split)
    targets = [_targets(examples, chosen.reference)[examples.tested] for examples, chosen in questions]
    risk = RISK / (depths - 1)  # the depths share it, since the best of them is taken
    for blocks in range(2, depths + 1):
        at_depth = []
        for (examples, chosen), probes in zip(
            questions, fit_probes(state_means[:, :blocks], targets, split), strict=True
        ):
            candidate = calibrate_probes(probes, examples.truth(chosen.reference)[examples.tested], split)
            at_depth.append(_with_shortcut(examples, chosen, candidate, familiarity, familiar, tolerance, risk))
        yield at_depth


def _targets(examples: Examples, reference: Doubles) -> Doubles:
    """[N, K], from 0 to 1. With no labels, the model's whole distribution teaches more than its top answer."""
    if examples.by_accuracy:
        return np.eye(reference.shape[1])[examples.labels]
    targets: Doubles = 1 - np.maximum(log_softmax(reference, axis=1), LOG_FLOOR) / LOG_FLOOR
    return targets


def _with_shortcut(
    examples: Examples,
    chosen: ChosenChain,
    candidate: Candidate,
    familiarity: Familiarity,
    held_out_familiar: Mask,
    tolerance: float,
    risk: float,
) -> ChosenChain:
    state_means = examples.parent.state_means[examples.rows]
    logits, familiar = candidate.readout(state_means), familiarity.knows(state_means)
    logits[examples.tested], familiar[examples.tested] = candidate.held_out, held_out_familiar
    confidences, if_sure = confidence(logits), np.where(familiar[:, None], logits, chosen.logits)
    threshold = examples.safe_threshold(confidences, if_sure, chosen.logits, chosen.reference, tolerance, risk)
    if threshold is None:
        return chosen
    shortcut = Shortcut(candidate.readout, familiarity, threshold, LONGER_STATES * int(examples.state_tokens.max()))
    taken = familiar & (confidences >= threshold)
    return replace(
        chosen,
        chain=chosen.chain._replace(shortcut=shortcut),
        logits=np.where(taken[:, None], logits, chosen.logits),
        shortcut_rows=taken,
        escalated_rows=chosen.escalated_rows & ~taken,
    )

"""Chooses each question's chain of stages. Plain functions of arrays, on held-out predictions throughout.

Shapes: N rows of one question, K options, D pooled depths, H the hidden size.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from kev_mlx.engine.memory import Floats
from kev_mlx.fitting.correction import FEWEST_ROWS, fit_correction
from kev_mlx.fitting.familiarity import fit_familiarity
from kev_mlx.fitting.readouts import Chain, Familiarity, Mask, ModelStage, Shortcut, confidence, model_features
from kev_mlx.fitting.regression import Integers, Split, fit_readout
from kev_mlx.fitting.tolerance import RISK, fewest_rows, lowest_safe_threshold
from kev_mlx.protocol.response import DECIMALS
from kev_mlx.result import Doubles

UNLABELLED = -1
LOG_FLOOR = np.log(10.0**-DECIMALS)  # the least probability that a logged response shows
MOST_WORK = 0.9  # of the full path's; a shortcut that saves less is not worth its errors
LONGER_STATES = 2  # a shortcut tries states up to this many times as long as the longest that it has seen


class ModelOutputs(NamedTuple):
    state_means: Floats  # [all questions' rows, D, H]
    decide_rows: Floats  # [N, H]
    logits: Doubles  # [N, K], at the model's temperature


@dataclass(frozen=True)
class Examples:
    """The rows that ask one question."""

    rows: Integers  # [N]: their numbers among all questions' rows
    labels: Integers  # [N]
    split: Split
    state_tokens: Integers  # [N]
    question_tokens: int
    parent: ModelOutputs
    larger: ModelOutputs | None = None

    @property
    def labelled(self) -> Mask:
        labelled: Mask = self.labels != UNLABELLED
        return labelled

    @property
    def by_accuracy(self) -> bool:
        """Whether the tolerance bounds the fall in accuracy, on labelled rows, or else changed answers, on all."""
        return bool(self.labelled.mean() >= 0.5)

    @property
    def judged(self) -> Mask:
        return self.labelled if self.by_accuracy else np.ones(len(self.rows), bool)

    def harm(self, logits: Doubles, reference: Doubles) -> Doubles:
        """[N]: 1 where the answer of `logits` spoils that of `reference`, and -1 where it mends it."""
        truth = self.labels if self.by_accuracy else reference.argmax(1)
        harm: Doubles = (reference.argmax(1) == truth).astype(np.float64) - (logits.argmax(1) == truth)
        return harm


class Work(NamedTuple):
    """The share of all tokens that go through each stage."""

    shortcut: float
    parent: float
    larger: float


@dataclass(frozen=True)
class ChosenChain:
    """A chain, and what it does with rows that it was not fitted on."""

    chain: Chain
    reference: Doubles  # [N, K]: the last model's logits, against which the tolerance holds
    logits: Doubles  # [N, K]: the chain's
    shortcut_rows: Mask
    escalated_rows: Mask


def choose_models(examples: Examples, tolerance: float, larger_cost: float = 1.0) -> ChosenChain:
    """Correct each model, and pass the parent's doubts to the larger, which takes `larger_cost` times the work."""
    nobody = np.zeros(len(examples.rows), bool)
    parent, logits = _corrected(examples, examples.parent)
    if examples.larger is None:
        return ChosenChain(Chain(None, parent, None), logits, logits, nobody, nobody)
    larger, reference = _corrected(examples, examples.larger)
    sureness, judged = confidence(logits), examples.judged
    harm = examples.harm(logits, reference)[judged]
    groups = examples.split.subset(judged).groups
    threshold = lowest_safe_threshold(sureness[judged], harm, np.zeros_like(harm), groups, tolerance)
    if threshold == sureness[judged].min():
        return ChosenChain(Chain(None, parent, None), reference, logits, nobody, nobody)
    if threshold is None or (sureness >= threshold).mean() * larger_cost < 1:  # the parent would not earn its pass
        return ChosenChain(Chain(None, None, larger), reference, reference, nobody, ~nobody)
    escalated = sureness < threshold
    chain = Chain(None, parent._replace(threshold=threshold), larger)
    return ChosenChain(chain, reference, np.where(escalated[:, None], reference, logits), nobody, escalated)


def add_shortcuts(
    questions: Sequence[Examples],
    choices: Sequence[ChosenChain],
    depths: Sequence[int],
    layers: int,
    tolerance: float,
    larger_cost: float = 1.0,
) -> list[ChosenChain]:
    """At the one depth that leaves the least work, if any saves enough. Questions share the state's pass."""
    known: dict[bytes, tuple[Familiarity, Mask]] = {}  # questions of the same rows share one
    by_question = [_shortcuts(*pair, len(depths), tolerance, known) for pair in zip(questions, choices, strict=True)]
    candidates = [list(at_depth) for at_depth in zip(*by_question, strict=True)]

    def cost(candidate: Sequence[ChosenChain], depth: int) -> float:
        work = work_by_stage(questions, candidate)
        return work.shortcut * depth / layers + work.parent + work.larger * larger_cost

    best, depth = min(zip(candidates, depths[1:], strict=True), key=lambda pair: cost(*pair))
    return best if cost(best, depth) <= MOST_WORK * cost(choices, 0) else list(choices)


def work_by_stage(questions: Sequence[Examples], choices: Sequence[ChosenChain]) -> Work:
    tried = [np.full(len(each.logits), each.chain.shortcut is not None) for each in choices]
    return Work(
        _share_of_tokens(questions, tried, with_questions=False),
        _share_of_tokens(questions, [~each.shortcut_rows & (each.chain.parent is not None) for each in choices]),
        _share_of_tokens(questions, [each.escalated_rows for each in choices]),
    )


def rows_for_a_shortcut(tolerance: float, depths: int) -> int:
    return max(FEWEST_ROWS, fewest_rows(tolerance, RISK / (depths - 1)))


def _corrected(examples: Examples, outputs: ModelOutputs) -> tuple[ModelStage, Doubles]:
    labelled = examples.labelled
    features, logits = model_features(outputs.state_means[examples.rows], outputs.decide_rows), outputs.logits
    split = examples.split.subset(labelled)
    correction = fit_correction(features[labelled], logits[labelled], examples.labels[labelled], split)
    stage = ModelStage(correction.readout, 0.0)
    held_out = stage.logits(features, logits).copy()
    held_out[labelled] = correction.held_out
    return stage, held_out


def _shortcuts(
    examples: Examples, choice: ChosenChain, depths: int, tolerance: float, known: dict[bytes, tuple[Familiarity, Mask]]
) -> list[ChosenChain]:
    """For each depth after the embeddings, the choice with a safe shortcut there, or else unchanged."""
    judged, state_means = examples.judged, examples.parent.state_means[examples.rows]
    split = examples.split.subset(judged)
    if split.group_count < rows_for_a_shortcut(tolerance, depths):
        return [choice] * (depths - 1)
    if examples.by_accuracy:
        answers, targets = examples.labels, np.eye(choice.logits.shape[1])[examples.labels]
    else:  # the whole distribution teaches more than its top answer
        answers = choice.reference.argmax(1)
        targets = 1 - np.maximum(log_softmax(choice.reference, axis=1), LOG_FLOOR) / LOG_FLOOR
    if (rows := examples.rows[judged].tobytes()) not in known:
        known[rows] = fit_familiarity(state_means[judged], split)
    familiarity, held_out_familiar = known[rows]
    familiar = familiarity.knows(state_means)
    familiar[judged] = held_out_familiar
    otherwise, longest = examples.harm(choice.logits, choice.reference), int(examples.state_tokens.max())
    risk = RISK / (depths - 1)  # the depths share it, since the best of them is taken

    def at(blocks: int) -> ChosenChain:
        readout, held_out = fit_readout(state_means[judged, :blocks], answers[judged], split, targets[judged])
        logits = readout(state_means)
        logits[judged] = held_out
        sureness, harm = confidence(logits), np.where(familiar, examples.harm(logits, choice.reference), otherwise)
        threshold = lowest_safe_threshold(
            sureness[judged], harm[judged], otherwise[judged], split.groups, tolerance, risk
        )
        if threshold is None:
            return choice
        taken = familiar & (sureness >= threshold)
        return replace(
            choice,
            chain=choice.chain._replace(shortcut=Shortcut(readout, familiarity, threshold, LONGER_STATES * longest)),
            logits=np.where(taken[:, None], logits, choice.logits),
            shortcut_rows=taken,
            escalated_rows=choice.escalated_rows & ~taken,
        )

    return [at(blocks) for blocks in range(2, depths + 1)]


def _share_of_tokens(questions: Sequence[Examples], chosen: Sequence[Mask], *, with_questions: bool = True) -> float:
    """A row's state counts once, however many of its questions are chosen."""
    rows = 1 + max(examples.rows.max() for examples in questions)
    all_states, chosen_states, all_questions, chosen_questions = np.zeros(rows), np.zeros(rows), 0, 0
    for examples, mask in zip(questions, chosen, strict=True):
        all_states[examples.rows] = examples.state_tokens
        chosen_states[examples.rows[mask]] = examples.state_tokens[mask]
        all_questions += examples.question_tokens * len(mask)
        chosen_questions += examples.question_tokens * int(mask.sum())
    return float((chosen_states.sum() + with_questions * chosen_questions) / (all_states.sum() + all_questions))

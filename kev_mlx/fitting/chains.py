"""Chooses each question's chain of stages. Plain functions of arrays, on held-out predictions throughout.

Shapes: N rows of one question, K options, D pooled depths, H the hidden size.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kev_kernels.tree import Floats
from kev_mlx.arrays import Doubles, Integers, Mask
from kev_mlx.fitted.readouts import Chain, ModelStage, confidence, model_features
from kev_mlx.fitting.correction import fit_correction
from kev_mlx.fitting.regression import Split
from kev_mlx.fitting.tolerance import RISK, lowest_safe_threshold

UNLABELLED = -1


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
    def tested(self) -> Mask:
        """The rows on which the tolerance is tested."""
        return self.labelled if self.by_accuracy else np.ones(len(self.rows), bool)

    def truth(self, reference: Doubles) -> Integers:
        return self.labels if self.by_accuracy else reference.argmax(1)

    def harm(self, logits: Doubles, reference: Doubles) -> Doubles:
        """[N]: 1 where the answer of `logits` spoils that of `reference`, and -1 where it mends it."""
        truth = self.truth(reference)
        harm: Doubles = (reference.argmax(1) == truth).astype(np.float64) - (logits.argmax(1) == truth)
        return harm

    def safe_threshold(
        self,
        confidences: Doubles,
        logits: Doubles,
        otherwise: Doubles,
        reference: Doubles,
        tolerance: float,
        risk: float,
    ) -> float | None:
        """The lowest safe threshold for a stage that gives `logits` when sure, and leaves the rest to `otherwise`."""
        tested = self.tested
        harm, harm_otherwise = (self.harm(each, reference)[tested] for each in (logits, otherwise))
        truth, groups = self.truth(reference)[tested], self.split.subset(tested).groups
        return lowest_safe_threshold(confidences[tested], harm, harm_otherwise, truth, groups, tolerance, risk)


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
    """Correct each model, and escalate the parent's unsure rows to the larger, at `larger_cost` times the work."""
    no_rows = np.zeros(len(examples.rows), bool)
    parent, logits = _corrected(examples, examples.parent)
    if examples.larger is None:
        return ChosenChain(Chain(None, parent, None), logits, logits, no_rows, no_rows)
    larger, reference = _corrected(examples, examples.larger)
    confidences = confidence(logits)
    threshold = examples.safe_threshold(confidences, logits, reference, reference, tolerance, RISK)
    if threshold == confidences[examples.tested].min():
        return ChosenChain(Chain(None, parent, None), reference, logits, no_rows, no_rows)
    if threshold is None or (confidences >= threshold).mean() * larger_cost < 1:  # the parent costs more than it saves
        return ChosenChain(Chain(None, None, larger), reference, reference, no_rows, ~no_rows)
    escalated = confidences < threshold
    chain = Chain(None, parent._replace(threshold=threshold), larger)
    return ChosenChain(chain, reference, np.where(escalated[:, None], reference, logits), no_rows, escalated)


def work_by_stage(questions: Sequence[Examples], choices: Sequence[ChosenChain]) -> Work:
    tried = [np.full(len(each.logits), each.chain.shortcut is not None) for each in choices]
    return Work(
        _share_of_tokens(questions, tried, with_questions=False),
        _share_of_tokens(questions, [~each.shortcut_rows & (each.chain.parent is not None) for each in choices]),
        _share_of_tokens(questions, [each.escalated_rows for each in choices]),
    )


def _corrected(examples: Examples, outputs: ModelOutputs) -> tuple[ModelStage, Doubles]:
    labelled = examples.labelled
    features, logits = model_features(outputs.state_means[examples.rows], outputs.decide_rows), outputs.logits
    split = examples.split.subset(labelled)
    correction = fit_correction(features[labelled], logits[labelled], examples.labels[labelled], split)
    stage = ModelStage(correction.readout, 0.0)
    held_out = stage.logits(features, logits).copy()
    held_out[labelled] = correction.held_out
    return stage, held_out


def _share_of_tokens(questions: Sequence[Examples], chosen: Sequence[Mask], *, with_questions: bool = True) -> float:
    """A row's state counts once, however many of its questions are chosen."""
    rows = 1 + max(examples.rows.max() for examples in questions)
    all_states, chosen_states, all_questions, chosen_questions = np.zeros(rows), np.zeros(rows), 0, 0
    for examples, mask in zip(questions, chosen, strict=True):
        all_states[examples.rows] = examples.state_tokens
        chosen_states[examples.rows[mask]] = examples.state_tokens[mask]
        all_questions += examples.question_tokens * len(mask)
        chosen_questions += examples.question_tokens * int(mask.sum())
    return float(
        (chosen_states.sum() + (chosen_questions if with_questions else 0)) / (all_states.sum() + all_questions)
    )

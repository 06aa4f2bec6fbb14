"""`kev_mlx.fit`: one pass over the rows, a chain of stages for each question, and a folder that is a model."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Unpack, cast

import numpy as np
from pydantic_core import to_json

from kev_convert.files import ResultFile, ResultKind, require_apart
from kev_convert.store.origin import locate, refuse_fitted
from kev_convert.store.releases import DEMO
from kev_mlx.arrays import Doubles, softmax
from kev_mlx.clients import LoadOptions
from kev_mlx.clients.local import LocalModel
from kev_mlx.clients.opening import open_client
from kev_mlx.errors import KevError
from kev_mlx.evaluation.scored import ScoredQuestion, folds, group_numbers
from kev_mlx.fitted.folder import Fit, FittedQuestion, ModelReference, require_replaceable, write_fit
from kev_mlx.fitted.readouts import Chain
from kev_mlx.fitting import DEFAULT_TOLERANCE
from kev_mlx.fitting.chains import UNLABELLED, ChosenChain, Examples, ModelOutputs, choose_models, work_by_stage
from kev_mlx.fitting.passes import ModelPass, distinct_states
from kev_mlx.fitting.regression import Split
from kev_mlx.fitting.rows import RepeatedQuestion, repeated_questions
from kev_mlx.fitting.shortcuts import add_shortcuts, rows_for_a_shortcut
from kev_mlx.fitting.summary import FitSummary, summarize_question
from kev_mlx.kev import Kev
from kev_mlx.loading import default_model
from kev_mlx.records import Data, ReadOptions
from kev_mlx.records.answers import read_answers
from kev_mlx.records.dataset import read_records
from kev_mlx.records.seen import digests_of, join_digests, learned_by, seen_digests, without_seen

SAVED_SUMMARY = ResultKind.json("a fit's figures", "shortcut_depth", "questions")


def fit(
    data: Data,
    out: str | Path,
    *,
    model: str | Path | Kev | None = None,
    fast: bool = False,
    escalate: str | Path | Kev | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    answers: str | Path | None = None,
    save: str | Path | None = None,
    base: str | Path | None = None,
    dtype: str | None = None,
    bits: int | None = None,
    **read_options: Unpack[ReadOptions],
) -> FitSummary:
    """Fit `model` to the questions that the rows repeat, and write the result to `out`, which `load` takes.

    Labels teach a correction. `fast` adds a shortcut, and `escalate` a larger model for doubtful rows; together they
    lose at most `tolerance` of accuracy or, with no labels, change at most that share of answers. `answers` is an
    output of `batch` on the same rows, for a shortcut to learn from. `save` is a JSON file for the summary.
    """
    if not 0 < tolerance < 0.5:
        raise KevError(f"--tolerance is a share above 0 and below 0.5, such as 0.02, and cannot be {tolerance}.")
    require_replaceable(out := Path(out).expanduser())
    require_apart({"--json": save, "--out": out})
    dataset = read_records(data, **read_options)
    summary_file = ResultFile(Path(save), SAVED_SUMMARY, dataset.files) if save else None
    can_use_logs = fast and not escalate and not any(record.labels for record in dataset)
    if answers:
        if not can_use_logs:
            raise KevError("--answers teaches a shortcut: it needs --fast, and cannot go with labels or --escalate.")
        dataset = read_answers(Path(answers), dataset)
    logged = can_use_logs and all(record.response for record in dataset)
    questions = repeated_questions(dataset, labelled_only=not (fast or escalate))

    with ExitStack() as loaded:
        models = [_open(model or default_model(), loaded, base=base, dtype=dtype, bits=bits)]
        models += [_open(escalate, loaded, dtype=dtype, bits=bits)] if escalate else []
        kevs = [each.kev for each in models]
        if escalate and kevs[0].weights_fingerprint == kevs[1].weights_fingerprint:
            raise KevError("--escalate names the model that is being fitted. Name a larger one.")
        # One temperature cannot tell rows apart, so only a local calibration's rows count as seen.
        seen = frozenset().union(*(each.seen.all if each.kev.calibration else each.seen.trained for each in models))
        if any(seen_digests(seen, record) for record in dataset):
            dataset = without_seen(dataset, seen, learned_by("the model"))
            questions = repeated_questions(dataset, labelled_only=not (fast or escalate))
        states = distinct_states(questions)
        passes = [ModelPass(kev, dataset.name, list(states.values()), questions) for kev in kevs]
        parent, outputs = passes[0], zip(*(each.outputs(logged=logged) for each in passes), strict=True)
        row_of = {text: row for row, text in enumerate(states)}
        scored, examples = [], []
        for number, (question, own) in enumerate(zip(questions, outputs, strict=True)):
            scored.append(_scored(question, own[0].logits))
            examples.append(_examples(scored[-1], [row_of[text] for text in question.by_state], number, parent, own))

        # Escalation leaves half of the tolerance for a shortcut, which is then tested on the whole chain.
        larger_cost = passes[-1].work / parent.work
        chosen = [choose_models(each, tolerance / 2 if fast else tolerance, larger_cost) for each in examples]
        if fast:
            chosen = add_shortcuts(examples, chosen, parent.depths, parent.layers, tolerance, larger_cost)
        depths = [parent.depths[len(each.chain.shortcut.readout.weights) - 1] for each in chosen if each.chain.shortcut]
        depth = max(depths, default=None)
        seconds, speed_up = _timed(passes, examples, chosen, depth)

    useful = [
        FittedQuestion(question.rendered, each.chain)
        for question, each in zip(questions, chosen, strict=True)
        if _changes_anything(each.chain)
    ]
    larger = _reference(passes[-1]) if any(each.chain.larger for each in chosen) else None
    learned = digests_of(state.record for state in states.values() if useful)
    fitted_on = join_digests(learned | models[-1].seen.all if larger else learned)
    write_fit(Fit(_reference(parent), larger, kevs[0].settings.date_facts, useful, fitted_on), out, dataset.files)
    summary = FitSummary(
        out=str(out),
        parent=kevs[0].manifest.source,
        larger=kevs[1].manifest.source if escalate else None,
        data=dataset.name,
        demo=kevs[0].manifest.is_demo,
        logged=logged,
        fast=fast,
        tolerance=tolerance,
        rows_for_a_shortcut=rows_for_a_shortcut(tolerance, len(parent.depths)),
        layers=parent.layers,
        shortcut_depth=depth,
        seconds_a_row=seconds,
        speed_up=speed_up,
        questions=list(map(summarize_question, scored, examples, chosen)),
    )
    if summary_file:
        summary_file.write(to_json(summary, indent=2) + b"\n")
    return summary


def _open(model: str | Path | Kev, loaded: ExitStack, **options: Unpack[LoadOptions]) -> LocalModel:
    refuse_fitted(model.manifest.source if isinstance(model, Kev) else str(model))
    return cast(LocalModel, loaded.enter_context(open_client(model=model, **options)))


def _scored(question: RepeatedQuestion, logits: Doubles) -> list[ScoredQuestion]:
    keys = question.rendered.keys
    return [
        ScoredQuestion(
            id=f"{each.record.line:012}",  # folds are dealt in the order of the ids
            question=question.name,
            type=question.rendered.type,
            keys=keys,
            label=None if each.label is None else keys.index(each.label),
            probabilities=probabilities.tolist(),
            source=each.record.source,
            group=each.record.group,
        )
        for each, probabilities in zip(question.by_state.values(), softmax(logits), strict=True)
    ]


def _examples(
    scored: list[ScoredQuestion], rows: list[int], number: int, parent: ModelPass, outputs: Sequence[ModelOutputs]
) -> Examples:
    first = parent.requests[rows[0]]
    return Examples(
        np.array(rows),
        np.array([UNLABELLED if row.label is None else row.label for row in scored]),
        Split(group_numbers(scored), folds(scored)),
        np.array([len(parent.requests[row].prompt.state) for row in rows]),
        len(first.prompt.branches[list(first.questions).index(str(number))].tokens),
        *outputs,
    )


def _timed(
    passes: Sequence[ModelPass], examples: Sequence[Examples], chosen: Sequence[ChosenChain], depth: int | None
) -> tuple[dict[str, float], float | None]:
    """Each stage's seconds a row, and the speed-up that they make at the held-out shares."""
    if depth is None and len(passes) == 1:
        return {}, None
    seconds = {stage: each.seconds_a_row() for stage, each in zip(("parent", "larger"), passes, strict=False)}
    work = work_by_stage(examples, chosen)
    spent = seconds["parent"] * work.parent + seconds.get("larger", 0) * work.larger
    reference = seconds.get("larger", seconds["parent"])
    if depth:
        seconds["shortcut"] = passes[0].seconds_a_row(depth)
        spent += seconds["shortcut"]
    return seconds, reference / spent


def _changes_anything(chain: Chain) -> bool:
    return bool(chain.shortcut or chain.larger or (chain.parent and chain.parent.correction))


def _reference(model: ModelPass) -> ModelReference:
    kev, source = model.kev, model.kev.manifest.source
    if source != DEMO and isinstance(location := locate(source), Path):
        source = str(location)
    return ModelReference(source, kev.parent_fingerprint, kev.manifest.bits, kev.temperature, model.depths)

"""An evaluation in plain words, the same in the terminal and in the HTML report."""

import math
from pathlib import PurePath

from kev_mlx.evaluation.bootstrap import FEWEST_GROUPS, Estimate
from kev_mlx.evaluation.questions import QuestionResult
from kev_mlx.evaluation.saved import Run
from kev_mlx.evaluation.summary import Evaluation, Slice
from kev_mlx.evaluation.threshold import Recommendation, fewest_labels
from kev_mlx.protocol.render import RenderedQuestion
from kev_mlx.reports.table import MAX_ROWS, span
from kev_mlx.text import excerpt, listed, plural

MAX_QUESTIONS = 12  # shown in detail
MAX_SOURCES = 5  # named in a sentence
MAX_USEFUL_BUDGET = 0.25
HEADLINE = {
    "acc": "share of answers that are right",
    "nll": "mean negative log-probability of the label",
    "brier": "squared error of the probabilities",
    "ece": "gap between confidence and accuracy",
    "confident_error_rate": "share wrong at 0.9 or more",
    "coverage_at_5pct_error": "share automated at 5% error, in sample",
    "score_mae": "score questions' error, in levels",
    "exp_neg_macro_nll": "exp(−NLL), sources weighing equally",
}
SHORT_NAMES = {"confident_error_rate": "conf. err", "coverage_at_5pct_error": "cov. 5%", "score_mae": "score mae"}


def percent(share: float | None) -> str:
    """A percentage that is never 100% for less than all, nor 0% for more than none."""
    if share is None:
        return "–"
    if share in (0, 1) or 0.01 <= share <= 0.99:
        return f"{share:.0%}"
    return "<0.1%" if share < 0.001 else ">99.9%" if share > 0.999 else f"{share:.1%}"


def upper_bound(share: float) -> str:
    """A percentage rounded up, so that a bound over the budget never reads as within it."""
    return f"{math.ceil(round(share * 1000, 6)) / 1000:.1%}"


def title(run: Run) -> str:
    return f"{run.model} on {PurePath(run.data).name}"


def option_name(kind: str, key: str, wording: RenderedQuestion | None = None) -> str:
    if kind == "score":
        return (wording and wording.options[int(key)]) or f"level {key}"
    return {"true": "yes", "false": "no"}[key] if kind == "noul" else key


def shares_options(run: Run, question: str, result: QuestionResult) -> bool:
    """Whether the rows have the same options. Where each has its own, as in a quiz, per-option figures say nothing."""
    return question in run.wordings or len(result.options) <= MAX_ROWS


def main_metrics(evaluation: Evaluation) -> dict[str, Estimate]:
    """The headline metrics that apply to these questions."""
    estimates = evaluation.overall.estimates
    return {name: estimates[name] for name in HEADLINE if estimates[name].value is not None}


def main_questions(evaluation: Evaluation) -> dict[str, QuestionResult]:
    """The questions with the most labels."""
    results = evaluation.by_question
    largest = sorted(results, key=lambda name: -results[name].labelled)[:MAX_QUESTIONS]
    return {name: result for name, result in results.items() if name in largest}


def breakdowns(evaluation: Evaluation) -> dict[str, dict[str, Slice]]:
    """The slices worth showing: not those that repeat the whole, nor tasks that are just the question types."""
    named_tasks = any(one.task != f"custom_{one.type}" for one in evaluation.run.rows)
    return {by: found for by, found in evaluation.slices.items() if len(found) > 1 and (by != "task" or named_tasks)}


def accuracy_sentence(result: QuestionResult) -> str:
    low, high = map(percent, result.interval)
    text = f"Right on {result.right:,} of {result.labelled:,} ({percent(result.accuracy)}; likely {low} to {high})."
    if result.unlabelled:
        text += f" Not labelled, and so not counted: {plural(result.unlabelled, 'row')}."
    if result.nll > result.uniform_nll:
        return f"{text} Its probabilities are worse than guessing."
    commonest = max(option.labelled for option in result.options.values())
    if result.right < commonest:
        return f"{text} Always giving the commonest label would be right more often: on {commonest:,}."
    return text


def threshold_sentence(advice: Recommendation) -> str:
    budget = f"{advice.error_budget * 100:g}%"
    if chosen := advice.in_sample:
        return (
            f"Automate answers with a probability of {chosen.threshold:.4f} or more. That is "
            f"{percent(chosen.coverage)} of them, with {chosen.errors:,} of {chosen.questions:,} wrong here. With 95% "
            f"certainty at most {upper_bound(chosen.error_bound)} are wrong on new rows: within the budget of {budget}."
        )
    surest, text = advice.table[0], f"No threshold can be shown to keep errors within {budget}"
    wrong = f"{surest.errors:,} of the {plural(surest.questions, 'surest answer')}"
    if needed := advice.labels_needed:
        text += (
            f" yet: there are too few labels. About {_round_up(needed.more):,} more would do it for the surest "
            f"{percent(needed.coverage)} of answers, if errors stay as rare."
        )
    elif advice.too_inaccurate:
        text += (
            f": the model is wrong too often, even on {wrong}. More labels will not change that. "
            "Reword the question, teach the model with `kev-mlx fit`, or use a larger one."
        )
    else:
        text += (
            f". The model is wrong on {wrong}, and these labels cannot tell whether that is chance. Reword the "
            f"question or label more rows: it takes at least {fewest_labels(advice.error_budget):,} above a threshold."
        )
    best = min(advice.table, key=lambda point: point.error_bound)
    if best.error_bound <= MAX_USEFUL_BUDGET:
        text += f" A budget of {upper_bound(best.error_bound)} can be met now."
    return text


def notes(evaluation: Evaluation) -> list[str]:
    """What else the reader must know, beside each question's own result."""
    run, found = evaluation.run, _worse_than_guessing(evaluation)
    if (hidden := len(evaluation.by_question) - MAX_QUESTIONS) > 0:
        found.append(
            f"Not shown, but in --json: {plural(hidden, 'more question')}. For all questions pooled, which promises "
            f"nothing about any one of them: {threshold_sentence(evaluation.recommendation)}"
        )
    if missing := [name for name in run.unlabelled if name not in evaluation.by_question]:
        found.append(f"No row has a label for {listed(missing)}, so nothing is known about it.")
    if run.skipped:
        found.append(f"Left out for having no text, or a label that is no option: {plural(run.skipped, 'row')}.")
    if run.seen:
        found.append(
            f"Left out because the model was trained, calibrated or fitted on them: {plural(run.seen, 'row')}."
        )
    for name, aside in evaluation.set_aside.items():
        found.append(f"Set aside from these figures: {aside['questions']:,} {name} questions, acc {aside['acc']:.4f}.")
    if check := run.order_check:
        found.append(
            f"Listing the options in another order changed {check.changed:,} of {check.questions:,} choice answers "
            f"({check.changed_rate:.1%}; {span(check.interval, '.1%')}) and moved a probability by "
            f"{check.mean_shift:.3f} on average, {check.worst_shift:.3f} at most."
        )
    return found


def _worse_than_guessing(evaluation: Evaluation) -> list[str]:
    sources, worse = evaluation.slices["source"], []
    for name, part in sorted(sources.items(), key=lambda item: -item[1].questions):
        (nll, interval), uniform = part.estimates["nll"], part.uniform["nll"]
        if nll is not None and nll > uniform:
            doubt = "" if interval and interval[0] > uniform and part.questions > FEWEST_GROUPS else ", within noise"
            where = excerpt(name, 60) if len(sources) > 1 else "these rows"
            worse.append(f"{where} (nll {nll:.3f} against {uniform:.3f}{doubt})")
    if not worse:
        return []
    others = f" and {plural(len(worse) - MAX_SOURCES, 'more source')}" if len(worse) > MAX_SOURCES else ""
    return [
        f"The model does worse than uniform guessing on {'; '.join(worse[:MAX_SOURCES])}{others}. It is sure of wrong "
        "answers there, so do not rely on its probabilities. `kev-mlx calibrate` makes them more cautious."
    ]


def _round_up(number: int) -> int:
    """Round up to two significant digits."""
    step = int(10 ** max(0, len(str(number)) - 2))
    return -(-number // step) * step

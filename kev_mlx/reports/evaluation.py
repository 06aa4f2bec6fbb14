"""An evaluation in a terminal."""

from kev_convert.store.releases import NOT_KEV
from kev_mlx.evaluation.bootstrap import Estimate
from kev_mlx.evaluation.questions import QuestionResult
from kev_mlx.evaluation.saved import Run
from kev_mlx.evaluation.summary import Evaluation
from kev_mlx.reports import findings
from kev_mlx.reports.findings import HEADLINE, SHORT_NAMES, option_name, percent, upper_bound
from kev_mlx.reports.table import MAX_ROWS, figure, print_table, print_text, span
from kev_mlx.text import excerpt, plural

MAX_CONFUSIONS = 3  # named for each option


def print_evaluation(evaluation: Evaluation) -> None:
    run = evaluation.run
    print_text(f"{findings.title(run)}: {plural(run.records, 'row')}, {plural(evaluation.overall.questions, 'label')}")
    if run.demo:
        print_text(NOT_KEV)
    for name, result in findings.main_questions(evaluation).items():
        print()
        print_text(f"{excerpt(name, 60)}: {findings.accuracy_sentence(result)}")
        if findings.shares_options(run, name, result):
            _print_options(run, name, result)
        print_text(findings.threshold_sentence(result.recommendation))
        _print_thresholds(result)
    _print_metrics(evaluation)
    for note in findings.notes(evaluation):
        print_text(note)


def _print_options(run: Run, question: str, result: QuestionResult) -> None:
    def name(key: str) -> str:
        return excerpt(option_name(result.type, key, run.wordings.get(question)), 40)

    def mistakes(label: str) -> str:
        wrong = sorted((-number, key) for key, number in result.confusion.get(label, {}).items() if key != label)
        named = [f"{name(key)} ({-number:,})" for number, key in wrong[:MAX_CONFUSIONS]]
        return ", ".join([*named, "…"] if len(wrong) > MAX_CONFUSIONS else named)

    options = list(result.options.items())
    if len(options) > MAX_ROWS:
        options.sort(key=lambda item: item[1].right - item[1].labelled)  # the most errors first
    print_table(
        ("label", "rows", "right", "recall", "precision", "wrongly answered as"),
        (
            (name(key), f"{o.labelled:,}", f"{o.right:,}", percent(o.recall), percent(o.precision), mistakes(key))
            for key, o in options
        ),
        left=(0, 5),
    )


def _print_thresholds(result: QuestionResult) -> None:
    print_table(
        ("threshold", "automated", "wrong here", "on new rows, at most", ""),
        (
            (
                figure(point.threshold),
                percent(point.coverage),
                f"{point.errors:,} of {point.questions:,}",
                upper_bound(point.error_bound),
                "recommended" if point.threshold == result.threshold else "",
            )
            for point in result.recommendation.table
        ),
        left=(0, 4),
    )


def _print_metrics(evaluation: Evaluation) -> None:
    main, uniform = findings.main_metrics(evaluation), evaluation.overall.uniform
    print_text("All questions together:")
    print_table(
        ("metric", "value", "95% interval", "uniform\nguessing", ""),
        (
            (name, figure(value), span(interval), figure(uniform[name]) if name in uniform else "", HEADLINE[name])
            for name, (value, interval) in main.items()
        ),
        left=(0, 4),
    )
    others = [name for name in main if name not in ("acc", "nll", "exp_neg_macro_nll")]
    for by, parts in findings.breakdowns(evaluation).items():
        print_table(
            (by, "n", "acc", "nll", "guess\nnll", *(SHORT_NAMES.get(name, name).replace(" ", "\n") for name in others)),
            (
                (
                    excerpt(label, 30),
                    f"{part.questions:,}",
                    *(_stacked(part.estimates[name]) for name in ("acc", "nll")),
                    figure(part.uniform["nll"], ".3f"),
                    *(_stacked(part.estimates[name]) for name in others),
                )
                for label, part in sorted(parts.items(), key=lambda item: -item[1].questions)
            ),
        )


def _stacked(estimate: Estimate) -> str:
    if estimate.value is None or estimate.interval is None:
        return figure(estimate.value)
    low, high = (f"{end:.2f}".removeprefix("0").removesuffix(".00") or "0" for end in estimate.interval)
    return f"{estimate.value:.3f}\n{low}–{high}"

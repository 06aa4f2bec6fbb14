"""A training run's before and after, for the terminal."""

from kev_mlx.calibration.choosing import FEWEST_ERRORS
from kev_mlx.reports.calibration import LOCAL_CHOSEN
from kev_mlx.reports.table import figure, print_table, print_text, span
from kev_mlx.training.report import TrainingReport


def print_training(report: TrainingReport) -> None:
    for change in report.changes:
        named = [
            ("accuracy", change.metrics["acc"]),
            *((f"  {source}", found) for source, found in change.accuracy_by_source.items()),
            ("log loss", change.metrics["nll"]),
            ("Brier score", change.metrics["brier"]),
        ]
        rows = []
        for name, found in named:
            doubt = "within noise" if found.interval[0] <= 0 <= found.interval[1] else "too little to tell"
            difference = f"{found.difference:+.3f}", span(found.interval, "+.3f"), doubt if found.noise else ""
            rows.append((name, figure(found.reference, ".3f"), figure(found.candidate, ".3f"), *difference))
        print_text(f"{change.data}, {change.questions:,} questions")
        print_table(("", "before", "after", "change", "95% interval", ""), rows, left=(0, 5))
        print(change.verdict, end="\n\n")
    if report.calibration == "local":
        print_text(LOCAL_CHOSEN)
        return
    note = "fitted on the held-out records"
    if report.temperature != report.fitted_temperature:
        note = f"as before: under {FEWEST_ERRORS} wrong answers cannot justify {report.fitted_temperature:.2f}"
    print_text(f"Temperature {report.temperature:.2f}, {note}.")

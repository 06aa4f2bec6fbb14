"""Results as tables in a terminal."""

from kev_mlx.evaluation.temperature import Calibration
from kev_mlx.records.files import printable
from kev_mlx.reports.findings import HEADLINE
from kev_mlx.reports.table import figure, print_table


def say(text: str) -> None:
    print(printable(text))


def print_calibration(fit: Calibration) -> None:
    columns = {
        "raw\nT = 1": fit.raw,
        f"before\nT = {fit.shipped_temperature:.3f}": fit.before,
        f"after\nT = {fit.temperature:.3f}": fit.after,
        "out of fold": fit.out_of_fold or {},
    }
    names = [name for name in HEADLINE if fit.before[name] is not None]
    print_table(("metric", *columns), ((name, *(figure(c.get(name)) for c in columns.values())) for name in names))
    if fit.at_grid_end:
        say("That is the end of the range searched, 0.25 to 4. Check the labels, and add more of them.")
    if fit.out_of_fold is None:
        say("All questions are of one group, so the fit could not be checked out of fold.")
    elif (fit.out_of_fold["nll"] or 0) >= (fit.before["nll"] or 0):
        say("Out of fold the fit is no better than the present temperature, so there is no reason to change it.")

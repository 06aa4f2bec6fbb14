"""A calibration's before and after, for the terminal."""

from kev_mlx.calibration.choosing import TOO_FEW_ERRORS, Calibration
from kev_mlx.reports.findings import HEADLINE
from kev_mlx.reports.table import figure, print_table, print_text

LOCAL_CHOSEN = (
    "Chose a local calibration: it is clearly better out of fold. The model will be sure only of questions like those "
    "that it got right here. Upstream Kev cannot load such a model; for that, add --one-temperature."
)


def print_calibration(fit: Calibration) -> None:
    subject = f"{fit.about['model']} on {fit.about['data']}"
    print_text(f"{subject}: the best temperature for {fit.questions:,} questions is {fit.temperature:.4f}")
    columns = {
        "raw\nT = 1": fit.raw,
        f"before\nT = {fit.shipped_temperature:.3f}": fit.before,
        f"after\nT = {fit.temperature:.3f}": fit.after,
        "out of fold\none T": fit.out_of_fold or {},
        **({"out of fold\nlocal": fit.local_out_of_fold} if fit.local_out_of_fold else {}),
    }
    names = [name for name in HEADLINE if fit.before.get(name) is not None]
    print_table(("metric", *columns), ((name, *(figure(c.get(name)) for c in columns.values())) for name in names))
    if set_aside := fit.about["records_set_aside"]:
        print_text(f'Set aside: {set_aside:,} records with a variant other than "clean" or the source "unknowable".')
    if fit.local:
        print_text(LOCAL_CHOSEN)
        return
    if fit.local_out_of_fold:
        print_text("Chose one temperature: a local calibration is not clearly better out of fold.")
    if fit.at_grid_end:
        print_text("That is the end of the range searched, 0.25 to 4. Check the labels, and add more of them.")
    if fit.out_of_fold is None:
        print_text("All questions are of one group, so the fit could not be checked out of fold.")
    elif (fit.out_of_fold["nll"] or 0) >= (fit.before["nll"] or 0):
        print_text("Out of fold the fit is no better than the present temperature, so there is no reason to change it.")
    if not fit.safe:
        print_text(TOO_FEW_ERRORS)

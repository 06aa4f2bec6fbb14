"""A threshold keeps its promise, and the words about it say no more than the labels show."""

from dataclasses import replace

import numpy as np
import pytest
from pytest import approx
from scipy import stats

from kev_mlx.evaluation.metrics import metrics
from kev_mlx.evaluation.threshold import CoverageCurve, error_bound, fewest_labels, recommend
from kev_mlx.reports.findings import threshold_sentence, upper_bound
from tests.evaluation.material import binary, random_rows


def test_the_recommended_threshold_holds_on_new_data():
    advice = recommend(random_rows(3000, spread=4), 0.05)
    accepted = [r for r in random_rows(10_000, spread=4, seed=1) if r.confidence >= advice.threshold]
    assert 0.025 < 1 - metrics(accepted)["acc"] <= advice.in_sample.error_bound <= 0.05
    assert advice.in_sample.coverage == approx(len(accepted) / 10_000, abs=0.05)
    assert advice.in_sample in advice.table


def test_trying_many_thresholds_does_not_break_the_promise():
    """The worst case: every threshold is just over the budget, so each one that passes is a mistake."""
    random, trials, certified, by_plain_test = np.random.default_rng(0), 600, 0, 0
    confidence, counts = np.linspace(1, 0.5, 1000), np.arange(1, 1001)
    passing_errors = stats.binom.ppf(0.05, counts, 0.05) - 1
    for _ in range(trials):
        wrong = random.random(1000) < 0.0501
        certified += CoverageCurve.of(confidence, 1.0 - wrong).lowest_certified(0.05) is not None
        by_plain_test += (wrong.cumsum() <= passing_errors).any()
    assert certified / trials <= 0.05 < 0.15 < by_plain_test / trials


@pytest.mark.parametrize(("errors", "count"), [(0, 1), (0, 90), (3, 40), (70, 5000), (7, 7)])
def test_the_bound_is_the_exact_one(errors, count):
    exact = stats.binomtest(errors, count, alternative="less").proportion_ci(0.99).high
    assert error_bound(errors / count, count) == approx(exact)


def test_copies_within_a_group_are_no_further_evidence():
    few = binary(*[(0.99, True)] * 30)
    copies = [replace(one, id=f"{one.id}/{copy}") for one in few for copy in range(10)]
    assert recommend(copies, 0.05).threshold is None
    assert recommend(copies, 0.05).table[0].error_bound == approx(recommend(few, 0.05).table[0].error_bound)
    assert recommend([replace(one, group=one.id) for one in copies], 0.05).threshold == 0.99
    exported_again = [replace(one, group=f"custom/{index}") for index, one in enumerate(few * 10)]
    assert recommend(exported_again, 0.05).threshold is None


@pytest.mark.parametrize("errors", [0, 1])
def test_the_labels_said_to_be_missing_are_just_enough(errors):
    def advice(count):
        return recommend(binary(*[(0.99, index % 50 >= errors) for index in range(count)]), 0.05)

    needed = 50 + advice(50).labels_needed.more
    assert advice(50).threshold is None
    assert advice(needed // 50 * 50 - 50 * (needed % 50 == 0)).threshold is None
    assert advice(-(-needed // 50) * 50).threshold == 0.99
    assert errors or needed == fewest_labels(0.05) == 90


@pytest.mark.parametrize(
    ("cases", "words"),
    [
        ([(0.99, True)] * 90, "within the budget of 5%"),
        ([(0.99, True)] * 20, "too few labels. About 70 more"),
        ([(0.99, True), (0.99, False)] * 100, "More labels will not change that"),
        ([(0.99, True)] * 9 + [(0.99, False)], "cannot tell whether that is chance"),
        ([(0.99, False)], "cannot tell whether that is chance"),
    ],
)
def test_too_few_labels_and_a_bad_model_get_different_advice(cases, words):
    advice = recommend(binary(*cases), 0.05)
    assert words in threshold_sentence(advice)
    assert ("within the budget" in threshold_sentence(advice)) == (advice.table[-1].error_bound <= 0.05)


def test_the_budget_that_is_offered_can_be_met():
    rows = random_rows(200, spread=4)
    offered = threshold_sentence(recommend(rows, 0.01)).partition("A budget of ")[2].partition("%")[0]
    assert recommend(rows, float(offered) / 100).threshold is not None
    assert recommend(rows, float(offered) / 100 - 0.001).threshold is None


def test_a_bound_over_the_budget_never_reads_as_within_it():
    assert [upper_bound(share) for share in (0.05, 0.0501, 0.0499)] == ["5.0%", "5.1%", "5.0%"]

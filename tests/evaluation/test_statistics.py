import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from kev_mlx.errors import KevError
from kev_mlx.evaluation.bootstrap import paired_differences
from kev_mlx.evaluation.comparison import AnsweredSide, compare_sides
from kev_mlx.evaluation.metrics import PooledMetrics, metrics
from kev_mlx.evaluation.summary import measure
from kev_mlx.evaluation.threshold import share_interval
from tests.evaluation.material import binary, random_rows, row


def test_the_worked_example():
    found = metrics(binary((0.95, True), (0.92, False), (0.75, True), (0.55, True)))
    expected = {"acc": 0.75, "confident_error_rate": 0.25, "coverage_at_5pct_error": 0.25, "ece": 0.3925}
    expected |= {"coverage_at_0_9": 0.5, "accuracy_at_0_9": 0.5, "aurc": (1 / 2 + 1 / 3 + 1 / 4) / 4, "score_mae": None}
    assert {name: found[name] for name in expected} == approx(expected)


@pytest.mark.parametrize("options", [2, 5])
def test_metrics_agree_with_scikit_learn(options):
    sklearn, calibration = map(pytest.importorskip, ["sklearn.metrics", "sklearn.calibration"])
    rows = [replace(r, type="score") for r in random_rows(400, options, sharpness=1.7)]
    p, y, found = np.array([r.probabilities for r in rows]), [r.label for r in rows], metrics(rows)
    assert found["acc"] == approx(sklearn.accuracy_score(y, p.argmax(1)))
    assert found["nll"] == approx(sklearn.log_loss(y, p))
    assert found["brier"] == approx(sklearn.brier_score_loss(y, p, scale_by_half=False))
    assert found["score_mae"] == approx(sklearn.mean_absolute_error(y, p @ np.arange(options)))
    accuracy, confidence = calibration.calibration_curve(p.argmax(1) == y, p.max(1), n_bins=10)
    counts = np.histogram(p.max(1), np.linspace(0, 1, 11))[0]
    assert found["ece"] == approx(np.average(abs(accuracy - confidence), weights=counts[counts > 0]))


def test_coverage_never_parts_ties_and_takes_the_largest_cut():
    assert metrics(binary((0.99, True), (0.99, False)))["coverage_at_5pct_error"] == 0
    assert metrics(binary((0.99, False), *[(0.8, True)] * 19))["coverage_at_5pct_error"] == 1


def test_edges():
    assert metrics([row([1.0, 0.0], 1)])["nll"] == approx(-math.log(1e-9))
    assert metrics([row([1, 0], 1, logits=[[40.0, 0.0]]).at(1)])["nll"] == approx(40)
    assert metrics([row([0.5, 0.5], 0)])["acc"] == 1
    assert metrics(binary((0.9, False), (1.0, True)))["ece"] == approx(0.45)  # one bin holds both of its ends
    assert metrics([row([0.2, 0.5, 0.3], 2, type="score")])["ranked_probability_score"] == approx((0.04 + 0.49) / 2)


def test_sources_weigh_equally_within_groups_and_groups_equally():
    losses = [("a", 1), ("a", 3), ("b", 4), ("c", 9)]
    rows = [row([math.exp(-nll), 1 - math.exp(-nll)], 0, source=source) for source, nll in losses]
    assert metrics(rows)["exp_neg_macro_nll"] == approx(math.exp(-5))
    assert metrics(rows, {"x": ["a", "b"], "y": ["c"]})["exp_neg_macro_nll"] == approx(math.exp(-6))
    with pytest.raises(KevError, match="each of the sources"):
        metrics(rows, {"x": ["a", "b"]})


@given(st.lists(st.integers(0, 3), min_size=12, max_size=12).filter(any))
def test_a_weight_is_a_number_of_copies(weights):
    rows = [replace(r, type="score") for r in random_rows(12)]
    expected = metrics([r for r, count in zip(rows, weights, strict=True) for _ in range(count)])
    for name, [value] in PooledMetrics(rows)(np.array([weights], float)).items():
        assert math.isnan(value) if expected[name] is None else value == approx(expected[name])


@pytest.mark.parametrize("macro", [True, False])
def test_the_paired_bootstrap_equals_one_done_a_resample_at_a_time(macro):
    places = [{"source": "ab"[i >= 40], "group": str(i // 2), "task": "xy"[i % 3 == 0]} for i in range(100)]
    reference = [replace(r, **place) for r, place in zip(random_rows(100), places, strict=True)]
    candidate = [r.at(2) for r in reference]
    change = np.log(
        [a.probabilities[a.label] / b.probabilities[b.label] for a, b in zip(reference, candidate, strict=True)]
    )
    random, draws = np.random.default_rng(0), []
    for _ in range(1000):
        groups = np.concatenate([random.integers(20, size=20), 20 + random.integers(30, size=30)])
        drawn = np.concatenate([2 * groups, 2 * groups + 1])
        tasks = [drawn[drawn % 3 == 0], drawn[drawn % 3 != 0]] if macro else [drawn]
        draws.append(np.mean([change[task].mean() for task in tasks]))
    found = paired_differences(reference, candidate[::-1], macro=macro)["nll"]
    assert found.interval == approx(np.quantile(draws, [0.025, 0.975]))
    assert found.difference == approx(found.candidate - found.reference)


def test_only_a_real_difference_is_not_noise():
    rows = random_rows(300)
    assert not paired_differences(rows, [r.at(4) for r in rows])["nll"].noise
    assert paired_differences(rows, [r.at(1.02) for r in rows])["nll"].noise
    assert paired_differences(sharp := [r.at(0.25) for r in rows], [r.at(0.2500001) for r in sharp])["nll"].noise
    assert paired_differences(binary(*[(0.9, True)] * 3), binary(*[(0.6, True)] * 3))["nll"].noise


@pytest.mark.parametrize("change", [{"label": 0}, {"id": "other"}, {"digest": "other"}, {"keys": ["1", "0"]}])
def test_runs_of_other_requests_are_refused(change):
    rows = binary((0.9, False))
    with pytest.raises(KevError, match="not of the same requests"):
        paired_differences(rows, [replace(rows[0], **change)])


def test_an_interval_is_as_wide_as_theory_says_and_wider_for_grouped_rows():
    rows = binary(*[(0.8, index % 5 > 0) for index in range(400)])
    low, high = measure(rows)[0].estimates["acc"].interval
    assert high - low == approx(2 * 1.96 * math.sqrt(0.8 * 0.2 / 400), rel=0.1)
    copies = [replace(r, question=str(copy)) for r in rows for copy in range(4)]
    assert measure(copies)[0].estimates["acc"].interval == approx((low, high))


def test_the_wilson_interval():
    stats = pytest.importorskip("scipy.stats")
    assert share_interval(3, 40) == approx(tuple(stats.binomtest(3, 40).proportion_ci(method="wilson")))


def test_agreement_and_the_threshold_that_automates_as_much():
    reference = [row([p, 1 - p], None, i) for i, p in enumerate([0.99, 0.95, 0.9, 0.6, 0.7])]
    candidate = [row([p, 1 - p], None, i) for i, p in enumerate([0.92, 0.15, 0.8, 0.45, 0.6])]
    found = compare_sides(AnsweredSide("a", reference), AnsweredSide("b", candidate), 0.9)
    match = found.by_question["q"].on_probability
    assert found.overall.agreement == 0.6
    assert (match.reference_share, match.unchanged_share, match.threshold, match.share) == (0.6, 0.2, 0.8, 0.6)
    assert match.agreement == approx(2 / 3)
    assert [(d.line, d.distance) for d in found.largest_disagreements] == [(2, approx(0.8)), (4, approx(0.15))]

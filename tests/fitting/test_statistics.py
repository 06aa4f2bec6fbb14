"""The choices that a fit makes, on made-up features whose truth is known."""

import numpy as np
import pytest
from scipy.special import log_softmax
from scipy.stats import binom
from sklearn.linear_model import Ridge

from kev_mlx.fitting.chains import UNLABELLED, Examples, ModelOutputs, choose_models
from kev_mlx.fitting.correction import fit_correction
from kev_mlx.fitting.familiarity import fit_familiarity
from kev_mlx.fitting.regression import PENALTIES, Split, fit_probes, standard_spread
from kev_mlx.fitting.shortcuts import add_shortcuts
from kev_mlx.fitting.tolerance import fewest_rows, lowest_safe_threshold

OPTIONS, HIDDEN, DEPTHS, LAYERS = 4, 32, (0, 2, 8), 16
CENTRES = np.random.default_rng(0).normal(size=(OPTIONS, len(DEPTHS), HIDDEN))


def split(rows, groups=None):
    groups = np.arange(rows) if groups is None else groups
    return Split(groups, groups % 5)


def draw(seed, rows, signal, skill=1.0):
    """Labels; features that show them by `signal`; and exactly calibrated logits that show them by `skill`."""
    random = np.random.default_rng(seed)
    labels = random.integers(OPTIONS, size=rows)
    features = signal * CENTRES[labels] + random.normal(size=(rows, len(DEPTHS), HIDDEN))
    logits = skill * (skill * np.eye(OPTIONS)[labels] + random.normal(size=(rows, OPTIONS)))
    return features.astype(np.float32), logits, labels


def nll(logits, labels):
    return -log_softmax(logits, axis=1)[np.arange(len(labels)), labels].mean()


def examples(features, logits, labels, larger=None, state_tokens=10):
    rows, nothing = len(labels), np.zeros((len(labels), HIDDEN), np.float32)
    models = [ModelOutputs(features, nothing, each) for each in (logits, larger) if each is not None]
    return Examples(np.arange(rows), labels, split(rows), np.full(rows, state_tokens), 40, *models)


def with_shortcut(question, tolerance=0.02):
    return add_shortcuts([question], [choose_models(question, tolerance)], DEPTHS, LAYERS, tolerance)[0]


def test_held_out_predictions_are_those_of_scikit_learn_refitted_without_each_group():
    features, _, labels = draw(0, 30, 0.3)
    groups, targets = np.repeat(np.arange(15), [1, 2, 3] * 5), np.eye(OPTIONS)[labels]
    standard = ((features - features.mean(0)) / standard_spread(features)).reshape(30, -1) / features[0].size ** 0.5
    inputs = np.c_[standard, np.ones(30)]
    for penalty, probe in zip(
        PENALTIES, fit_probes(features, [targets[:, :2], targets], split(30, groups))[1], strict=True
    ):
        ridge = Ridge(penalty, fit_intercept=False)
        predicted = np.tensordot(features, probe.weights) + probe.bias
        np.testing.assert_allclose(predicted, ridge.fit(inputs, targets).predict(inputs), atol=1e-4)
        for held in (groups == group for group in range(15)):
            wanted = ridge.fit(inputs[~held], targets[~held]).predict(inputs[held])
            np.testing.assert_allclose(probe.held_out[held], wanted, atol=1e-4)


def test_a_correction_is_learned_and_its_held_out_score_is_the_one_on_new_rows():
    correction = fit_correction(*draw(0, 600, 0.2), split(600))
    features, logits, labels = draw(1, 5000, 0.2)
    after = nll(correction.readout(features, logits), labels)
    assert after < 0.7 * nll(logits, labels)
    assert nll(correction.held_out, draw(0, 600, 0.2)[2]) == pytest.approx(after, abs=0.08)


@pytest.mark.parametrize("rows", [20, 50, 200])
def test_a_model_that_nothing_can_improve_is_nearly_always_kept(rows):
    kept = [fit_correction(*draw(seed, rows, 0, skill=2), split(rows)).readout is None for seed in range(10)]
    assert sum(kept) >= 9


def test_an_overconfident_model_gets_a_temperature_alone():
    features, logits, labels = draw(0, 300, 0)
    readout = fit_correction(features, 3 * logits, labels, split(300)).readout
    assert len(readout.weights) == 0 and readout.scale == pytest.approx(1 / 3, abs=0.05)


def test_near_copies_in_one_group_teach_nothing_about_each_other():
    features, logits, labels = (np.repeat(part, 4, 0) for part in draw(0, 50, 0))
    assert fit_correction(features, logits, labels, split(200)).readout is not None  # the leak
    assert fit_correction(features, logits, labels, split(200, np.arange(200) // 4)).readout is None


@pytest.mark.parametrize("mended", [0, 0.5])
def test_the_true_harm_passes_the_tolerance_in_about_one_fit_of_twenty_at_most(mended):
    """A row is spoilt with chance 0.3 * (1 - confidence), and mended with a share of that chance."""
    random, rows, true_harms = np.random.default_rng(0), 1000, []
    for _ in range(400):
        confidence, luck = random.random((2, rows))
        chance = 0.3 * (1 - confidence)
        harm = (luck < chance) * 1.0 - (luck > 1 - mended * chance)
        threshold = lowest_safe_threshold(confidence, harm, np.zeros(rows), np.zeros(rows, int), np.arange(rows), 0.02)
        true_harms.append(0.3 * (1 - mended) * (1 - threshold) ** 2 / 2)
    assert np.sum(np.array(true_harms) > 0.02) <= binom.ppf(0.95, 400, 0.05)
    assert np.median(true_harms) > 0.007  # and it is not safe merely by taking little


def test_too_few_rows_or_groups_show_nothing_to_be_safe():
    def threshold(groups):
        nothing = np.zeros(len(groups))
        return lowest_safe_threshold(np.linspace(0.5, 1, len(groups)), nothing, nothing, 0 * groups, groups, 0.02)

    enough = fewest_rows(0.02)
    assert threshold(np.arange(enough)) == 0.5
    assert threshold(np.arange(enough - 1)) is None
    assert threshold(np.arange(3 * enough) // 4) is None


def test_rows_of_equal_confidence_are_taken_together_or_not_at_all():
    harm = (np.arange(1000) >= 900) * 1.0
    assert (
        lowest_safe_threshold(np.ones(1000), harm, np.zeros(1000), np.zeros(1000, int), np.arange(1000), 0.02) is None
    )


def test_states_on_another_subject_are_unfamiliar():
    random = np.random.default_rng(0)
    subjects = random.normal(size=(2, 6, HIDDEN))

    def states(subject, rows):
        found = random.normal(size=(rows, 6)) @ subjects[subject] + 0.3 * random.normal(size=(rows, HIDDEN))
        return np.stack([found, found], 1).astype(np.float32)

    familiarity, held_out = fit_familiarity(states(0, 500), split(500))
    same, other = (familiarity.knows(states(subject, 2000)).mean() for subject in (0, 1))
    assert held_out.mean() == pytest.approx(0.97, abs=0.005) and same > 0.94 and other < 0.02
    assert familiarity.knows(10 * states(0, 2000)).mean() < 0.02


@pytest.mark.parametrize("labelled", [1000, 100, 0])
def test_a_shortcut_keeps_within_the_tolerance_on_new_rows(labelled):
    features, logits, labels = draw(0, 1000, 0.4, skill=4)
    question = examples(features, logits, np.where(np.arange(1000) < labelled, labels, UNLABELLED))
    chain = with_shortcut(question).chain
    assert question.by_accuracy == (labelled == 1000)
    features, logits, labels = draw(1, 10_000, 0.4, skill=4)
    quick = chain.shortcut.readout(features)
    full = chain.parent.logits(np.concatenate([features, np.zeros_like(features[:, :1])], 1), logits).argmax(1)
    taken, truth = chain.shortcut.accepts(features, quick), labels if question.by_accuracy else full
    assert taken.mean() > 0.6
    assert np.mean(full == truth) - np.mean(np.where(taken, quick.argmax(1), full) == truth) <= 0.02


def test_a_shortcut_does_not_spend_the_tolerance_on_wiping_out_a_rare_answer():
    """One row in a hundred is a yes, which the model sees and the state does not show."""
    labels = (np.arange(2000) % 100 == 0).astype(int)
    chosen = with_shortcut(examples(draw(0, 2000, 0)[0], 8 * np.eye(2)[labels], labels))
    assert chosen.logits.argmax(1)[labels == 1].mean() >= 0.75


def test_no_shortcut_where_the_state_shows_nothing_or_the_rows_are_few():
    assert with_shortcut(examples(*draw(0, 1000, 0, skill=4))).chain.shortcut is None
    assert with_shortcut(examples(*draw(0, 100, 2, skill=4))).chain.shortcut is None


def test_a_shortcut_stops_at_the_first_depth_that_knows_enough():
    features, logits, labels = draw(0, 500, 1, skill=4)
    assert len(with_shortcut(examples(features, logits, labels)).chain.shortcut.readout.weights) == 2
    features[:, :2] = draw(1, 500, 0)[0][:, :2]
    assert len(with_shortcut(examples(features, logits, labels)).chain.shortcut.readout.weights) == 3


def test_no_shortcut_where_another_question_needs_the_long_state_anyway():
    features = draw(0, 500, 1)[0]  # they show the labels of seed 0 alone
    easy, hard = (examples(features, *draw(seed, 500, 1, skill=4)[1:], state_tokens=2000) for seed in (0, 1))
    assert with_shortcut(easy).chain.shortcut
    chosen = add_shortcuts([easy, hard], [choose_models(each, 0.02) for each in (easy, hard)], DEPTHS, LAYERS, 0.02)
    assert not any(each.chain.shortcut for each in chosen)


def test_doubtful_rows_go_to_the_larger_model():
    def chain(small, large):
        features, logits, labels = draw(0, 1000, 0, small)
        return choose_models(examples(features, logits, labels, draw(0, 1000, 0, large)[1]), 0.02, larger_cost=5).chain

    parent = chain(2.2, 5).parent
    (_, small, labels), large = draw(1, 10_000, 0, 2.2), draw(1, 10_000, 0, 5)[1]
    sure = np.exp(log_softmax(small, axis=1)).max(1) >= parent.threshold
    assert 0.5 < sure.mean() < 0.9
    assert (
        np.mean(large.argmax(1) == labels) - np.mean(np.where(sure[:, None], small, large).argmax(1) == labels) <= 0.02
    )
    assert chain(5, 5).larger is None
    assert chain(0.1, 5).parent is None

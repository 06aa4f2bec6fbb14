import re

from kev_bench import training


def test_a_training_step_beside_one_row_per_question(model):
    report = training.measure_training("small", model, repeats=1, with_baseline=True)
    ours, recomputed, theirs, ratio = report.values()
    assert "350 tokens" in ours and "350 tokens" in recomputed
    assert "1,270 tokens" in theirs
    assert re.fullmatch(r"\d+\.\dx", ratio)  # which is withheld unless both reach the same loss


def test_no_ratio_against_a_baseline_that_computes_something_else(model, monkeypatch):
    monkeypatch.setattr(training, "_ours", lambda *_, **__: training.StepTimes(1.0, 1, first_loss=1.0, tokens=1))
    monkeypatch.setattr(training, "_theirs", lambda *_: training.StepTimes(9.0, 1, first_loss=1.5, tokens=1))
    report = training.measure_training("small", model, repeats=1, with_baseline=True)
    assert list(report.values())[-1] == "withheld: losses differ"

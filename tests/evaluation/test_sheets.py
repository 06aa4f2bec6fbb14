"""From a labelled sheet to each question's results, and from one wording to another."""

import csv
import json
import stat
from pathlib import Path

import numpy as np
import pytest
from pytest import approx
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

import kev_mlx
from kev_mlx.errors import KevError
from kev_mlx.evaluation.questions import question_result
from kev_mlx.evaluation.saved import read_thresholds
from kev_mlx.evaluation.threshold import share_interval
from kev_mlx.records.writing import encode_sheet
from tests.evaluation.material import EXAMPLES, labelled, random_rows, read_lines, results, write_lines

EXPORT, ROUTING, DRAFT = (EXAMPLES / name for name in ("export.csv", "routing.json", "routing-draft.json"))
TEAM = {"team": {"type": "choice", "criteria": {"billing": None, "shipping": None}}}


def read_sheet(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def saved(run, evaluation):
    Path("run.json").write_bytes(evaluation.to_json())
    return "run.json"


@pytest.mark.parametrize(("count", "options"), [(300, 2), (300, 7), (6, 9)])
def test_per_option_figures_equal_scikit_learns(count, options):
    scored, keys = random_rows(count, options), [str(key) for key in range(options)]
    labels, answers = [one.label_key for one in scored], [one.answer_key for one in scored]
    precision, recall, _, support = precision_recall_fscore_support(labels, answers, labels=keys, zero_division=np.nan)
    result = question_result(scored, 0, 0.05)
    found = np.array([(o.precision, o.recall, o.labelled) for o in result.options.values()], float)
    np.testing.assert_allclose(found.T, [precision, recall, support])
    matrix = [[result.confusion.get(label, {}).get(answer, 0) for answer in keys] for label in keys]
    assert matrix == confusion_matrix(labels, answers, labels=keys).tolist()


def test_every_format_gives_the_same_figures(run, server):
    rows = read_sheet(EXPORT)[:40]
    header, cells = list(rows[0]), [list(row.values()) for row in rows]
    Path("a.tsv").write_text("\n".join("\t".join(row) for row in [header, *cells]))
    Path("a.xlsx").write_bytes(b"".join(encode_sheet("xlsx", header, cells)))
    Path("a.json").write_text(json.dumps(rows, indent=1))
    found = []
    for data in (rows, "a.tsv", "a.xlsx", "a.json", write_lines(Path("a.jsonl"), rows)):
        evaluation = kev_mlx.evaluate(data, questions=ROUTING, url=server.url, order_check=0)
        found.append((evaluation.by_question, evaluation.overall, [one.id for one in evaluation.errors]))
    assert found == [found[0]] * 5


def test_blank_labels_are_counted_and_each_wrong_row_keeps_its_id_and_text(run):
    Path("private.csv").write_bytes(EXPORT.read_bytes())
    Path("private.csv").chmod(0o600)
    outputs = ["--json", "out.json", "--report", "report.html", "--errors", "wrong.csv"]
    printed = run("eval", "private.csv", "--questions", ROUTING, "--model", "demo", "--order-check", 0, *outputs).out
    rows, wrong, team = (
        {row["id"]: row for row in read_sheet(EXPORT)},
        read_sheet("wrong.csv"),
        results()["by_question"],
    )
    blank = sum(not row["team"] for row in rows.values())
    assert (team["team"]["labelled"], team["team"]["unlabelled"], team["urgent"]["labelled"]) == (
        200 - blank,
        blank,
        200,
    )
    assert f"team: Right on {team['team']['right']} of {200 - blank}" in printed
    assert f"Not labelled, and so not counted: {blank} rows" in printed
    assert len(wrong) == sum(result["labelled"] - result["right"] for result in team.values()) > 0
    for error in wrong:
        row = rows[error["id"]]
        assert (error["body"], error["label"]) == (row["body"], row[error["question"]])
        assert error["answer"] != error["label"]
    assert {stat.S_IMODE(Path(name).stat().st_mode) for name in outputs[1::2]} == {0o600}
    assert rows["T4001"]["body"] not in Path("out.json").read_text()


def test_each_question_has_its_own_threshold(run, server):
    """Pooled, nine easy questions would hide the one that is always wrong."""
    questions = {f"q{number}": {"type": "noul", "label": number > 0} for number in range(10)}
    server.probabilities = lambda *question: [0.01, 0.99]
    rows = [{"state": str(index), "questions": questions} for index in range(200)]
    found = kev_mlx.evaluate(rows, url=server.url, error_budget=0.2)
    assert found.recommendation.threshold == 0.99
    assert [result.threshold for result in found.by_question.values()] == [None] + [0.99] * 9


def test_rows_may_ask_different_things_under_one_id(run, server):
    questions = [{"type": "noul", "label": True}, {"type": "choice", "criteria": {"red": None}, "label": "red"}]
    write_lines(Path("data.jsonl"), [{"state": "", "questions": {"q": question}} for question in questions])
    printed = run("eval", "data.jsonl", "--url", server.url, "--report", "report.html").out
    assert {"true", "false", "red"} <= {line.split()[0] for line in printed.splitlines() if line}


def test_the_library_writes_nothing_more_readable_than_its_input(run, server):
    write_lines(Path("private.jsonl"), [labelled()]).chmod(0o600)
    evaluation = kev_mlx.evaluate("private.jsonl", url=server.url)
    kev_mlx.HtmlReport("report.html").write(evaluation)
    kev_mlx.ErrorSheet("wrong.xlsx").write(evaluation)
    assert {stat.S_IMODE(Path(name).stat().st_mode) for name in ("report.html", "wrong.xlsx")} == {0o600}


def test_a_saved_run_is_measured_again_without_a_model(run, saved, evaluation, monkeypatch):
    monkeypatch.setenv("KEV_MODEL", "no/such-model")
    run("eval", saved, "--json", "same.json")
    assert results("same.json") == results(saved)
    run("eval", saved, "--error-budget", 0.3, "--json", "out.json", "--errors", "wrong.csv")
    loose = kev_mlx.evaluate("out.json").by_question["urgent"].recommendation
    assert (loose.error_budget, evaluation.by_question["urgent"].threshold) == (0.3, None)
    assert loose == kev_mlx.evaluate(evaluation, error_budget=0.3).by_question["urgent"].recommendation
    assert evaluation.run.error_budget == 0.05
    assert loose.in_sample.error_bound <= 0.3
    assert [row["id"] for row in read_sheet("wrong.csv")] == [one.id for one in evaluation.errors]
    assert "not answered again" in run("eval", saved, "--model", "demo", status=1).err


def test_thresholds_hold_only_for_what_was_measured(saved, evaluation, demo):
    thresholds, wording = read_thresholds(Path(saved)), evaluation.run.wordings["team"]
    thresholds.require_same(demo.fingerprint, ["subject", "body"])
    assert thresholds.of("team", wording) == evaluation.by_question["team"].threshold is not None
    for refused, cause in (
        (lambda: thresholds.require_same("other", ["subject", "body"]), "another model"),
        (lambda: thresholds.require_same(demo.fingerprint, ["body"]), "other columns"),
        (lambda: thresholds.of("mood", wording), "other questions"),
        (lambda: thresholds.of("team", wording._replace(instruction="Who?")), "another wording"),
    ):
        with pytest.raises(kev_mlx.KevError, match=cause):
            refused()


def test_batch_automates_the_very_rows_that_eval_counted(run, saved, evaluation):
    run("batch", EXPORT, "--questions", ROUTING, "--model", "demo", "--thresholds", saved, "--out", "routed.csv")
    automatic = [row for row in read_sheet("routed.csv") if row["team"] and row["team.decision"] == "automatic"]
    chosen = evaluation.by_question["team"].recommendation.in_sample
    assert (len(automatic), sum(r["team"] != r["team.answer"] for r in automatic)) == (chosen.questions, chosen.errors)


def test_two_wordings_compare_alike_saved_or_live_and_in_any_order(run, saved, evaluation, demo):
    reworded = kev_mlx.evaluate(read_sheet(EXPORT)[::-1], questions=DRAFT, model=demo, order_check=0, save="new.json")
    printed = run("compare", saved, "new.json", "--json", "out.json").out
    run("compare", EXPORT, "--questions", ROUTING, "--questions", DRAFT, "--model", "demo", "--json", "live.json")
    assert results()["changes"] == results("live.json")["changes"]
    assert "not worded alike" in printed
    comparison = kev_mlx.compare(evaluation, reworded)
    for name, change in comparison.changes.items():
        before, after = evaluation.by_question[name], reworded.by_question[name]
        assert change.fixed - change.broken == after.right - before.right
        assert change.accuracy.difference == approx(after.accuracy - before.accuracy)
        assert {key: option.gain for key, option in change.options.items()} == {
            key: option.right - before.options[key].right for key, option in after.options.items()
        }
        assert f"right on {after.right} of {after.labelled}, and the reference on {before.right}" in printed
    assert comparison.changes["team"].broken > 0


def test_options_are_matched_by_name_when_a_wording_reorders_or_adds_them(run, server):
    server.probabilities = lambda state, name, keys: [float(key == state) for key in keys]
    rows = [{"text": team, "team": team} for team in ("billing", "shipping")]
    other = {"team": {"type": "choice", "criteria": {"other": None, "shipping": None, "billing": None}}}
    found = kev_mlx.compare({"questions": TEAM}, {"questions": other}, iter(rows), columns=["text"], url=server.url)
    assert (found.overall.agreement, found.overall.mean_distance, found.reworded) == (1, 0, True)
    assert list(found.changes["team"].options) == ["billing", "shipping", "other"]


def test_disagreements_quote_the_right_rows_of_a_file_sorted_since_the_run(saved, server):
    rows = read_sheet(EXPORT)[::-1]
    found = kev_mlx.compare(saved, {"url": server.url}, rows, questions=ROUTING)
    assert len(found.largest_disagreements) == 10
    for disagreement in found.largest_disagreements:
        assert rows[disagreement.line - 1]["id"] == disagreement.id
        assert rows[disagreement.line - 1]["body"] in found.states[disagreement.line]


def test_other_rows_or_labels_are_refused_before_a_model_runs(run, saved, server):
    rows = read_sheet(EXPORT)
    for changed, cause in (
        (rows[1:], "only the reference asks"),
        ([rows[0] | {"body": "Edited."}, *rows[1:]], "only the reference asks"),
        ([rows[0] | {"team": "billing"}, *rows[1:]], "another label"),
    ):
        with pytest.raises(kev_mlx.KevError, match=cause):
            kev_mlx.compare(saved, {"url": server.url}, changed, questions=DRAFT)
    assert not server.bodies


def test_a_sorted_file_is_paired_with_its_answers_by_content(run, server):
    requests = read_lines(EXAMPLES / "requests.jsonl")
    requests = [{"state": request["state"], "questions": request["questions"]} for request in requests]
    run("batch", write_lines(Path("first.jsonl"), requests), "--url", server.url, "--out", "answers.jsonl")
    write_lines(Path("sorted.jsonl"), sorted(requests, key=lambda request: request["state"]))
    run("compare", "sorted.jsonl", "answers.jsonl", "--url", server.url, "--json", "out.json")
    assert (results()["agreement"], results()["mean_distance"]) == (1, 0)


def test_copies_of_rows_without_ids_are_no_further_evidence(server):
    server.probabilities = lambda *question: [0.01, 0.99]
    rows = [{"text": f"ticket {number}", "q": "yes"} for number in range(120)]
    distinct, copied = (
        kev_mlx.evaluate(data, questions={"q": {"type": "noul"}}, url=server.url).by_question["q"]
        for data in (rows, rows[:40] * 3)
    )
    assert (distinct.threshold, copied.threshold) == (0.99, None)
    assert copied.interval == pytest.approx(share_interval(40, 40))


def test_score_labels_that_count_from_1_cannot_be_read_one_too_high(server):
    rows = [{"text": f"ticket {level}", "q": level} for level in (1, 2, 3)]
    questions = {"q": {"type": "score", "criteria": ["low", "medium", "high"]}}
    with pytest.raises(KevError, match="count from 1"):
        kev_mlx.evaluate(rows, questions=questions, url=server.url, skip_unknown_labels=True)

"""`eval`, `calibrate` and `compare`."""

import math
import resource
import shutil
from pathlib import Path

import pytest
from pytest import approx

from kev_mlx import Kev, KevError
from kev_mlx.clients.client import Reply
from kev_mlx.evaluation.answering import score_reply
from kev_mlx.evaluation.metrics import metrics
from kev_mlx.evaluation.saved import read_thresholds
from kev_mlx.evaluation.scored import score_probabilities
from kev_mlx.evaluation.summary import measure
from kev_mlx.records.dataset import read_labelled
from kev_mlx.reports.findings import HEADLINE
from tests.evaluation.material import (
    BASE,
    EXAMPLES,
    LABELLED,
    TINY,
    labelled,
    read_lines,
    respond,
    results,
    write_lines,
)
from tests.support import golden

RELEASED = Path(__file__).with_name("released")  # written by version 0.1.0


@pytest.fixture
def data(run):
    teams = ["billing", "shipping", "returns"]
    records = [labelled(f"ticket {i}", teams[i % 3], i % 2 == 0, i % 2, source="ab"[i < 5]) for i in range(20)]
    return write_lines(Path("data.jsonl"), records)


@pytest.mark.parametrize(
    ("split", "expected"),
    [("test", [570, 0.9456, 0.1642, 0.0860, 0.8907]), ("transfer", [600, 0.8717, 0.3550, 0.1982, 0.7011])],
)
def test_the_stand_ins_recorded_answers_give_its_published_figures(shared, split, expected):
    records = read_labelled(shared / "data" / f"{split}.jsonl")
    recorded = read_lines(shared / "trained" / f"expected-{split}.jsonl")
    rows = [row for pair in zip(records, recorded, strict=True) for row in score_probabilities(*pair)]
    found = measure(rows)[0].flat()
    assert [round(found[name], 4) for name in ("questions", "acc", "nll", "brier", "exp_neg_macro_nll")] == expected


def test_eval_measures_what_the_model_answers(run, data):
    printed = run("eval", data, "--json", "out.json", "--group", "x=a", "--group", "y=b", *TINY).out
    found, records = results(), read_labelled(data)
    responses = golden.load("qwen2-lora").decide_many(record.request for record in records)
    replies = [Reply(response.model_dump()) for response in responses]
    expected = metrics([row for pair in zip(records, replies, strict=True) for row in score_reply(*pair)])
    for name in HEADLINE:
        assert found[name] == approx(expected[name], abs=1e-3)
        assert found["intervals"][name][0] <= found["intervals"][name][1]
        assert f"{found[name]:.4f}" in printed
    assert {name: part["questions"] for name, part in found["by_source"].items()} == {"a": 45, "b": 15}
    assert found["by_type"]["score"]["score_mae"] == approx(found["score_mae"])
    assert found["by_type"]["noul"]["intervals"]["score_mae"] is None
    assert found["order_check"]["questions"] == 20


def test_averaging_every_order_leaves_nothing_to_the_order(run, data):
    run("eval", data, "--json", "one.json", *TINY)
    run("eval", data, "--json", "all.json", "--orders", 6, *TINY)
    assert results("one.json")["order_check"]["changed"] > 0
    assert results("all.json")["order_check"]["worst_shift"] < 1e-5


def test_the_order_check_follows_names_and_not_places(run, data, server):
    run("eval", data, "--url", server.url, "--json", "out.json", "--order-check", 7)
    assert results()["order_check"].items() >= {"questions": 7, "changed": 0, "worst_shift": 0}.items()
    server.probabilities = lambda state, name, keys: [1.0] + [0.0] * (len(keys) - 1)
    run("eval", data, "--url", server.url, "--json", "out.json")
    assert results()["order_check"]["changed"] == 20
    assert results()["nll"] == approx((1 - results()["acc"]) * -math.log(1e-9))


def test_the_order_check_tries_all_six_orders_of_three_options(run, data, server):
    """Only one of them changes the answer."""
    fatal = ["returns", "billing", "shipping"]
    server.probabilities = lambda state, name, keys: [
        float(key == fatal[keys != fatal] or name != "team") for key in keys
    ]
    run("eval", data, "--url", server.url, "--json", "out.json")
    asked = {(body["state"], *body["questions"]["team"]["criteria"]) for body in server.bodies}
    assert (len(server.bodies), len(asked), results()["order_check"]["changed"]) == (120, 120, 20)


def test_uniform_guessing_stands_beside_each_log_score(run, server):
    server.probabilities = lambda state, name, keys: [0.97, 0.01, 0.01, 0.01]
    question = {"type": "choice", "criteria": dict.fromkeys("abcd")}
    records = [
        {"state": str(i), "questions": {"q": question | {"label": label}}, "_meta": {"source": source}}
        for i, (source, label) in enumerate([("known", "a")] * 36 + [("strange", "b")] * 12)
    ]
    write_lines(Path("data.jsonl"), records)
    printed = run("eval", "data.jsonl", "--url", server.url, "--json", "out.json", "--order-check", 0).out
    assert results()["uniform"] == approx({"nll": math.log(4), "exp_neg_macro_nll": 0.25})
    assert results()["by_source"]["strange"]["uniform"] == approx({"nll": math.log(4)})
    assert "worse than uniform guessing on strange (nll 4.605 against 1.386)." in printed
    lines = {line.split()[0]: line for line in printed.splitlines() if line.strip()}
    for name, figure in {"nll": "1.3863", "exp_neg_macro_nll": "0.2500", "known": "1.386"}.items():
        assert figure in lines[name]


def test_a_run_names_the_model_that_the_requests_name(run, server):
    server.card = {"name": "jev-latest", "run": "default", "fingerprint": "abc"}
    run("eval", write_lines(Path("data.jsonl"), [labelled()]), "--url", server.url, "--json", "out.json")
    assert (results()["model"], results()["fingerprint"]) == (f"default at {server.url}", "abc")
    write_lines(Path("data.jsonl"), [labelled() | {"model": "other"}])
    run("eval", "data.jsonl", "--url", server.url, "--json", "out.json")
    assert results()["model"] == f"other at {server.url}"
    assert results()["fingerprint"] != "abc"


@pytest.mark.parametrize(
    ("command", "option", "name"),
    [
        (["eval"], "--json", "kev.json"),
        (["eval"], "--report", "index.html"),
        (["eval"], "--errors", "export.csv"),
        (["compare", RELEASED / "run.json"], "--json", "kev.json"),
    ],
)
def test_a_result_replaces_only_an_earlier_result_of_its_kind(run, server, command, option, name):
    command = [command[0], RELEASED / "labelled.jsonl", *command[1:], "--url", server.url, option, name]
    Path(name).write_text(precious := '{"model": "m", "rows": 1}')
    assert "so it is kept" in run(*command, status=1).err
    assert (Path(name).read_text(), server.bodies) == (precious, [])
    Path(name).unlink()
    run(*command)
    run(*command)


def test_a_full_disk_costs_neither_the_old_run_nor_the_one_read(run, server):
    write_lines(Path("data.jsonl"), [labelled("full disk")])
    run(*(command := ["eval", "data.jsonl", "--url", server.url, "--json", "out.json"]))
    earlier, limits = Path("out.json").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (1000, 10):  # for the note of the read but not the run, then for neither
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            run(*command, "--locked", status=1)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert Path("out.json").read_bytes() == earlier
    run(*command, "--locked")


def test_what_the_first_release_saved_still_opens(run, monkeypatch):
    saved, data = RELEASED / "run.json", RELEASED / "labelled.jsonl"
    run("eval", saved, "--json", "out.json", "--report", "report.html")
    for name in HEADLINE:
        old, new = ([found[name], *found["intervals"][name]] for found in (results(saved), results()))
        assert new == approx(old)
    run("compare", data, saved, "--model", "demo", "--json", "compared.json")
    assert (results("compared.json")["agreement"], results("compared.json")["mean_distance"]) == (
        1,
        approx(0, abs=1e-4),
    )
    with pytest.raises(KevError, match="Run `kev-mlx eval` on the data again"):
        read_thresholds(saved)
    shutil.copytree(RELEASED / "test-reads", "home/test-reads")
    monkeypatch.setenv("KEV_MLX_HOME", str(Path("home").resolve()))
    assert "already read" in run("eval", data, "--model", "demo", "--locked", status=1).err


def test_each_record_is_tokenized_once(run, data, monkeypatch):
    prepared, prepare = [], Kev.prepare
    monkeypatch.setattr(Kev, "prepare", lambda *given, **named: prepared.append(1) or prepare(*given, **named))
    run("eval", data, "--order-check", 0, *TINY)
    assert len(prepared) == 20


def test_no_record_is_skipped_silently(run, server):
    records = [labelled("a"), labelled("b", variant="typo"), labelled("c", source="unknowable")]
    command = ["eval", write_lines(Path("data.jsonl"), records), "--url", server.url, "--json", "out.json"]
    assert "Set aside from these figures: 3 typo" in run(*command).out
    assert (results()["questions"], set(results()["set_aside"])) == (3, {"typo", "unknowable"})
    server.interfere = lambda body: body["state"] == "b" and (422, {}, "too long")
    assert "line 2: The server answered 422: too long" in run(*command, status=1).err


def test_a_record_over_the_limit_is_refused_before_any_runs(run):
    write_lines(Path("data.jsonl"), [labelled(), labelled("1" * 70_000)])
    refused = run("eval", "data.jsonl", *TINY, status=1).err
    assert "line 2: state: The state has at least" in refused
    assert "Answering" not in refused


def test_a_locked_file_is_read_once_under_any_name(run, data, server):
    server.interfere = lambda body: (503, {}, "down")
    run("eval", data, "--locked", "--url", server.url, status=1)
    server.interfere = lambda body: None
    run("eval", data, "--locked", "--url", server.url)
    Path("copy.jsonl").write_text("\r\n\r\n".join(data.read_text().splitlines()[::-1]))
    server.bodies.clear()
    assert "already read" in run("eval", "copy.jsonl", "--locked", "--url", server.url, status=1).err
    assert not server.bodies
    run("eval", data, "--locked", *TINY)
    assert "already read" in run("eval", data, "--locked", "--orders", 2, *TINY, status=1).err
    run("eval", write_lines(data, [labelled()]), "--locked", *TINY)


def test_names_are_not_markup_in_the_terminal(run, server):
    write_lines(Path("data.jsonl"), [labelled(source="[bold]a[/]\x1b[2J"), labelled(source="b")])
    printed = run("eval", "data.jsonl", "--url", server.url).out
    assert "[bold]a[/]" in printed
    assert "\x1b" not in printed


def test_saved_runs_and_live_sides_compare_alike(run, data, server):
    run("eval", data, "--json", "a.json", "--url", server.url)
    run("eval", data, "--json", "b.json", *TINY)
    run("compare", "a.json", "b.json", "--json", "saved.json", "--micro")
    printed = run("compare", data, *TINY, "--url", server.url, "--json", "live.json", "--micro").out
    change = results("b.json")["nll"] - results("a.json")["nll"]
    for name in ("saved.json", "live.json"):
        assert results(name)["differences"]["nll"]["difference"] == approx(change)
    assert results("live.json")["reference"] == f"mock at {server.url}"
    assert "better" in next(line for line in printed.splitlines() if line.startswith(" nll"))
    assert "worse" not in run("compare", "a.json", "a.json").out
    assert "not of the same requests" in run("compare", LABELLED, "a.json", "--url", server.url, status=1).err


@pytest.mark.parametrize(
    "line",
    [
        lambda request, response: {"request": request, "response": response},
        lambda request, response: request | {"response": response},
        lambda request, response: request | response,
    ],
    ids=["nested", "response", "answers"],
)
def test_a_log_is_the_reference(run, server, line):
    requests = read_lines(EXAMPLES / "requests.jsonl")
    responses = [respond(request) for request in requests]
    responses[4]["answers"]["urgent"]["noul"] = float(responses[4]["answers"]["urgent"]["noul"] < 0.5)
    write_lines(Path("log.jsonl"), map(line, requests, responses))
    printed = run("compare", "log.jsonl", "--url", server.url, "--json", "out.json", "--threshold", 0.5).out
    found = results()
    assert {name: q["agreement"] for name, q in found["by_question"].items()} == {
        "mood": 1,
        "team": 1,
        "urgent": 11 / 12,
    }
    assert [(d["line"], d["question"]) for d in found["largest_disagreements"]] == [(5, "urgent")]
    confidences = [response["answers"]["team"]["confidence"] for response in responses]
    assert found["by_question"]["team"]["on_confidence"]["threshold"] == min(c for c in confidences if c >= 0.5)
    assert found["by_question"]["urgent"]["on_confidence"] is None
    assert requests[4]["state"][:30] in printed
    assert "differences" not in found


def test_a_batchs_output_is_a_side_and_the_default_model_the_other(run, server, monkeypatch):
    requests = EXAMPLES / "requests.jsonl"
    run("batch", requests, "--out", "answers.jsonl", *TINY)
    monkeypatch.setenv("KEV_MODEL", str(TINY[1]))
    run("compare", requests, "answers.jsonl", *BASE, "--json", "out.json")
    assert (results()["agreement"], results()["mean_distance"]) == (1, approx(0, abs=1e-4))
    write_lines(Path("answers.jsonl"), read_lines(Path("answers.jsonl"))[::-1])
    run("compare", requests, "answers.jsonl", *BASE, "--json", "out.json")
    assert results()["agreement"] == 1


def test_one_servers_key_never_goes_to_the_other(run, data, new_server, monkeypatch):
    first, second = new_server(), new_server()
    monkeypatch.setenv("TYPESAFE_API_KEY", "secret")
    command = ["compare", data, "--url", first.url, "--url", second.url]
    run(*command)
    assert "one --api-key for each" in run(*command, "--api-key", "secret", status=1).err
    assert (first.keys, second.keys) == ({"Bearer secret"}, {None})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["eval", "data.jsonl", "--json", "data.jsonl"], "would overwrite"),
        (["eval", "data.jsonl", "--error-budget", 5], "such as 0.05"),
        (["eval", "data.jsonl", "--group", "x=a"], "each of the sources"),
        (["eval", "missing.jsonl"], "does not exist"),
        (["compare", "data.jsonl"], "needs two sides"),
        (["compare", "a.json", "--model", "4b"], "needs the requests"),
        (["compare", *[EXAMPLES / "ticket.json"] * 2], "not a saved run"),
    ],
)
def test_mistakes_are_named_before_a_model_loads(run, data, arguments, cause):
    assert cause in run(*arguments, status=1).err

import csv
import io
import json
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from zipfile import ZipFile

import pytest
from pytest import approx
from python_calamine import load_workbook

import kev_mlx
from kev_mlx.batch.journal import open_journal
from tests.evaluation.material import EXAMPLES, QUESTIONS, TINY, read_lines, respond, write_lines
from tests.support import golden

ASK = ["--questions", EXAMPLES / "questions.json"]
SHEET = 'id,text\n1,"Two\nlines, ""quoted"""\n2,\n3,Zoë\n4,Last\n'


def read_csv(name):
    with Path(name).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def kev():
    return golden.load("qwen2-lora", orders=3)


@pytest.fixture
def command(run, server):
    Path("in.csv").write_text(SHEET, encoding="utf-8")
    return ["batch", "in.csv", *ASK, "--column", "text", "--url", server.url]


def test_answers_equal_decide_many_in_order_around_bad_rows(run, kev):
    good = [{"id": index, "state": f"ticket {index}", "questions": QUESTIONS} for index in range(8)]
    bad = ["{oops", json.dumps({"id": "x", "state": "no questions"}), json.dumps(good[0] | {"state": float("nan")})]
    Path("in.jsonl").write_text("\n".join([*map(json.dumps, good[:2]), "", *bad, *map(json.dumps, good[2:])]))
    result = run("batch", "in.jsonl", "--out", "out.jsonl", "--orders", 3, "--json", "tally.json", *TINY, status=3)

    written = read_lines(Path("out.jsonl"))
    assert [record["line"] for record in written] == [1, 2, *range(4, 13)]
    assert [record["line"] for record in written if "error" in record] == [4, 5, 6]
    assert "in.jsonl, line 4: Not valid JSON" in result.err
    assert "in.jsonl, line 5: questions: Field required" in result.err
    answered = [record for record in written if "answers" in record]
    assert [record["id"] for record in answered] == list(range(8))
    for record, response in zip(answered, kev.decide_many(good), strict=True):
        assert record["answers"]["team"]["probabilities"] == approx(response.answers["team"].probabilities, abs=2e-4)
    assert json.loads(Path("tally.json").read_text()).items() >= {"rows": 11, "answered": 8, "failed": 3}.items()


def test_csv_holds_the_input_and_the_answers(run, command, server):
    run(*command, "--out", "out.csv", status=3)
    first, empty, *_ = rows = read_csv("out.csv")
    answers = respond(server.bodies[0] | {"state": 'Two\nlines, "quoted"'})["answers"]
    assert [(row["line"], row["id"]) for row in rows] == [("2", "1"), ("4", "2"), ("5", "3"), ("6", "4")]
    assert (first["text"], first["error"]) == ('Two\nlines, "quoted"', "")
    assert first["team.answer"] == answers["team"]["choice"]
    assert float(first["team.probability"]) == max(answers["team"]["probabilities"].values())
    assert first["urgent.answer"] == str(answers["urgent"]["noul"] > 0.5).lower()
    assert float(first["mood.score"]) == answers["mood"]["score"]
    assert (empty["team.answer"], empty["error"]) == ("", "The column 'text' is empty")


def test_no_cell_is_a_formula_and_no_column_is_lost(run, server):
    Path("in.csv").write_text("=head,line,error\n=1+1,-5,@x\n")
    Path("q.json").write_text(json.dumps({"questions": {"+q": {"type": "choice", "criteria": {"=A1": None}}}}))
    run("batch", "in.csv", "--questions", "q.json", "--out", "out.csv", "--url", server.url)
    assert Path("out.csv").read_text("utf-8-sig").splitlines() == [
        "line,'=head,input.line,input.error,'+q.answer,'+q.probability,'+q.confidence,error",
        "2,'=1+1,-5,'@x,'=A1,1.0,1.0,",
    ]
    assert server.bodies[0]["state"] == {"=head": "=1+1", "line": "-5", "error": "@x"}


def test_requests_with_different_questions_share_one_csv(run, server):
    write_lines(Path("in.jsonl"), [{"state": "", "questions": {name: QUESTIONS[name]}} for name in ("urgent", "team")])
    run("batch", "in.jsonl", "--out", "out.csv", "--url", server.url)
    filled = [(bool(row["urgent.answer"]), bool(row["team.answer"])) for row in read_csv("out.csv")]
    assert filled == [(True, False), (False, True)]


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_resuming_from_any_cut_loses_and_repeats_nothing(run, command, server, name):
    run(*command, "--out", name, status=3)
    whole = Path(name).read_bytes()
    breaks = [index + 1 for index, byte in enumerate(whole) if byte == ord("\n")]
    for cut in sorted({0, 5, *breaks, *(end - 1 for end in breaks), *(end - 30 for end in breaks[1:])}):
        Path(name).write_bytes(whole[:cut])
        server.bodies.clear()
        run(*command, "--out", name, status=3)
        assert Path(name).read_bytes() == whole
        assert not server.bodies


def test_an_outage_stops_the_batch_and_marks_no_row_as_bad(run, command, server):
    server.interfere = lambda body: body["state"] == "Zoë" and (503, {}, "down")
    assert "answered 503" in run(*command, "--out", "out.csv", status=1).err
    assert [row["id"] for row in read_csv("out.csv")] == ["1", "2"]
    server.interfere = lambda body: None
    run(*command, "--out", "out.csv", status=3)
    assert [row["id"] for row in read_csv("out.csv") if not row["error"]] == ["1", "3", "4"]


def test_ctrl_c_ends_a_batch_that_waits_for_a_slow_server(run, command, server):
    release, out = threading.Event(), Path("out.jsonl")
    server.interfere = lambda body: body["state"] == "Zoë" and not release.wait()
    program = "import signal, kev_mlx.cli; signal.signal(signal.SIGINT, signal.default_int_handler); kev_mlx.cli.main()"
    process = subprocess.Popen(
        [sys.executable, "-c", program, *map(str, command), "--out", out], stderr=subprocess.PIPE
    )
    try:
        while process.poll() is None and (not out.exists() or out.read_bytes().count(b"\n") < 2):
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        said = process.communicate(timeout=60)[1]  # asyncio adds a warning if the signal lands as it starts a task
        assert process.returncode == 130 and b"The same command resumes.\n" in said and b"Traceback" not in said
    finally:
        release.set()
        process.kill()
    run(*command, "--out", out, status=3)
    assert [record["line"] for record in read_lines(out)] == [2, 4, 5, 6]


@pytest.mark.parametrize(
    "change", ["input", "column", "questions", "model", "temperature", "changed", "already exists"]
)
def test_an_output_of_anything_else_is_left_alone(run, command, server, change):
    run(*command, "--out", "out.jsonl", status=3)
    out, more = Path("out.jsonl"), {"column": ["--column", "id"], "model": ["--url-model", "other"]}.get(change, [])
    if change == "input":
        Path("in.csv").write_text("id,text\n5,Other\n", encoding="utf-8")
    elif change == "questions":
        command[3] = write_lines(Path("q.json"), [QUESTIONS])
    elif change == "temperature":
        server.card = {"name": "jev-latest", "temperature": 2.0}
    elif change == "changed":
        write_lines(out, read_lines(out)[1:])
    elif change == "already exists":
        Path("out.jsonl.job").unlink()
    before = out.read_bytes()
    assert change in run(*command, *more, "--out", out, status=1).err
    assert out.read_bytes() == before


def test_a_local_batch_resumes_only_at_the_same_settings(run, monkeypatch):
    command = ["batch", EXAMPLES / "tickets.csv", *ASK, "--out", "out.csv", *TINY]
    run(*command)
    assert "12 of them in an earlier run" in run(*command).err
    assert "differs in: orders" in run(*command, "--orders", 2, status=1).err
    monkeypatch.setenv("KEV_TEMPERATURE", "2")
    assert "differs in: temperature" in run(*command, status=1).err


def test_the_input_is_never_written_to(run, command):
    Path("link.csv").symlink_to("in.csv")
    for outputs in (["--out", "in.csv"], ["--out", "link.csv"], ["--out", "o.csv", "--json", "in.csv"]):
        assert "would overwrite" in run(*command, *outputs, status=1).err
    assert Path("in.csv").read_text(encoding="utf-8") == SHEET


def test_two_batches_cannot_write_one_file(run, command):
    with open_journal(Path("out.csv"), []):
        assert "Another batch" in run(*command, "--out", "out.csv", status=1).err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--out", "out.txt"], "must end in .jsonl, .csv"),
        (["--out", "missing/out.csv"], "there is no folder"),
        (["--out", "out.csv", "--orders", 2], "--orders is for a local model"),
    ],
)
def test_mistakes_are_named(run, command, arguments, cause):
    assert cause in run(*command, *arguments, status=1).err


def read_workbook(name):
    return load_workbook(name).get_sheet_by_index(0, load_merged_cells=False).to_python()


def states_sent(server):
    return sorted((body["state"] for body in server.bodies), key=str)


@pytest.mark.parametrize(
    ("content", "columns", "state"),
    [
        ("id,subject,body,team\n0017,Hi,Late,billing\n", [], {"subject": "Hi", "body": "Late"}),
        (
            "id,subject,body\n0017,Hi,Late\n",
            ["--column", "body", "--column", "subject"],
            {"body": "Late", "subject": "Hi"},
        ),
        ("text,agent\nLate,billing\n", ["--label", "team=agent"], "Late"),
    ],
)
def test_the_state_has_every_named_column_and_no_label(run, server, content, columns, state):
    Path("in.csv").write_text(content)
    run("batch", "in.csv", *ASK, *columns, "--url", server.url)
    assert states_sent(server) == [state]


def test_another_encoding_is_refused_before_any_work(run, server):
    Path("in.csv").write_bytes(b"id;text\n" + b"1;fine\n" * 5000 + b"2;caf\xe9\n")
    error = run("batch", "in.csv", *ASK, "--out", "out.csv", "--url", server.url, status=1).err
    assert "line 5002" in error and "--encoding" in error
    assert not server.bodies and [*Path().iterdir()] == [Path("in.csv")]


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.xlsx"])
def test_a_grown_export_costs_only_its_new_and_changed_rows(run, command, server, name, monkeypatch):
    monkeypatch.setattr("kev_mlx.batch.run.MOST_WAITING_ROWS", 2)
    run(*command, "--out", name, status=3)
    Path("in.csv").write_text('id,text\n5,New\n4,Last\n3,Zoë\n1,"Two\nlines, ""quoted"""\n2,Filled\n', encoding="utf-8")
    server.bodies.clear()
    assert "5 of 5 rows, 3 of them in an earlier run" in run(*command, "--out", name).err
    assert states_sent(server) == ["Filled", "New"]
    run(*command, "--out", f"fresh-{name}")
    read = read_workbook if name.endswith("xlsx") else lambda name: Path(name).read_bytes()
    assert read(name) == read(f"fresh-{name}")


def test_a_run_that_answered_nothing_does_not_claim_the_output(run, command, server):
    server.interfere = lambda body: body["model"] == "mistyped" and (404, {}, "no such model")
    run(*command, "--out", "out.csv", "--url-model", "mistyped", status=1)
    run(*command, "--out", "out.csv", status=3)
    assert [bool(row["team.answer"]) for row in read_csv("out.csv")] == [True, False, True, True]


def test_deleting_the_output_starts_again(run, command, server):
    run(*command, "--out", "out.csv", status=3)
    Path("out.csv").unlink()
    run(*command, "--out", "out.csv", status=3)
    assert len(server.bodies) == 6


@pytest.mark.parametrize("edit", [(b"Zo", b"Jo"), (b"Last", b"L"), (b"Last", b"Last of all")])
def test_an_output_that_somebody_has_edited_is_kept(run, command, edit):
    run(*command, "--out", out := Path("out.csv"), status=3)
    out.write_bytes(edited := out.read_bytes().replace(*edit))
    assert "has been changed" in run(*command, "--out", out, status=1).err
    assert out.read_bytes() == edited


def test_only_an_unfinished_output_may_be_ahead_of_its_journal(run, command, server):
    server.interfere = lambda body: body["state"] == "Last" and (401, {}, "no")
    run(*command, "--out", out := Path("out.csv"), status=1)
    out.write_bytes(out.read_bytes() + b"6,4,Last,billing")  # as after a power cut
    server.interfere = lambda body: None
    run(*command, "--out", out, status=3)
    assert [row["id"] for row in read_csv(out)] == ["1", "2", "3", "4"]
    out.write_bytes(out.read_bytes() + b"A note\r\n")
    assert "has been changed" in run(*command, "--out", out, status=1).err


def test_a_workbook_keeps_text_as_text_and_survives_an_outage(run, server):
    texts = ["=1+1", "http://example.test", "<r><t>x</t></r>", "0017", "_x0041_\x07"]
    Path("in.csv").write_text("\n".join(["text", *texts]))
    command = ["batch", "in.csv", *ASK, "--column", "text", "--out", "out.xlsx", "--url", server.url]
    server.interfere = lambda body: body["state"] == "0017" and (401, {}, "no")
    run(*command, status=1)
    server.interfere = lambda body: None
    assert "3 of them in an earlier run" in run(*command).err
    header, *rows = read_workbook("out.xlsx")
    assert [row[1] for row in rows] == texts
    assert (
        rows[0][header.index("mood.score")] == respond(server.bodies[0] | {"state": "=1+1"})["answers"]["mood"]["score"]
    )
    assert b"<f>" not in ZipFile("out.xlsx").read("xl/worksheets/sheet1.xml")


def test_a_csv_has_the_inputs_separator_and_the_decimal_mark_that_goes_with_it(run, server):
    Path("in.csv").write_text("id;text\n1.5;Zoë\n", encoding="utf-8")
    server.probabilities = lambda state, name, keys: [0.25, 0.75]
    write_lines(Path("q.json"), [{"urgent": {"type": "noul"}}])
    command = ["batch", "in.csv", "--questions", "q.json", "--url", server.url]
    expected = "line;id;text;urgent.answer;urgent.probability;urgent.noul;error\r\n2;1.5;Zoë;true;0,75;0,75;\r\n"
    run(*command, "--out", "out.csv")
    assert Path("out.csv").read_bytes() == expected.encode("utf-8-sig")
    assert run(*command, "--format", "csv").out == expected


def test_standard_input_to_standard_output(run, server, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b'[{"id": 7, "text": "Late"}]')))
    record = json.loads(run("batch", "-", *ASK, "--url", server.url).out)
    assert (record["id"], record["answers"]) == ("7", respond(server.bodies[0])["answers"])
    assert not [*Path().iterdir()]


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.xlsx"])
def test_nothing_written_is_more_readable_than_the_input(run, command, name):
    Path("in.csv").chmod(0o600)
    run(*command, "--out", name, "--json", "counts.json", status=3)
    assert {path.stat().st_mode & 0o777 for path in Path().iterdir()} == {0o600}


def test_a_server_that_changes_its_model_is_refused_between_runs_and_during_one(run, command, server):
    server.card = {"name": "jev-latest", "run": "router", "fingerprint": "old"}
    run(*command, "--out", "out.csv", "--json", "counts.json", status=3)
    assert json.loads(Path("counts.json").read_text())["model"] == f"router at {server.url}"
    server.interfere = lambda body: (200, {"x-kev-fingerprint": "new"}, json.dumps(respond(body)))
    assert "changed its model" in run(*command, "--out", "other.csv", status=1).err
    server.card["fingerprint"] = "new"
    assert "differs in: model" in run(*command, "--out", "out.csv", status=1).err


def test_a_changed_shard_is_another_model(run):
    shutil.copytree(golden.checkpoint_folder("qwen35-full"), "model")
    command = ["batch", EXAMPLES / "tickets.csv", *ASK, "--out", "out.csv", "--model", "model"]
    run(*command)
    shard = min(Path("model").glob("model*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-8] + bytes(8))
    assert "differs in: model" in run(*command, status=1).err


def test_thresholds_mark_each_answer_without_asking_again(run, server):
    rows = [f"sure {n},billing" for n in range(80)] + [f"unsure {n},shipping" for n in range(10)]
    Path("in.csv").write_text("\n".join(["text,team", *rows]))
    chances = {"sure": {"billing": 0.97, "shipping": 0.01}, "unsure": {"billing": 0.5, "shipping": 0.48}}
    server.probabilities = lambda state, name, keys: (
        [chances[state.split()[0]].get(key, 0.02) for key in keys] if name == "team" else [0.0, 1.0]
    )
    options = ["in.csv", "--questions", write_lines(Path("q.json"), [QUESTIONS]), "--url", server.url]
    run("eval", *options, "--json", "run.json", "--order-check", 0, "--error-budget", 0.1)
    run("batch", *options, "--out", "out.csv")
    server.bodies.clear()
    run("batch", *options, "--out", "out.csv", "--thresholds", "run.json")
    first, *_, last = written = read_csv("out.csv")
    assert [row["team.decision"] for row in written] == ["automatic"] * 80 + ["review"] * 10 and not server.bodies
    assert (first["team.runner_up"], last["team.runner_up"], last["team.runner_up_probability"]) == (
        "returns",
        "shipping",
        "0.48",
    )
    assert {row["urgent.decision"] for row in written} == {"review"}  # it had no labels
    answer = json.loads(run("batch", *options, "--thresholds", "run.json").out.splitlines()[0])["answers"]["team"]
    assert (answer["choice"], answer["decision"], answer["runner_up"]) == ("billing", "automatic", "returns")

    server.bodies.clear()
    assert "another model" in run("batch", *options, "--thresholds", "run.json", "--url-model", "x", status=1).err
    write_lines(Path("q.json"), [{"team": QUESTIONS["team"] | {"instructions": "Who?"}}])
    assert "another wording" in run("batch", *options, "--thresholds", "run.json", status=1).err
    assert not server.bodies


def test_each_answer_names_its_stage(run, command, server):
    def staged(body):
        response = respond(body)
        response["answers"]["team"]["x_stage"] = "shortcut"
        return 200, {}, json.dumps(response)

    server.card, server.interfere = {"name": "jev-latest", "stages": ["shortcut", "fitted"]}, staged
    run(*command, "--out", "out.csv", status=3)
    assert [row["team.stage"] for row in read_csv("out.csv")] == ["shortcut", "", "shortcut", "shortcut"]


def test_the_library_answers_rows_in_memory_with_a_model_that_stays_open(kev, tmp_path):
    rows, out = [{"text": "Late"}, {"text": "Broken"}], tmp_path / "out.jsonl"
    results = [kev_mlx.answer_file(rows[:count], out, questions=QUESTIONS, model=kev) for count in (1, 2)]
    assert [(result.answered, result.resumed) for result in results] == [(1, 0), (2, 1)]
    expected = kev.decide("Broken", QUESTIONS).nouls["urgent"].noul
    assert read_lines(out)[1]["answers"]["urgent"]["noul"] == approx(expected, abs=2e-4)

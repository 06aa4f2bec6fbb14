"""The one reader: the same records from the same rows, whatever holds them."""

import csv
import io
import json
import sys
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from pydantic import create_model
from xlsxwriter import Workbook

from kev_mlx.errors import KevError
from kev_mlx.records.answers import read_answers
from kev_mlx.records.dataset import read_labelled, read_records
from tests.evaluation.material import QUESTIONS, labelled, write_lines

ROWS = [
    {
        "id": "0017",
        "subject": "Zoë",
        "body": 'Late, "very"\nlate; again',
        "team": "shipping",
        "urgent": True,
        "mood": 1,
    },
    {"id": "0018", "subject": 404, "body": "Charged twice.", "team": " Billing", "urgent": False, "mood": None},
    {"id": "0019", "subject": None, "body": "Wrong size.", "team": None, "urgent": None, "mood": None},
    {"id": "0020", "subject": "=1+1", "body": "Send it back.", "team": "returns", "urgent": None, "mood": 0},
]
EXPECTED = [
    ("0017", {"subject": "Zoë", "body": 'Late, "very"\nlate; again'}, {"team": 1, "urgent": 1, "mood": 1}),
    ("0018", {"subject": "404", "body": "Charged twice."}, {"team": 0, "urgent": 0}),
    ("0020", {"subject": "=1+1", "body": "Send it back."}, {"team": 2, "mood": 0}),
]


def as_csv(rows, delimiter=","):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue().encode()


def as_workbook(rows, top=0, left=0, title=None, more=()):
    with Workbook(content := io.BytesIO(), {"strings_to_formulas": False}) as book:
        sheet = book.add_worksheet("Tickets")
        sheet.write(0, left, title)
        for number, values in enumerate([rows[0], *(row.values() for row in rows)], top):
            sheet.write_row(number, left, list(values))
        book.add_worksheet("Empty")
        for name in more:
            book.add_worksheet(name).write(0, 0, name)
    return content.getvalue()


FILES = {
    "in.csv": as_csv(ROWS),
    "semicolons.csv": as_csv(ROWS, ";"),
    "in.tsv": as_csv(ROWS, "\t"),
    "in.xlsx": as_workbook(ROWS),
    "titled.xlsx": as_workbook(ROWS, top=3, left=1, title="Tickets in March"),
    "in.jsonl": "".join(json.dumps(row) + "\n" for row in ROWS).encode(),
    "sparse.jsonl": "".join(json.dumps({k: v for k, v in r.items() if v is not None}) + "\n" for r in ROWS).encode(),
    "in.json": json.dumps(ROWS, indent=2).encode(),
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def read(content, name="in.csv", **options):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_labelled(name, **{"questions": QUESTIONS} | options)


def summary(dataset):
    return [(r.id, r.request.state, {name: label.index for name, label in r.labels.items()}) for r in dataset]


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_records_from_a_file_and_from_standard_input(name, monkeypatch):
    in_memory = read_labelled(ROWS, questions=QUESTIONS)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(FILES[name])))
    for dataset in (read(FILES[name], name), *(read_labelled("-", questions=QUESTIONS) for _ in range(2))):
        assert summary(dataset) == EXPECTED
        assert [record.digest for record in dataset] == [record.digest for record in in_memory]
        assert dataset.unlabelled == {"team": 1, "urgent": 2, "mood": 2}


def test_it_says_which_columns_are_read_and_how_many_labels_are_blank(capsys):
    assert [list(record.request.questions) for record in read(FILES["in.csv"])][1:] == [
        ["team", "urgent"],
        ["team", "mood"],
    ]
    assert capsys.readouterr().err.splitlines() == [
        "Reading the columns subject, body of in.csv.",
        "Not labelled, and so left out: mood on 2 rows, team on 1 row, urgent on 2 rows of 4.",
    ]


def test_a_data_frames_blanks_are_blank_and_its_numbers_whole():
    class Frame:
        columns = ("text", 0, "mood")

        def to_dict(self, orient):
            return [{"text": "a", 0: np.nan, "mood": np.float64(1)}, {"text": "b", 0: "c", "mood": np.nan}]

    found = summary(read_records(Frame(), questions=QUESTIONS))
    assert found == [("custom/0", {"text": "a", "0": ""}, {"mood": 1}), ("custom/1", {"text": "b", "0": "c"}, {})]
    with pytest.raises(KevError, match="line 1: state"):
        read_records([{"state": np.nan}], questions=QUESTIONS)


@pytest.mark.parametrize(
    ("options", "state"),
    [
        ({}, {"Ticket": "7", "text": "Late", "agent": "returns"}),
        ({"labels": {"team": "Agent"}, "id_column": "ticket"}, "Late"),
        ({"columns": ["text", "team"]}, {"text": "Late", "Team": "billing"}),
    ],
)
def test_no_label_reaches_the_model_unless_it_is_asked_for(options, state):
    [record] = read("Ticket,text,Team,agent,team.answer\n7,Late,billing,returns,billing\n", **options)
    assert record.request.state == state
    assert (record.id, record.labels["team"].index) == (("7", 2) if "labels" in options else ("custom/0", 0))


def test_a_label_that_is_no_option_is_refused_once_with_its_count_or_skipped():
    content = "text,team\na,billing\n" + "b,sales\n" * 30 + "c,legal\n"
    with pytest.raises(KevError) as refusal:
        read(content)
    sales, legal, advice = str(refusal.value).splitlines()
    assert sales.startswith('in.csv, line 3: column team: "sales", on 30 rows, is not valid') and "line 33" in legal
    assert "31 rows with --skip-unknown-labels" in advice
    dataset = read(content, skip_unknown_labels=True)
    assert (len(dataset), dataset.skipped) == (1, 31)


def test_a_column_of_ratings_holds_the_levels_texts():
    stars = {"stars": {"type": "score", "criteria": ["1", "2", "3"]}}
    assert [r.labels["stars"].index for r in read("text,stars\na,1\nb,2.0\nc,3\n", questions=stars)] == [0, 1, 2]
    with pytest.raises(KevError, match="one of the levels: 1, 2, 3"):
        read("text,stars\na,0\nb,1\n", questions=stars)


def test_a_row_without_text_is_counted():
    dataset = read("text,team\na,billing\n ,billing\n")
    assert (len(dataset), dataset.empty) == (1, 1)


def test_another_encoding_is_named_and_never_guessed():
    content = "text;team\nThe café order is late.;shipping\n"
    for encoding in ("windows-1252", "utf-16"):
        assert read(content.encode(encoding), encoding=encoding)[0].request.state == "The café order is late."
        with pytest.raises(KevError, match="--encoding"):
            read(content.encode(encoding))


def test_a_workbook_with_several_likely_sheets_needs_one_named():
    assert summary(read(as_workbook(ROWS, more=["Notes"]), "in.xlsx")) == EXPECTED
    content = as_workbook(ROWS, more=["Team"])
    with pytest.raises(KevError, match=r"Tickets, Empty, Team\. Name one with --sheet"):
        read(content, "in.xlsx")
    assert summary(read(content, "in.xlsx", sheet="tickets")) == EXPECTED


def test_upstreams_gold_labels_are_read():
    gold = {"urgent": {"type": "noul", "label": "true", "probabilities": {"false": 0.2, "true": 0.8}}}
    row = {"state": "The lift is stuck.", "questions": {"urgent": {"type": "noul"}}, "_meta": {"gold": gold}}
    assert summary(read_labelled([row])) == [("custom/0", "The lift is stuck.", {"urgent": 1})]


def test_a_null_label_in_a_request_is_no_label():
    assert summary(read_labelled([labelled(team=None, mood=float("nan"))])) == [("custom/0", "Late.", {"urgent": 1})]


@pytest.mark.parametrize(
    ("name", "content", "options", "cause"),
    [
        ("in.csv", "text,agent\na,billing\n", {}, "--label QUESTION=COLUMN"),
        ("in.csv", "text,team\na,\n", {}, "No row of in.csv has a label"),
        ("in.csv", "text,team\na,billing\n", {"labels": {"tema": "team"}}, "names the question 'tema'"),
        ("in.csv", "text,team\na,billing\n", {"questions": None}, "need --questions"),
        ("in.csv", "text,team\na,billing\n", {"encoding": "klingon"}, "is not known"),
        ("in.csv", "text,team,Team\na,billing,returns\n", {"labels": {"team": "TEAM"}}, "twice"),
        ("in.csv", "id,team\n1,billing\n", {}, "only ids and labels"),
        ("in.csv", "text,team\n", {}, "no rows"),
        ("in.csv", "a\n", {"questions": {"q": {"type": "noul", "instruction": "?"}}}, "mean 'instructions'"),
        ("in.xlsx", "text,team\n", {}, "cannot be read as a workbook"),
        ("in.jsonl", '{"text": "a"}', {"questions": None}, "need --questions"),
        ("in.jsonl", '{"body": "a", "state": "open", "team": "billing"}', {}, "have a `state` and also: body"),
    ],
)
def test_mistakes_are_named(name, content, options, cause):
    with pytest.raises(KevError, match=cause):
        read(content, name, **options)


def test_responses_without_digests_pair_by_their_ids_and_never_by_position():
    dataset = read_records([labelled(state) | {"id": state} for state in "ab"])
    path = write_lines(Path("out.jsonl"), [{"id": name, "answers": name} for name in "ba"])
    assert [record.response["answers"] for record in read_answers(path, dataset)] == ["a", "b"]
    with pytest.raises(KevError, match="Nothing shows which request"):
        read_answers(write_lines(path, [{"answers": name} for name in "ab"]), dataset)


class Team(Enum):
    LATE = "shipping"


@dataclass
class Ticket:
    body: object
    team: object = None


@pytest.mark.parametrize(
    ("cell", "read_as"),
    [
        (Team.LATE, "shipping"),
        (np.float32(0.1), "0.1"),
        (np.datetime64("2024-05-01T09:30", "ns"), "2024-05-01T09:30"),
        (datetime(2024, 5, 1, 9, 30), "2024-05-01 09:30:00"),
        (type("Period", (), {"__str__": lambda _: "2024-05"})(), "2024-05"),  # as pandas has it
        (np.bool_(False), "false"),
        (Ticket(Team.LATE), {"body": "shipping", "team": None}),
        (({(1, 2): np.int8(3)},), [{"[1, 2]": 3}]),
        ("half an emoji \ud83d", "half an emoji \ufffd"),
    ],
)
def test_a_python_value_in_a_cell_is_read_as_its_json(cell, read_as):
    row = create_model("Row", body=(Any, ...), team=(Any, ...))(body=cell, team=Team.LATE)
    for given in ({"body": cell, "team": Team.LATE}, Ticket(cell, Team.LATE), row):
        [record] = read_labelled([given], questions=QUESTIONS)
        assert record.request.state == read_as
        assert record.questions["team"].keys[record.labels["team"].index] == "shipping"


@pytest.mark.parametrize("cell", [{"a", "b"}, b"abc", object(), {"deep": [float("nan")]}, Ticket({"a"})])
def test_a_cell_that_has_no_one_text_is_refused_only_if_the_model_would_read_it(cell):
    rows = [{"text": "Late", "extra": cell}]
    with pytest.raises(KevError, match=r"line 1: column extra: (Kev reads text|NaN)"):
        read_records(rows, questions=QUESTIONS)
    assert read_records(rows, questions=QUESTIONS, columns=["text"])[0].request.state == "Late"


@pytest.mark.parametrize("blank", [np.float32("nan"), np.datetime64("NaT"), Decimal("nan"), type("NAType", (), {})()])
def test_every_kind_of_blank_is_an_empty_cell(blank):
    assert read_records([{"a": "x", "b": blank}], questions=QUESTIONS)[0].request.state == {"a": "x", "b": ""}


def test_columns_may_be_any_ordered_iterable():
    names = ["body", "subject"]
    for columns in (iter(names), dict.fromkeys(names).keys(), np.array(names)):
        assert read_records(ROWS, questions=QUESTIONS, columns=columns).columns == names
    with pytest.raises(KevError, match="must be a list"):
        read_records(ROWS, questions=QUESTIONS, columns={"body", "subject"})

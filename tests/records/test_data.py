import json

import pytest

from kev_mlx.errors import KevError
from kev_mlx.records.dataset import read_labelled
from tests.evaluation.material import labelled, write_lines

RECORDS = [labelled("One\u2028two\x85three."), labelled("Zoë", "billing", False, 0)]
CLEAN = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.jsonl"


@pytest.mark.parametrize(
    "text",
    [CLEAN, "\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n"), "\n" + CLEAN.replace("\n", "\n \n"), CLEAN.rstrip()],
    ids=["clean", "bom", "crlf", "blank-lines", "no-last-newline"],
)
def test_files_as_people_save_them(path, text):
    path.write_bytes(text.encode())
    found = [(r.id, r.request.state, [label.index for label in r.labels.values()]) for r in read_labelled(path)]
    assert found == [("custom/0", "One\u2028two\x85three.", [1, 1, 1]), ("custom/1", "Zoë", [0, 0, 0])]


@pytest.mark.parametrize(
    ("name", "value", "index"),
    [
        *[("urgent", value, 1) for value in ("True", "yes", " YES", 1, "1")],
        *[("urgent", value, 0) for value in ("False", "no", 0, "0", 0.0)],
        *[("mood", value, 1) for value in (1.0, "1", "1.0", "1.00E+00", "１", "Furious")],
        ("team", "Returns ", 2),
    ],
)
def test_other_spellings_of_a_label(path, name, value, index):
    [record] = read_labelled(write_lines(path, [labelled(**{name: value})]))
    assert record.labels[name].index == index


@pytest.mark.parametrize(
    ("name", "value"),
    [("team", "sales"), ("team", 1), ("urgent", 2), ("urgent", "maybe")]
    + [("mood", value) for value in (2, -1, 0.9, True, [1])],
)
def test_a_label_that_is_no_option_is_refused_with_its_line(path, name, value):
    with pytest.raises(KevError, match=rf"line 2: questions\.{name}\.label: .* is not valid"):
        read_labelled(write_lines(path, [labelled(), labelled(**{name: value})]))


def test_a_text_that_is_one_level_and_the_index_of_another_is_refused(path):
    record = {"state": "", "questions": {"stars": {"type": "score", "criteria": ["1", "2", "3"], "label": "2"}}}
    with pytest.raises(KevError, match="could mean two options"):
        read_labelled(write_lines(path, [record]))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n", "is empty"),
        (CLEAN.encode("utf-16"), "is not UTF-8"),
        (CLEAN.encode().replace("ë".encode(), b"\xeb"), "line 2: The text is not UTF-8"),
        (b"Tickets\n" + CLEAN.encode(), "line 1: Not valid JSON"),
        (CLEAN.replace("true", "True").encode(), "line 1: Not valid JSON at column"),
        (CLEAN.replace('"urgent"', '"team"').encode(), "'team' is in one object twice"),
        (CLEAN.replace('"state"', '"text"').encode(), "line 1: state: Field required"),
        (CLEAN.replace('"label": 0', '"labl": 0').encode(), "line 2: questions.mood has no label"),
        (json.dumps(RECORDS[0], indent=2).encode(), "Each line must hold one whole JSON object"),
        (b'{"state": ' + b"[" * 100_000, "line 1: The JSON is nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_refused_with_the_cause(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(KevError, match=cause):
        read_labelled(path)


def test_targets_tasks_and_meta(path):
    record = labelled(id=7, group_id="g", source="mail")
    record["questions"]["team"] |= {"target": {"returns": 3, "billing": 1}, "src": "routing"}
    [found] = read_labelled(write_lines(path, [record]))
    assert (found.id, found.group, found.source, found.variant) == ("7", "g", "mail", "clean")
    assert (found.labels["team"].target, found.labels["team"].task) == ([0.25, 0, 0.75], "routing")
    assert (found.labels["mood"].target, found.labels["mood"].task) == (None, "custom_score")


@pytest.mark.parametrize("target", [{}, {"billing": 0}, {"billing": -1, "returns": 2}, {"sales": 1}, [1, 0, 0]])
def test_bad_targets_are_refused(path, target):
    record = labelled()
    record["questions"]["team"]["target"] = target
    with pytest.raises(KevError, match=r"line 1: questions\.team\.target"):
        read_labelled(write_lines(path, [record]))

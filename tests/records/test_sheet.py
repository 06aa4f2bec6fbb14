import pytest

from kev_mlx.errors import KevError
from kev_mlx.records.table import BadRow, Table
from kev_mlx.records.writing import SheetFile, safe_cell
from tests.evaluation.material import EXAMPLES

CLEAN = 'id,text,note\n1,"Late, again",a\n2,"Two\nlines ""quoted""",\n3,One\u2028line,c\n'
SEMICOLONS = 'id;text;note\n1;Late, again;a\n2;"Two\nlines ""quoted""";\n3;One\u2028line;c\n'
TEXTS = ["Late, again", 'Two\nlines "quoted"', "One\u2028line"]
FORMS = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "blank-rows": "\n" + CLEAN.replace(",a\n", ",a\n\n,,\n") + "\n",
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "sep-line": "sep=;\n" + SEMICOLONS,
    "title": "Tickets in March\n\n" + CLEAN,
    "padded-title": "Tickets, March;;\n;;\n" + SEMICOLONS,
    "title-is-the-column": "Text\n" + CLEAN,
    "spaces": CLEAN.replace("id,text,note", "id, text , note"),
    "trailing-delimiters": CLEAN.replace("note\n", "note,\n").replace(",a\n", ",a,\n"),
    "trimmed-row": CLEAN.replace('""",\n', '"""\n'),
}


@pytest.fixture
def states(tmp_path):
    """Each row's state, or its line and fault."""

    def read(text, column=None):
        (path := tmp_path / "in.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        rows = Table(path, questions=EXAMPLES / "questions.json", columns=column and [column]).records()
        return [f"{row.line}: {row.error}" if isinstance(row, BadRow) else row.request.state for row in rows]

    return read


@pytest.mark.parametrize("form", FORMS)
def test_files_as_people_save_them(states, form):
    assert states(FORMS[form], "text") == TEXTS
    rows = zip(TEXTS, ["a", "", "c"], strict=True)
    assert states(FORMS[form]) == [{"text": text, "note": note} for text, note in rows]


def test_one_column(states):
    assert states("Export\ntext\nLate; again\nA; b\n", "text") == ["Late; again", "A; b"]
    assert states("text\nLate; again\nBroken\n") == ["Late; again", "Broken"]


def test_the_column_may_be_in_another_case_and_the_first_unnamed(states):
    assert states(",TEXT\n0,a\n1,b\n", "text") == ["a", "b"]
    assert states(",text\n0,a\n") == [{"column 1": "0", "text": "a"}]


def test_a_column_settles_which_line_is_the_header(states):
    text = "Exported,Monday\n" + CLEAN.replace("id,", "number,")
    assert states(text, "text") == TEXTS
    with pytest.raises(KevError, match="cannot tell whether line 2 is the header"):
        states(text)


@pytest.mark.parametrize(
    ("text", "column", "cause"),
    [
        (CLEAN, "body", "line 1: The header has no column 'body', only: id, text, note"),
        (CLEAN, "a", "no column 'a'"),
        ("id,text,text\n1,a,b\n", "text", "'text' twice"),
        ("text\nLate, again\nSlow, too\n", None, "cannot tell whether line 2"),
        ("Export\n\ntext\nLate\n", None, "cannot tell whether line 1"),
        (CLEAN.encode("utf-16"), None, "not UTF-8"),
        ("", None, "is empty"),
    ],
)
def test_unclear_files_are_refused(states, text, column, cause):
    with pytest.raises(KevError, match=cause):
        states(text, column)


def test_a_bad_row_costs_only_itself(states):
    text = b'id,text\n1,"open\n2,fine\n3,a,b\n\n5,\nid,text\n6,"last"\n7,' + b"x" * 200_000
    expected = ["2: A quote is not", "fine", "4: 3 cells", "6: The column", "7: The row"]
    found = states(text, "text")
    assert [state[: len(start)] for state, start in zip(found, expected, strict=False)] == expected
    assert found[5:] == ["last", "x" * 200_000]


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\n=1", "＝1", '"=1', "\rx"])
def test_a_formula_becomes_text(text):
    assert safe_cell(text) == "'" + text


def test_a_formula_after_another_locales_separator_becomes_text():
    assert safe_cell("a;=1+1;b\t@c") == "a;'=1+1;b\t'@c"


@pytest.mark.parametrize("text", ["-5", "+1.5", "-1,234.50", "-1e-05", "a = b", "Items:\n- one", ""])
def test_numbers_and_prose_are_left_alone(text):
    assert safe_cell(text) == text


def test_a_tsv_is_split_at_tabs_only(tmp_path):
    texts = ["My parcel is late, very late, again", "Charged twice, please refund, today"]
    (path := tmp_path / "in.tsv").write_text("\n".join(["text", *texts]))
    assert [record.request.state for record in Table(path, questions=EXAMPLES / "questions.json").records()] == texts


@pytest.mark.parametrize(
    "title", ["Export\n", "Tickets in March\n", "All tickets (March 2026)\n", "Export\nMade at 9:30\n"]
)
@pytest.mark.parametrize("column", ["text", "Kundennachricht"])
def test_a_title_above_one_column_is_never_taken_for_the_header(states, title, column):
    text = f"{title}{column}\nMy parcel is late.\nI was charged twice.\n"
    assert states(text, column) == ["My parcel is late.", "I was charged twice."]
    with pytest.raises(KevError, match="cannot tell whether line 1 is the header"):
        states(text)


@pytest.mark.parametrize("gap", ["", "\n"])
def test_nor_is_a_title_that_could_be_a_columns_name(states, gap):
    text = f"Review\n{gap}Kundennachricht\nMy parcel is late.\nI was charged twice.\n"
    assert states(text, "Kundennachricht") == ["My parcel is late.", "I was charged twice."]
    with pytest.raises(KevError, match="cannot tell whether line 1 is the header"):
        states(text)
    assert states("Review\nGreat\nToo slow\nIt came in two days.\n")[0] == "Great"


def test_the_columns_that_batch_added_are_not_read(states):
    header = "line,text,team,team.answer,team.probability,old.answer,old.noul,error"
    assert states(f"{header}\n2,Late,shipping,billing,0.9,true,0.8,\n") == ["Late"]
    assert states("line,error\n7,Disk full\n") == [{"line": "7", "error": "Disk full"}]


@pytest.mark.parametrize(
    "text",
    [
        "My parcel is late.\nI was charged twice.\n",
        "1,Late\n2,Charged twice\n",
        "Late,shipping\nCharged twice,billing\nLost,shipping\n",
    ],
)
def test_a_first_row_of_data_is_not_taken_for_the_header(states, text):
    with pytest.raises(KevError, match="cannot tell whether line 1 is the header"):
        states(text)


def test_a_repeated_column_that_is_not_named_does_no_harm(states):
    assert states("text,tag,tag\nLate,a,b\n") == [{"text": "Late", "tag": "a", "tag (3)": "b"}]


@pytest.mark.parametrize("name", ["wrong.csv", "wrong.xlsx"])
def test_a_sheet_of_results_replaces_only_its_own_kind(tmp_path, name):
    for _ in range(2):
        SheetFile(tmp_path / name, "ours", ["label"]).write(["id", "label"], [["=1", 0.5]])
    with pytest.raises(KevError, match="is not theirs"):
        SheetFile(tmp_path / name, "theirs", ["score"])

"""A result is written whole, over nothing but an earlier result, and for no more readers than its input."""

import os
import stat
from pathlib import Path

import pytest

import kev_mlx
from kev_convert.errors import KevError
from kev_convert.files import ResultFile, ResultKind, new_folder, require_apart

RUN = ResultKind.json("a saved run", "rows", "model")
EARLIER = '{"model": "a", "rows": []}'


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def test_an_unknown_model_is_a_kev_error():
    with pytest.raises(kev_mlx.KevError, match="no model or folder named 'nope'"):
        kev_mlx.load("nope")


@pytest.mark.parametrize("before", [None, "", EARLIER])
def test_a_result_replaces_nothing_an_empty_file_or_an_earlier_result(before, tmp_path):
    path = tmp_path / "run.json"
    if before is not None:
        path.write_text(before)
    ResultFile(path, RUN).write("é")
    assert (path.read_text("utf-8"), mode(path), list(tmp_path.iterdir())) == ("é", 0o644, [path])


@pytest.mark.parametrize("content", [b'{"model": "a"}', b"[]", f"{EARLIER}\n{EARLIER}\n".encode(), b"{\xff"])
def test_any_other_file_is_kept_even_if_it_appears_during_the_work(content, tmp_path):
    result = ResultFile(tmp_path / "run.json", RUN)
    result.path.write_bytes(content)
    for attempt in (lambda: result.write("new"), lambda: ResultFile(result.path, RUN)):
        with pytest.raises(KevError, match="is not a saved run"):
            attempt()
    assert result.path.read_bytes() == content


def test_an_input_is_kept_under_any_name(tmp_path):
    (tmp_path / "run.json").write_text(EARLIER)
    (tmp_path / "link.json").symlink_to("run.json")
    with pytest.raises(KevError, match="would overwrite"):
        ResultFile(tmp_path / "link.json", RUN, [tmp_path / "run.json"])
    ResultFile(tmp_path / "link.json", RUN).write("new")
    assert (tmp_path / "run.json").read_text() == "new"


def test_a_full_disk_keeps_the_earlier_result(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "run.json"
    path.write_text(EARLIER)
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(KevError, match="No space left"):
        ResultFile(path, RUN).write("new")
    assert (path.read_text(), list(tmp_path.iterdir())) == (EARLIER, [path])


@pytest.mark.parametrize(("private", "expected"), [(0o600, 0o600), (0o400, 0o600), (0o640, 0o640), (0o666, 0o644)])
def test_a_result_is_no_more_readable_than_its_input_or_than_it_was(private, expected, tmp_path):
    source, path = tmp_path / "input", tmp_path / "run.json"
    source.touch()
    source.chmod(private)
    ResultFile(path, RUN, [source]).write(EARLIER)
    assert mode(path) == expected
    ResultFile(path, RUN).write(EARLIER)
    assert mode(path) == expected
    with new_folder(tmp_path / "out", [source]) as folder:
        (folder / "file").touch()
    assert mode(tmp_path / "out" / "file") == expected


def test_a_pipe_is_written_and_not_replaced():
    reading, writing = os.pipe()
    ResultFile(Path(f"/dev/fd/{writing}"), RUN).write("new")
    os.close(writing)
    with os.fdopen(reading) as pipe:
        assert pipe.read() == "new"


def test_two_outputs_of_one_command_may_not_collide(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "model")
    require_apart({"--json": tmp_path / "model.json", "--out": tmp_path / "model", "--plot": None})
    with pytest.raises(KevError, match="--json would overwrite --out: they name the same file"):
        require_apart({"--json": tmp_path / "link", "--out": tmp_path / "model"})
    with pytest.raises(KevError, match="--json would overwrite --out: it lies inside"):
        require_apart({"--out": tmp_path / "model", "--json": tmp_path / "link" / "kev.json"})

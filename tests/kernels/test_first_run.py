"""The first-run check and the choice that follows from it, with the emulator in the place of a GPU."""

import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from typer.testing import CliRunner

import kev_convert
import kev_kernels.metal
from kev_kernels import choice, probe, verdicts
from kev_kernels.cpu import CPU
from kev_kernels.export import variants
from kev_kernels.home import home
from kev_kernels.metal import METAL
from kev_kernels.ops import OPS
from kev_kernels.ops.attention import LONG_PREFIX
from kev_kernels.route import Route
from kev_kernels.samples import call_on, prefix, request
from kev_kernels.shapes import KERNELS, AttentionShape, DeltaShape, NormShape, RopeShape, attention_class, delta_class
from kev_kernels.tree import Tree
from kev_kernels.verdicts import Timing, Verdict, verdict_on
from kev_mlx.cli import app
from tests.support import golden
from tests.support.emulator import emulated, running_metal

ATTENTION, DELTA = AttentionShape(4, 2, 64), DeltaShape(2, 4, 32, 32, 4)  # those of qwen35-lora
NORM, ROPE = NormShape(64), RopeShape(64, 16, True)


@pytest.fixture(autouse=True)
def metal_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("KEV_MLX_HOME", str(tmp_path))
    monkeypatch.setattr(choice, "on_metal_gpu", lambda: True)
    monkeypatch.setattr(choice, "on_gpu", lambda: True)


@pytest.fixture
def metal_calls(monkeypatch):
    calls = Counter()

    def counted(name, kernel):
        return lambda *arguments: calls.update([name]) or kernel(*arguments)

    monkeypatch.setattr(choice, "METAL", Route(*map(counted, Route._fields, METAL)))
    return calls


@pytest.fixture
def probes(monkeypatch):
    """No child is started: each kernel wins short passes and loses long ones. Holds what was probed."""
    subjects = []

    def short_wins(subject):
        subjects.append(subject)
        timings = {"short": Timing(metal_ms=1, ops_ms=2), "long": Timing(metal_ms=4, ops_ms=3)}
        if subject[0] in ("add_norm", "norm_rope"):
            timings = {"all": timings["short"]}
        return Verdict(kernel=subject[0], shape="", dtype=subject[1], timings=timings)

    monkeypatch.setattr(verdicts, "_probe", short_wins)
    return subjects


@pytest.mark.parametrize(
    ("kernel", "old", "new", "reason"),
    [
        ("attention", "exp2(max_score[r] - new_max)", "exp3(max_score[r] - new_max)", "it failed: .*error: .*exp3"),
        ("gated_delta", "state[d] * decay", "state[d]", "it is wrong"),
        ("attention", "size_t(key) * STRIDE", "(size_t(key + 1) << 50)", "it crashed its check with signal"),
        ("add_norm", "total / float(H)", "total", "it is wrong"),
        ("norm_rope", "low * sine + high", "-low * sine + high", "it is wrong"),
    ],
    ids=["does not compile", "wrong", "kills its process", "wrong norm", "wrong rotation"],
)
def test_answers_stay_right_with_a_faulty_kernel(kernel, old, new, reason, monkeypatch, metal_calls, caplog):
    monkeypatch.setattr(verdicts, "PROBE", [sys.executable, "-m", "tests.kernels.probe_child", old, new])
    probe_child, sound = verdicts._probe, {"short": Timing(metal_ms=1, ops_ms=2), "all": Timing(metal_ms=1, ops_ms=2)}

    def probe_the_faulty_one(subject):
        """A child for each sound kernel would only repeat the test below."""
        if subject[0] == kernel:
            return probe_child(subject)
        return Verdict(kernel=subject[0], shape="", dtype=subject[1], timings=sound)

    monkeypatch.setattr(verdicts, "_probe", probe_the_faulty_one)
    case = golden.cases("qwen35-lora")["mixed-three-types"]
    with emulated(edit=(old, new)):
        [found] = golden.probabilities(golden.load("qwen35-lora"), golden.request_of(case))
    np.testing.assert_allclose(found, golden.recorded_probabilities(case), atol=1e-4)
    assert set(metal_calls) == set(KERNELS.values()) - {kernel}

    monkeypatch.setattr(verdicts, "_probe", None)  # the record must answer
    recorded = {verdict.kernel: verdict for verdict in choice.verdicts([ATTENTION, DELTA, NORM, ROPE], mx.float32)}
    assert re.search(reason, recorded[kernel].reason)
    assert recorded[kernel].reason in caplog.text


@pytest.mark.parametrize("shape", [ATTENTION, DELTA, NORM, RopeShape(64, 64, False)], ids=str)
def test_a_sound_kernel_passes_its_check(shape, monkeypatch):
    monkeypatch.setattr(verdicts, "PROBE", [sys.executable, "-m", "tests.kernels.probe_child", "", ""])
    with emulated():
        verdict = verdict_on(shape, mx.float16)
    assert (verdict.failure, verdict.shape, len(verdict.wins)) == (None, str(shape), 1)


def python(code):
    return [sys.executable, "-S", "-c", f"import os, sys, time; {code}"]


@pytest.mark.parametrize(
    ("child", "reason"),
    [
        (python("time.sleep(60)"), "did not finish in 2 s"),
        (python("print('noise')"), "gave no result"),
        (python("sys.exit(3)"), "status 3"),
        (python("os.kill(os.getpid(), 9)"), "status -9"),
        (python("print('Insufficient Memory', file=sys.stderr); os.abort()"), "Insufficient Memory"),
        (["/no/such/python"], "could not start"),
    ],
)
def test_a_check_without_a_result_means_ops_for_this_start_alone(child, reason, monkeypatch, caplog, request):
    monkeypatch.setattr(verdicts, "PROBE", child)
    if "finish" in reason:
        monkeypatch.setattr(verdicts, "TIME_LIMIT", 2.0)
    assert choice.choose_route([ATTENTION], mx.float32) is OPS
    assert reason in caplog.text
    request.getfixturevalue("probes")
    assert verdict_on(ATTENTION, mx.float32).wins == ["short"]


def test_a_kernel_that_hangs_twice_is_not_waited_for_again(monkeypatch):
    waits = []

    def hang(subject):
        waits.append(subject)
        raise subprocess.TimeoutExpired("probe", 120)

    monkeypatch.setattr(verdicts, "_probe", hang)
    assert all("did not finish" in verdict_on(ATTENTION, mx.float32).reason for _ in range(4))
    assert len(waits) == 2


@pytest.mark.parametrize("message", ["[metal::malloc] Resource limit exceeded", "Discarded (ErrorInnocentVictim)"])
def test_the_child_blames_no_kernel_for_the_machines_trouble(message, monkeypatch, capsys):
    def fail(*_):
        raise RuntimeError(message)

    monkeypatch.setattr(probe, "examine", fail)
    with pytest.raises(SystemExit, match="cut short"):
        probe.main("add_norm", "float16", "64")
    assert not capsys.readouterr().out


def test_the_real_child_gives_its_reason():
    assert verdict_on(AttentionShape(2, 1, 48), mx.float16).failure == "it is not written for heads of this size"


@pytest.mark.parametrize("shape", [AttentionShape(1, 1, 32), DeltaShape(1, 1, 8, 8, 4), NormShape(8)], ids=str)
def test_the_probe_times_a_pass_of_every_class(shape, monkeypatch):
    monkeypatch.setattr(probe, "MAX_ROUNDS", 1)
    monkeypatch.setattr(probe, "CHAINED_CALLS", 1)
    with running_metal():
        timings = probe.examine(shape, mx.float32)
    class_of = {
        AttentionShape: lambda tree: attention_class(tree.mask, tree.mask.cached_keys + len(tree.tokens)),
        DeltaShape: delta_class,
        NormShape: lambda tree: "all",
    }
    assert list(timings) == list(map(class_of[type(shape)], probe.typical_trees(shape).values()))
    assert all(0 < timing.metal_ms < np.inf and 0 < timing.ops_ms < np.inf for timing in timings.values())


def test_attention_is_timed_where_the_ops_route_changes_its_method():
    trees = probe.typical_trees(ATTENTION)
    assert attention_class(Tree(request([1024], [])).mask, 1024) == "full"
    assert len(trees["full"].tokens) >= 512 > len(trees["short"].tokens)
    assert trees["long"].mask.cached_keys > LONG_PREFIX


@pytest.mark.parametrize("shape", [ATTENTION, DELTA, NORM, ROPE], ids=str)
def test_timed_calls_wait_for_one_another(shape):
    call = call_on(Tree(request([5], [2])), shape, mx.float16)
    assert mx.isnan(call.after(call.run(OPS)[0] * mx.nan).run(OPS)[0]).all()


def test_the_probe_meets_every_variant_that_a_request_can():
    def names(trees, shape):
        return {name for tree in trees for name in variants(call_on(tree, shape, mx.float16))}

    requests = [
        Tree(request(state, questions, cached))
        for state in ([], [1], [3, 40])
        for questions in ([], [1], [2] * 9)
        for cached in (None, prefix(1), prefix(3100))
        if state or questions
    ]
    for shape in (ATTENTION, DELTA, AttentionShape(32, 8, 128), DeltaShape(16, 16, 128, 128, 4), NORM, ROPE):
        assert names(requests, shape) == names(probe.edge_case_trees(), shape)


def test_only_checked_calls_of_a_winning_class_run_on_metal(probes, monkeypatch):
    calls = []
    monkeypatch.setattr(choice, "METAL", Route(*[lambda *_: calls.append("Metal") or (None, None)] * 6))
    monkeypatch.setattr(choice, "OPS", Route(*[lambda *_: calls.append("ops") or (None, None)] * 6))
    others = {
        ATTENTION: AttentionShape(8, 2, 64),
        DELTA: DeltaShape(2, 2, 32, 32, 4),
        NORM: NormShape(32),
        ROPE: ROPE._replace(normed=False),
    }
    route = choice.choose_route(list(others), mx.float16)
    short, long = Tree(request([5], [2], prefix(3))), Tree(request([1100], [], prefix(1000)))
    for shape, other in others.items():
        calls.clear()
        for arguments in ((short, shape, mx.float16), (long, shape, mx.float16), (short, shape, mx.float32)):
            call_on(*arguments).run(route)
        call_on(short, other, mx.float16).run(route)
        assert calls == ["Metal", "Metal" if shape in (NORM, ROPE) else "ops", "ops", "ops"]


def test_a_verdict_holds_for_one_shape_type_system_and_source(probes, monkeypatch, tmp_path):
    changes = [
        lambda: None,
        lambda: monkeypatch.setattr(mx, "device_info", lambda: {"device_name": "Apple M9"}),
        lambda: monkeypatch.setattr(verdicts.platform, "version", lambda: "another build"),
        lambda: monkeypatch.setattr(verdicts, "version", lambda package: "9.9"),
        lambda: monkeypatch.setattr(verdicts, "__file__", str(tmp_path / "verdicts.py")),
        lambda: (tmp_path / "kernel.metal").write_text("new"),
    ]
    for count, change in enumerate(changes, 1):
        change()
        assert verdict_on(DELTA, mx.float16) == verdict_on(DELTA, mx.float16)
        assert len(probes) == count
    verdict_on(DELTA, mx.bfloat16), verdict_on(DELTA._replace(value_heads=6), mx.float16)
    assert len(probes) == len(changes) + 2


@pytest.mark.parametrize("damage", [b"", b"\xff\x00", b"[]", b'{"kernel": "attention", "timings": 3}'])
def test_a_damaged_record_is_made_again(damage, probes):
    verdict = verdict_on(ATTENTION, mx.float16)
    [record] = (home() / "kernels").iterdir()
    record.write_bytes(damage)
    assert verdict_on(ATTENTION, mx.float16) == verdict_on(ATTENTION, mx.float16) == verdict
    assert len(probes) == 2


def test_an_unwritable_home_does_not_stop_a_start(probes, tmp_path, caplog):
    (tmp_path / "kernels").touch()
    assert choice.choose_route([ATTENTION, DELTA], mx.float16) is not OPS
    assert "cannot be saved" in caplog.text


def test_nothing_is_probed_off_a_metal_gpu_or_when_ops_are_asked_for(probes, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("KEV_MLX_ROUTE", "ops")
        assert choice.choose_route([ATTENTION, DELTA], mx.float16) is OPS
    monkeypatch.setattr(choice, "on_metal_gpu", lambda: False)
    assert choice.choose_route([ATTENTION, DELTA], mx.float16) is OPS
    monkeypatch.setattr(choice, "on_gpu", lambda: False)
    assert choice.choose_route([ATTENTION, DELTA], mx.float16) is CPU
    assert not probes


def doctor(*options):
    result = CliRunner().invoke(app, ["doctor", *options], catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_doctor_gives_a_verdict_for_every_release(probes):
    shapes = {shape for release in kev_convert.RELEASES.values() for shape in release.geometry.kernel_shapes()}
    report = doctor("--dtype", "bfloat16")
    assert f"MLX {mx.__version__}" in report
    assert "attention, 16/4 heads of 256 (4b, 9b): used for short passes" in report
    assert "add_norm, rows of 2560 (4b" in report
    assert report.count("Metal    1.00 ms   ops    2.00 ms") == len(shapes) == len(probes)
    assert {subject[1] for subject in probes} == {"bfloat16"}
    assert doctor("--dtype", "bfloat16") == report and len(probes) == len(shapes)
    assert doctor("--dtype", "bfloat16", "--recheck") == report and len(probes) == 2 * len(shapes)


def test_doctor_explains_a_fallback(monkeypatch):
    monkeypatch.setattr(verdicts, "_probe", lambda _: Verdict(kernel="", shape="", dtype="", failure="it is wrong"))
    assert "gated_delta, 16/48 heads of 128x128 (27b): not used: it is wrong" in doctor()
    monkeypatch.setattr(choice, "on_metal_gpu", lambda: False)
    assert "attention: not used: MLX is not running on a Metal GPU" in doctor()


def test_doctor_exports_each_variant_as_a_text_that_needs_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(kev_convert, "RELEASES", {"0.8b": kev_convert.RELEASES["0.8b"]}, raising=False)
    doctor("--export-kernels", str(tmp_path / "out"))
    texts = {path.stem: path.read_text("ascii", "ignore") for path in (tmp_path / "out").iterdir()}
    for source in Path(kev_kernels.metal.__file__).parent.glob("*.metal"):
        assert sum(source.read_text() in text for text in texts.values()) >= 2, source.name
    for name, text in texts.items():
        assert f'host_name("{name}")' in text and "typedef half float16_t;" in text and '#include "' not in text

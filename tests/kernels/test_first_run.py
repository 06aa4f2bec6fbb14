"""The first-run check and the choice that follows from it, with the emulator in the place of a GPU."""

import re
import sys
from collections import Counter

import mlx.core as mx
import numpy as np
import pytest
from typer.testing import CliRunner

import kev_convert
from kev_kernels import choice, probe, verdicts
from kev_kernels.cpu import CPU
from kev_kernels.metal import METAL
from kev_kernels.ops import OPS
from kev_kernels.route import Route
from kev_kernels.samples import call_on, prefix, request
from kev_kernels.shapes import AttentionShape, DeltaShape, attention_class, delta_class
from kev_kernels.tree import Tree
from kev_kernels.verdicts import Timing, Verdict, verdict_on
from kev_mlx.cli import app
from tests.support import golden
from tests.support.emulator import emulated, running_metal

ATTENTION, DELTA = AttentionShape(4, 2, 64), DeltaShape(2, 4, 32, 32, 4)  # those of qwen35-lora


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
        return Verdict(kernel=subject[0], shape="", dtype=subject[1], timings=timings)

    monkeypatch.setattr(verdicts, "_probe", short_wins)
    return subjects


@pytest.mark.parametrize(
    ("kernel", "old", "new", "reason"),
    [
        ("attention", "exp2(peak[r] - raised)", "exp3(peak[r] - raised)", "it failed: .*error: .*exp3"),
        ("gated_delta", "state[d] * decay", "state[d]", "it is wrong"),
        ("attention", "size_t(key) * STRIDE", "(size_t(key + 1) << 50)", "it crashed its check with signal"),
    ],
    ids=["does not compile", "wrong", "kills its process"],
)
def test_answers_stay_right_with_a_faulty_kernel(kernel, old, new, reason, monkeypatch, metal_calls, caplog):
    monkeypatch.setattr(verdicts, "PROBE", [sys.executable, "-m", "tests.kernels.probe_child", old, new])
    case = golden.cases("qwen35-lora")["mixed-three-types"]
    with emulated(edit=(old, new)):
        [found] = golden.probabilities(golden.load("qwen35-lora"), golden.request_of(case))
    np.testing.assert_allclose(found, golden.recorded_probabilities(case), atol=1e-4)
    assert set(metal_calls) == {"attention", "gated_delta"} - {kernel}

    monkeypatch.setattr(verdicts, "_probe", None)  # the record must answer
    recorded = {verdict.kernel: verdict for verdict in choice.verdicts([ATTENTION, DELTA], mx.float32)}
    assert re.search(reason, recorded[kernel].reason)
    assert recorded[kernel].reason in caplog.text


@pytest.mark.parametrize(
    ("child", "reason"),
    [
        ([sys.executable, "-c", "import time; time.sleep(60)"], "did not finish in 2 s"),
        ([sys.executable, "-c", "print('noise')"], "gave no result"),
        ([sys.executable, "-c", "raise SystemExit(3)"], "status 3"),
        (["/no/such/python"], "could not start"),
    ],
)
def test_a_check_without_a_result_means_ops(child, reason, monkeypatch):
    monkeypatch.setattr(verdicts, "PROBE", child)
    if "finish" in reason:
        monkeypatch.setattr(verdicts, "TIME_LIMIT", 2.0)
    assert choice.choose_route([ATTENTION], mx.float32) is OPS
    assert reason in verdict_on(ATTENTION, mx.float32).reason


def test_the_real_child_gives_its_reason():
    assert verdict_on(AttentionShape(2, 1, 48), mx.float16).failure == "it is not written for heads of this size"


@pytest.mark.parametrize("shape", [AttentionShape(1, 1, 32), DeltaShape(1, 1, 8, 8, 4)], ids=str)
def test_the_probe_times_a_pass_of_every_class(shape, monkeypatch):
    monkeypatch.setattr(probe, "REPEATS", 1)
    with running_metal():
        timings = probe.examine(shape, mx.float32)
    trees = probe.typical_trees(shape.kernel).values()
    if shape.kernel == "attention":
        classes = [attention_class(tree.reach, len(call_on(tree, shape, mx.float32).keys)) for tree in trees]
    else:
        classes = list(map(delta_class, trees))
    assert list(timings) == classes
    assert all(0 < timing.metal_ms < np.inf and 0 < timing.ops_ms < np.inf for timing in timings.values())


def test_the_probe_meets_every_variant_that_a_request_can():
    def variants(trees, shape):
        records, calls = [], [call_on(tree, shape, mx.float16) for tree in trees]
        mx.export_function(records.append, lambda x: [x, *(call.run(METAL)[0] for call in calls)], mx.array(0))
        return {record["arguments"][0] for record in records if record.get("name") == "CustomKernel"}

    requests = [
        Tree(request(state, questions, cached))
        for state in ([], [1], [3, 40])
        for questions in ([], [1], [2] * 9)
        for cached in (None, prefix(1), prefix(3100))
        if state or questions
    ]
    for shape in (ATTENTION, DELTA, AttentionShape(32, 8, 128), DeltaShape(16, 16, 128, 128, 4)):
        assert variants(requests, shape) == variants(probe.awkward_trees(), shape)


def test_only_checked_calls_of_a_winning_class_run_on_metal(probes, monkeypatch):
    calls = []
    monkeypatch.setattr(choice, "METAL", Route(*[lambda *_: calls.append("Metal") or (None, None)] * 6))
    monkeypatch.setattr(choice, "OPS", Route(*[lambda *_: calls.append("ops") or (None, None)] * 6))
    route = choice.choose_route([ATTENTION, DELTA], mx.float16)
    short, long = Tree(request([5], [2], prefix(3))), Tree(request([1100], []))
    for shape, other in ((ATTENTION, AttentionShape(8, 2, 64)), (DELTA, DeltaShape(2, 2, 32, 32, 4))):
        calls.clear()
        for arguments in ((short, shape, mx.float16), (long, shape, mx.float16), (short, shape, mx.float32)):
            call_on(*arguments).run(route)
        call_on(short, other, mx.float16).run(route)
        assert calls == ["Metal", "ops", "ops", "ops"]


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
    [record] = (kev_convert.home() / "kernels").iterdir()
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
    assert report.count("long     Metal    4.00 ms   ops    3.00 ms") == len(shapes) == len(probes)
    assert {subject[1] for subject in probes} == {"bfloat16"}
    assert doctor("--dtype", "bfloat16") == report and len(probes) == len(shapes)
    assert doctor("--dtype", "bfloat16", "--recheck") == report and len(probes) == 2 * len(shapes)


def test_doctor_explains_a_fallback(monkeypatch):
    monkeypatch.setattr(verdicts, "_probe", lambda subject: "it is wrong")
    assert "gated_delta, 16/48 heads of 128x128 (27b): not used: it is wrong" in doctor()
    monkeypatch.setattr(choice, "on_metal_gpu", lambda: False)
    assert "attention: not used: MLX is not running on a Metal GPU" in doctor()

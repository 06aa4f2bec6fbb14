import json

import pytest
from typer.testing import CliRunner

from kev_bench import measure, plan, scaling, startup, suite
from kev_bench.child import Child
from kev_kernels.device import on_gpu
from kev_mlx.cli import app
from kev_mlx.errors import KevError
from tests.support import golden

QUICK = ["--workloads", "ticket", "--repeats", "1"]
REAL = ["--model", golden.checkpoint_folder("qwen3-lora"), "--base", golden.base_folder("qwen3-lora")]


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)])


@pytest.fixture
def untraced(monkeypatch):
    """Tracing starts a process, which takes seconds."""
    monkeypatch.setattr(suite, "count", lambda *_: {})


def test_a_whole_run_as_tables_json_and_a_chart(tiny_releases, tmp_path, monkeypatch):
    monkeypatch.setattr(scaling, "QUESTION_COUNTS", (1, 10))
    monkeypatch.setattr(scaling, "STATE_LENGTHS", (64, 256))
    monkeypatch.setattr(startup, "STARTS", 1)
    monkeypatch.setattr(startup, "REQUESTS", 3)
    monkeypatch.setenv("KEV_MODEL", "4b")  # neither may cause a download or a refusal
    monkeypatch.setenv("KEV_API_KEY", "a-key-for-another-server")
    result = bench(
        *("--sizes", "0.8b", "--layers", 4, "--workloads", "ticket,standard", "--repeats", 1, "--baselines", "mlx-lm"),
        *("--scaling", "--json", tmp_path / "b.json", "--plot", tmp_path / "b.svg"),
    )
    assert result.exit_code == 0, result.exception
    saved, text = json.loads((tmp_path / "b.json").read_text()), result.stdout
    [model] = saved["models"]
    ratios = [workload["engines"]["mlx-lm"]["ratio"] for workload in model["workloads"].values()]
    assert model["geometric_means"]["mlx-lm"] == pytest.approx((ratios[0] * ratios[1]) ** 0.5)
    assert all(f"{ratio:.2f}x" in text for ratio in (*ratios, saved["generations"]["0.8b"]["ratio"]))
    for words in ("weights are random", "0.8b, 4 of 24 layers", "14 of 28 layers", "**published**", "329 / 123"):
        assert words in text
    assert ("flatter" in text) != on_gpu()
    assert [row["key_value_bytes"] for row in saved["scaling"]["states"]] == [
        tokens * 2 * 2 * 2 * 64 * (2 if on_gpu() else 4) for tokens in (64, 256)
    ]
    times = saved["scaling"]["startup"]
    assert 0 < times["protocol_ms"] < times["serving_overhead_ms"] < times["ready_ms"]
    for block in text.split("\n\n"):
        assert not block.startswith("|") or len({len(line) for line in block.splitlines()}) == 1
    assert f"({ratios[0]:.1f}x)" in (tmp_path / "b.svg").read_text()


def test_a_real_checkpoint_as_json(untraced):
    result = bench(*REAL, *QUICK, "--dtype", "float32", "--baselines", "mlx-lm", "--json", "-")
    saved = json.loads(result.stdout)
    assert saved["models"][0]["workloads"]["ticket"]["engines"]["mlx-lm"]["difference"] < 1e-4
    assert not saved["generations"] and "random" not in str(saved["caveats"])


def test_training_takes_the_place_of_the_workloads(tiny_releases):
    text = bench("--training", "--sizes", "0.8b", "--layers", 4, "--repeats", 1, "--baselines", "none").stdout
    assert "| 0.8b, 4 layers: kev-mlx " in text and text.count("###") == 1


def test_disagreement_fails_the_command_after_the_report(untraced, monkeypatch):
    monkeypatch.setattr(measure, "TOLERANCES", dict.fromkeys(measure.TOLERANCES, 0))
    result = bench(*REAL, *QUICK, "--baselines", "mlx-lm")
    assert "they disagree" in result.stdout and "withheld" in str(result.exception)


def test_the_run_outlives_a_broken_pytorch(untraced, monkeypatch):
    monkeypatch.setattr(plan, "_is_installed", lambda name: name != "llama.cpp")
    monkeypatch.setattr(suite, "describe_machine", lambda with_pytorch: {})
    monkeypatch.setattr(Child, "call", lambda self, *_, call=Child.call: call(self, "sys:exit", 3))
    saved = json.loads(bench(*REAL, *QUICK, "--json", "-").stdout)
    assert list(saved["models"][0]["workloads"]["ticket"]["engines"]) == ["kev-mlx", "mlx-lm"]
    assert "pytorch baseline failed" in saved["notes"][-1]


@pytest.mark.parametrize(("option", "name"), [("--json", "b.json"), ("--plot", "b.png"), ("--plot", "b.pdf")])
def test_an_output_replaces_only_an_earlier_one(untraced, tmp_path, option, name):
    file, arguments = tmp_path / name, [*REAL, *QUICK, "--baselines", "none", option, tmp_path / name]
    file.write_text('{"model_type": "qwen3"}')
    assert "so it is kept" in str(bench(*arguments).exception) and file.read_text() == '{"model_type": "qwen3"}'
    file.unlink()
    assert [bench(*arguments).exit_code for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("status", [0, 1])
def test_llama_cpp_reads_as_many_tokens_and_may_fail(untraced, tiny_releases, tmp_path, monkeypatch, status):
    """With a mock of llama-bench that takes a millisecond a token."""
    run = '"samples_ns": [\'$4\'000000], "model_type": "t", "build_commit": "c", "backends": "CPU", "n_threads": 1'
    (tmp_path / "llama-bench").write_text(f"#!/bin/sh\necho '[{{{run}}}]'\ntest -s $2 && exit {status}\n")
    (tmp_path / "llama-bench").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    result = bench("--workloads", "ticket,repeat", "--repeats", 1, "--baselines", "llama.cpp", "--json", "-")
    saved = json.loads(result.stdout)
    ticket, repeat = saved["models"][0]["workloads"].values()
    assert repeat["llama_cpp"] is None
    if status:
        assert ticket["llama_cpp"] is None and "llama.cpp baseline failed" in saved["notes"][-1]
    else:
        assert ticket["llama_cpp"]["median_ms"] == pytest.approx(ticket["tokens"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "4b", "--sizes", "4b"], "either --model"),
        (["--model", "4b", "--workloads", "tickets"], "not 'tickets'"),
        (["--training", "--plot", "b.png"], "does not run"),
        (["--training", "--workloads", "rules"], "drop --workloads"),
        (["--bits", "8"], "need --model"),
        (["--json", "no/such/folder/b.json"], "no folder"),
        (["--json", "--scaling"], "name of a file"),
        (["--json", "b.svg", "--plot", "./b.svg"], "same file"),
        (["--plot", "chart.txt"], ".png"),
    ],
)
def test_bad_options_are_refused_before_anything_is_fetched_or_run(arguments, message, monkeypatch):
    monkeypatch.setattr("kev_convert.resolve", None)
    monkeypatch.setattr(suite, "run", None)
    error = bench(*arguments).exception
    assert isinstance(error, KevError) and message in str(error)

import shutil
from contextlib import closing
from importlib.util import find_spec

import gguf
import numpy as np
import pytest

import kev_convert
from kev_bench.child import Child
from kev_bench.contenders import KevMlx, mlx_lm_baseline, pytorch_baseline
from kev_bench.llama_cpp import llama_cpp, write_gguf
from kev_bench.measure import time_call
from kev_bench.model import BenchModel
from kev_bench.two_pass import TwoPass
from kev_bench.workloads import calls_of
from tests.support import golden

NEEDS_TORCH = pytest.mark.skipif(not find_spec("torch"), reason="PyTorch is not installed")


def golden_model(name, bits=None):
    folder, base = golden.checkpoint_folder(name), golden.base_folder(name)
    converted = kev_convert.resolve(str(folder), base=base, dtype="float32", bits=bits)
    return BenchModel.converted(converted)


def check_recorded_answers(name, model, baseline):
    """Twice, the second time from its cached state, on the case with most questions to pad."""
    kev = KevMlx(model).kev
    cases = [case for case in golden.cases(name).values() if len(case.get("passes", ())) == 1 and not case.get("env")]
    case = max(cases, key=lambda case: min(6, len(case["passes"][0]["branches"])))
    for _ in range(2):
        answered = time_call(kev, baseline, [golden.request_of(case)])
        np.testing.assert_allclose(answered.probabilities, golden.recorded_probabilities(case), atol=1e-4)


@pytest.mark.parametrize("name", golden.CHECKPOINTS)
def test_mlx_lm_gives_upstreams_recorded_answers(name):
    model = golden_model(name)
    check_recorded_answers(name, model, mlx_lm_baseline(model, "float32"))


@NEEDS_TORCH
def test_pytorch_gives_upstreams_recorded_answers():
    with closing(Child()) as child:
        for name in golden.CHECKPOINTS:
            child.call("kev_bench.on_torch:METHOD.forget")
            model = golden_model(name)
            check_recorded_answers(name, model, pytorch_baseline(model, "float32", child))


def test_pytorchs_process_imports_nothing_that_loads_our_blas():
    with closing(Child()) as child:
        child.call("kev_bench.two_pass:Readouts", [], 0)
        names = ("numpy", "kev_mlx", "scipy_openblas32")
        loaded = {name: child.call("sys:modules.__contains__", name) for name in names}
    assert loaded == {"numpy": True, "kev_mlx": False, "scipy_openblas32": False}


def test_the_gguf_has_the_tensors_that_llama_cpp_names(model, tmp_path):
    write_gguf(model, tmp_path / "model.gguf")
    found = {
        tensor.name.rpartition(".weight")[0] or tensor.name
        for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors
    }
    known = [gguf.TENSOR_NAMES[tensor] for tensor in gguf.MODEL_TENSORS[gguf.MODEL_ARCH.QWEN35]]
    assert len(found) == len(model.weights) + 1
    assert {name.removesuffix(".bias") for name in found} <= {name.format(bid=n) for name in known for n in range(4)}


@pytest.mark.skipif(not shutil.which("llama-bench"), reason="llama.cpp is not installed")
def test_llama_cpp_runs_our_gguf(model):
    with llama_cpp(model) as llama:
        assert llama.seconds(20) > 0 and "qwen35" in llama.describe()


def test_mlx_lm_takes_quantized_weights():
    model = golden_model("qwen35-lora", bits=8)
    assert any(name.endswith(".scales") for name in model.weights)
    kev, requests = KevMlx(model).kev, next(calls_of("ticket", model.tokenizer))
    ours, theirs = (time_call(kev, each, requests) for each in (KevMlx(model), mlx_lm_baseline(model, "float32")))
    np.testing.assert_allclose(theirs.probabilities, ours.probabilities, atol=1e-4)


class Recorded(TwoPass):
    def __init__(self):
        super().__init__()
        self.chunks, self.passes = [], []

    def read_state(self, chunks):
        self.chunks += map(len, chunks)

    def read_questions(self, cache, tokens, rows, offsets):
        self.passes.append(tokens.shape)
        return tokens[rows, offsets]


def test_upstreams_schedule():
    method = Recorded()
    questions = [(np.arange(length) + 100, [0, length - 1]) for length in (10, 30, 20, 5, 6, 7, 8)]
    reading = method.read(np.arange(4000), questions)
    assert method.chunks == [1024, 1024, 1024, 928]
    assert method.passes == [(4, 30), (3, 8)]  # 16384 // (4000 + 30)
    assert [rows.tolist() for rows in reading.readouts] == [[100, tokens[-1]] for tokens, _ in questions]


def test_upstream_keeps_the_four_latest_states_and_matches_them_exactly():
    method, question = Recorded(), [(np.arange(3), [2])]
    lengths = [1, 2, 3, 4, 1, 5, 1, 2]
    assert [method.read(np.arange(n), question).cached_tokens for n in lengths] == [0, 0, 0, 0, 1, 0, 1, 0]

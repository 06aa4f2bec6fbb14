"""Whole models on the Metal route."""

import mlx.core as mx
import numpy as np
import pytest

import kev_convert
from kev_kernels.metal import METAL
from kev_kernels.ops import OPS
from kev_mlx.models import PointerHead
from tests.support import golden
from tests.support.emulator import running_metal

SAMPLE = ["mixed-three-types", "noul-criteria", "choice-description-kinds", "score-level-kinds", "state-array", "thai"]


def answers(kev, case):
    request = golden.request_of(case)
    if not case["path"].endswith("/permute"):
        return golden.probabilities(kev, request)[0]
    logits = kev.run([kev.prepare_permute(request)])[0].outcome.logits
    return np.concatenate([mx.softmax(mx.array(branch) / kev.temperature) for branch in logits])


@pytest.mark.parametrize("name", golden.CHECKPOINTS)
def test_probabilities_are_upstreams(name, monkeypatch):
    cases = [case for case in golden.cases(name).values() if case.get("passes")]
    with running_metal():
        default = golden.load(name, route=METAL)
        for case in cases:
            with monkeypatch.context() as patch:
                for variable, value in case["env"].items():
                    patch.setenv(variable, value)
                kev = golden.load(name, route=METAL) if case["env"] else default
            wanted = golden.recorded_probabilities(case)
            np.testing.assert_allclose(answers(kev, case), wanted, atol=1e-4, rtol=0, err_msg=case["name"])


def test_a_batch_in_small_passes_and_then_from_the_cache():
    cases = [golden.cases("qwen35-lora")[name] for name in ("state-object", "mixed-three-types", "state-array")]
    wanted = np.concatenate([golden.recorded_probabilities(case) for case in cases])
    with running_metal():
        kev = golden.load("qwen35-lora", route=METAL, pass_tokens=100, cache_min_tokens=0)
        for _ in range(2):
            found = golden.probabilities(kev, *map(golden.request_of, cases))
            np.testing.assert_allclose(np.concatenate(found), wanted, atol=1e-4, rtol=0)


def mlx_lm_in_bf16(name, cases):
    """Each question as a sequence of its own through mlx-lm's backbone, then the head in fp32."""
    from mlx_lm.utils import load_model

    converted = kev_convert.resolve(str(golden.checkpoint_folder(name)), base=golden.base_folder(name), dtype="float32")
    model, _ = load_model(converted.folder)
    model.set_dtype(mx.bfloat16)
    head, found = PointerHead.from_weights(converted.head_tensors), []
    for run in (run for case in cases for run in case["passes"]):
        for branch in run["branches"]:
            hidden = model.language_model.model(mx.array([run["state_ids"] + branch["ids"]]))[0]
            assert hidden.dtype == mx.bfloat16
            rows = mx.array([*branch["option_rows"], branch["decide_row"]]) + len(run["state_ids"])
            logits = head(hidden[rows].astype(mx.float32), [len(rows) - 1])
            found.append(np.array(mx.softmax(logits / converted.manifest.temperature)))
    return np.concatenate(found)


@pytest.mark.parametrize("name", golden.HYBRID)
def test_fp16_is_four_times_closer_to_fp32_than_mlx_lm_in_bf16(name):
    cases = [golden.cases(name)[key] for key in SAMPLE]
    wanted = np.concatenate([golden.recorded_probabilities(case) for case in cases])
    errors = {"mlx-lm": np.abs(mlx_lm_in_bf16(name, cases) - wanted).mean()}
    with running_metal():
        for label, route in (("ops", OPS), ("Metal", METAL)):
            found = golden.probabilities(
                golden.load(name, dtype="float16", route=route), *map(golden.request_of, cases)
            )
            errors[label] = np.abs(np.concatenate(found) - wanted).mean()
    print(errors)
    assert 4 * max(errors["ops"], errors["Metal"]) <= errors["mlx-lm"], errors

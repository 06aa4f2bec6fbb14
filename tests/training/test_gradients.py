from collections import defaultdict

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_unflatten

from kev_mlx.errors import KevError
from kev_mlx.models.prompts import option_counts
from kev_mlx.training import memory
from kev_mlx.training import trainer as trainer_module
from kev_mlx.training.network import cross_entropy
from tests.training.support import ARCHITECTURES, branching, gradient, ticket, trainer


def distance(a, b):
    return float(mx.linalg.norm(a - b) / mx.linalg.norm(b))


@pytest.mark.parametrize("name", [*ARCHITECTURES, "qwen35-full"])
def test_gradients_agree_with_finite_differences(name):
    run = trainer(name, branching())
    network, [batch] = run.network, run.batches(0)

    def loss():
        return cross_entropy(network(batch.prompts, mx.float32), option_counts(batch.prompts), batch.targets)

    weights, kinds = network.trained(), defaultdict(dict)
    for path, part in tree_flatten(nn.value_and_grad(network, loss)()[1]):
        kinds[[word for word in path.split(".") if word not in ("weight", "bias", "lora_a", "lora_b")][-1]][path] = part
    assert len(kinds) >= 9
    for kind, parts in kinds.items():
        # Along the gradient, plus as much again at random: a missing term would not show along the gradient alone.
        norm = np.sqrt(sum(float((part**2).sum()) for part in parts.values()))
        count, random = sum(part.size for part in parts.values()), np.random.default_rng(0)
        direction = {p: part / norm + mx.array(random.normal(0, count**-0.5, part.shape)) for p, part in parts.items()}
        slope = sum(float((parts[path] * direction[path]).sum()) for path in parts)
        step, ends = min(0.02, 3e-3 / norm), []
        for sign in (1, -1):
            network.update(tree_unflatten([(p, weights[p] + sign * step * d) for p, d in direction.items()]))
            ends.append(float(loss()))
        network.update(tree_unflatten(list(weights.items())))
        assert (ends[0] - ends[1]) / (2 * step) == pytest.approx(slope, rel=0.01), kind


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_tree_has_the_gradient_of_one_row_per_question(name):
    record = branching()[0]
    rows = [{"state": record["state"], "questions": {key: value}} for key, value in record["questions"].items()]
    (loss, shared), (expected_loss, apart) = gradient(trainer(name, [record])), gradient(trainer(name, rows))
    assert loss == pytest.approx(expected_loss, abs=1e-4)
    assert distance(shared, apart) < 1e-3


def test_accumulated_passes_of_unequal_size_equal_one_pass():
    tickets = [*branching(), ticket(2)]
    whole, parts = (gradient(trainer("qwen3-lora", tickets, batch=b, accum=a)) for b, a in ((3, 1), (2, 2)))
    assert parts[0] == pytest.approx(whole[0], abs=1e-4)
    assert distance(parts[1], whole[1]) < 1e-3


def test_recomputation_repeats_the_same_dropout():
    plain, kept, recomputed = (
        gradient(trainer("qwen35-lora", branching(), recompute, lora_dropout=dropout))[1]
        for recompute, dropout in ((False, 0), (False, 0.3), (True, 0.3))
    )
    assert distance(recomputed, kept) < 1e-4
    assert distance(plain, kept) > 0.01


def test_a_pass_that_would_not_fit_recomputes_and_takes_less_memory(monkeypatch):
    def peak():
        run = trainer("qwen35-lora", [ticket(0) | {"state": "a long story " * 100}], recompute=None)
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        run.step(0)
        return mx.get_peak_memory() - before

    roomy = peak()
    monkeypatch.setattr(memory, "usable_memory", lambda: 0)
    assert peak() < 0.8 * roomy


@pytest.mark.parametrize("name", ["qwen35-lora", "qwen3-lora"])
def test_a_narrow_base_gives_nearly_the_same_gradient_in_fp32(name):
    """Random weights magnify rounding, so this bounds the angle. float16 has the most digits unless it underflows."""
    kinds = ({}, {"dtype": "float16"}, {"dtype": "bfloat16"}, {"bits": 8})
    exact, *narrow = (gradient(trainer(name, branching(), **settings))[1] for settings in kinds)
    assert all(each.dtype == mx.float32 for each in narrow)
    half, brain, quantized = (distance(each, exact) for each in narrow)
    assert 0 < half < brain < 0.3 and 0 < quantized < 0.3


def test_a_step_that_overflows_float16_is_repeated_in_float32(monkeypatch):
    monkeypatch.setattr(trainer_module, "FLOAT16_LOSS_SCALE", 1e12)
    run = trainer("qwen3-lora", [ticket(0)], dtype="float16")
    assert run.gradients(run.batches(0), mx.float16)[1] is None
    assert np.isfinite(run.step(0).loss)


def test_a_loss_that_is_not_finite_stops_the_run():
    run = trainer("qwen2-lora", [ticket(0)])
    run.network.head.q.bias *= mx.inf
    with pytest.raises(KevError, match="not finite at step 1"):
        run.step(0)


def test_cross_entropy_of_soft_targets_and_unequal_questions():
    logits, targets = np.log([0.5, 0.25, 0.25, 0.1, 0.9]) + 7, np.float32([0.5, 0.5, 0, 2, 0])
    expected = -0.5 * np.log(0.5) - 0.5 * np.log(0.25) - 2 * np.log(0.1)
    assert float(cross_entropy(mx.array(logits), [3, 2], targets)) == pytest.approx(expected, abs=1e-5)

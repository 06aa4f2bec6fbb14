"""One training step on a `standard` record: ours, beside one row per question on mlx-lm's model."""

import gc
import time
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from kev_bench.contenders import baseline_dtype
from kev_bench.measure import TOLERANCES
from kev_bench.model import BenchModel
from kev_bench.on_mlx_lm import OnMlxLm
from kev_bench.plan import LAYER_PERIOD
from kev_bench.workloads import calls_of
from kev_convert import Geometry, usable_memory
from kev_convert.store.budget import gigabytes
from kev_mlx.engine import on_mlx_thread
from kev_mlx.models import PointerHead
from kev_mlx.models.prompts import option_counts
from kev_mlx.protocol.encoder import Encoder, Prompt
from kev_mlx.protocol.render import render_questions
from kev_mlx.protocol.request import Request
from kev_mlx.training.adapters import add_adapters, projections
from kev_mlx.training.augment import TrainingExample, TrainingQuestion
from kev_mlx.training.memory import needs_recomputing, pass_bytes
from kev_mlx.training.network import Network
from kev_mlx.training.recipe import Recipe
from kev_mlx.training.trainer import Trainer

UNCHANGED = Recipe.parse(p_none=0, p_none_distract=0, p_distract=0, shuffle_options=False)
MATRICES_PER_TOKEN = 5  # that mlx-lm's DeltaNet loop keeps for its backward pass


class StepTimes(NamedTuple):
    seconds: float  # the median
    peak_bytes: int  # the weights included
    first_loss: float
    tokens: int

    def __str__(self) -> str:
        return f"{self.seconds:,.2f} s, {self.tokens:,} tokens, peak {gigabytes(self.peak_bytes)}"


class PaddedRows(Network):
    """Each prompt is a state and one question, as a right-padded row."""

    def __call__(self, prompts: Sequence[Prompt], dtype: mx.Dtype, seed: int = 0, recompute: bool = False) -> mx.array:
        tokens = np.zeros((len(prompts), max(prompt.tokens for prompt in prompts)), np.int32)
        readouts = []
        for row, prompt in enumerate(prompts):
            [branch] = prompt.branches
            tokens[row, : prompt.tokens] = np.concatenate([prompt.state, branch.tokens])
            readouts += [row * tokens.shape[1] + len(prompt.state) + offset for offset in branch.readouts]
        hidden = self["backbone"](mx.array(tokens)).flatten(0, 1)
        return self.head(hidden[mx.array(readouts)].astype(mx.float32), option_counts(prompts))


def measure_training(name: str, model: BenchModel, repeats: int, with_baseline: bool) -> dict[str, str]:
    """The rows of the report. A step is the forward and backward passes and the optimiser's update, at rank 16."""
    return on_mlx_thread(lambda: _measure(name, model, repeats, with_baseline))


def _measure(name: str, model: BenchModel, repeats: int, with_baseline: bool) -> dict[str, str]:
    request = Request.parse(next(calls_of("standard", model.tokenizer))[0])
    questions = render_questions(request.questions)
    example = TrainingExample(
        "standard", request.state, [TrainingQuestion(question, [1, 0, 0]) for question in questions.values()]
    )
    prompt = Encoder(model.tokenizer).encode(request.state, questions)

    def title(model: BenchModel) -> str:
        return f"{name}, {len(model.geometry.layer_types)} layers"

    report, ours = {}, None
    if not needs_recomputing(model.geometry, [prompt]):
        ours = _ours(model, example, repeats, recompute=False)
        report[f"{title(model)}: kev-mlx"] = str(ours)
    report[f"{title(model)}: kev-mlx with --checkpointing"] = str(_ours(model, example, repeats, recompute=True))
    if not with_baseline:
        return report

    # To train, mlx-lm runs DeltaNet a token at a time and keeps every matrix, which no Mac could hold at full depth.
    if ours is None or (model.geometry.delta and len(model.geometry.layer_types) > LAYER_PERIOD):
        model = model.cut(LAYER_PERIOD)
        ours = _ours(model, example, repeats, recompute=False)
        report[f"{title(model)}: kev-mlx"] = str(ours)
    row = Prompt(prompt.state, prompt.branches[:1], len(prompt.state))
    at_once = min(len(questions), (usable_memory() - mx.get_active_memory()) // 2 // _row_bytes(model.geometry, row))
    if not at_once:
        return report | {f"{title(model)}: mlx-lm": "left out: one row does not fit in memory"}
    theirs = _theirs(model, example, repeats, at_once)
    tolerance = TOLERANCES[baseline_dtype(model.manifest.dtype)]
    agree = abs(ours.first_loss - theirs.first_loss) <= tolerance
    return report | {
        f"{title(model)}: mlx-lm, a row per question, {at_once} to a pass": str(theirs),
        f"{title(model)}: speed-up": f"{theirs.seconds / ours.seconds:.1f}x" if agree else "withheld: losses differ",
    }


def _ours(model: BenchModel, example: TrainingExample, repeats: int, recompute: bool) -> StepTimes:
    network = Network(model.backbone(), PointerHead.from_weights(model.head))
    return _time(network, model, [example], 1, repeats, recompute)


def _theirs(model: BenchModel, example: TrainingExample, repeats: int, at_once: int) -> StepTimes:
    backbone = OnMlxLm(model, baseline_dtype(model.manifest.dtype)).backbone
    rows = [example._replace(questions=[question]) for question in example.questions]
    network = PaddedRows(backbone, PointerHead.from_weights(model.head))
    return _time(network, model, rows, at_once, repeats, recompute=False)


def _time(
    network: Network, model: BenchModel, examples: list[TrainingExample], batch: int, repeats: int, recompute: bool
) -> StepTimes:
    """Time steps that each take all of `examples`. The first step is not timed."""
    settings = {"batch": batch, "accum": len(examples), "epochs": 1 + repeats, "dtype": model.manifest.dtype}
    recipe = UNCHANGED.model_copy(update=settings)
    mx.eval(network)
    gc.collect()
    mx.clear_cache()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    add_adapters(network.backbone, projections(model.geometry, "all"), recipe.lora, 2, recipe.lora_dropout)
    trainer = Trainer(network, Encoder(model.tokenizer), examples, recipe, recompute)
    first, seconds = trainer.step(0), []
    for number in range(1, trainer.steps):
        began = time.perf_counter()
        trainer.step(number)
        seconds.append(time.perf_counter() - began)
    return StepTimes(median(seconds), model.weight_bytes + mx.get_peak_memory() - before, first.loss, first.tokens)


def _row_bytes(geometry: Geometry, row: Prompt) -> int:
    delta, layers = geometry.delta, geometry.layer_types.count("linear_attention")
    matrix = 4 * delta.value_heads * delta.value_dim * delta.key_dim if delta else 0
    return pass_bytes(geometry, [row], recompute=False) + MATRICES_PER_TOKEN * row.tokens * layers * matrix

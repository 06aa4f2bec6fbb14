"""One training step on a `standard` record: ours, beside one row per question on mlx-lm's model."""

import gc
import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from kev_bench.contenders import baseline_dtype
from kev_bench.measure import TOLERANCES
from kev_bench.on_mlx_lm import OnMlxLm
from kev_bench.plan import LAYER_PERIOD
from kev_bench.subject import Subject, first_layers
from kev_bench.workloads import calls_of
from kev_convert import Geometry, usable_memory
from kev_convert.store.budget import gigabytes
from kev_mlx.engine import on_mlx_thread
from kev_mlx.models import Backbone, DiskEmbedding, PointerHead
from kev_mlx.protocol.encoder import Encoder, Prompt
from kev_mlx.protocol.render import render_question
from kev_mlx.protocol.request import Request
from kev_mlx.training.adapters import add_adapters, projections
from kev_mlx.training.augment import TrainingExample, TrainingQuestion
from kev_mlx.training.memory import needs_recomputing, pass_bytes
from kev_mlx.training.network import Network, option_counts
from kev_mlx.training.recipe import Recipe
from kev_mlx.training.trainer import Trainer

UNCHANGED = Recipe.parse(p_none=0, p_none_distract=0, p_distract=0, shuffle_options=False)
MATRICES_PER_TOKEN = 5  # that mlx-lm's DeltaNet loop keeps for its backward pass


class Steps(NamedTuple):
    seconds: float  # the median
    peak_bytes: int  # the weights included
    first_loss: float
    tokens: int

    def __str__(self) -> str:
        return f"{self.seconds:,.2f} s, {self.tokens:,} tokens, peak {gigabytes(self.peak_bytes)}"


class Rows(Network):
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


def measure_training(name: str, subject: Subject, repeats: int, with_baseline: bool) -> dict[str, str]:
    """The rows of the report. A step is the forward and backward passes and the optimiser's update, at rank 16."""
    return on_mlx_thread(lambda: _measure(name, subject, repeats, with_baseline))


def _measure(name: str, subject: Subject, repeats: int, with_baseline: bool) -> dict[str, str]:
    request = Request.parse(next(calls_of("standard", subject.tokenizer))[0])
    questions = {key: render_question(key, question) for key, question in request.questions.items()}
    example = TrainingExample(
        "standard", request.state, [TrainingQuestion(question, [1, 0, 0]) for question in questions.values()]
    )
    prompt = Encoder(subject.tokenizer).encode(request.state, questions)

    def title(subject: Subject) -> str:
        return f"{name}, {len(subject.geometry.layer_types)} layers"

    report, ours = {}, None
    if not needs_recomputing(subject.geometry, [prompt]):
        ours = _ours(subject, example, repeats, recompute=False)
        report[f"{title(subject)}: kev-mlx"] = str(ours)
    report[f"{title(subject)}: kev-mlx with --checkpointing"] = str(_ours(subject, example, repeats, recompute=True))
    if not with_baseline:
        return report

    # To train, mlx-lm runs DeltaNet a token at a time and keeps every matrix, which no Mac could hold at full depth.
    if ours is None or (subject.geometry.delta and len(subject.geometry.layer_types) > LAYER_PERIOD):
        subject = _first_period(subject)
        ours = _ours(subject, example, repeats, recompute=False)
        report[f"{title(subject)}: kev-mlx"] = str(ours)
    row = Prompt(prompt.state, prompt.branches[:1], len(prompt.state))
    at_once = min(len(questions), (usable_memory() - mx.get_active_memory()) // 2 // _row_bytes(subject.geometry, row))
    if not at_once:
        return report | {f"{title(subject)}: mlx-lm": "left out: one row does not fit in memory"}
    theirs = _theirs(subject, example, repeats, at_once)
    tolerance = TOLERANCES[baseline_dtype(subject.manifest.dtype)]
    agree = abs(ours.first_loss - theirs.first_loss) <= tolerance
    return report | {
        f"{title(subject)}: mlx-lm, a row per question, {at_once} to a pass": str(theirs),
        f"{title(subject)}: speed-up": f"{theirs.seconds / ours.seconds:.1f}x" if agree else "withheld: losses differ",
    }


def _ours(subject: Subject, example: TrainingExample, repeats: int, recompute: bool) -> Steps:
    backbone = Backbone(subject.geometry, DiskEmbedding(subject.embedding), subject.weights, subject.manifest.bits)
    return _time(Network(backbone, _head(subject)), subject, [example], 1, repeats, recompute)


def _theirs(subject: Subject, example: TrainingExample, repeats: int, at_once: int) -> Steps:
    backbone = OnMlxLm(subject, baseline_dtype(subject.manifest.dtype)).backbone
    rows = [example._replace(questions=[question]) for question in example.questions]
    return _time(Rows(backbone, _head(subject)), subject, rows, at_once, repeats, recompute=False)


def _time(
    network: Network, subject: Subject, examples: list[TrainingExample], batch: int, repeats: int, recompute: bool
) -> Steps:
    """Each step is all of `examples`. The first is not timed."""
    settings = {"batch": batch, "accum": len(examples), "epochs": 1 + repeats, "dtype": subject.manifest.dtype}
    recipe = UNCHANGED.model_copy(update=settings)
    mx.eval(network)
    gc.collect()
    mx.clear_cache()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    add_adapters(network.backbone, projections(subject.geometry, "all"), recipe.lora, 2, recipe.lora_dropout)
    trainer = Trainer(network, Encoder(subject.tokenizer), examples, recipe, recompute)
    first, seconds = trainer.step(0), []
    for number in range(1, trainer.steps):
        began = time.perf_counter()
        trainer.step(number)
        seconds.append(time.perf_counter() - began)
    return Steps(median(seconds), subject.weight_bytes + mx.get_peak_memory() - before, first.loss, first.tokens)


def _head(subject: Subject) -> PointerHead:
    return PointerHead.from_weights({name: mx.array(tensor) for name, tensor in subject.head.items()})


def _first_period(subject: Subject) -> Subject:
    geometry = first_layers(subject.geometry, LAYER_PERIOD)
    wanted = subject.manifest.precision.plan(geometry)
    return replace(subject, geometry=geometry, weights={k: v for k, v in subject.weights.items() if k in wanted})


def _row_bytes(geometry: Geometry, row: Prompt) -> int:
    delta, layers = geometry.delta, geometry.layer_types.count("linear_attention")
    matrix = 4 * delta.value_heads * delta.value_dim * delta.key_dim if delta else 0
    return pass_bytes(geometry, [row], recompute=False) + MATRICES_PER_TOKEN * row.tokens * layers * matrix

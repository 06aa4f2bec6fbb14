"""The optimiser's steps. Each depends only on the weights, the optimiser's state and its own number."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.optimizers import AdamW, clip_grad_norm
from mlx.utils import tree_flatten, tree_map, tree_unflatten
from numpy.typing import NDArray

from kev_mlx.errors import KevError
from kev_mlx.models.prompts import option_counts
from kev_mlx.protocol.encoder import Encoder, Prompt
from kev_mlx.training.augment import TrainingExample, augment, seeded
from kev_mlx.training.memory import needs_recomputing
from kev_mlx.training.network import Network, cross_entropy
from kev_mlx.training.recipe import Recipe, one_cycle

FLOAT16_LOSS_SCALE = 1024.0  # lifts small gradients into float16's range


class MicroBatch(NamedTuple):
    """The records of one pass. A step adds up the gradients of several."""

    prompts: list[Prompt]
    targets: NDArray[np.float32]  # for every option, times its question's share of the step's loss
    seed: int


class Step(NamedTuple):
    loss: float
    tokens: int


class Trainer:
    def __init__(
        self,
        network: Network,
        encoder: Encoder,
        examples: Sequence[TrainingExample],
        recipe: Recipe,
        recompute: bool | None = None,
    ) -> None:
        """With `recompute` None, only the passes that would not fit in memory recompute their layers."""
        self.network, self.encoder, self.examples, self.recipe = network, encoder, examples, recipe
        self.dtype, self.recompute = getattr(mx, recipe.dtype), recompute
        self.steps_per_epoch = math.ceil(len(examples) / (recipe.batch * recipe.accum))
        self.steps = recipe.epochs * self.steps_per_epoch
        self._rates = {"backbone": recipe.lr, "head": recipe.head_lr or recipe.lr}
        self._optimizers = {
            part: AdamW(rate, weight_decay=recipe.weight_decay, bias_correction=True)
            for part, rate in self._rates.items()
        }
        self._order: tuple[int, list[TrainingExample]] = (-1, [])

    def step(self, number: int) -> Step:
        self.network.train()
        batches = self.batches(number)
        loss, gradients = self.gradients(batches, self.dtype)
        if gradients is None and self.dtype == mx.float16:
            loss, gradients = self.gradients(batches, mx.float32)
        if gradients is None:
            raise KevError(
                f"The loss or its gradient is not finite at step {number + 1}. Start again with a lower --lr."
            )
        share, beta1 = one_cycle(number, self.steps)
        for part, optimizer in self._optimizers.items():
            optimizer.learning_rate, optimizer.betas = share * self._rates[part], [beta1, 0.999]
            optimizer.update(self.network[part], gradients[part])
        mx.eval(self.state())
        return Step(loss, sum(prompt.tokens for batch in batches for prompt in batch.prompts))

    def gradients(self, batches: Sequence[MicroBatch], dtype: mx.Dtype) -> tuple[float, dict[str, Any] | None]:
        """The loss, and its gradient clipped to norm 1; None if either is not finite."""
        scale = FLOAT16_LOSS_SCALE if dtype == mx.float16 else 1.0

        def scaled_loss(batch: MicroBatch) -> mx.array:
            recompute = self.recompute
            if recompute is None:
                recompute = needs_recomputing(self.network.backbone.geometry, batch.prompts)
            logits = self.network(batch.prompts, dtype, batch.seed, recompute)
            return scale * cross_entropy(logits, option_counts(batch.prompts), batch.targets)

        total: Any = None
        for batch in batches:
            part = nn.value_and_grad(self.network, scaled_loss)(batch)
            total = part if total is None else tree_map(mx.add, total, part)
            mx.eval(total)
        loss, gradients = tree_map(lambda x: x / scale, total)
        gradients, norm = clip_grad_norm(gradients, 1.0)
        return float(loss), gradients if mx.isfinite(loss + norm) else None

    def batches(self, number: int) -> list[MicroBatch]:
        recipe, (epoch, place) = self.recipe, divmod(number, self.steps_per_epoch)
        if self._order[0] != epoch:
            self._order = epoch, seeded(recipe.seed, epoch).sample(self.examples, len(self.examples))
        size = recipe.batch * recipe.accum
        chosen = self._order[1][place * size : (place + 1) * size]
        batches = []
        for start in range(0, len(chosen), recipe.batch):
            examples = chosen[start : start + recipe.batch]
            augmented = [augment(example, recipe, epoch) for example in examples]
            prompts = []
            for example, records in zip(examples, augmented, strict=True):
                questions = {str(index): question.rendered for index, question in enumerate(chain(*records))}
                prompts.append(self.encoder.encode(example.state, questions))
            records = list(chain(*augmented))
            weight = len(examples) / len(chosen) / len(records)
            targets = [p * weight / len(record) for record in records for question in record for p in question.target]
            seed = seeded(recipe.seed, "dropout", number, start).getrandbits(62)
            batches.append(MicroBatch(prompts, np.array(targets, np.float32), seed))
        return batches

    def state(self) -> dict[str, mx.array]:
        """The trained weights and the optimiser's moments."""
        moments = {part: optimizer.state for part, optimizer in self._optimizers.items()}
        return dict(tree_flatten({"network": self.network.trainable_parameters(), **moments}))

    def restore(self, state: dict[str, mx.array]) -> None:
        parts = tree_unflatten(list(state.items()))
        self.network.update(parts["network"])
        for part, optimizer in self._optimizers.items():
            optimizer.state = parts[part]

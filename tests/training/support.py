"""A few labelled tickets, and trainers on the tiny golden checkpoints."""

import json

import mlx.core as mx
from mlx.utils import tree_flatten

from kev_mlx.protocol.encoder import Encoder
from kev_mlx.records.dataset import read_labelled
from kev_mlx.training.data import as_example
from kev_mlx.training.source import TrainingSource
from kev_mlx.training.trainer import Trainer
from tests.support import golden

ARCHITECTURES = ["qwen35-lora", "qwen3-lora", "qwen2-lora"]
TEXTS = {"billing": "I was charged twice", "shipping": "My parcel is late", "returns": "It does not fit"}
UNCHANGED = {"p_none": 0, "p_none_distract": 0, "p_distract": 0, "shuffle_options": False, "lora_dropout": 0}


def ticket(number):
    team, urgent = list(TEXTS)[number % 3], number % 2 == 0
    questions = {
        "team": {"type": "choice", "criteria": dict.fromkeys(TEXTS), "label": team},
        "urgent": {"type": "noul", "instructions": "Urgent?", "label": urgent},
    }
    return {"state": f"{number}: {TEXTS[team]}{' now' * urgent}", "questions": questions}


def branching():
    """Two trunks, one longer than a chunk of the delta rule, with branches of every type and a soft target."""
    first, second = ticket(0), ticket(1)
    first["state"] += " and I have been waiting for an answer since then" * 3
    first["questions"]["mood"] = {"type": "score", "criteria": ["a", "b", "c"], "label": 1, "target": {"1": 3, "2": 1}}
    return [first, second]


def records(tickets):
    return read_labelled(tickets).records


def write(path, tickets):
    path.write_text("".join(json.dumps(data) + "\n" for data in tickets))
    return path


def origin(name):
    return {"init_from": str(golden.checkpoint_folder(name)), "base": str(golden.base_folder(name))}


def trainer(name, tickets, recompute=False, **settings):
    start = TrainingSource(**origin(name))
    recipe = start.recipe({"dtype": "float32", "batch": len(tickets), "accum": 1} | UNCHANGED | settings)
    examples = [as_example(record) for record in records(tickets)]
    return Trainer(start.network(recipe), Encoder(start.tokenizer), examples, recipe, recompute)


def gradient(trainer):
    """The first step's loss and clipped gradient, as one vector."""
    trainer.network.train()
    loss, gradients = trainer.gradients(trainer.batches(0), trainer.dtype)
    return loss, mx.concatenate([part.flatten() for _, part in sorted(tree_flatten(gradients))])

"""The tiny checkpoints in each released layout, and the answers that upstream Kev recorded for them."""

import json
from pathlib import Path

import numpy as np

import kev_mlx

GOLDEN = Path(__file__).parents[1] / "golden"
MANIFEST = json.loads((GOLDEN / "manifest.json").read_text())
CHECKPOINTS = list(MANIFEST)
HYBRID = ["qwen35-lora", "qwen35-full"]


def checkpoint_folder(name):
    return GOLDEN / MANIFEST[name]["checkpoint"]


def base_folder(name):
    return GOLDEN / MANIFEST[name]["base_dir"]


def cases(name):
    """A checkpoint's recorded cases by name; `errors` gives the refused ones."""
    return {case["name"]: case for case in json.loads((GOLDEN / "cases" / f"{name}.json").read_text(encoding="utf-8"))}


def request_of(case):
    return case["request"] if "request" in case else json.loads(case["body"])


def load(name="qwen35-lora", **settings):
    return kev_mlx.load(checkpoint_folder(name), base=base_folder(name), **{"dtype": "float32"} | settings)


def probabilities(kev, *requests):
    """For each request, all its unrounded probabilities end to end. The requests are queued together."""
    decisions = [kev.plan(request) for request in requests]
    outcomes = kev.run(decisions)
    return [np.concatenate(list(d.probabilities(o).values())) for d, o in zip(decisions, outcomes, strict=True)]


def recorded_probabilities(case):
    return np.concatenate([branch["probabilities"] for run in case["passes"] for branch in run["branches"]])

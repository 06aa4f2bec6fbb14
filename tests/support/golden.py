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


def recorded_cases(name):
    """A checkpoint's recorded cases by name; `errors` gives the refused ones."""
    return {case["name"]: case for case in json.loads((GOLDEN / "cases" / f"{name}.json").read_text(encoding="utf-8"))}


def cases(name):
    """The recorded cases, but for the one request that we refuse and upstream answers."""
    found = recorded_cases(name)
    if stray := found.get("noul-criteria"):
        # Upstream drops descriptions under other keys without a word, so its answer is to the request without them.
        stray["request"]["questions"]["stray_keys"]["criteria"] = {"false": ""}
    return found


def with_our_differences(recorded, ours, question):
    """Upstream's answer, changed in the two places where clients refuse it. Its probabilities need not total 1."""
    if recorded["type"] != "score":
        return recorded
    # The score is the mean of the probabilities as they are sent, and structured levels come back as they came.
    score = round(sum(level * p for level, p in enumerate(ours["probabilities"].values())), 4)
    levels = zip(recorded["legend"].items(), question["criteria"], strict=True)
    legend = {key: level if isinstance(level, dict | list) else text for (key, text), level in levels}
    return recorded | {"score": score, "legend": legend}


def request_of(case):
    return case["request"] if "request" in case else json.loads(case["body"])


def load(name="qwen35-lora", **settings):
    """It remembers no answers, so that a request that is asked twice is computed twice."""
    defaults = {"dtype": "float32", "remembered_answers": 0}
    return kev_mlx.load(checkpoint_folder(name), base=base_folder(name), **defaults | settings)


def probabilities(kev, *requests):
    """For each request, all its unrounded probabilities end to end. The requests are queued together."""
    results = kev.run([kev.prepare(request) for request in requests])
    return [np.concatenate(list(result.probabilities.values())) for result in results]


def recorded_probabilities(case):
    return np.concatenate([branch["probabilities"] for run in case["passes"] for branch in run["branches"]])

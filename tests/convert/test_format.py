"""Folders that users have converted must go on opening. Never regenerate a fixture: add one for each new format."""

from pathlib import Path

import numpy as np

import kev_mlx
from kev_convert import Converted, Precision
from tests.support.golden import probabilities

FORMAT_1 = Path(__file__).parent / "format-1"  # random weights: one DeltaNet layer and one attention layer
QUESTION = {
    "type": "choice",
    "instructions": "Which team?",
    "criteria": dict.fromkeys(["billing", "shipping", "sales"]),
}


def test_format_1_opens_and_answers_as_it_did():
    manifest = Converted.open(FORMAT_1).manifest
    assert (manifest.format_version, manifest.precision, manifest.temperature) == (1, Precision("float16", 8), 1.5)
    assert manifest.check.questions == 6
    request = {"state": "The parcel is late.", "questions": {"team": QUESTION}}
    for dtype, tolerance in [(None, 2e-3), ("float32", 1e-4)]:
        [actual] = probabilities(kev_mlx.load(FORMAT_1, dtype=dtype), request)
        np.testing.assert_allclose(actual, [0.506836, 0.297698, 0.195466], atol=tolerance)

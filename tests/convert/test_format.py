"""Folders that users have converted must go on opening. Never regenerate a fixture: add one for each new format."""

import json
import shutil
from pathlib import Path

import numpy as np

import kev_mlx
from kev_convert import Converted, Precision, resolve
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


def test_the_fingerprint_and_lineage_that_jobs_and_fits_have_stored_stay_the_same():
    converted = Converted.open(FORMAT_1)
    assert converted.fingerprint == "61746545dd10ae07375e8d85e399a890d93a37210eec302d3f62cf405793c497"
    assert converted.lineage == "6124cd67197bcea5272e2c5d1cdd5431d9b479bf89a70970e0ec3c9ce4ebd4b9"


def test_a_cache_that_0_1_0_filled_is_used_without_the_hub(home):
    entry = shutil.copytree(FORMAT_1, home / "models" / "someone-kev-889039a83c36729d" / "float16-8bit")
    record = {"model": "someone/kev", "location": ["someone/kev", None], "base": None, "lora_scale": 1.0, "stamps": {}}
    (entry / "cached.json").write_text(json.dumps(record))
    assert resolve("someone/kev", dtype="float16", bits=8).folder == entry

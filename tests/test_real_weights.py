"""The released Kev-0.8B itself. `pytest -m real` downloads 1.9 GB and needs 6 GB more of disk."""

import pytest

import kev_mlx
from tests.convert import recorded

pytestmark = pytest.mark.real


@pytest.mark.parametrize("dtype", recorded.TOLERANCES)
def test_tokens_and_probabilities_are_those_recorded_from_upstream(dtype):
    assert recorded.check_against_recording(recorded.PUBLISHED, dtype).questions >= 22


def test_the_short_name_gives_kev_1_0_and_a_sensible_answer():
    """The recording is of an earlier version, on the same base."""
    with kev_mlx.load("0.8b", dtype="float16") as kev:
        question = {"type": "noul", "instructions": "Is this ticket about billing?"}
        states = "I was charged twice. Please fix this ASAP.", "The app crashes when I open the camera."
        yes, no = (kev.decide(state, {"q": question}).nouls["q"].noul for state in states)
        provenance = kev.manifest.provenance
        assert provenance.head_sha256 == "f400bd12802b2b105ae45d6b03774a158a3db4fccff42413734ddca2e5c920b6"
        assert provenance.adapter_sha256 == "9b908623acb162118575f4e7a94524f9c139c335be4bfb74d6cfceca01e1885a"
        assert kev.temperature == 2.3510958125672174
    assert no < 0.5 < yes

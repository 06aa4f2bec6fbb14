"""Our answers beside those that upstream Kev gave in fp32, as MagicBeansAI/kev-rs (Apache-2.0) publishes them."""

import httpx2
import numpy as np

import kev_mlx
from kev_mlx.evaluation.fidelity import compare

PUBLISHED = "https://raw.githubusercontent.com/MagicBeansAI/kev-rs/c8e3b21ae966c8aaecb8fed8717accfaa97a9354/benchmarks"
TOLERANCES = {"float32": 1e-3, "float16": 0.01}


def positions(prompt):
    """A prompt as recordings give it: the state's tokens and then each question's, with indices into those."""
    ids, decide, options = prompt.state.tolist(), [], []
    for tokens, readouts in prompt.branches:
        options.append([len(ids) + row for row in readouts[:-1]])
        decide.append(len(ids) + readouts[-1])
        ids += tokens.tolist()
    return {"ids": ids, "decide_idx": decide, "opt_idx": options}


def check_against_recording(url, dtype):
    """Download the recording, and the checkpoint at the commit that it names."""
    with httpx2.Client(base_url=url, timeout=60, follow_redirects=True) as client:

        def get(path):
            return client.get(f"{path}.json").raise_for_status().json()

        run = get("goldens/kev-0.8b/torch-fp32/run")
        requests = [get(f"fixtures/requests/{name}")["request"] for name in run["fixtures"]]
        recordings = [get(f"goldens/kev-0.8b/torch-fp32/{name}") for name in run["fixtures"]]
    with kev_mlx.load(run["meta"]["run"], dtype=dtype) as kev:
        prepared = list(map(kev.prepare, requests))
        for name, request, recording in zip(run["fixtures"], prepared, recordings, strict=True):
            assert positions(request.prompt).items() <= recording["encoding"].items(), f"other tokens for {name}"
        ours = [np.array(found) for result in kev.run(prepared) for found in result.probabilities.values()]
    check = compare([np.array(found) for recording in recordings for found in recording["native"]["probs"]], ours)
    print(f"{run['meta']['run']} in {dtype}: {check}")
    assert check.worst <= TOLERANCES[dtype], f"other probabilities: {check}"
    return check

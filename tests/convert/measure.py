"""The measurements in docs/models.md and docs/converting.md. They take minutes, so they are not tests.

python -m tests.convert.measure memory 0.8b SCRATCH
python -m tests.convert.measure precision SHARED BASE
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from itertools import accumulate
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import kev_mlx
from kev_convert import RELEASES, Precision, RandomModel
from kev_convert.store.budget import weight_bytes
from kev_mlx.evaluation.fidelity import compare
from tests.support.golden import checkpoint_folder

PRECISIONS = [Precision("float16"), Precision("bfloat16"), *(Precision("float16", bits) for bits in (8, 6, 4))]


def full_size_tokenizer(size):
    """The golden tokenizer, grown by random merges, so that it takes about as much memory as a real one."""
    description = json.loads((checkpoint_folder("qwen35-lora") / "tokenizer.json").read_text(encoding="utf-8"))
    vocabulary, added = description["model"]["vocab"], description["added_tokens"]
    pieces, generator = list(vocabulary), random.Random(0)
    while len(vocabulary) + len(added) < size:
        pair = generator.choices(pieces, k=2)
        if "".join(pair) not in vocabulary:
            vocabulary["".join(pair)] = len(vocabulary)
            description["model"]["merges"].append(pair)
    for index, token in enumerate(added):
        token["id"] = len(vocabulary) + index
    return Tokenizer.from_str(json.dumps(description))


def peak(code):
    """Peak resident bytes and CPU seconds of a Python program. A child inherits the peak, so its parent is small."""
    parent = (
        "import resource, subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1]], check=True); "
        "use = resource.getrusage(resource.RUSAGE_CHILDREN); print(use.ru_maxrss, use.ru_utime + use.ru_stime)"
    )
    size, seconds = subprocess.check_output([sys.executable, "-c", parent, code], text=True).split()[-2:]
    return int(size) * (1 if sys.platform == "darwin" else 1024), float(seconds)


def memory(release, scratch):
    geometry = RELEASES[release].geometry
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        checkpoint = RandomModel(geometry).write(Path(folder), full_size_tokenizer(geometry.vocab_size))
        for precision in (Precision("float16"), Precision("float16", 8)):
            out = f"{folder}/{precision}"
            arguments = ["convert", str(checkpoint), "--out", out, "--dtype", "float16", "--no-check"]
            arguments += ["--bits", "8"] if precision.bits else []
            converting, seconds = peak(f"from kev_mlx.cli import app; app({arguments})")
            loading, _ = peak(f"import kev_mlx; kev_mlx.load({out!r})")
            print(
                f"{release} {precision}: converting {converting / 1e9:.2f} GB in {seconds:.0f} CPU seconds; "
                f"loading {loading / 1e9:.2f} GB for {weight_bytes(geometry, precision) / 1e9:.2f} GB of weights",
                flush=True,
            )


def stand_in_change(shared, base, precision, questions=200):
    """Against the recorded fp32 probabilities of the first transfer requests that hold this many questions."""
    requests, recorded = (
        [json.loads(line) for line in (Path(shared) / name).read_bytes().splitlines()]
        for name in ("data/transfer.jsonl", "trained/expected-transfer.jsonl")
    )
    count = 1 + sum(total < questions for total in accumulate(map(len, recorded)))
    kev = kev_mlx.load(Path(shared) / "trained/checkpoint", base=base, dtype=precision.dtype, bits=precision.bits)
    prepared = [kev.prepare(request) for request in requests[:count]]
    actual = [p for result in kev.run(prepared) for p in result.probabilities.values()]
    expected = [p for line in recorded[:count] for p in line.values()]
    return compare(list(map(np.array, expected)), list(map(np.array, actual)))


def precision(shared, base):
    with tempfile.TemporaryDirectory() as home:
        os.environ["KEV_MLX_HOME"] = home
        for chosen in PRECISIONS:
            print(chosen, stand_in_change(shared, base, chosen), flush=True)


if __name__ == "__main__":
    {"memory": memory, "precision": precision}[sys.argv[1]](*sys.argv[2:])

"""Kev-0.8B and its base as the Hub holds them, from the facts in SHARED/real, with made-up weights."""

import json
import lzma
import shutil

import numpy as np

from kev_convert import RELEASES, RandomModel
from kev_convert.formats.tensors import BFLOAT16, FLOAT32, INDEX, TensorSpec, row_blocks

RELEASE = RELEASES["0.8b"]
BASE_COMMIT = "dc7cdfe2ee4154fa7e30f5b51ca41bfa40174e68"
SHARD = "model.safetensors-00001-of-00001.safetensors"
SHARD_BYTES = 1_746_942_600


def tokenizer_text(shared, name):
    return lzma.decompress((shared / "real" / name / "tokenizer.json.xz").read_bytes()).decode()


def write_repositories(shared, folder, *, random=True):
    """The two repositories, as `Hub.repos`. Without `random`, the weights are holes that take no disk."""
    release, base = folder / "kev-0.8b", folder / "Qwen3.5-0.8B-Base"
    copied = {release: ["adapter_config.json", "head.pt", "tokenizer_config.json"], base: ["config.json", INDEX]}
    for target, names in copied.items():
        target.mkdir(parents=True)
        for name in names:
            shutil.copyfile(shared / "real" / target.name / name, target / name)
    (release / "tokenizer.json").write_text(tokenizer_text(shared, "kev-0.8b"), encoding="utf-8")
    model = RandomModel(RELEASE.geometry)

    def adapter_rows(name, rows):
        module, side = name.removeprefix("base_model.model.").split(".lora_")
        return model.adapter.pairs[module][side.startswith("B")][rows]

    def base_rows(name, rows):
        ours = name.removeprefix("model.language_model.")
        if ours == name:  # the vision tower and `mtp.*`
            return None
        values = model.base.read(ours, rows)
        zero_centred = ours.endswith("norm.weight") and "linear_attn" not in ours
        return values - 1 if zero_centred else values.swapaxes(1, 2) if values.ndim == 3 else values

    for path, rows in {release / "adapter_model.safetensors": adapter_rows, base / SHARD: base_rows}.items():
        layout = json.loads((shared / "real" / path.parent.name / "tensors.json").read_text())
        _write_safetensors(path, layout, rows if random else lambda *_: None)
    return {RELEASE.repo: (release, RELEASE.revision), RELEASE.base: (base, BASE_COMMIT)}


def _write_safetensors(path, layout, read):
    """Apart from the product's writer, because the real shard has no metadata. `read` gives None for zeros."""
    header, specs, end = {}, {}, 0
    for name, (code, shape) in layout.items():
        specs[name] = TensorSpec({"F32": FLOAT32, "BF16": BFLOAT16}[code], tuple(shape))
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [end, end := end + specs[name].nbytes]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        start = file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(start + end)
        for name, spec in specs.items():
            file.seek(start + header[name]["data_offsets"][0])
            for rows in row_blocks(spec.shape):
                if (values := read(name, rows)) is not None:
                    file.write(np.ascontiguousarray(values, spec.dtype).tobytes())

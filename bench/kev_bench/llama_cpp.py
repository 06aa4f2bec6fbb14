"""llama.cpp's `llama-bench` on the same weights. It reads random tokens as one sequence, and gives no answers."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from kev_bench.child import ChildError
from kev_bench.model import BenchModel
from kev_kernels.cpu.threads import THREADS
from kev_kernels.device import on_gpu

PROGRAM = "llama-bench"
RENAMES = {  # applied in this order to each of our tensors' names
    "embed_tokens": "token_embd",
    "layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "mlp.": "ffn_",
    "self_attn.o_proj": "attn_output",
    "self_attn.": "attn_",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.": "ssm_",
    "in_proj_a": "alpha",
    "in_proj_b": "beta",
    "A_log": "a",
    "dt_bias": "dt.bias",
    "_proj": "",
}


class LlamaCpp:
    def __init__(self, file: Path) -> None:
        self._file = file

    def seconds(self, tokens: int) -> float:
        """Time one run after a warm-up, without the time to load the model."""
        [nanoseconds] = self._run(tokens)["samples_ns"]
        return float(nanoseconds) / 1e9

    def describe(self) -> str:
        run = self._run(1)
        return f"{run['model_type']}, commit {run['build_commit']} on {run['backends']} (threads: {run['n_threads']})"

    def _run(self, tokens: int) -> Any:
        command = [PROGRAM, "-m", str(self._file), "-p", str(tokens), "-n", "0", "-r", "1", "-o", "json"]
        on_cpu = [] if on_gpu() else ["-ngl", "0", "-t", str(THREADS)]
        run = subprocess.run([*command, *on_cpu], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        if run.returncode:
            raise ChildError(f"{PROGRAM} ended with status {run.returncode}")
        return json.loads(run.stdout)[0]


@contextmanager
def llama_cpp(model: BenchModel) -> Iterator[LlamaCpp]:
    with TemporaryDirectory(prefix="kev-bench-") as folder:
        write_gguf(model, file := Path(folder, "model.gguf"))
        yield LlamaCpp(file)


def write_gguf(model: BenchModel, file: Path) -> None:
    """A Qwen3.5 model without a tokenizer, for timing alone."""
    import gguf

    geometry, delta, wide = model.geometry, model.geometry.delta, model.manifest.dtype == "float32"
    assert delta is not None
    writer = gguf.GGUFWriter(file, "qwen35", use_temp_file=True)
    settings = {
        "context_length": 2**16,
        "vocab_size": len(model.embedding),
        "block_count": len(geometry.layer_types),
        "full_attention_interval": geometry.layer_types.index("full_attention") + 1,
        "embedding_length": geometry.hidden_size,
        "feed_forward_length": geometry.mlp_size,
        "attention.head_count": geometry.query_heads,
        "attention.head_count_kv": geometry.kv_heads,
        "attention.key_length": geometry.head_dim,
        "attention.value_length": geometry.head_dim,
        "rope.dimension_count": geometry.rotary_dim,
        "ssm.conv_kernel": delta.conv_width,
        "ssm.state_size": delta.key_dim,
        "ssm.group_count": delta.key_heads,
        "ssm.time_step_rank": delta.value_heads,
        "ssm.inner_size": delta.value_heads * delta.value_dim,
    }
    for key, value in settings.items():
        writer.add_uint32(f"qwen35.{key}", value)
    writer.add_rope_dimension_sections([geometry.rotary_dim // 2, 0, 0, 0])
    writer.add_rope_freq_base(geometry.rope_theta)
    writer.add_layer_norm_rms_eps(geometry.norm_eps)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32 if wide else gguf.LlamaFileType.MOSTLY_F16)
    writer.add_tokenizer_model("none")
    for name, values in model.numpy_weights():
        tensor = -np.exp(values) if name.endswith("A_log") else values.squeeze()
        tensor = tensor.astype(np.float16) if "proj" in name and not wide else tensor
        for ours, theirs in RENAMES.items():
            name = name.replace(ours, theirs)
        writer.add_tensor("output_norm.weight" if name == "norm.weight" else name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

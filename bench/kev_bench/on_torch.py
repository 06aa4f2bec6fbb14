"""Upstream's method on PyTorch and transformers, as a child process.

On Linux, importing kev_mlx loads a BLAS whose symbols could displace PyTorch's own, so this must never import it.
"""

import copy
import os
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]
import transformers
from transformers.initialization import no_init_weights

from kev_bench.two_pass import Tokens, TwoPass
from kev_kernels.tree import Floats


class OnTorch(TwoPass):
    def build(self, config: dict[str, Any], dtype: str, device: str) -> None:
        """Make the model, as yet without weights."""
        if threads := os.environ.get("OPENBLAS_NUM_THREADS"):
            torch.set_num_threads(int(threads))  # as many as kev-mlx gets
        kind = config.pop("model_type").replace("qwen3_5", "qwen3_5_text")
        library: Any = transformers
        with no_init_weights(), torch.device(device):
            settings = library.AutoConfig.for_model(kind, **config)
            self._model = library.AutoModel.from_config(settings, dtype=getattr(torch, dtype)).eval()
        self._model.requires_grad_(False)
        self._device = device

    def describe_device(self) -> str:
        return f"the CPU (threads: {torch.get_num_threads()})" if self._device == "cpu" else self._device.upper()

    def set_weight(self, name: str, values: Floats) -> None:
        module, _, attribute = name.rpartition(".")
        owner = self._model.get_submodule(module)
        if type(owner).__name__ == "Qwen3_5RMSNorm":  # it multiplies by 1 + weight
            values = values - 1
        parameter = getattr(owner, attribute)
        parameter.copy_(torch.from_numpy(values).reshape(parameter.shape))

    @torch.inference_mode()
    def read_state(self, chunks: list[Tokens]) -> Any:
        cache = transformers.DynamicCache(config=self._model.config)
        for chunk in chunks:
            self._forward(chunk[None], cache)
        return cache

    @torch.inference_mode()
    def read_questions(self, cache: Any, tokens: Tokens, rows: list[int], offsets: list[int]) -> Floats:
        copies = copy.deepcopy(cache)
        copies.reorder_cache(torch.zeros(len(tokens), dtype=torch.long))
        readouts: Floats = self._forward(tokens, copies)[rows, offsets].float().cpu().numpy()
        return readouts

    def _forward(self, tokens: Tokens, cache: Any) -> Any:
        ids = torch.tensor(tokens, dtype=torch.long, device=self._device)
        # The cache's keyword differs between releases of transformers, and its place does not.
        return self._model(ids, None, None, cache, use_cache=True).last_hidden_state


METHOD = OnTorch()

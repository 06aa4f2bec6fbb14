"""PyTorch, transformers and peft as the independent reference: one row per question, as upstream trains."""

import json
from dataclasses import replace

import numpy as np
import pytest
from mlx.utils import tree_flatten

import kev_mlx
from kev_convert import open_checkpoint
from kev_convert.formats.adapter import write_adapter
from kev_mlx.training.recipe import one_cycle
from kev_mlx.training.run import train
from tests.support import golden
from tests.training.support import ARCHITECTURES, branching, origin, ticket, trainer, write

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")


class Reference:
    def __init__(self, checkpoint, base):
        saved = torch.load(checkpoint / "head.pt", weights_only=True)
        self.temperature = saved.get("temperature", 1.0)
        self.head = {name: tensor.clone().requires_grad_() for name, tensor in saved["head"].items()}
        if saved.get("weights") == "full":
            self.model = transformers.AutoModel.from_pretrained(checkpoint, dtype=torch.float32)
        else:
            backbone = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32).model
            self.model = peft.PeftModel.from_pretrained(backbone, checkpoint, is_trainable=True)
        self.model.eval()

    def logits(self, prompts):
        for prompt in prompts:
            for branch in prompt.branches:
                tokens = torch.tensor(np.concatenate([prompt.state, branch.tokens]), dtype=torch.long)
                hidden = self.model(input_ids=tokens[None], use_cache=False).last_hidden_state[0, len(prompt.state) :]
                rows = hidden[branch.readouts]
                q, k = (rows @ self.head[f"{side}.weight"].T + self.head[f"{side}.bias"] for side in "qk")
                yield k[:-1] @ q[-1] / k.shape[1] ** 0.5

    def loss(self, batch):
        return -torch.cat([z.log_softmax(0) for z in self.logits(batch.prompts)]) @ torch.tensor(batch.targets)

    def trained(self):
        """By our names; ours are the transposes of PEFT's."""
        named = {f"head.{name}": tensor for name, tensor in self.head.items()}
        for name, tensor in self.model.named_parameters():
            if tensor.requires_grad:
                module, _, side = name.removeprefix("base_model.model.").partition(".lora_")
                named[f"backbone.{module}.lora_{side[0].lower()}"] = tensor
        return named


def distance(ours, theirs):
    """Of all tensors together, relative to their size."""
    assert set(ours) == set(theirs)
    pairs = [(np.array(ours[name]), (t.T if "lora" in name else t).detach().numpy()) for name, t in theirs.items()]
    return np.sqrt(sum(((a - b) ** 2).sum() for a, b in pairs) / sum((b**2).sum() for _, b in pairs))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_gradients(name):
    run, reference = trainer(name, branching()), Reference(golden.checkpoint_folder(name), golden.base_folder(name))
    [batch] = run.batches(0)
    loss, gradients = run.gradients([batch], run.dtype)
    expected = reference.loss(batch)
    expected.backward()
    torch.nn.utils.clip_grad_norm_(reference.trained().values(), 1)
    assert loss == pytest.approx(expected.item(), abs=1e-4)
    assert distance(dict(tree_flatten(gradients)), {k: v.grad for k, v in reference.trained().items()}) < 1e-4


def test_a_run_moves_the_weights_as_adamw_and_one_cycle_do():
    name, rates = "qwen2-lora", {"backbone": 1e-4, "head": 3e-5}
    run = trainer(name, [ticket(1)], epochs=24, lr=rates["backbone"], head_lr=rates["head"], weight_decay=5)
    reference = Reference(golden.checkpoint_folder(name), golden.base_folder(name))
    theirs, ours_before = reference.trained(), run.network.trained()
    before = {path: tensor.detach().clone() for path, tensor in theirs.items()}
    groups = [{"params": [t for path, t in theirs.items() if path.startswith(part)]} for part in rates]
    optimizer = torch.optim.AdamW(groups, weight_decay=5)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, list(rates.values()), run.steps, pct_start=0.1)
    for number in range(run.steps):
        group = optimizer.param_groups[0]
        assert one_cycle(number, run.steps) == pytest.approx((group["lr"] / rates["backbone"], group["betas"][0]))
        optimizer.zero_grad()
        reference.loss(run.batches(number)[0]).backward()
        torch.nn.utils.clip_grad_norm_(theirs.values(), 1)
        optimizer.step()
        schedule.step()
        run.step(number)
    moved = {path: tensor - ours_before[path] for path, tensor in run.network.trained().items()}
    assert distance(moved, {path: tensor - before[path] for path, tensor in theirs.items()}) < 0.01


@pytest.mark.parametrize("name", [*ARCHITECTURES, "qwen35-full"])
def test_pytorch_loads_the_output_and_gives_the_same_probabilities(name, tmp_path):
    data, out = write(tmp_path / "data.jsonl", map(ticket, range(7))), tmp_path / "out"
    train(data, out, **origin(name), lr=1e-3, batch=3, accum=1, epochs=1, dtype="float32")
    kev = kev_mlx.load(out, base=golden.base_folder(name), dtype="float32")
    reference, request = Reference(out, golden.base_folder(name)), branching()[0]
    with torch.no_grad():
        expected = [(z / reference.temperature).softmax(0) for z in reference.logits([kev.prepare(request).prompt])]
    assert np.abs(golden.probabilities(kev, request)[0] - torch.cat(expected).numpy()).max() < 1e-4
    text = json.dumps(request) + "<|fim_suffix|> é"
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert tokenizer(text, add_special_tokens=False).input_ids == kev.encoder.tokenize(text)


def test_peft_adapts_only_the_layers_of_a_partial_adapter(tmp_path):
    base = golden.base_folder("qwen2-lora")
    whole = open_checkpoint(str(golden.checkpoint_folder("qwen2-lora")), base=base).adapter
    first = {name: pair for name, pair in whole.pairs.items() if name.startswith("layers.0.")}
    write_adapter(tmp_path, replace(whole, pairs=first, partial=True), "base")
    model = peft.PeftModel.from_pretrained(transformers.AutoModel.from_pretrained(base), tmp_path)
    assert sum("lora_A" in name for name, _ in model.named_parameters()) == len(first) < len(whole.pairs)

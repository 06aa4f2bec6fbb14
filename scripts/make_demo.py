"""Train the `demo` model from random weights, on generated tickets. It is a toy, not Kev.

python scripts/make_demo.py new-demo    # then put that folder in the place of convert/kev_convert/demo
"""

import argparse
import re
import shutil
import string
import tempfile
from contextlib import chdir
from pathlib import Path

from make_tickets import json_lines, make_contrast, make_drill, make_moody, make_record
from ticket_phrases import UNKNOWN_WORD
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from kev_convert import ArrayWeights, Geometry, Head, RandomModel, write_release
from kev_convert.files import require_vacant
from kev_convert.formats.head import DEMO_BASE
from kev_kernels.shapes import DeltaShape
from kev_mlx.protocol.encoder import DELIMITERS
from kev_mlx.reports.training import print_training
from kev_mlx.training.augment import NONE_OPTIONS
from kev_mlx.training.run import train

# From random weights, whole tickets teach nothing for hundreds of steps. Single sentences first find the telling words.
STAGES = {
    "drills": (make_drill, 9_600, {"lr": 4e-3, "batch": 24, "p_none": 0, "p_none_distract": 0, "p_distract": 0}),
    "tickets": (make_record, 14_400, {"lr": 3e-3, "batch": 12, "p_distract": 0.05}),
    "contrasts": (make_contrast, 14_400, {"lr": 3e-3, "batch": 12, "p_distract": 0.05}),
    "moods": (make_moody, 9_600, {"lr": 2e-3, "batch": 12, "p_distract": 0.05}),
}
HELD_OUT = 300
HEAD_DIM = 64
CARD = """# demo

This is not Kev. It is a toy in Kev's release layout, for trying the interface and for tests. It was trained from random
weights on generated support tickets with rule-made labels (`scripts/make_demo.py`), and knows nothing else.
"""


def make_tokenizer(text: str) -> Tokenizer:
    """Whole words in lower case. Any other word is one unknown token, which the model learns to pass by."""
    words = set(re.findall("[a-z]+", text.lower())) - {UNKNOWN_WORD}
    tokens = ["[UNK]", *string.punctuation, "##s", "##ed", "##d", "##ing", "##ly", *sorted(words)]
    tokenizer = Tokenizer(models.WordPiece({token: index for index, token in enumerate(tokens)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=True)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(list(DELIMITERS))
    return tokenizer


def write_untrained(folder: Path, tokenizer: Tokenizer) -> None:
    geometry = Geometry(
        architecture="qwen3_5",
        layer_types=("linear_attention", "full_attention"),
        vocab_size=tokenizer.get_vocab_size(),
        hidden_size=64,
        mlp_size=128,
        query_heads=4,
        kv_heads=2,
        head_dim=32,
        rotary_dim=8,
        rope_theta=1e7,
        norm_eps=1e-6,
        delta=DeltaShape(key_heads=2, value_heads=2, key_dim=32, value_dim=32, conv_width=4),
    )
    random = RandomModel(geometry)
    # Scaled so that a read-out row starts with more of its context in it than of its own token.
    scales = {"embed_tokens": 0.25, "out_proj": 0.25, "down_proj": 0.25, "q_norm": 0.5}
    weights = {name: random.base.read(name) * scales.get(name.split(".")[-2], 1) for name in geometry.tensor_shapes()}
    weights["embed_tokens.weight"][-len(DELIMITERS) :] /= 4
    weights["layers.0.linear_attn.dt_bias"][:] = 0, -3  # one head soon forgets, and one remembers
    head = {name: tensor[:HEAD_DIM] for name, tensor in random.head_tensors.items()}
    write_release(folder, Head(head, DEMO_BASE), tokenizer, ArrayWeights(geometry, weights))


def main(out: Path) -> None:
    require_vacant(out)
    texts = {stage: json_lines(make, count, seed=0) for stage, (make, count, _) in STAGES.items()}
    data, dev, model = Path("data.jsonl"), Path("held-out.jsonl"), Path("untrained")
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        write_untrained(model, make_tokenizer(" ".join([*texts.values(), *NONE_OPTIONS, "yes no"])))
        for stage, (make, _, recipe) in STAGES.items():
            data.write_text(texts[stage])
            dev.write_text(json_lines(make, HELD_OUT, seed=1))
            print_training(
                train(
                    data, Path(stage), init_from=str(model), dev=dev, epochs=1, accum=1, one_temperature=True, **recipe
                )
            )
            model = Path(stage)
        shutil.copytree(model, out, dirs_exist_ok=True)
    (out / "training_metrics.json").unlink()
    (out / "README.md").write_text(CARD)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    main(parser.parse_args().out.resolve())

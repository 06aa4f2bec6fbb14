"""The tokenizer that a checkpoint was trained with."""

import json
from pathlib import Path

from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers

from kev_convert.errors import CheckpointError
from kev_convert.files import write_json
from kev_convert.formats.reading import damaged, read_json, require

TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
# What training used. The Qwen3.5 bases' own files join combining marks to words, which gives other tokens.
SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_tokenizer(folder: Path) -> Tokenizer:
    path = require(folder / TOKENIZER)
    try:
        tokenizer: Tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise damaged(path, error) from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def repair_tokenizer(base: Path) -> Tokenizer:
    """The tokenizer as training built it from a base: its vocabulary, Qwen2's pipeline and its added tokens."""
    description = json.loads(read_tokenizer(base).to_str())
    added = {token["id"]: token for token in description["added_tokens"]}
    if (base / TOKENIZER_CONFIG).exists():
        defaults = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
        for key, token in read_json(base / TOKENIZER_CONFIG).get("added_tokens_decoder", {}).items():
            added[int(key)] = defaults | token | {"id": int(key)}
    description["added_tokens"] = [added[key] for key in sorted(added)]
    tokenizer: Tokenizer = Tokenizer.from_str(json.dumps(description))
    for key, token in added.items():
        if tokenizer.token_to_id(token["content"]) != key:
            raise CheckpointError(f"The tokenizer in {base} cannot give {token['content']!r} its id, {key}.")
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(SPLIT_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return tokenizer


def write_tokenizer(folder: Path, tokenizer: Tokenizer) -> None:
    (folder / TOKENIZER).write_text(tokenizer.to_str(), encoding="utf-8")
    write_json(folder / TOKENIZER_CONFIG, {"tokenizer_class": "PreTrainedTokenizerFast"})  # "use the file as it is"

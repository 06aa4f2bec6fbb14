"""The flags of upstream's `kev.train` that `train` spells otherwise or does not have."""

from typing import Any

from typer.core import TyperCommand

from kev_mlx.errors import KevError

MIX_IN = "Add the records that you want to DATA; a suite's are in its train.jsonl. --check FILE reports on old tasks."
UPSTREAM_ONLY = "It is in no release, and kev-mlx does not train it. Leave it out, or train with upstream Kev."
# Each is accepted at the value with which it does nothing.
UNSUPPORTED = {
    **dict.fromkeys(["suite", "train_sources"], ("", MIX_IN)),
    **dict.fromkeys(["synthetic_repeat", "public_frac"], ("1", MIX_IN)),
    "replay": ("0", MIX_IN),
    "n_per_source": ("1000", MIX_IN),
    **dict.fromkeys(["option_isolation", "special_embeddings", "perm_kl", "ord_w", "anchor_w"], ("0", UPSTREAM_ONLY)),
    **dict.fromkeys(["label_smoothing", "brier_w", "focal_gamma"], ("0", UPSTREAM_ONLY)),
    **dict.fromkeys(["anchor", "anchor_sources"], ("", UPSTREAM_ONLY)),
    "perm_frac": ("0.3", UPSTREAM_ONLY),
    "full_ft": ("0", "Use --lora 0 to train every weight."),
    "max_steps": ("0", "Use fewer records or --epochs; or stop with Ctrl-C, and go on with --resume."),
}


class TrainCommand(TyperCommand):
    def make_parser(self, ctx: Any) -> Any:
        parser: Any = super().make_parser(ctx)
        parse = parser.parse_args
        parser.parse_args = lambda args: parse(translate(args))
        return parser


def translate(arguments: list[str]) -> list[str]:
    """Rewrite upstream's command line as ours. Any flag may be spelt with underscores."""
    ours: list[str] = []
    rest = list(arguments)
    while rest:
        word = rest.pop(0)
        if word == "--":
            return [*ours, word, *rest]
        if not word.startswith("--"):
            ours.append(word)
            continue
        flag, equals, value = word.partition("=")
        name, rest = flag[2:].replace("-", "_"), [value, *rest] if equals else rest
        if name == "checkpointing" and rest[:1] in (["0"], ["1"]):
            ours.append("--checkpointing" if rest.pop(0) == "1" else "--no-checkpointing")
        elif name == "device" and rest:
            _require_device(rest.pop(0))
        elif name in UNSUPPORTED and rest:
            (harmless, advice), value = UNSUPPORTED[name], rest.pop(0)
            if value.removesuffix(".0") != harmless:
                raise KevError(f"{flag} {value} is not supported. {advice}")
        elif name != "data":  # the file that follows is our argument
            ours.append(flag.replace("_", "-") + equals + (rest.pop(0) if equals else ""))
    return ours


def _require_device(device: str) -> None:
    from kev_kernels.device import on_gpu

    if device != ("mps" if on_gpu() else "cpu"):
        here = "its GPU" if on_gpu() else "its CPU"
        raise KevError(f"--device {device} is not supported: this machine trains on {here}. Leave it out.")

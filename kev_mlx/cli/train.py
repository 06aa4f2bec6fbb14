"""`kev-mlx train`: fine-tune on labelled requests."""

import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from kev_mlx.cli.options import DataFile, Reading, with_groups
from kev_mlx.errors import KevError


def setting(name: str, help: str, metavar: str = "N") -> Any:
    """An option under our spelling and upstream's, which has underscores."""
    return Option(*dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"]), metavar=metavar, help=help)


@with_groups
def train(
    context: Context,
    data: DataFile,
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the trained checkpoint.")],
    init_from: Annotated[str | None, setting("init_from", "The checkpoint to go on from.", "MODEL")] = None,
    base: Annotated[
        str | None,
        Option(
            "--base",
            metavar="BASE",
            help="Alone: a base (folder or Hub id) to start afresh on. With --init-from: a local copy of its base.",
        ),
    ] = None,
    base_revision: Annotated[str | None, setting("base_revision", "The revision of a Hub --base.", "REV")] = None,
    dev: Annotated[Path | None, Option(metavar="FILE", help="Held-out data, in place of a part of DATA.")] = None,
    holdout: Annotated[float | None, setting("holdout", "The share of DATA to hold out. Default: 0.15.", "P")] = None,
    check: Annotated[
        list[Path] | None, Option(metavar="FILE", help="More data to report on, such as older tasks. Repeatable.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the same command after an interruption.")] = False,
    epochs: Annotated[int | None, setting("epochs", "Default: 2 with --init-from, else 1.")] = None,
    lr: Annotated[float | None, setting("lr", "The peak rate. Default: 2e-5 with --init-from, else 2e-4.", "X")] = None,
    head_lr: Annotated[float | None, setting("head_lr", "The head's rate. Default: as --lr.", "X")] = None,
    weight_decay: Annotated[float | None, setting("weight_decay", "Default: 0.01.", "X")] = None,
    batch: Annotated[int | None, setting("batch", "Records in a pass. Default: 1.")] = None,
    accum: Annotated[int | None, setting("accum", "Passes in a step. Default: 8.")] = None,
    seed: Annotated[int | None, setting("seed", "Default: 0.")] = None,
    lora: Annotated[int | None, setting("lora", "The rank; 0 trains all weights. Default: inherited, or 16.")] = None,
    lora_targets: Annotated[str | None, setting("lora_targets", "all (default), dense, attn or qv.", "SET")] = None,
    lora_dropout: Annotated[float | None, setting("lora_dropout", "Default: 0.05.", "P")] = None,
    head_dim: Annotated[int | None, setting("head_dim", "The head's size. Default: inherited, or 256.")] = None,
    p_none: Annotated[
        float | None, setting("p_none", 'Replace the right option by "none of these". Default: 0.1.', "P")
    ] = None,
    p_none_distract: Annotated[
        float | None, setting("p_none_distract", 'Add a wrong "none of these". Default: 0.12.', "P")
    ] = None,
    p_distract: Annotated[float | None, setting("p_distract", "Add an irrelevant option. Default: 0.15.", "P")] = None,
    p_none_pair: Annotated[
        float | None, setting("p_none_pair", "Also ask with and without the right option. Default: 0.", "P")
    ] = None,
    shuffle_options: Annotated[bool | None, Option(help="Shuffle choice options each epoch. Default: on.")] = None,
    max_state: Annotated[int | None, setting("max_state", "Refuse states of more tokens. Default: 4096.")] = None,
    bits: Annotated[int | None, setting("bits", "Quantize the frozen base, to fit a small Mac.", "8|6|4")] = None,
    dtype: Annotated[
        str | None, setting("dtype", "Of the frozen base. Default: bfloat16 on a GPU, float32 on the CPU.", "TYPE")
    ] = None,
    checkpointing: Annotated[
        bool | None, Option(help="Recompute layers to save memory. Default: for passes that need it.")
    ] = None,
    *,
    reading: Reading,
) -> None:
    """Fine-tune on your labelled requests, fit the temperature, and report before and after.

    \b
    Example:
      kev-mlx train tickets.jsonl --init-from 0.8b --out my-kev
    """
    from kev_mlx.reports.training import print_training
    from kev_mlx.training import run
    from kev_mlx.training.recipe import Recipe

    if base_revision:
        if init_from or not base or Path(base).is_dir():
            raise KevError("--base-revision is for a Hub id given as --base. --init-from inherits its revision.")
        base = f"{base}@{base_revision}"
    if dev and holdout is not None:
        raise KevError("Give --dev or --holdout, not both.")
    settings = {name: context.params[name] for name in Recipe.model_fields if context.params[name] is not None}
    report = run.train(
        data,
        out,
        init_from=init_from,
        base=base,
        dev=dev,
        check=check or (),
        resume=resume,
        checkpointing=checkpointing,
        **settings,
        **reading,
    )
    serve = ["kev-mlx", "serve", "--model", str(out), *(["--base", base] if init_from and base else [])]
    print_training(report)
    print(f"Saved. To use it: {shlex.join(serve)}")

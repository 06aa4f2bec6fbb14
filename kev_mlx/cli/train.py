"""`kev-mlx train`: fine-tune on labelled rows."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from kev_mlx.cli.calibrate import OneTemperature
from kev_mlx.cli.options import DataFile, ReadGroup, with_groups
from kev_mlx.errors import KevError


@with_groups
def train(
    context: Context,
    data: DataFile,
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the trained checkpoint.")] = Path("runs/kev"),
    init_from: Annotated[str | None, Option(metavar="MODEL", help="The checkpoint to go on from.")] = None,
    base: Annotated[
        str | None,
        Option(
            "--base",
            metavar="BASE",
            help="Alone: a base (folder or Hub id) to start afresh on. With --init-from: a local copy of its base.",
        ),
    ] = None,
    base_revision: Annotated[str | None, Option(metavar="REV", help="The revision of a Hub --base.")] = None,
    dev: Annotated[Path | None, Option(metavar="FILE", help="Held-out data, in place of a part of DATA.")] = None,
    holdout: Annotated[float | None, Option(metavar="P", help="The share of DATA to hold out. Default: 0.15.")] = None,
    check: Annotated[
        list[Path] | None, Option(metavar="FILE", help="More data to report on, such as older tasks. Repeatable.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the same command after an interruption.")] = False,
    epochs: Annotated[int | None, Option(metavar="N", help="Default: 2 with --init-from, else 1.")] = None,
    lr: Annotated[
        float | None, Option(metavar="X", help="The peak rate. Default: 2e-5 with --init-from, else 2e-4.")
    ] = None,
    head_lr: Annotated[float | None, Option(metavar="X", help="The head's rate. Default: as --lr.")] = None,
    weight_decay: Annotated[float | None, Option(metavar="X", help="Default: 0.01.")] = None,
    batch: Annotated[int | None, Option(metavar="N", help="Records in a pass. Default: 1.")] = None,
    accum: Annotated[int | None, Option(metavar="N", help="Passes in a step. Default: 8.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Default: 0.")] = None,
    lora: Annotated[
        int | None, Option(metavar="N", help="The rank; 0 trains all weights. Default: inherited, or 16.")
    ] = None,
    lora_targets: Annotated[str | None, Option(metavar="SET", help="all (default), dense, attn or qv.")] = None,
    lora_dropout: Annotated[float | None, Option(metavar="P", help="Default: 0.05.")] = None,
    head_dim: Annotated[int | None, Option(metavar="N", help="The head's size. Default: inherited, or 256.")] = None,
    p_none: Annotated[
        float | None, Option(metavar="P", help='Replace the right option by "none of these". Default: 0.1.')
    ] = None,
    p_none_distract: Annotated[
        float | None, Option(metavar="P", help='Add a wrong "none of these". Default: 0.12.')
    ] = None,
    p_distract: Annotated[float | None, Option(metavar="P", help="Add an irrelevant option. Default: 0.15.")] = None,
    p_none_pair: Annotated[
        float | None, Option(metavar="P", help="Also ask with and without the right option. Default: 0.")
    ] = None,
    shuffle_options: Annotated[bool | None, Option(help="Shuffle choice options each epoch. Default: on.")] = None,
    max_state: Annotated[int | None, Option(metavar="N", help="Refuse states of more tokens. Default: 4096.")] = None,
    bits: Annotated[int | None, Option(metavar="8|6|4", help="Quantize the frozen base, to fit a small Mac.")] = None,
    dtype: Annotated[
        str | None, Option(metavar="TYPE", help="Of the frozen base. Default: KEV_DTYPE, else bfloat16 on a GPU.")
    ] = None,
    weights_dtype: Annotated[str | None, Option(hidden=True)] = None,
    one_temperature: OneTemperature = False,
    checkpointing: Annotated[
        bool | None, Option(help="Recompute layers to save memory. Default: for passes that need it.")
    ] = None,
    *,
    read_options: ReadGroup,
) -> None:
    """Fine-tune on your labelled rows, calibrate, and report before and after.

    \b
    Example:
      kev-mlx train tickets.jsonl --init-from 0.8b --out my-kev
    """
    from kev_mlx.reports.training import print_training
    from kev_mlx.settings import Settings
    from kev_mlx.training import run
    from kev_mlx.training.recipe import Recipe

    if base_revision:
        if not base or Path(base).is_dir():
            raise KevError("--base-revision is for a Hub id given as --base. --init-from inherits its revision.")
        base = f"{base}@{base_revision}"
    settings = {name: context.params[name] for name in Recipe.model_fields if context.params[name] is not None}
    if weights_dtype and dtype in (None, "fp32", "float32"):  # upstream's two types are one here: the narrower
        settings["dtype"] = weights_dtype
    report = run.train(
        data,
        out,
        init_from=init_from,
        base=base,
        dev=dev,
        check=check or (),
        resume=resume,
        checkpointing=checkpointing,
        one_temperature=one_temperature,
        **settings,
        **read_options,
    )
    copied_base = base if init_from and base and Path(base).is_dir() else None
    serve = ["kev-mlx", "serve", "--model", str(out), *(["--base", copied_base] if copied_base else [])]
    variable = "KEV_DATE_FACTS=1 " if Settings.from_environment().date_facts else ""
    print_training(report)
    print(f"Saved. To use it: {variable}{shlex.join(serve)}")

"""The settings that decide what a run learns, and its learning-rate schedule."""

import math
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kev_mlx.errors import KevError
from kev_mlx.protocol.encoder import MAX_STATE_TOKENS
from kev_mlx.settings import DtypeName

FINE_TUNING = {"lr": 2e-5, "epochs": 2}  # upstream's advice for a start from a release
WARM_UP = 0.1  # share of the steps


class Recipe(BaseModel):
    """Names and defaults are those of upstream's flags, for a start from a bare base."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    lora: int = Field(16, ge=0, le=1024)  # the rank; 0 trains every weight
    lora_targets: Literal["all", "dense", "attn", "qv"] = "all"
    lora_dropout: float = Field(0.05, ge=0, lt=1)
    head_dim: int = Field(256, ge=1, le=8192)
    epochs: int = Field(1, ge=1)
    batch: int = Field(1, ge=1)  # records in a pass
    accum: int = Field(8, ge=1)  # passes in a step
    lr: float = Field(2e-4, gt=0)
    head_lr: float = Field(0, ge=0)  # 0: the same as `lr`
    weight_decay: float = Field(0.01, ge=0)
    p_none: float = Field(0.10, ge=0, le=1)
    p_none_distract: float = Field(0.12, ge=0, le=1)
    p_distract: float = Field(0.15, ge=0, le=1)
    p_none_pair: float = Field(0, ge=0, le=1)
    shuffle_options: bool = True
    seed: int = Field(0, ge=0, lt=2**63)
    holdout: float = Field(0.15, gt=0, lt=1)
    max_state: int = Field(4096, ge=1, le=MAX_STATE_TOKENS)
    bits: Literal[4, 6, 8] | None = None  # of the frozen base
    dtype: DtypeName = "float32"  # of the frozen base and its matmuls

    @classmethod
    def parse(cls, **settings: Any) -> Self:
        try:
            recipe = cls(**settings)
        except ValidationError as error:
            first = error.errors()[0]
            raise KevError(f"{flag(str(first['loc'][0]))} cannot be {first['input']!r}. {first['msg']}.") from None
        if math.fsum((recipe.p_none, recipe.p_none_distract, recipe.p_distract)) > 1:
            raise KevError("--p-none, --p-none-distract and --p-distract add up to more than 1.")
        if not recipe.lora and (recipe.bits or recipe.dtype != "float32"):
            raise KevError("This run trains every weight, which needs float32. Leave out --bits and --dtype.")
        return recipe


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def one_cycle(step: int, steps: int) -> tuple[float, float]:
    """PyTorch's one-cycle policy: the share of the peak rate, and Adam's β1. Under ten steps there is no warm-up."""
    peak = max(0, WARM_UP * steps - 1)
    if step < peak:
        floor, distance = 1 / 25, 1 - step / peak
    else:
        floor, distance = 1 / 250_000, (step - peak) / max(1, steps - 1 - peak)
    height = (1 + math.cos(math.pi * distance)) / 2
    return floor + (1 - floor) * height, 0.95 - 0.1 * height

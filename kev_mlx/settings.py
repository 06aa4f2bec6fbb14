"""How a loaded model reads requests and spends memory. Each setting can also come from its variable."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from kev_kernels.device import on_gpu
from kev_mlx.errors import KevError, refuse_unknown_keywords
from kev_mlx.protocol.request import MAX_ORDERS

VARIABLES = {
    "dtype": "KEV_DTYPE",
    "temperature": "KEV_TEMPERATURE",
    "date_facts": "KEV_DATE_FACTS",
    "truncate_states": "KEV_TRUNCATE_STATES",
    "cache_mb": "KEV_CACHE_MB",
    "cache_states": "KEV_PREFIX_CACHE",
    "cache_min_tokens": "KEV_PREFIX_MIN_TOKENS",
    "cache_max_tokens": "KEV_PREFIX_MAX_TOKENS",
    "remembered_answers": "KEV_REMEMBERED_ANSWERS",
    "pass_tokens": "KEV_PASS_TOKENS",
}
UPSTREAM_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
DtypeName = Annotated[
    Literal["float16", "bfloat16", "float32"], BeforeValidator(lambda name: UPSTREAM_DTYPES.get(name, name))
]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    dtype: DtypeName | None = None
    temperature: float | None = Field(default=None, ge=1e-3, allow_inf_nan=False)  # replaces the checkpoint's
    date_facts: bool = False
    truncate_states: bool = False
    orders: int = Field(default=1, ge=1, le=MAX_ORDERS)  # option orders to average each choice question over
    cache_mb: float | None = Field(default=None, ge=0, allow_inf_nan=False)  # None: a share of what the weights leave
    cache_states: int = Field(default=64, ge=0)
    cache_min_tokens: int = Field(default=32, ge=0)  # a shorter state is cheaper to compute than to keep
    cache_max_tokens: int = Field(default=65_536, ge=0)
    remembered_answers: int = Field(default=16_384, ge=0)
    # A GPU needs long passes to stay busy. The CPU gains nothing from them, and a short request would wait longer.
    pass_tokens: int = Field(default_factory=lambda: 1024 if on_gpu() else 512, ge=1)

    @classmethod
    def from_environment(cls, **given: Any) -> Self:
        """A given value other than None wins over its variable."""
        refuse_unknown_keywords(given, cls.model_fields)
        given = {name: value for name, value in given.items() if value is not None}
        found = {name: value for name, variable in VARIABLES.items() if (value := os.environ.get(variable))}
        try:
            return cls.model_validate(found | given)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            source = name if name in given else VARIABLES[name]
            raise KevError(f"{source} cannot be {first['input']!r}. {first['msg']}.") from None

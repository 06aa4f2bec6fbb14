"""How our engine's time and memory grow with a request, and what it reuses between tickets."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import mlx.core as mx

import kev_convert
from kev_bench.contenders import KevMlx
from kev_bench.measure import time_call
from kev_bench.model import VOCABULARY, BenchModel, release_memory
from kev_bench.plan import ModelPlan
from kev_bench.release import write_random_release
from kev_bench.results import RowCount, Scaling, ScalingPoint
from kev_bench.startup import measure_startup
from kev_bench.workloads import Questions, RandomTexts, request
from kev_convert import Geometry
from kev_convert.console import say
from kev_kernels.shapes import DeltaShape
from kev_mlx.protocol.encoder import MAX_STATE_TOKENS

QUESTION_COUNTS = (10, 100, 1000)
RULES_STATE = 1000
STATE_LENGTHS = (MAX_STATE_TOKENS // 16, MAX_STATE_TOKENS // 4, MAX_STATE_TOKENS)
PREAMBLE = 900
# Two attention layers, since the last layer has queries at the read-out rows alone.
SMALL = Geometry(
    architecture="qwen3_5",
    layer_types=("linear_attention", "full_attention", "linear_attention", "full_attention"),
    vocab_size=VOCABULARY,
    hidden_size=64,
    mlp_size=192,
    query_heads=2,
    kv_heads=2,
    head_dim=64,
    rotary_dim=16,
    rope_theta=1e7,
    norm_eps=1e-6,
    delta=DeltaShape(key_heads=2, value_heads=2, key_dim=32, value_dim=32, conv_width=4),
)


def measure_scaling(plan: ModelPlan, dtype: str) -> Scaling:
    say("scaling: more questions, and a shared preamble")
    ours = KevMlx(plan.load(dtype))
    questions = [_point(ours, n, RULES_STATE, partial(RandomTexts.rules, number=n)) for n in QUESTION_COUNTS]
    tickets = shared_preamble(ours)
    say("scaling: longer states")
    ours = KevMlx(BenchModel.random(SMALL, dtype))
    release_memory()
    states = [_point(ours, n, n, RandomTexts.standard_questions) for n in STATE_LENGTHS]
    say("scaling: loading and serving")
    with TemporaryDirectory(prefix="kev-bench-") as folder:
        converted = plan.converted or kev_convert.convert(
            str(write_random_release(plan.geometry, Path(folder))), Path(folder, "converted"), dtype=dtype
        )
        startup = measure_startup(converted)
    return Scaling(
        model=plan.name,
        layers=len(plan.geometry.layer_types),
        questions=questions,
        states=states,
        preamble_tokens=PREAMBLE,
        tickets=tickets,
        startup=startup,
    )


def shared_preamble(ours: KevMlx) -> list[RowCount]:
    texts = RandomTexts(ours.model.tokenizer, seed="preamble")
    preamble, tickets = texts.state(PREAMBLE), []
    ours.forget()
    for _ in range(3):
        answered = time_call(ours.kev, ours, [request(preamble + texts.words(25), texts.ticket_questions())])
        tickets.append(RowCount(tokens=answered.tokens, rows=sum(ours.pass_rows)))
    return tickets


def _point(ours: KevMlx, size: int, state_tokens: int, questions: Callable[[RandomTexts], Questions]) -> ScalingPoint:
    texts, geometry = RandomTexts(ours.model.tokenizer, seed="scaling"), ours.model.geometry
    ours.forget()
    answered = time_call(ours.kev, ours, [request(texts.state(state_tokens), questions(texts))])
    values_a_token = 2 * geometry.layer_types.count("full_attention") * geometry.kv_heads * geometry.head_dim
    return ScalingPoint(
        size=size,
        tokens=answered.tokens,
        ms=1000 * answered.seconds,
        working_bytes=answered.working_bytes,
        peak_bytes=ours.weight_bytes + answered.working_bytes,
        key_value_bytes=state_tokens * values_a_token * getattr(mx, ours.dtype).size,
    )

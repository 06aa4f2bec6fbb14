"""How our engine's time and memory grow with a request, and what it reuses between tickets."""

import mlx.core as mx

from kev_bench.contenders import Ours
from kev_bench.measure import call
from kev_bench.results import Growth, Ticket
from kev_bench.subject import VOCABULARY, Subject
from kev_bench.workloads import Request, Texts, request
from kev_convert import Geometry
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


def more_questions(subject: Subject, ours: Ours) -> list[Growth]:
    texts = Texts(subject.tokenizer, seed="questions")
    return [
        _growth(subject, ours, n, RULES_STATE, request(texts.state(RULES_STATE), texts.rules(n)))
        for n in QUESTION_COUNTS
    ]


def longer_states(dtype: str) -> list[Growth]:
    subject = Subject.random(SMALL, dtype)
    ours, texts = Ours(subject, subject.start()), Texts(subject.tokenizer, seed="states")
    return [_growth(subject, ours, n, n, request(texts.state(n), texts.standard_questions())) for n in STATE_LENGTHS]


def shared_preamble(subject: Subject, ours: Ours) -> list[Ticket]:
    texts = Texts(subject.tokenizer, seed="preamble")
    preamble, tickets = texts.state(PREAMBLE), []
    ours.forget()
    for _ in range(3):
        answered = call(ours.kev, ours, [request(preamble + texts.words(25), texts.ticket_questions())])
        tickets.append(Ticket(tokens=answered.tokens, rows=sum(ours.pass_rows)))
    return tickets


def _growth(subject: Subject, ours: Ours, size: int, state_tokens: int, asked: Request) -> Growth:
    ours.forget()
    answered, geometry = call(ours.kev, ours, [asked]), subject.geometry
    values_a_token = 2 * geometry.layer_types.count("full_attention") * geometry.kv_heads * geometry.head_dim
    return Growth(
        size=size,
        tokens=answered.tokens,
        ms=1000 * answered.seconds,
        working_bytes=answered.working_bytes,
        peak_bytes=subject.weight_bytes + answered.working_bytes,
        key_value_bytes=state_tokens * values_a_token * getattr(mx, ours.dtype).size,
    )

"""Requests to tokens.

state  = STATE  state tokens
branch = QUESTION  instruction tokens  (OPEN  option tokens  CLOSE)...  DECIDE
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from kev_kernels.tree import Indices
from kev_mlx.errors import KevError, Problem, RequestError
from kev_mlx.protocol.dates import with_date_facts
from kev_mlx.protocol.render import Location, RenderedQuestion, render

MAX_STATE_TOKENS = 65_536
MAX_ROW_TOKENS = 73_728  # the state and one question
MAX_REQUEST_TOKENS = 1_048_576  # the state and all questions
DELIMITERS = ("<|fim_prefix|>", "<|fim_middle|>", "<|box_start|>", "<|box_end|>", "<|fim_suffix|>")
CONTROL_TOKEN = re.compile(r"<\|([A-Za-z0-9_]+)\|>")
REMEMBERED_LENGTH = 256  # instructions and options this short tend to recur from request to request
CUT_SLACK = 256  # more tokens than cutting a text short can add at the cut


class Branch(NamedTuple):
    tokens: Indices
    readouts: list[int]  # each option's CLOSE, then DECIDE


@dataclass(frozen=True)
class Prompt:
    state: Indices
    branches: Sequence[Branch]
    state_tokens_sent: int  # more than len(state) if it was truncated

    @cached_property
    def tokens(self) -> int:
        return len(self.state) + sum(len(branch.tokens) for branch in self.branches)


class Encoder:
    """Safe to use from any thread."""

    def __init__(self, tokenizer: Tokenizer, *, date_facts: bool = False, truncate_states: bool = False) -> None:
        ids = [found for token in DELIMITERS if (found := tokenizer.token_to_id(token)) is not None]
        if len(ids) < len(DELIMITERS):
            raise KevError(f"The tokenizer lacks one of Kev's delimiters: {' '.join(DELIMITERS)}.")
        self._state, self._question, self._open, self._close, self._decide = ids
        self._tokenizer, self._date_facts, self.truncate_states = tokenizer, date_facts, truncate_states
        self._remembered = lru_cache(maxsize=4096)(self.tokenize)

    def encode(
        self,
        state: Any,
        questions: Mapping[str, RenderedQuestion],
        orders: Mapping[str, Sequence[Sequence[int]]] | None = None,
    ) -> Prompt:
        """One branch for each question, or for each of its option orders if `orders` gives them."""
        state_tokens = self._encode_state(state)
        used = state_tokens[:MAX_STATE_TOKENS]
        branches, total = [], len(used)
        for name, question in questions.items():
            instruction, *options = self._encode_question(("questions", name), question, len(used))
            for order in orders[name] if orders else [range(len(options))]:
                branches.append(self._branch(instruction, [options[index] for index in order]))
                total += len(branches[-1].tokens)
                if total > MAX_REQUEST_TOKENS:
                    message = (
                        f"The request is over the {MAX_REQUEST_TOKENS:,}-token limit. Send fewer questions at once"
                    )
                    raise RequestError(Problem(("questions",), message, "too_long"))
        return Prompt(np.array(used, np.int32), branches, len(state_tokens))

    def state_text(self, state: Any) -> str:
        text = render(state, ("state",))
        return render(with_date_facts(state, text), ("state",)) if self._date_facts else text

    def tokenize(self, text: str) -> list[int]:
        """Without escaping. Only the batch call releases the interpreter lock."""
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def _encode_state(self, state: Any) -> list[int]:
        limit = None if self.truncate_states else MAX_STATE_TOKENS
        tokens = [self._state, *self._encode_text(("state",), self.state_text(state), limit)]
        if limit and len(tokens) > limit:
            message = (
                f"The state has at least {len(tokens):,} tokens, over the {limit:,}-token limit. "
                "Shorten it, or set KEV_TRUNCATE_STATES=1 to read only its start"
            )
            raise RequestError(Problem(("state",), message, "too_long"))
        return tokens

    def _encode_question(self, location: Location, question: RenderedQuestion, state_length: int) -> list[list[int]]:
        parts, length = [], 0
        for text in (question.instruction, *question.options):
            parts.append(self._encode_text(location, text, MAX_ROW_TOKENS))
            length += len(parts[-1]) + 2
            if state_length + length > MAX_ROW_TOKENS:
                message = (
                    f"The state has {state_length:,} tokens and this question at least {length:,}, "
                    f"together over the {MAX_ROW_TOKENS:,}-token limit"
                )
                raise RequestError(Problem(location, message, "too_long"))
        return parts

    def _encode_text(self, location: Location, text: str, limit: int | None) -> list[int]:
        """The tokens of a user's text. One that is far over `limit` is read only far enough to show that."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError(Problem(location, "The text holds a lone surrogate", "string_unicode")) from None
        text = CONTROL_TOKEN.sub(r"<¦\1¦>", text)  # so that no text can forge a delimiter
        if len(text) <= REMEMBERED_LENGTH:
            return self._remembered(text)
        window = 8 * (limit or len(text))
        while limit and window < len(text):
            if len(start := self.tokenize(text[:window])) > limit + 2 * CUT_SLACK:
                return start[:-CUT_SLACK]
            window *= 2
        return self.tokenize(text)

    def _branch(self, instruction: list[int], options: list[list[int]]) -> Branch:
        tokens, readouts = [self._question, *instruction], []
        for option in options:
            tokens += [self._open, *option, self._close]
            readouts.append(len(tokens) - 1)
        return Branch(np.array([*tokens, self._decide], np.int32), [*readouts, len(tokens)])

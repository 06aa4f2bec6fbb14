"""Requests to tokens.

state  = STATE  state tokens
branch = QUESTION  instruction tokens  (OPEN  option tokens  CLOSE)...  DECIDE
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from kev_kernels.tree import Indices
from kev_mlx.errors import TOO_MANY_TOKENS, KevError, Problem, RequestError
from kev_mlx.protocol.dates import with_date_facts
from kev_mlx.protocol.pieces import pieces
from kev_mlx.protocol.render import Location, RenderedQuestion, render

MAX_STATE_TOKENS = 65_536
MAX_ROW_TOKENS = 73_728  # the state and one question
MAX_REQUEST_TOKENS = 1_048_576  # the state and all questions
DELIMITERS = ("<|fim_prefix|>", "<|fim_middle|>", "<|box_start|>", "<|box_end|>", "<|fim_suffix|>")
CONTROL_TOKEN = re.compile(r"<\|([A-Za-z0-9_]+)\|>")
THROUGH_DIGITS = re.compile(r"([^0-9]*)([0-9]*)")
REMEMBERED_LENGTH = 512  # instructions and options this short tend to recur from request to request


class Branch(NamedTuple):
    tokens: Indices
    readouts: list[int]  # each option's CLOSE, then DECIDE


class Pooling(NamedTuple):
    """Asks for the mean of a state's hidden rows after each of these numbers of layers."""

    depths: tuple[int, ...] = ()  # ascending; 0 is the embeddings
    state_only: bool = False  # run no layer after the last of them, and no branch

    @property
    def stop(self) -> int | None:
        """How many layers to run, or None for all."""
        return self.depths[-1] if self.state_only else None


NO_POOLING = Pooling()


@dataclass(frozen=True)
class Prompt:
    state: Indices
    branches: Sequence[Branch]
    state_tokens_sent: int  # more than len(state) if it was truncated
    wants_hidden: bool = False  # each branch's hidden rows, beside its logits
    pooling: Pooling = NO_POOLING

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
        self._date_facts, self.truncate_states = date_facts, truncate_states
        self.tokenize = partial(_tokenize, tokenizer)  # without escaping
        self._remembered = lru_cache(maxsize=4096)(self.tokenize)

    def encode(
        self,
        state: Any,
        questions: Mapping[str, RenderedQuestion],
        orders: Mapping[str, Sequence[Sequence[int]]] | None = None,
    ) -> Prompt:
        """One branch for each question, or for each of its option orders if `orders` gives them."""
        state_tokens, sent = self._encode_state(state)
        branches, total = [], len(state_tokens)
        for name, question in questions.items():
            instruction, *options = self._encode_question(("questions", name), question, len(state_tokens))
            for order in orders[name] if orders else [range(len(options))]:
                branches.append(self._branch(instruction, [options[index] for index in order]))
                total += len(branches[-1].tokens)
                if total > MAX_REQUEST_TOKENS:
                    message = (
                        f"The request is over the {MAX_REQUEST_TOKENS:,}-token limit. Send fewer questions at once"
                    )
                    raise RequestError(Problem(("questions",), message, TOO_MANY_TOKENS))
        return Prompt(np.array(state_tokens, np.int32), branches, sent)

    def state_text(self, state: Any) -> str:
        text = render(state, ("state",))
        return render(with_date_facts(state, text), ("state",)) if self._date_facts else text

    def count_tokens(self, text: str) -> int:
        """Count the tokens of a response's JSON. Each digit is one token, and the text between numbers is cached."""
        count = 0
        for match in THROUGH_DIGITS.finditer(text):
            words, digits = match.groups()
            words += "0" * bool(digits)  # spaces split differently before a digit
            count += sum(map(len, self._tokens_by_piece(words))) + len(digits[1:])
        return count

    def _tokens_by_piece(self, text: str) -> Iterable[list[int]]:
        return [self._remembered(text)] if len(text) <= REMEMBERED_LENGTH else map(self.tokenize, pieces(text))

    def _encode_state(self, state: Any) -> tuple[list[int], int]:
        """The tokens to read, and how many the whole state has."""
        tokens, sent = [self._state], 1
        for piece in map(self.tokenize, pieces(_escaped(self.state_text(state)))):
            tokens += piece[: MAX_STATE_TOKENS - len(tokens)]
            sent += len(piece)
            if sent > MAX_STATE_TOKENS and not self.truncate_states:
                message = (
                    f"The state has at least {sent:,} tokens, over the {MAX_STATE_TOKENS:,}-token limit. "
                    "Shorten it, or set KEV_TRUNCATE_STATES=1 to read only its start"
                )
                raise RequestError(Problem(("state",), message, TOO_MANY_TOKENS))
        return tokens, sent

    def _encode_question(self, location: Location, question: RenderedQuestion, state_length: int) -> list[list[int]]:
        """The tokens of the instruction, then of each option."""
        texts = [question.instruction, *question.options]
        parts: list[list[int]] = [[] for _ in texts]
        length = 2 * len(texts)  # the delimiters
        for part, text in zip(parts, map(_escaped, texts), strict=True):
            for piece in self._tokens_by_piece(text):
                part += piece
                length += len(piece)
                if state_length + length > MAX_ROW_TOKENS:
                    message = (
                        f"The state has {state_length:,} tokens and this question at least {length:,}, "
                        f"together over the {MAX_ROW_TOKENS:,}-token limit"
                    )
                    raise RequestError(Problem(location, message, TOO_MANY_TOKENS))
        return parts

    def _branch(self, instruction: list[int], options: list[list[int]]) -> Branch:
        tokens, readouts = [self._question, *instruction], []
        for option in options:
            tokens += [self._open, *option, self._close]
            readouts.append(len(tokens) - 1)
        return Branch(np.array([*tokens, self._decide], np.int32), [*readouts, len(tokens)])


def _escaped(text: str) -> str:
    """The text with its control tokens altered, so that it cannot forge a delimiter."""
    return CONTROL_TOKEN.sub(r"<¦\1¦>", text) if "<|" in text else text


def _tokenize(tokenizer: Tokenizer, text: str) -> list[int]:
    """The batch call is the quickest, even for one text, and the only one that releases the interpreter lock."""
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return ids

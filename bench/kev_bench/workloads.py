"""The seven workloads: seeded requests whose token counts are exact whatever the tokenizer."""

import random
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import count, cycle, islice
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from kev_mlx.errors import KevError

Request = dict[str, Any]
Questions = dict[str, dict[str, Any]]

WORDS_SEARCHED = 4096  # a vocabulary's first entries are its commonest
FEWEST_WORDS = 16
RULE_LENGTHS = (6, 18, 10, 30, 14, 22, 8, 16)  # words


class Texts:
    """Random words of one token each. What a request costs depends on its tokens' number, not on their meaning."""

    def __init__(self, tokenizer: Tokenizer, seed: str) -> None:
        entries = tokenizer.decode_batch([[token] for token in range(min(WORDS_SEARCHED, tokenizer.get_vocab_size()))])
        words = sorted({" " + entry.strip() for entry in entries if re.fullmatch(" ?[a-z]+", entry)})
        self._words = [word for word in words if len(tokenizer.encode(word, add_special_tokens=False)) == 1]
        if len(self._words) < FEWEST_WORDS:
            raise KevError("This model's tokenizer has too few whole words to build the benchmark's texts from.")
        self._random = random.Random(seed)

    def words(self, length: int) -> str:
        return "".join(self._random.choices(self._words, k=length))

    def state(self, tokens: int) -> str:
        return self.words(tokens - 1)  # the encoder puts a delimiter first

    def choices(self, number: int, tokens: int = 24) -> Questions:
        """Each has three options of two words, and eight delimiters."""
        return {
            f"q{index}": {
                "type": "choice",
                "instructions": self.words(tokens - 14),
                "criteria": {word + self.words(1): None for word in self._random.sample(self._words, 3)},
            }
            for index in range(number)
        }

    def rules(self, number: int) -> Questions:
        lengths = islice(cycle(RULE_LENGTHS), number)
        return {f"q{i}": {"type": "noul", "instructions": self.words(length)} for i, length in enumerate(lengths)}


class Workload(NamedTuple):
    calls: Callable[[Texts], Iterator[Sequence[Request]]]  # each call's requests are made at once
    primed: bool = False  # its first call only fills the engine's cache


def request(state: str, questions: Questions) -> Request:
    return {"state": state, "questions": questions}


def _new_states(tokens: int, questions: Callable[[Texts], Questions], at_once: int = 1) -> Workload:
    return Workload(
        lambda texts: ([request(texts.state(tokens), questions(texts)) for _ in range(at_once)] for _ in count())
    )


def _growing_state(tokens: int, growth: int, questions: int) -> Workload:
    def calls(texts: Texts) -> Iterator[Sequence[Request]]:
        state = texts.state(tokens)
        while True:
            yield [request(state, texts.choices(questions))]
            state += texts.words(growth)

    return Workload(calls, primed=True)


WORKLOADS = {
    "ticket": _new_states(25, lambda texts: texts.choices(3, tokens=25)),
    "standard": _new_states(230, lambda texts: texts.choices(5)),
    "repeat": _growing_state(230, growth=0, questions=5),
    "rules": _new_states(1000, lambda texts: texts.rules(64)),
    "document": _new_states(8000, lambda texts: texts.choices(5)),
    "transcript": _growing_state(2000, growth=100, questions=3),
    "crowd": _new_states(25, lambda texts: texts.choices(3, tokens=25), at_once=32),
}
SHORT_WORKLOADS = ("ticket", "standard", "repeat")


def calls_of(workload: str, tokenizer: Tokenizer) -> Iterator[Sequence[Request]]:
    """Endless, and the same in every run."""
    return WORKLOADS[workload].calls(Texts(tokenizer, seed=workload))

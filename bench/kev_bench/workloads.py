"""The workloads: seeded requests whose token counts are exact whatever the tokenizer."""

import random
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice, repeat
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from kev_mlx.errors import KevError

RequestBody = dict[str, Any]
Questions = dict[str, dict[str, Any]]

WORDS_SEARCHED = 4096  # a vocabulary's first entries are its commonest
FEWEST_WORDS = 16
RULE_LENGTHS = (6, 18, 10, 30, 14, 22, 8, 16)  # words
VARIATION = 0.05  # of a new state's length, so that each call has its own number of rows, as traffic does


class RandomTexts:
    """Random words of one token each. What a request costs depends on its tokens' number, not on their meaning."""

    def __init__(self, tokenizer: Tokenizer, seed: str, vary: bool = False) -> None:
        entries = tokenizer.decode_batch([[token] for token in range(min(WORDS_SEARCHED, tokenizer.get_vocab_size()))])
        words = sorted({" " + entry.strip() for entry in entries if re.fullmatch(" ?[a-z]+", entry)})
        self._words = [word for word in words if len(tokenizer.encode(word, add_special_tokens=False)) == 1]
        if len(self._words) < FEWEST_WORDS:
            raise KevError("This model's tokenizer has too few whole words to build the benchmark's texts from.")
        self._random, self._vary = random.Random(seed), vary

    def about(self, length: int) -> int:
        most = self._vary * max(2, round(VARIATION * length))
        return length + self._random.randint(-most, most)

    def words(self, length: int) -> str:
        return "".join(self._random.choices(self._words, k=length))

    def state(self, tokens: int) -> str:
        return self.words(tokens - 1)  # the encoder puts a delimiter first

    def choices(self, *lengths: int) -> Questions:
        """A choice question of each length, in tokens. Each has three options of two words, and eight delimiters."""
        return {
            f"q{index}": {
                "type": "choice",
                "instructions": self.words(length - 14),
                "criteria": {word + self.words(1): None for word in self._random.sample(self._words, 3)},
            }
            for index, length in enumerate(lengths)
        }

    def ticket_questions(self) -> Questions:
        return self.choices(25, 25, 25)

    def standard_questions(self) -> Questions:
        return self.choices(24, 24, 24, 24, 24)

    def rules(self, number: int, preamble: int = 0) -> Questions:
        lengths, start = islice(cycle(RULE_LENGTHS), number), self.words(preamble)
        return {f"q{i}": {"type": "noul", "instructions": start + self.words(n)} for i, n in enumerate(lengths)}


class Workload(NamedTuple):
    calls: Callable[[RandomTexts], Iterator[Sequence[RequestBody]]]  # each call's requests are made at once
    primed: bool = False  # its first call only fills the engine's cache
    pause: float = 0  # idle seconds before each call
    is_one_sequence: bool = False  # a call is one request, of which nothing is cached


def request(state: str, questions: Questions) -> RequestBody:
    return {"state": state, "questions": questions}


def _new_states(tokens: int, questions: Callable[[RandomTexts], Questions], at_once: int = 1) -> Workload:
    def calls(texts: RandomTexts) -> Iterator[Sequence[RequestBody]]:
        while True:
            yield [request(texts.state(texts.about(tokens)), questions(texts)) for _ in range(at_once)]

    return Workload(calls, is_one_sequence=at_once == 1)


def _growing_state(tokens: int, growth: int, questions: int) -> Workload:
    def calls(texts: RandomTexts) -> Iterator[Sequence[RequestBody]]:
        state = texts.state(tokens)
        while True:
            yield [request(state, texts.choices(*[texts.about(24)] * questions))]
            state += texts.words(growth and texts.about(growth))

    return Workload(calls, primed=True)


_STANDARD = _new_states(230, RandomTexts.standard_questions)
CORE_WORKLOADS = {  # the geometric mean is of these alone
    "ticket": _new_states(25, RandomTexts.ticket_questions),
    "standard": _STANDARD,
    "repeat": _growing_state(230, growth=0, questions=5),
    "rules": _new_states(1000, lambda texts: texts.rules(64)),
    "document": _new_states(8000, RandomTexts.standard_questions),
    "transcript": _growing_state(2000, growth=100, questions=3),
    "crowd": _new_states(25, RandomTexts.ticket_questions, at_once=32),
}
WORKLOADS = CORE_WORKLOADS | {
    "pause": _STANDARD._replace(pause=3),  # macOS stops keeping the weights resident after about 2 s
    "uneven": _new_states(230, lambda texts: texts.choices(16, 32, 20, 28, 24)),
    "preamble": _new_states(1000, lambda texts: texts.rules(64, preamble=40)),
    # The only one in which a question is asked twice, so the only one that remembered answers help.
    "retry": Workload(lambda texts: repeat(next(_STANDARD.calls(texts))), primed=True),
}
SHORT_WORKLOADS = ("ticket", "standard", "repeat")


def calls_of(workload: str, tokenizer: Tokenizer, vary: bool = False) -> Iterator[Sequence[RequestBody]]:
    """The workload's endless, seeded calls. Without `vary`, every call has the nominal lengths."""
    return WORKLOADS[workload].calls(RandomTexts(tokenizer, workload, vary))

"""Varies a record's choice questions each epoch, so that the model learns neither their order nor their number."""

from hashlib import sha256
from random import Random
from typing import Any, NamedTuple

from kev_mlx.protocol.render import RenderedQuestion
from kev_mlx.protocol.request import MAX_OPTIONS
from kev_mlx.training.recipe import Recipe

NONE_OPTIONS = {
    "none": None,
    "other": None,
    "none of these": None,
    "none of the above": None,
    "something else": None,
    "not listed": None,
    "no match": "No other option fits",
    "unlisted": "The right answer is missing from this list",
    "neither": "Every other option is wrong",
    "not applicable": "These options do not apply here",
    "anything else": "Whatever the other options leave out",
    "misc": "It belongs under none of the rest",
}
IRRELEVANT_OPTIONS = {
    "origami": None,
    "tide tables": None,
    "medieval poetry": None,
    "beekeeping": "Looking after hives",
    "comets": "Icy bodies that orbit the sun",
    "bassoon lessons": "Learning a woodwind instrument",
}
ADDED_TOKENS = 64  # no added option has as many bytes


class TrainingQuestion(NamedTuple):
    rendered: RenderedQuestion
    target: list[float]  # the probability that the model should give each option
    soft: bool = False  # the target came with the data, so no option is simply right or wrong


class TrainingExample(NamedTuple):
    id: str
    state: Any
    questions: list[TrainingQuestion]


def seeded(*parts: object) -> Random:
    """A separate generator for each use, so that a resumed run needs no saved random state."""
    return Random(int.from_bytes(sha256(":".join(map(str, parts)).encode()).digest()[:8]))


def augment(example: TrainingExample, recipe: Recipe, epoch: int) -> list[list[TrainingQuestion]]:
    """Records about the example's state: its varied questions, and perhaps one with and without its right option."""
    random = seeded(recipe.seed, epoch, example.id)
    records = [[_vary(question, recipe, random) for question in example.questions]]
    candidates = [question for question in example.questions if _takes_none(question) and len(question.target) >= 3]
    if candidates and random.random() < recipe.p_none_pair:
        question = _add(random.choice(candidates), NONE_OPTIONS, random)
        none = question.rendered.keys[-1]
        question = _shuffle(question, recipe, random)
        records += [[question], [_without_answer(question, none)]]
    return records


def _vary(question: TrainingQuestion, recipe: Recipe, random: Random) -> TrainingQuestion:
    if question.rendered.type != "choice":
        return question
    draw, none_share = random.random(), recipe.p_none + recipe.p_none_distract
    if draw < recipe.p_none:
        if _takes_none(question) and len(question.target) >= 3:
            question = _add(question, NONE_OPTIONS, random)
            question = _without_answer(question, question.rendered.keys[-1])
    elif draw < none_share:
        if _takes_none(question):
            question = _add(question, NONE_OPTIONS, random)
    elif draw < none_share + recipe.p_distract and _can_add(question, IRRELEVANT_OPTIONS):
        question = _add(question, IRRELEVANT_OPTIONS, random)
    return _shuffle(question, recipe, random)


def _can_add(question: TrainingQuestion, options: dict[str, str | None]) -> bool:
    has_one = any(key.casefold().replace("_", " ") in options for key in question.rendered.keys)
    return question.rendered.type == "choice" and len(question.target) < MAX_OPTIONS and not (question.soft or has_one)


def _takes_none(question: TrainingQuestion) -> bool:
    """Whether a "none" option can be added. Beside an existing "other", it would be as right, yet labelled wrong."""
    return _can_add(question, NONE_OPTIONS)


def _add(question: TrainingQuestion, options: dict[str, str | None], random: Random) -> TrainingQuestion:
    name, description = random.choice(list(options.items()))
    old, text = question.rendered, f"{name}: {description}" if description else name
    return TrainingQuestion(old._replace(keys=[*old.keys, name], options=[*old.options, text]), [*question.target, 0])


def _without_answer(question: TrainingQuestion, none: str) -> TrainingQuestion:
    rendered = _select(question, [index for index, weight in enumerate(question.target) if not weight]).rendered
    return TrainingQuestion(rendered, [float(key == none) for key in rendered.keys])


def _shuffle(question: TrainingQuestion, recipe: Recipe, random: Random) -> TrainingQuestion:
    count = len(question.target)
    return _select(question, random.sample(range(count), count)) if recipe.shuffle_options else question


def _select(question: TrainingQuestion, order: list[int]) -> TrainingQuestion:
    rendered, target, soft = question
    keys, options = [rendered.keys[index] for index in order], [rendered.options[index] for index in order]
    return TrainingQuestion(rendered._replace(keys=keys, options=options), [target[index] for index in order], soft)

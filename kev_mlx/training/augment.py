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


class Lesson(NamedTuple):
    """A question, and the probability that the model should give each option."""

    question: RenderedQuestion
    target: list[float]
    soft: bool = False  # the target came with the data, so no option is simply right or wrong


class Example(NamedTuple):
    id: str
    state: Any
    lessons: list[Lesson]


def seeded(*parts: object) -> Random:
    """A generator of its own for each use, so that a resumed run needs no random state."""
    return Random(int.from_bytes(sha256(":".join(map(str, parts)).encode()).digest()[:8]))


def augment(example: Example, recipe: Recipe, epoch: int) -> list[list[Lesson]]:
    """The records to learn from, all about the example's state: itself, and perhaps a pair of one question each."""
    random = seeded(recipe.seed, epoch, example.id)
    records = [[_vary(lesson, recipe, random) for lesson in example.lessons]]
    candidates = [lesson for lesson in example.lessons if _takes_none(lesson) and len(lesson.target) >= 3]
    if candidates and random.random() < recipe.p_none_pair:
        lesson = _add(random.choice(candidates), NONE_OPTIONS, random)
        none = lesson.question.keys[-1]
        lesson = _shuffle(lesson, recipe, random)
        records += [[lesson], [_without_answer(lesson, none)]]
    return records


def _vary(lesson: Lesson, recipe: Recipe, random: Random) -> Lesson:
    if lesson.question.type != "choice":
        return lesson
    draw, none_share = random.random(), recipe.p_none + recipe.p_none_distract
    if draw < recipe.p_none:
        if _takes_none(lesson) and len(lesson.target) >= 3:
            lesson = _add(lesson, NONE_OPTIONS, random)
            lesson = _without_answer(lesson, lesson.question.keys[-1])
    elif draw < none_share:
        if _takes_none(lesson):
            lesson = _add(lesson, NONE_OPTIONS, random)
    elif draw < none_share + recipe.p_distract and _can_grow(lesson) and not _has_one_of(lesson, IRRELEVANT_OPTIONS):
        lesson = _add(lesson, IRRELEVANT_OPTIONS, random)
    return _shuffle(lesson, recipe, random)


def _can_grow(lesson: Lesson) -> bool:
    return lesson.question.type == "choice" and not lesson.soft and len(lesson.target) < MAX_OPTIONS


def _takes_none(lesson: Lesson) -> bool:
    """Beside a question's own "other", a second one would be as right as the first, yet labelled wrong."""
    return _can_grow(lesson) and not _has_one_of(lesson, NONE_OPTIONS)


def _has_one_of(lesson: Lesson, options: dict[str, str | None]) -> bool:
    return any(key.casefold().replace("_", " ") in options for key in lesson.question.keys)


def _add(lesson: Lesson, options: dict[str, str | None], random: Random) -> Lesson:
    name, description = random.choice(list(options.items()))
    question, text = lesson.question, f"{name}: {description}" if description else name
    return Lesson(
        question._replace(keys=[*question.keys, name], options=[*question.options, text]), [*lesson.target, 0]
    )


def _without_answer(lesson: Lesson, none: str) -> Lesson:
    question = _select(lesson, [index for index, weight in enumerate(lesson.target) if not weight]).question
    return Lesson(question, [float(key == none) for key in question.keys])


def _shuffle(lesson: Lesson, recipe: Recipe, random: Random) -> Lesson:
    count = len(lesson.target)
    return _select(lesson, random.sample(range(count), count)) if recipe.shuffle_options else lesson


def _select(lesson: Lesson, order: list[int]) -> Lesson:
    question, target, soft = lesson
    keys, options = [question.keys[index] for index in order], [question.options[index] for index in order]
    return Lesson(question._replace(keys=keys, options=options), [target[index] for index in order], soft)

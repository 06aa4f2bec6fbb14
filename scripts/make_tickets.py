"""Support tickets with rule-made labels, as JSONL.

python scripts/make_tickets.py 200 --seed 1 > tickets.jsonl
"""

import argparse
import json
import re
from collections.abc import Callable, Sequence
from random import Random
from typing import Any, NamedTuple

import ticket_phrases as phrases
from ticket_phrases import UNKNOWN_WORD

INNERMOST = re.compile(r"\[([^][]*)\]")
PRIORITIES = {0: (0.92, 0.07, 0.01), None: (0.25, 0.65, 0.1), 2: (0.01, 0.03, 0.96)}  # by what the text says
MOODS = [(0.94, 0.05, 0.01), (0.06, 0.86, 0.08), (0.01, 0.06, 0.93)]
CHANCES = {
    "team": 0.7,
    "topic": 0.8,
    "urgent": 0.55,
    "refund": 0.3,
    "upset": 0.25,
    "mood": 0.55,
    "priority": 0.25,
    "unknown": 0.1,
}


class Ticket(NamedTuple):
    """The text, and what a careful reader would believe of it."""

    text: str
    topic: str
    wants_refund: bool
    priority: Sequence[float]  # low, medium, high
    mood: Sequence[float]  # calm, annoyed, furious


def expand(pattern: str, random: Random) -> str:
    while "[" in pattern:
        pattern = INNERMOST.sub(lambda match: random.choice(match[1].split("|")), pattern)
    return " ".join(pattern.split())


def make_ticket(random: Random, moods: Sequence[int | None] = (None, None, 0, 1, 2)) -> Ticket:
    topic = random.choice(list(phrases.TOPICS))
    urgency, mood = random.choice([None, None, 0, 2, 2]), random.choice(moods)
    wants_refund = random.random() < (0.4 if topic in ("billing", "returns") else 0.1)
    extras = [random.choice([phrases.REFUND, phrases.MONEY_BACK])] if wants_refund else []
    if urgency is not None:
        extras.append(random.choice(phrases.URGENT if urgency else phrases.RELAXED))
    if mood is not None:
        extras.append(phrases.MOODS[mood])
    if random.random() < 0.25:
        extras.append(phrases.ASIDE)
    random.shuffle(extras)
    extras.insert(0 if random.random() < 0.7 else random.randint(0, len(extras)), random.choice(phrases.TOPICS[topic]))
    sentences = [phrases.GREETING] * (random.random() < 0.2) + extras
    words = " ".join(expand(sentence, random) + random.choice("....,,!?") for sentence in sentences).split()
    for _ in range(random.choice([0, 0, 1, 2, 4])):
        words.insert(random.randint(0, len(words)), UNKNOWN_WORD)
    unspoken = (0.3, 0.6, 0.1) if urgency else (0.7, 0.27, 0.03)
    return Ticket(" ".join(words), topic, wants_refund, PRIORITIES[urgency], unspoken if mood is None else MOODS[mood])


def make_questions(ticket: Ticket, random: Random) -> dict[str, Any]:
    """Every question that the demo knows. Where the text leaves doubt, the label is drawn from a soft target."""

    def say(pattern: str) -> str:
        return expand(pattern, random)

    def soft(kind: str, asking: str, criteria: Any, target: dict[str, float]) -> dict[str, Any]:
        [label] = random.choices(list(target), list(target.values()))
        label = label if kind == "choice" else json.loads(label)
        return {"type": kind, "instructions": say(asking), "criteria": criteria, "label": label, "target": target}

    def noul(asking: str, yes: float) -> dict[str, Any]:
        return soft("noul", asking, None, {"false": 1 - yes, "true": yes})

    def rating(asking: str, levels: Sequence[str], weights: Sequence[float]) -> dict[str, Any]:
        names = list(map(say, levels))
        if random.random() < 0.15:
            return soft("choice", asking, dict.fromkeys(names), dict(zip(names, weights, strict=True)))
        if random.random() < 0.1:
            names, weights = names[::2], [weight + weights[1] / 2 for weight in weights[::2]]
        return soft("score", asking, names, {str(level): weight for level, weight in enumerate(weights)})

    others = [topic for topic in phrases.TOPICS if topic != ticket.topic]
    teams = [ticket.topic, *random.sample(others, random.randint(1, 4))]
    names, described = {team: say(phrases.TEAM_NAMES[team]) for team in teams}, random.random() < 0.2
    criteria = {names[team]: say(phrases.TEAM_DESCRIPTIONS[team]) if described else None for team in sorted(teams)}
    team = {"type": "choice", "instructions": say(phrases.ASK_TEAM), "criteria": criteria, "label": names[ticket.topic]}
    asked = random.choice(teams[:2])
    return {
        "team": team,
        "topic": noul(phrases.ASK_TOPIC.replace("TEAM", names[asked]), 0.98 if asked == ticket.topic else 0.02),
        "urgent": noul(phrases.ASK_URGENT, ticket.priority[2]),
        "refund": noul(phrases.ASK_REFUND, 0.98 if ticket.wants_refund else 0.02),
        "upset": noul(phrases.ASK_UPSET, 1 - ticket.mood[0]),
        "mood": rating(phrases.ASK_MOOD, phrases.MOOD_LEVELS, ticket.mood),
        "priority": rating(phrases.ASK_PRIORITY, phrases.PRIORITY_LEVELS, ticket.priority),
        "unknown": noul(f"[Is|Does] [this|it|the customer] [a|] {UNKNOWN_WORD} [{UNKNOWN_WORD}|]?", 0.5),
    }


def make_record(random: Random) -> dict[str, Any]:
    ticket = make_ticket(random)
    fields = {"channel": expand("[email|chat]", random), expand("[message|text|body|ticket]", random): ticket.text}
    questions = make_questions(ticket, random)
    chosen = {name: question for name, question in questions.items() if random.random() < CHANCES[name]}
    return {"state": fields if random.random() < 0.1 else ticket.text, "questions": chosen or questions}


def make_drill(random: Random) -> dict[str, Any]:
    """One sentence, and a bare question that it settles."""
    name = random.choice(["team", "team", "team", "urgent", "mood"])
    topic, urgency, mood = random.choice(list(phrases.TOPICS)), random.choice([0, 2]), random.randrange(3)
    sentences = {
        "team": phrases.TOPICS[topic],
        "urgent": phrases.URGENT if urgency else phrases.RELAXED,
        "mood": [phrases.MOODS[mood]],
    }
    ticket = Ticket(expand(random.choice(sentences[name]), random), topic, False, PRIORITIES[urgency], MOODS[mood])
    return {"state": ticket.text, "questions": {name: make_questions(ticket, random)[name] | {"instructions": None}}}


def make_contrast(random: Random) -> dict[str, Any]:
    """A short ticket with many yes/no questions, whose answers differ only through their wording."""
    ticket = min(make_ticket(random), make_ticket(random), key=lambda ticket: abs(len(ticket.text) - 80))
    questions = make_questions(ticket, random)
    asked = ["urgent", "mood", "topic", random.choice(["team", "team", "refund", "upset", "priority", "unknown"])]
    opposite = questions["topic"]
    while opposite["target"] == questions["topic"]["target"]:
        opposite = make_questions(ticket, random)["topic"]
    return {"state": ticket.text, "questions": {name: questions[name] for name in asked} | {"opposite": opposite}}


def make_moody(random: Random) -> dict[str, Any]:
    """A ticket that mostly says how its writer feels. The words for that are many, and each is rare."""
    ticket = make_ticket(random, moods=(None, 0, 1, 1, 2, 2, 2))
    questions = make_questions(ticket, random)
    asked = ["mood", "upset", *random.sample(["team", "topic", "urgent", "refund", "priority"], 2)]
    return {"state": ticket.text, "questions": {name: questions[name] for name in asked}}


def json_lines(make: Callable[[Random], dict[str, Any]], count: int, seed: int) -> str:
    random = Random(seed)
    return "".join(json.dumps(make(random)) + "\n" for _ in range(count))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(json_lines(make_record, arguments.count, arguments.seed), end="")

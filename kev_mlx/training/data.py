"""Checks a run's records before its first step, and keeps its evaluation sets apart from its training set."""

from collections import defaultdict
from collections.abc import Sequence

from kev_mlx.errors import KevError
from kev_mlx.protocol.encoder import MAX_ROW_TOKENS, Encoder, Prompt
from kev_mlx.records.dataset import Dataset
from kev_mlx.records.loops import map_records
from kev_mlx.records.record import Record
from kev_mlx.records.seen import Digests, seen_digests
from kev_mlx.training.augment import ADDED_TOKENS, TrainingExample, TrainingQuestion, seeded

QUESTION_TOKENS = 2048  # that a record's questions may always have, however low --max-state is


def require_lengths(dataset: Dataset, encoder: Encoder, max_state: int) -> None:
    map_records(dataset.name, dataset, lambda record: _check_length(encode(record, encoder), max_state))


def encode(record: Record, encoder: Encoder) -> Prompt:
    return encoder.encode(record.request.state, record.questions)


def _check_length(prompt: Prompt, max_state: int) -> None:
    state, branches = len(prompt.state), [len(branch.tokens) for branch in prompt.branches]
    if state > max_state:
        raise KevError(f"The state has {state:,} tokens. Shorten it, or raise --max-state from {max_state:,}")
    if sum(branches) > (limit := max(max_state, QUESTION_TOKENS)):
        raise KevError(
            f"The questions have {sum(branches):,} tokens together, over the limit of {limit:,}. "
            "Spread them over several records, or raise --max-state"
        )
    if state + max(branches) + ADDED_TOKENS > MAX_ROW_TOKENS:
        raise KevError(f"The state and a question leave no room for an added option in {MAX_ROW_TOKENS:,} tokens")


def hold_out(
    records: Sequence[Record], share: float, seed: int, seen: Digests = frozenset()
) -> tuple[list[Record], list[Record]]:
    """The training records, and up to `share` of held-out ones that share no state or group with them or `seen`."""
    wanted = max(1, round(share * len(records)))
    clusters = [found for found in _clusters(records) if not any(seen_digests(seen, records[index]) for index in found)]
    held: set[int] = set()
    for cluster in seeded(seed, "holdout").sample(clusters, len(clusters)):
        if len(held) + len(cluster) <= min(wanted, len(records) - 1):
            held.update(cluster)
    if not held:
        raise KevError(
            f"Nothing can be held out of these {len(records):,} record(s), since those that share a state or a "
            "group_id stay together, and none may be in the starting model's training data. "
            "Add records, raise --holdout, or give --dev FILE."
        )
    return [r for index, r in enumerate(records) if index not in held], [records[index] for index in sorted(held)]


def _clusters(records: Sequence[Record]) -> list[list[int]]:
    """The indices of records that are linked by a state or a group, directly or through others."""
    leaders = list(range(len(records)))

    def leader(index: int) -> int:
        while leaders[index] != index:
            leaders[index] = leaders[leaders[index]]
            index = leaders[index]
        return index

    first_with: dict[object, int] = {}
    for index, record in enumerate(records):
        for link in (record.state_text, (record.source, record.group)):
            leaders[leader(index)] = leader(first_with.setdefault(link, index))
    clusters = defaultdict(list)
    for index in range(len(records)):
        clusters[leader(index)].append(index)
    return list(clusters.values())


def as_example(record: Record) -> TrainingExample:
    questions = []
    for name, question in record.questions.items():
        label = record.labels[name]
        hard = [float(index == label.index) for index in range(len(question.keys))]
        questions.append(TrainingQuestion(question, label.target or hard, soft=label.target is not None))
    return TrainingExample(record.augmentation_seed, record.request.state, questions)

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kev_mlx.errors import KevError
from kev_mlx.protocol.request import MAX_OPTIONS
from kev_mlx.training.augment import ADDED_TOKENS, IRRELEVANT_OPTIONS, NONE_OPTIONS, augment
from kev_mlx.training.data import as_example, hold_out
from kev_mlx.training.recipe import Recipe, one_cycle
from tests.training.support import records, ticket, trainer


def example(**team):
    data = ticket(0)
    data["questions"]["team"] |= team
    return as_example(records([data])[0])


def answer(question):
    assert sum(question.target) == 1 and len(question.target) == len(set(question.rendered.keys))
    assert [text.partition(":")[0] for text in question.rendered.options] == question.rendered.keys
    return question.rendered.keys[question.target.index(1)]


def test_changes_come_at_their_rates_and_keep_the_label_true():
    original, seen, places = example(), Counter(), Counter()
    for epoch in range(4000):
        [[team, urgent]] = augment(original, Recipe(), epoch)
        keys = set(team.rendered.keys)
        assert urgent == original.questions[1]
        assert answer(team) == "billing" if "billing" in keys else answer(team) in NONE_OPTIONS
        seen["billing" in keys, bool(keys & set(NONE_OPTIONS)), bool(keys & set(IRRELEVANT_OPTIONS))] += 1 / 4000
        if len(keys) == 3:
            places[team.target.index(1)] += 1
    rates = {(0, 1, 0): 0.10, (1, 1, 0): 0.12, (1, 0, 1): 0.15, (1, 0, 0): 0.63}
    assert dict(seen) == pytest.approx(rates, abs=0.02)
    assert min(places.values()) > 0.3 * places.total()


def test_a_pair_differs_only_in_the_right_option():
    _, [kept], [lost] = augment(example(), Recipe(p_none_pair=1), 0)
    assert answer(kept) == "billing" and answer(lost) in NONE_OPTIONS
    assert lost.rendered.keys == [key for key in kept.rendered.keys if key != "billing"]


def test_pairs_add_no_weight_to_a_step():
    [batch] = trainer("qwen2-lora", [ticket(0), ticket(1)], p_none_pair=1).batches(0)
    assert [len(prompt.branches) for prompt in batch.prompts] == [4, 4]
    assert batch.targets.sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("team", "change"),
    [
        ({"target": {"billing": 3, "returns": 1}}, "p_none"),
        ({"target": {"billing": 3, "returns": 1}}, "p_distract"),
        ({"criteria": {"billing": None, "shipping": None}}, "p_none"),
        ({"criteria": dict.fromkeys(["billing", "shipping", "None_of_these"])}, "p_none_distract"),
        ({"criteria": dict.fromkeys(["billing", *map(str, range(MAX_OPTIONS - 1))])}, "p_distract"),
    ],
)
def test_questions_that_are_only_shuffled(team, change):
    def weights(question):
        return dict(zip(question.rendered.keys, question.target, strict=True))

    original = example(**team)
    recipe = Recipe(**{"p_none": 0, "p_none_distract": 0, "p_distract": 0, "p_none_pair": 1, change: 1})
    [[varied, _]] = augment(original, recipe, 0)
    assert weights(varied) == weights(original.questions[0])


def test_added_options_fit_the_room_that_is_kept_for_them():
    longest = max(len(f"{name}: {text}".encode()) for name, text in (NONE_OPTIONS | IRRELEVANT_OPTIONS).items())
    assert longest + 2 <= ADDED_TOKENS


def test_each_epoch_sees_every_record_once_in_a_new_order():
    run = trainer("qwen2-lora", [ticket(number) for number in range(11)], batch=2, accum=2, epochs=2)
    assert run.steps == 6
    first, second = (
        [tuple(p.state) for step in steps for batch in run.batches(step) for p in batch.prompts]
        for steps in (range(3), range(3, 6))
    )
    assert len(set(first)) == 11 and sorted(first) == sorted(second) and first != second


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), min_size=1, max_size=30), st.integers(0, 9))
def test_held_out_records_share_no_state_or_group_with_the_rest(links, seed):
    tickets = [ticket(state) | {"_meta": {"group_id": group}} for state, group in [*links, (99, 99)]]
    learned, held = hold_out(records(tickets), 0.3, seed)
    assert sorted(record.line for record in learned + held) == list(range(1, len(tickets) + 1))
    assert learned and 1 <= len(held) <= max(1, round(0.3 * len(tickets)))
    for field in ("state_text", "group"):
        assert not {getattr(record, field) for record in learned} & {getattr(record, field) for record in held}


def test_records_that_are_all_related_need_a_dev_file():
    with pytest.raises(KevError, match="--dev"):
        hold_out(records([ticket(0)] * 20), 0.15, 0)


def test_the_schedule_rises_for_a_tenth_and_then_falls():
    assert one_cycle(0, 100) == pytest.approx((1 / 25, 0.95))
    assert one_cycle(9, 100) == pytest.approx((1, 0.85))
    assert one_cycle(54, 100) == pytest.approx((0.5, 0.9), abs=1e-5)
    assert one_cycle(99, 100) == pytest.approx((1 / 250_000, 0.95))
    assert one_cycle(0, 1)[0] == one_cycle(0, 10)[0] == 1

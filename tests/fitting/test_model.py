"""A fitted folder as a model."""

import gc
import json
import shutil
import threading

import mlx.core as mx
import numpy as np
import pytest

import kev_convert
import kev_mlx
from kev_kernels.metal import METAL
from kev_kernels.ops import OPS
from kev_mlx.engine import on_mlx_thread
from kev_mlx.engine.thread import schedule
from kev_mlx.errors import BusyError, CheckpointError, KevError, ModelError
from kev_mlx.fitted.folder import FittedQuestion, read_fit, write_fit
from kev_mlx.fitted.readouts import ModelStage
from tests.fitting.material import OTHER, QUESTIONS, ROWS, TEXTS, assert_same, results
from tests.support import golden
from tests.support.emulator import running_metal


def edited(fitted, tmp_path, edit):
    folder = shutil.copytree(fitted.folder, tmp_path / "edited")
    saved = json.loads((folder / "fit.json").read_text())
    edit(saved)
    (folder / "fit.json").write_text(json.dumps(saved))
    return folder


def held_thread():
    release = threading.Event()
    schedule(release.wait)
    return release


def test_answers_improve_as_the_report_says_and_every_stage_gives_some(fitted, demo):
    def right(kev):
        answers = [
            np.argmax(each.probabilities["money"]) for each in results(kev, TEXTS, {"money": QUESTIONS["money"]})
        ]
        return np.mean([answer == row["money"] for answer, row in zip(answers, ROWS, strict=True) if row["team"]])

    before, after, _ = fitted.summary.questions[2].metrics["acc"]
    assert right(demo) == pytest.approx(before.value) and right(fitted.kev) >= after.value > before.value + 0.3
    assert [question.method for question in fitted.summary.questions] == ["unchanged", "temperature", "correction"]
    stages = {stage for each in results(fitted.kev, TEXTS) for stage in each.stages.values()}
    assert stages == {*fitted.kev.stages} == {"shortcut", "fitted", "parent"}


def test_a_question_is_known_by_its_wording_in_any_order_and_not_by_its_id(fitted):
    team = QUESTIONS["team"]
    turned = team | {"criteria": dict(reversed(team["criteria"].items()))}
    for text in TEXTS[:10]:
        wanted = fitted.kev.decide(text, {"team": team}).choices["team"]
        found = fitted.kev.decide(text, {"urgent": turned}, orders=3).choices["urgent"]
        assert list(found.probabilities) == list(turned["criteria"])
        assert (found.choice, found.x_stage) == (wanted.choice, wanted.x_stage)
        assert found.probabilities == pytest.approx(wanted.probabilities, abs=2e-4)
    permuted = fitted.kev.permute({"request": {"state": TEXTS[0], "questions": {"q": team}}, "question": "q"})
    assert permuted.argmax_stable and permuted.x_stage


def test_any_other_question_gets_the_parents_answer(fitted, demo):
    money = QUESTIONS["money"]
    others = {
        "team": OTHER,
        "urgent": {"type": "noul", "instructions": "Priority"},
        "described": QUESTIONS["urgent"] | {"criteria": {"true": "today"}},
        "money": money | {"criteria": money["criteria"][::-1]},
    }
    mixed = results(fitted.kev, TEXTS[:5], {"first": QUESTIONS["urgent"], **others, "last": money}, orders=2)
    for found, wanted in zip(mixed, results(demo, TEXTS[:5], others, orders=2), strict=True):
        assert list(found.probabilities) == ["first", *others, "last"]
        for name in others:
            assert found.stages[name] == "parent"
            np.testing.assert_allclose(found.probabilities[name], wanted.probabilities[name], atol=1e-5)
    ours, parents = (kev.decide(TEXTS[0], others).model_dump(exclude={"latency_ms"}) for kev in (fitted.kev, demo))
    assert [answer.pop("x_stage") for answer in ours["answers"].values()] == ["parent"] * 4
    assert ours == parents


def test_an_answer_depends_on_no_other_question_or_request(fitted):
    with kev_mlx.load(fitted.folder, cache_mb=0) as kev:
        together = results(kev, TEXTS[:8], QUESTIONS | {"other": OTHER})
        for text, wanted in zip(TEXTS, together, strict=False):
            for name, question in QUESTIONS.items():
                [alone] = results(kev, [text], {name: question})
                assert alone.stages[name] == wanted.stages[name]
                np.testing.assert_allclose(alone.probabilities[name], wanted.probabilities[name], atol=1e-4)


def test_shortcut_rows_share_a_pass_of_their_states_alone(fitted):
    urgent = {"urgent": QUESTIONS["urgent"]}
    easy = [
        t
        for t, each in zip(TEXTS, results(fitted.kev, TEXTS, urgent), strict=True)
        if each.stages["urgent"] == "shortcut"
    ]
    with kev_mlx.load(fitted.folder, cache_mb=0, pass_tokens=4096) as kev:
        states = sum(len(each.prepared.prompt.state) for each in results(kev, easy[:30], urgent))
        assert (kev.engine.stats.passes, kev.engine.stats.rows) == (1, states)


def test_a_long_or_strange_state_takes_the_full_path(fitted):
    for each in results(fitted.kev, [" ".join(TEXTS[:20]), "0123 4567 89 " * 3]):
        assert "shortcut" not in each.stages.values()


def test_the_same_on_every_route_in_small_passes_and_from_the_cache(fitted):
    by_stage = {each.stages["money"]: text for text, each in zip(TEXTS, results(fitted.kev, TEXTS), strict=True)}
    whole = [by_stage["shortcut"], by_stage["fitted"]]
    texts = [*(" ".join(text.split()[:-1]) for text in whole), *whole]
    wanted = results(fitted.kev, texts)
    with running_metal():
        for route in (OPS, METAL):
            with kev_mlx.load(
                fitted.folder, route=route, pass_tokens=64, cache_min_tokens=0, remembered_answers=0
            ) as kev:
                assert_same(results(kev, texts[:2]), wanted[:2], atol=1e-3)
                again = results(kev, texts)
                assert_same(again, wanted, atol=1e-3)
                assert all(each.outcome.cached_tokens for each in again)


def test_dtype_applies_to_the_parent_and_temperature_to_other_questions_only(fitted):
    questions = QUESTIONS | {"other": OTHER}
    [wanted] = results(fitted.kev, TEXTS[:1], questions)
    with kev_mlx.load(fitted.folder, dtype="float16", temperature=9) as kev:
        [found] = results(kev, TEXTS[:1], questions)
        assert kev.engine.runner.dtype == mx.float16 and kev.fingerprint != fitted.kev.fingerprint
    for name in QUESTIONS:
        np.testing.assert_allclose(found.probabilities[name], wanted.probabilities[name], atol=0.02)
    assert max(found.probabilities["other"]) < max(wanted.probabilities["other"])


def test_fits_share_their_parents_weights_until_the_last_is_closed(fitted):
    def active():
        gc.collect()
        return on_mlx_thread(mx.get_active_memory)

    def load(model):
        return kev_mlx.load(model, dtype="bfloat16", cache_mb=0)

    before, first = active(), load(fitted.folder)
    one = active() - before
    second, parent = load(fitted.folder), load("demo")
    assert active() - before < 1.5 * one
    first.close()
    parent.close()
    third = load(fitted.folder)
    assert active() - before < 1.5 * one
    assert_same(results(second, TEXTS[:2]), results(third, TEXTS[:2]))
    second.close()
    third.close()
    assert active() - before < 0.1 * one
    with pytest.raises(ModelError, match="closed"):
        results(first, TEXTS[:1])


def test_cancelling_closing_and_the_queue_limit_reach_a_chain(fitted):
    kev = kev_mlx.load(fitted.folder)
    request = kev.prepare({"state": TEXTS[0], "questions": QUESTIONS | {"other": OTHER}})
    release = held_thread()
    try:
        cancelled, *kept = (kev.submit([request], queue_limit=4 * request.prompt.tokens)[0] for _ in range(3))
        with pytest.raises(BusyError):
            kev.submit([request], queue_limit=4 * request.prompt.tokens)
        assert cancelled.cancel() and kev.engine.queued_requests == 2
        kev.engine.on_pass = lambda report: setattr(kev.engine, "closed", True)  # between their two passes
    finally:
        release.set()
    for future in kept:
        with pytest.raises(ModelError, match="closed"):
            future.result(timeout=60)
    assert kev.engine.queued_tokens == 0


def test_the_folder_is_small_holds_no_rows_and_is_the_same_model_elsewhere(fitted, demo, tmp_path):
    content = b"".join(path.read_bytes() for path in fitted.folder.iterdir())
    assert len(content) < 50_000 and not any(text[:20].encode() in content for text in TEXTS)
    kev_convert.convert("demo", tmp_path / "parent")
    with kev_mlx.load(edited(fitted, tmp_path, lambda saved: saved["parent"].update(source="../parent"))) as moved:
        assert_same(results(moved, TEXTS[:5]), results(fitted.kev, TEXTS[:5]))
        assert moved.fingerprint == fitted.kev.fingerprint != demo.fingerprint


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda saved: saved["parent"].update(source=str(golden.checkpoint_folder("qwen35-full"))), "weights differ"),
        (lambda saved: saved["parent"].update(source="/no/such/folder"), "It is not there. If it has moved"),
        (lambda saved: saved.update(format_version=2), "Upgrade kev-mlx"),
        (lambda saved: saved.update(sha256="0"), "fit.safetensors is damaged"),
        (lambda saved: saved.pop("questions"), "fit.json is damaged"),
        (lambda saved: saved["questions"][1]["chain"]["parent"]["correction"].update(bias={"tensor": ""}), "damaged"),
        (lambda saved: saved["questions"][1]["question"]["keys"].pop(), "fit.json is damaged"),
        (lambda saved: saved["questions"][1]["chain"].update(parent=None), "fit.json is damaged"),
    ],
)
def test_a_wrong_parent_or_a_damaged_folder_is_refused(fitted, tmp_path, edit, message):
    with pytest.raises(CheckpointError, match=message):
        kev_mlx.load(edited(fitted, tmp_path, edit))


def test_another_way_of_reading_states_is_refused(fitted):
    with pytest.raises(KevError, match="KEV_DATE_FACTS=0"):
        kev_mlx.load(fitted.folder, date_facts=True)


def test_a_larger_model_answers_what_the_parent_doubts(demo, tmp_path):
    """The parent has random weights and another tokenizer, and the demo knows this question."""
    team, folder, base = {"team": QUESTIONS["team"]}, tmp_path / "fit", golden.base_folder("qwen3-lora")
    with golden.load("qwen3-lora") as parent:
        options = {"questions": team, "columns": ["text"], "tolerance": 0.1}
        summary = kev_mlx.fit(ROWS[:40], folder, model=parent, escalate=demo, **options)
        own = results(parent, TEXTS[:10], team)
    assert summary.questions[0].escalated_share.value == 1 and summary.seconds_a_row.keys() == {"parent", "larger"}
    with kev_mlx.load(folder, base=base) as kev:
        assert {each.stages["team"] for each in results(kev, TEXTS[:5], team)} == {"escalated"}
        assert [engine.stats.rows > 0 for engine in kev.engines] == [False, True]
    assert all(engine.closed for engine in kev.engines)

    fit, _ = read_fit(folder)
    [(question, chain)], threshold = fit.questions, np.median([max(each.probabilities["team"]) for each in own])
    half = FittedQuestion(question, chain._replace(parent=ModelStage(None, float(threshold))))
    write_fit(fit._replace(questions=[half]), folder)
    with kev_mlx.load(folder, base=base) as kev:
        found = results(kev, TEXTS[:10], team | {"other": OTHER})
    for ours, parents, largers in zip(found, own, results(demo, TEXTS[:10], team), strict=True):
        sure = max(parents.probabilities["team"]) >= threshold
        assert ours.stages == {"team": "parent" if sure else "escalated", "other": "parent"}
        wanted = (parents if sure else largers).probabilities["team"]
        np.testing.assert_allclose(ours.probabilities["team"], wanted, atol=1e-4)

"""What the package exports, and a model's life in a process."""

import gc
import subprocess
import sys
import weakref
from importlib.metadata import version
from itertools import count, islice

import mlx.core as mx
import pytest

import kev_mlx
from kev_mlx import Choice, KevError, Noul, Score
from kev_mlx.engine import on_mlx_thread
from tests.support import golden

QUESTIONS = {
    "late": Noul(instructions="Late?"),
    "team": Choice(criteria={"billing": None, "shipping": None}),
    "mood": Score(criteria=["calm", "upset"]),
}
ASK = "print(list(kev.decide('x', {'q': {'type': 'noul'}}).answers), flush=True)"


def request(number):
    return {"state": f"ticket {number}", "questions": QUESTIONS}


def python(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)


def test_every_exported_name_exists_and_every_error_is_a_kev_error():
    exported = [getattr(kev_mlx, name) for name in kev_mlx.__all__]
    errors = [each for each in exported if isinstance(each, type) and issubclass(each, Exception)]
    assert len(errors) >= 4 and all(issubclass(error, KevError) for error in errors)
    assert kev_mlx.__version__ == version("kev-mlx")
    with pytest.raises(KevError, match="nope"):
        kev_mlx.load("nope")


def test_importing_the_package_and_asking_its_version_load_nothing_heavy():
    script = """
import sys, kev_mlx.cli
sys.argv = ["kev-mlx", "--version"]
try:
    kev_mlx.cli.main()
finally:
    print({"mlx.core", "numpy"} & set(sys.modules))
"""
    assert python(script).stdout == f"kev-mlx {kev_mlx.__version__}\nset()\n"


def test_answers_come_by_type_too():
    response = golden.load().decide("x", QUESTIONS)
    by_type = [response.nouls, response.choices, response.scores]
    assert by_type == [{name: answer} for name, answer in response.answers.items()]


@pytest.mark.parametrize("keywords", [{"temprature": 2}, {"orders": 0}, {"dtype": "int8"}])
def test_a_bad_keyword_is_refused_by_name(keywords):
    with pytest.raises(KevError, match=next(iter(keywords))):
        kev_mlx.load("demo", **keywords)


def test_a_stream_is_ordered_batched_and_reads_a_bounded_way_ahead(monkeypatch):
    monkeypatch.setattr("kev_mlx.kev.GROUP_REQUESTS", 4)
    kev, numbers = golden.load(), count()
    stream = kev.stream(map(request, numbers))
    streamed = [response.nouls["late"].noul for response in islice(stream, 30)]
    stream.close()
    assert next(numbers) <= 30 + 2 * 4
    assert on_mlx_thread(lambda: (kev.engine.queued_requests, kev.engine.stats.passes < 15)) == (0, True)
    expected = [response.nouls["late"].noul for response in kev.decide_many(map(request, range(30)))]
    assert streamed == pytest.approx(expected, abs=1.0001e-4)


def test_a_stream_gives_the_answers_before_a_bad_request():
    stream = golden.load().stream([request(0), request(1), {"state": "x"}])
    assert len(list(islice(stream, 2))) == 2
    with pytest.raises(kev_mlx.RequestError, match="index 2"):
        next(stream)


def test_a_stream_answers_all_that_it_read_before_its_source_failed():
    def source():
        yield from map(request, range(10))
        raise OSError("the disk has gone")

    stream = golden.load().stream(source())
    assert len(list(islice(stream, 10))) == 10
    with pytest.raises(OSError, match="the disk has gone"):
        next(stream)


def test_an_abandoned_stream_leaves_its_source_open():
    source = (request(number) for number in count())
    stream = golden.load().stream(source)
    next(stream)
    stream.close()
    assert next(source)["state"] == "ticket 3"


def test_a_question_built_wrongly_is_a_request_error():
    with pytest.raises(kev_mlx.RequestError, match="criteria: Input should be a valid dictionary"):
        Choice(criteria=["a", "b"])
    with pytest.raises(kev_mlx.RequestError, match=r"^questions.q.choice.criteria: Input should"):
        golden.load().decide("x", {"q": {"type": "choice", "criteria": ["a", "b"]}})


def test_a_finished_request_is_freed_without_the_garbage_collector():
    kev = golden.load()
    gc.disable()
    try:
        prepared = weakref.ref(kev.run([kev.prepare(request(0))])[0].prepared)
        on_mlx_thread(lambda: None)  # the step that answered ends, and queues the one that drops the job
        assert on_mlx_thread(prepared) is None
    finally:
        gc.enable()


def test_closing_frees_the_model_and_fails_what_is_waiting():
    gc.collect()
    before = on_mlx_thread(mx.get_active_memory)
    with golden.load(pass_tokens=8) as kev:
        kev.decide("7" * 50, QUESTIONS)
        [waiting] = kev.submit([kev.prepare({"state": "7" * 9000, "questions": QUESTIONS})])
        loaded = mx.get_active_memory()
    assert mx.get_active_memory() - before < (loaded - before) / 20
    for use in (waiting.result, lambda: kev.decide("x", QUESTIONS)):
        with pytest.raises(KevError, match="closed"):
            use()
    kev.close()


def test_a_model_closed_in_mid_stream_is_no_one_requests_fault():
    kev = golden.load(pass_tokens=64)
    results = kev.results([request(0), {"state": "7" * 50_000, "questions": QUESTIONS}])
    next(results)
    kev.close()
    with pytest.raises(KevError, match="closed"):
        next(results)


def test_the_garbage_collector_may_end_a_stream_or_close_a_model_at_any_moment():
    """On the model's thread, and inside a call that holds the queue's lock. In a child, since a fault would hang."""
    script = """
import kev_mlx
from kev_mlx.engine import on_mlx_thread
kev = kev_mlx.load("demo", pass_tokens=8)
stream = kev.stream({"state": state, "questions": {"q": {"type": "noul"}}} for state in ("x", "7" * 50_000))
next(stream)
with kev.engine._lock:
    stream.close()
on_mlx_thread(kev.close)
print(on_mlx_thread(lambda: (kev.engine.queued_requests, hasattr(kev.engine, "runner"))))
"""
    assert python(script).stdout == "(0, False)\n"


def test_the_fingerprint_follows_all_that_moves_an_answer_and_nothing_else():
    moving = [{}, {"temperature": 3}, {"orders": 2}, {"date_facts": True}, {"truncate_states": True}, {"bits": 8}]
    fingerprints = [golden.load(**settings).fingerprint for settings in moving] + [
        golden.load("qwen3-lora").fingerprint
    ]
    assert len(set(fingerprints)) == len(fingerprints)
    assert golden.load(cache_mb=0, pass_tokens=9).fingerprint == fingerprints[0]


def test_a_forked_child_loads_its_own_model_or_is_told_why_not():
    script = f"""
import atexit, os
def attempt(load_own=False):
    try:
        kev = load("demo") if load_own else parents
        {ASK}
    except KevError as error:
        print(error, flush=True)
def in_child(load_own):
    if os.fork() == 0:
        attempt(load_own)
        os._exit(0)
    os.wait()
atexit.register(attempt)
from kev_mlx import KevError, load
in_child(True)
parents = load("demo")
in_child(False)
in_child(True)
atexit.register(attempt)
"""
    own, inherited, second, early_exit, late_exit = python(script).stdout.splitlines()
    assert own == early_exit == "['q']"
    assert "forked" in inherited and "forked" in second
    assert "Python is exiting" in late_exit

"""The scheduler and the cache, without a model."""

from types import SimpleNamespace

import numpy as np

from kev_kernels.tree import DeltaState, KVBlock, Prefix
from kev_mlx.engine.answers import AnswerCache
from kev_mlx.engine.cache import IDLE_SECONDS, PrefixCache
from kev_mlx.engine.job import Job
from kev_mlx.engine.scheduler import Scheduler
from kev_mlx.protocol.encoder import Branch, Prompt
from kev_mlx.settings import Settings


def job(token, length):
    return Job(Prompt(np.full(length, token, np.int32), [Branch(np.zeros(4, np.int32), [2, 3])], length))


def scheduler(*jobs):
    made = Scheduler(PrefixCache(0, 0), AnswerCache(0), Settings(pass_tokens=100))
    for each in jobs:
        made.add(each)
    return made


def step(scheduler):
    plan = scheduler.next_pass()
    plan.commit({segment: Prefix((), None) for segment in plan.segments if segment.keep})
    for part in plan.parts:
        if part.finished:
            part.job.future.set_result(None)
    return [part.job for part in plan.parts]


def test_a_short_job_waits_for_one_chunk_and_cannot_starve_a_long_one():
    longs = [job(1, 1000), job(2, 1000)]
    queue = scheduler(*longs)
    for turn in range(22):
        assert step(queue)[0] in longs
        queue.add(short := job(3 + turn, 90))
        assert step(queue) == [short]
    assert all(each.future.done() for each in longs)


def test_a_long_job_does_not_wait_out_a_huge_one():
    huge, long = job(1, 10_000), job(2, 190)
    queue = scheduler(huge, long)
    assert [step(queue) for _ in range(5)] == [[huge], [long], [huge], [long], [huge]]


def test_passes_fill_with_whole_jobs_in_order_and_skip_cancelled_ones():
    jobs = [job(token, 36) for token in range(5)]
    jobs[1].future.cancel()
    queue = scheduler(*jobs)
    assert [step(queue), step(queue)] == [[jobs[0], jobs[2]], jobs[3:]]
    assert queue.next_pass() is None


def prefix(tokens, parent=None):
    """One byte a token, and 100 for the recurrent state."""
    block = KVBlock(SimpleNamespace(nbytes=tokens), SimpleNamespace(nbytes=0))
    recurrent = DeltaState(SimpleNamespace(nbytes=100), SimpleNamespace(nbytes=0))
    return Prefix((*(parent.blocks if parent else ()), block), recurrent)


def keys(cache):
    return {point.key for point in cache.points()}


def test_shared_keys_and_values_count_once():
    cache, parent = PrefixCache(10_000, 64), prefix(1000)
    cache.store(b"a", parent, 1000)
    cache.store(b"ab", prefix(10, parent), 1010)
    assert cache.nbytes == 1000 + 10 + 2 * 100


def test_the_least_recently_used_goes_first():
    cache = PrefixCache(450, 64)
    for key in (b"a", b"b", b"c"):
        cache.store(key, prefix(50), 50)
    cache.record_hit(cache.points()[0])
    cache.store(b"d", prefix(50), 50)
    assert keys(cache) == {b"a", b"c", b"d"}


def test_short_states_evict_a_long_one_only_once_it_is_idle():
    now = 0
    cache = PrefixCache(1500, 64, lambda: now)
    cache.store(b"long", prefix(1000), 1000)
    for number in range(100):
        cache.store(b"%d." % number, prefix(40), 40)
    assert keys(cache) == {b"long", b"98.", b"99."}
    now = IDLE_SECONDS
    cache.store(b"short", prefix(40), 40)
    assert keys(cache) == {b"98.", b"99.", b"short"}


def test_a_huge_state_cannot_keep_all_others_out():
    cache = PrefixCache(1150, 64)
    cache.store(b"huge", prefix(1000), 1000)
    cache.store(b"short", prefix(40), 40)
    assert keys(cache) == {b"short"}


def test_a_job_whose_prefix_is_evicted_while_it_waits_stops_counting_as_short():
    cache, document, ticket = PrefixCache(10**6, 64), job(1, 1000), job(2, 10)
    cache.store(document.key, prefix(1000), 1000)
    queue = Scheduler(cache, AnswerCache(0), Settings(pass_tokens=100))
    queue.add(document)
    queue.add(ticket)
    cache.clear()
    assert [step(queue), step(queue)] == [[ticket], [document]]


def test_a_state_too_big_for_the_cache_evicts_nothing():
    cache = PrefixCache(500, 64)
    cache.store(b"a", prefix(50), 50)
    cache.store(b"b", prefix(5000), 5000)
    assert keys(cache) == {b"a"}


def test_a_long_state_keeps_its_latest_snapshots_and_the_one_that_others_use():
    cache, latest = PrefixCache(10**6, 64), prefix(10)
    cache.store(b"x", latest, 10)
    cache.record_hit(cache.points()[0])
    for length in range(2, 20):
        cache.store(b"x" * length, latest := prefix(10, latest), 200)
    assert sorted(map(len, keys(cache))) == [1, 17, 18, 19]

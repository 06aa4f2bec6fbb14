"""Prometheus metrics: counted per request and per pass, or read from the engines at each scrape."""

from collections.abc import Iterable, Iterator, Mapping

import mlx.core as mx
import psutil
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from kev_mlx.engine import PassReport
from kev_mlx.kev import Kev
from kev_server.pool import ModelPool

SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
POWERS_OF_TWO = [2**power for power in range(13)]
MODEL_METRICS = [  # the metric, its key in a model's stats, and its meaning
    ("kev_model_loaded", "loaded", "1 if the model is in memory."),
    ("kev_model_loads_total", "loads", "Times that the model was loaded."),
    ("kev_queue_requests", "queued_requests", "Requests waiting or running."),
    ("kev_queue_tokens", "queued_tokens", "Tokens of the requests waiting or running."),
    ("kev_computed_tokens_total", "rows", "Tokens run through the model."),
    ("kev_model_seconds_total", "seconds", "Time spent in passes."),
    ("kev_cache_hits_total", "hits", "Answers that reused some of their state."),
    ("kev_cache_misses_total", "misses", "Answers that reused none of their state."),
    ("kev_cached_tokens_total", "cached_tokens", "State tokens that were reused."),
    ("kev_cache_entries", "cache_entries", "Snapshots in the prefix cache."),
    ("kev_cache_bytes", "cache_bytes", "Memory of the prefix cache."),
    ("kev_cache_capacity_bytes", "cache_capacity", "The most memory that the prefix cache may take."),
    ("kev_oom_retries_total", "oom_retries", "Passes repeated because memory ran out."),
    ("kev_overflow_retries_total", "overflow_retries", "Passes repeated in fp32 because they overflowed."),
]


class Metrics(Collector):
    def __init__(self, pool: ModelPool) -> None:
        self._pool = pool
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        self._requests = Counter(
            "kev_requests", "Requests, by route and status.", ["route", "status"], registry=registry
        )
        self._tokens = Counter("kev_input_tokens", "Tokens of answered requests.", ["model"], registry=registry)
        self._answers = Counter(
            "kev_answers", "A fitted model's answers, by stage.", ["model", "stage"], registry=registry
        )
        self._stages = Histogram(
            "kev_stage_seconds", "Latency of answers, by stage.", ["model", "stage"], buckets=SECONDS, registry=registry
        )
        self._batch_requests = Histogram(
            "kev_batch_requests", "Requests in a pass.", ["model"], buckets=POWERS_OF_TWO[:9], registry=registry
        )
        self._batch_tokens = Histogram(
            "kev_batch_tokens", "Tokens computed in a pass.", ["model"], buckets=POWERS_OF_TWO[4:], registry=registry
        )

    def count_request(self, route: str, status: int) -> None:
        self._requests.labels(route, status).inc()

    def count_answer(self, model: str, tokens: int, stages: Mapping[str, float], answered_by: Iterable[str]) -> None:
        self._tokens.labels(model).inc(tokens)
        for stage, seconds in stages.items():
            self._stages.labels(model, stage).observe(seconds)
        for stage in answered_by:
            self._answers.labels(model, stage).inc()

    def count_passes(self, model: str, kev: Kev) -> None:
        requests, tokens = self._batch_requests.labels(model), self._batch_tokens.labels(model)

        def count(report: PassReport) -> None:
            requests.observe(report.requests)
            tokens.observe(report.rows)

        for engine in kev.engines:
            engine.on_pass = count

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        stats = {model.name: model.stats() for model in self._pool.models}
        for name, key, description in MODEL_METRICS:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(name, description, labels=["model"])
            for model, values in stats.items():
                family.add_metric([model], values[key])
            yield family
        memory = GaugeMetricFamily("kev_memory_bytes", "Memory of the process, and of MLX.", labels=["kind"])
        memory.add_metric(["resident"], psutil.Process().memory_info().rss)
        memory.add_metric(["mlx_active"], mx.get_active_memory())
        memory.add_metric(["mlx_pool"], mx.get_cache_memory())
        memory.add_metric(["mlx_peak"], mx.get_peak_memory())
        yield memory

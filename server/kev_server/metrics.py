"""Prometheus metrics: counted per request and per pass, or read from the engines at each scrape."""

from collections.abc import Iterator, Mapping

import mlx.core as mx
import psutil
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from kev_mlx.engine import PassReport
from kev_server.models import ServedModel
from kev_server.service import Service

SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
POWERS_OF_TWO = [2**power for power in range(13)]


class Metrics(Collector):
    def __init__(self, service: Service) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._service = service
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        self._requests = Counter(
            "kev_requests", "Requests, by route and status.", ["route", "status"], registry=registry
        )
        self._tokens = Counter("kev_input_tokens", "Tokens of answered requests.", ["model"], registry=registry)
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

    def count_answer(self, model: str, tokens: int, stages: Mapping[str, float]) -> None:
        self._tokens.labels(model).inc(tokens)
        for stage, seconds in stages.items():
            self._stages.labels(model, stage).observe(seconds)

    def count_passes(self, model: ServedModel) -> None:
        requests, tokens = self._batch_requests.labels(model.name), self._batch_tokens.labels(model.name)

        def count(report: PassReport) -> None:
            requests.observe(report.requests)
            tokens.observe(report.rows)

        model.kev.engine.on_pass = count

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
        for model in self._service.models:
            for name, description, value in _readings(model):
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                families.setdefault(name, kind(name, description, labels=["model"])).add_metric([model.name], value)
        yield from families.values()
        memory = GaugeMetricFamily("kev_memory_bytes", "Memory of the process, and of MLX.", labels=["kind"])
        memory.add_metric(["resident"], psutil.Process().memory_info().rss)
        memory.add_metric(["mlx_active"], mx.get_active_memory())
        memory.add_metric(["mlx_pool"], mx.get_cache_memory())
        memory.add_metric(["mlx_peak"], mx.get_peak_memory())
        yield memory


def _readings(model: ServedModel) -> list[tuple[str, str, float]]:
    engine = model.kev.engine
    stats, cache = engine.stats, engine.cache
    return [
        ("kev_queue_requests", "Requests waiting or running.", engine.queued_requests),
        ("kev_queue_tokens", "Tokens of the requests waiting or running.", engine.queued_tokens),
        ("kev_computed_tokens_total", "Tokens run through the model.", stats.rows),
        ("kev_model_seconds_total", "Time spent in passes.", stats.seconds),
        ("kev_cache_hits_total", "Answers that reused some of their state.", stats.hits),
        ("kev_cache_misses_total", "Answers that reused none of their state.", stats.misses),
        ("kev_cached_tokens_total", "State tokens that were reused.", stats.cached_tokens),
        ("kev_cache_entries", "Snapshots in the prefix cache.", len(cache)),
        ("kev_cache_bytes", "Memory of the prefix cache.", cache.nbytes),
        ("kev_cache_capacity_bytes", "The most memory that the prefix cache may take.", cache.capacity),
        ("kev_oom_retries_total", "Passes repeated because memory ran out.", stats.oom_retries),
        ("kev_overflow_retries_total", "Passes repeated in fp32 because they overflowed.", stats.overflow_retries),
    ]

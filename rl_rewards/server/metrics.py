"""What /metrics reports."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rl_rewards.core.score import STATUSES, Score, walk_parts
from rl_rewards.core.tree import Node

_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)
_SIZES = tuple(2**power for power in range(14))


class _FromRewards(Collector):
    def __init__(self, tree: Callable[[], Node]) -> None:
        self._tree = tree

    def collect(self) -> Iterable[Metric]:
        usage = CounterMetricFamily(
            "rl_rewards_usage", "What the rewards used, such as tokens.", labels=["of"]
        )
        for name, total in self._tree().counters().items():
            usage.add_metric([name], total)
        gauges = GaugeMetricFamily(
            "rl_rewards_gauge", "The rewards' figures, such as a Watch's.", labels=["of"]
        )
        for name, value in self._tree().gauges().items():
            gauges.add_metric([name], value)
        return [usage, gauges]


class Metrics:
    def __init__(self, queue_depth: Callable[[], int], tree: Callable[[], Node]) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        shared: dict[str, Any] = {"namespace": "rl_rewards", "registry": self._registry}
        requests = Counter("requests", "Requests, by status code.", ["route", "code"], **shared)
        self._request_counter = functools.cache(requests.labels)  # The lookup is slow, and has few keys.
        self._latency = Histogram(
            "request_latency_seconds", "From a request to its reply.", buckets=_SECONDS, **shared
        )
        self.batch_size = Histogram(
            "batch_size", "Samples in a call of the reward.", buckets=_SIZES, **shared
        )
        Gauge("queue_depth", "Samples waiting or being scored.", **shared).set_function(queue_depth)
        outcomes = Counter("outcomes", "Scores given to requests, by status.", ["status"], **shared)
        self._outcomes = {status: outcomes.labels(status) for status in STATUSES}
        self._tolerated = Counter("tolerated", "Failures that Tolerate let through.", **shared)
        self.truncated = Counter("truncated", "Scored replies that were cut off.", **shared)
        self.retries = Counter("retries", "Requests that found earlier work for the same body.", **shared)
        self._registry.register(_FromRewards(tree))

    def count_request(self, route: str, code: int, seconds: float) -> None:
        self._request_counter(route, code).inc()
        self._latency.observe(seconds)

    def count_scores(self, scores: Iterable[Score]) -> None:
        for score in scores:
            self._outcomes[score.status].inc()
            if score.status == "failed" or not score.parts:
                continue
            if any(part.status == "failed" for _, part in walk_parts(score)):
                self._tolerated.inc()

    def text(self) -> bytes:
        return generate_latest(self._registry)

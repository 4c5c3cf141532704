"""Builders for Prometheus metrics. Every name has the prefix `nextapp_`, and every series a `deployment` label."""

import bisect
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from prometheus_client import Counter
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from ..wire.messages import OPTIONAL_FIELDS

METRIC_PREFIX = "nextapp_"
LATENCY_BUCKETS_SECONDS = tuple(
    milliseconds / 1000
    for milliseconds in (0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 10, 25, 50, 100, 250, 1000, 10_000, 60_000)
)

type MetricSamples = Iterable[tuple[Sequence[Any], Any]]
"""Pairs of label values and a sample value. A sample whose value is None is not exported."""
type ScalarFamilyType = type[CounterMetricFamily] | type[GaugeMetricFamily]


class WeightedLatencyHistogram:
    """A latency histogram that records all the messages of a batch in one call.

    `prometheus_client.Histogram` has no weighted observations, so it would cost one call for each event.
    """

    def __init__(self) -> None:
        self.bucket_counts = [0] * (len(LATENCY_BUCKETS_SECONDS) + 1)  # Not cumulative. The last bucket is +Inf.
        self.total_seconds = 0.0

    def observe(self, seconds: float, count: int) -> None:
        """Record `count` observations of a latency of `seconds`."""
        self.bucket_counts[bisect.bisect_left(LATENCY_BUCKETS_SECONDS, seconds)] += count
        self.total_seconds += seconds * count


class RequestCounter(Collector):
    """The counter `name` of the HTTP responses of `deployment`, by status. Each of `statuses` starts at zero."""

    def __init__(self, deployment: str, name: str, help_text: str, statuses: Iterable[int]) -> None:
        self._deployment = deployment
        self._counter = Counter(METRIC_PREFIX + name, help_text, ["deployment", "status"], registry=None)
        for status in statuses:
            self._counter.labels(deployment, status)

    def record_response(self, status: int) -> None:
        """Count one response with `status`."""
        self._counter.labels(self._deployment, status).inc()

    def collect(self) -> Iterable[Metric]:
        """Return the metric family of the counter."""
        return self._counter.collect()


class MetricFactory:
    """Builds the metric families of `deployment` from values that are read at scrape time.

    In each method, `name` excludes the prefix, and `label_names` names the label values of `samples`.
    """

    def __init__(self, deployment: str) -> None:
        self._deployment = deployment

    def create_family(
        self,
        family_type: ScalarFamilyType,
        name: str,
        help_text: str,
        label_names: Sequence[str],
        samples: MetricSamples,
    ) -> Metric:
        """Build a counter or a gauge, according to `family_type`."""
        family = family_type(METRIC_PREFIX + name, help_text, labels=["deployment", *label_names])
        for label_values, value in samples:
            if value is not None:
                family.add_metric([self._deployment, *map(str, label_values)], float(value))
        return family

    def create_counter(self, name: str, help_text: str, label_names: Sequence[str], samples: MetricSamples) -> Metric:
        """Build a counter. The suffix `_total` is added to `name`."""
        return self.create_family(CounterMetricFamily, name, help_text, label_names, samples)

    def create_gauge(self, name: str, help_text: str, label_names: Sequence[str], samples: MetricSamples) -> Metric:
        """Build the gauge `name`."""
        return self.create_family(GaugeMetricFamily, name, help_text, label_names, samples)

    def create_dropped_fields_counter(self, counts: Mapping[str, int]) -> Metric:
        """Build the counter of invalid optional fields from `counts`, which is keyed by field name."""
        samples = [((field,), counts.get(field, 0)) for field in OPTIONAL_FIELDS]
        return self.create_counter("dropped_fields", "Invalid optional fields that were dropped.", ["field"], samples)

    def create_histogram(self, name: str, help_text: str, histogram: WeightedLatencyHistogram) -> Metric:
        """Build a histogram from the current counts of `histogram`."""
        upper_bounds = [*map(str, LATENCY_BUCKETS_SECONDS), "+Inf"]
        cumulative_counts = itertools.accumulate(histogram.bucket_counts.copy())
        buckets = list(zip(upper_bounds, cumulative_counts, strict=True))
        family = HistogramMetricFamily(METRIC_PREFIX + name, help_text, labels=["deployment"])
        family.add_metric([self._deployment], buckets, histogram.total_seconds)
        return family

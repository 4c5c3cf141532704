"""The Prometheus collector of a worker: the metrics of `metric_table`, and the accuracy metrics.

Every value is computed at scrape time. No label contains a user id or an item name.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..engine import EngineStats
from ..metrics.ab_test import COMPARED_METRICS, get_metric_moments
from ..metrics.accuracy import (
    GAINS_BY_METRIC,
    HIT_RATE_CUTOFFS,
    MRR_CUTOFFS,
    SPLIT_GROUP_MASKS,
    compute_diversity_metrics,
    group_rank_counts_by_mode,
)
from ..metrics.drift import HIT_RATE_CUTOFF
from . import metric_table
from .metric_table import MetricDefinition
from .monitor import WorkerMonitor
from .prometheus import MetricFactory, MetricSamples, ScalarFamilyType

type RankCountsByLabels = Mapping[tuple[Any, ...], np.ndarray]

_FAMILY_TYPES: dict[str, ScalarFamilyType] = {"counter": CounterMetricFamily, "gauge": GaugeMetricFamily}
_DIVERSITY_HELP_TEXTS = {
    "coverage": "The fraction of items that were ever in a top 20.",
    "popularity": "Popularity bias of the top 20.",
}


class WorkerMetricsCollector(Collector):
    """Exports `monitor` and the engines of its partitions."""

    def __init__(self, monitor: WorkerMonitor) -> None:
        self._monitor = monitor
        self._factory = MetricFactory(monitor.deployment_name)

    def collect(self) -> Iterator[Metric]:
        """Yield the current metric families."""
        monitor = self._monitor
        statuses = monitor.partitions.statuses
        stats_by_partition = {partition_id: status.engine.get_stats() for partition_id, status in statuses.items()}
        for definition in metric_table.ENGINE_COUNTERS:
            yield self._create_process_metric(definition, monitor.counters)
        for definition in metric_table.WORKER_METRICS:
            yield self._create_process_metric(definition, monitor)
        for definition in metric_table.ENGINE_GAUGES:
            yield self._create_partition_metric(definition, stats_by_partition)
        for definition in metric_table.PARTITION_GAUGES:
            yield self._create_partition_metric(definition, statuses)
        yield from self._collect_process_accuracy()
        yield from self._collect_partition_accuracy(stats_by_partition)
        yield from self._collect_impression_accuracy(stats_by_partition)

    def _create_process_metric[Source](self, definition: MetricDefinition[Source], source: Source) -> Metric:
        if definition.metric_type == "histogram":
            return self._factory.create_histogram(definition.name, definition.help_text, definition.get_value(source))
        family_type = _FAMILY_TYPES[definition.metric_type]
        samples = _read_samples(definition, source)
        return self._factory.create_family(
            family_type, definition.name, definition.help_text, definition.label_names, samples
        )

    def _create_partition_metric[Source](
        self, definition: MetricDefinition[Source], sources_by_partition: Mapping[int, Source]
    ) -> Metric:
        family_type = _FAMILY_TYPES[definition.metric_type]
        samples = [
            ((partition_id, *label_values), value)
            for partition_id, source in sources_by_partition.items()
            for label_values, value in _read_samples(definition, source)
        ]
        return self._factory.create_family(
            family_type, definition.name, definition.help_text, ["partition", *definition.label_names], samples
        )

    def _create_accuracy_metrics(
        self,
        family_type: ScalarFamilyType,
        name_prefix: str,
        label_names: Sequence[str],
        rank_counts: RankCountsByLabels,
        help_suffix: str,
    ) -> Iterator[Metric]:
        """Yield the targets, the hits and the reciprocal ranks of `rank_counts`.

        They are sums and not ratios, so that a query can aggregate them over any time range and set of workers.
        """
        target_counts = [(label_values, counts.sum()) for label_values, counts in rank_counts.items()]
        yield self._factory.create_family(
            family_type, f"{name_prefix}targets", f"Events scored{help_suffix}.", label_names, target_counts
        )
        yield self._factory.create_family(
            family_type,
            f"{name_prefix}hits",
            f"Targets in the top k{help_suffix}.",
            [*label_names, "k"],
            _sum_gains(rank_counts, "hr", HIT_RATE_CUTOFFS),
        )
        yield self._factory.create_family(
            family_type,
            f"{name_prefix}reciprocal_ranks",
            f"The sum of 1/rank of targets in the top k{help_suffix}.",
            [*label_names, "k"],
            _sum_gains(rank_counts, "mrr", MRR_CUTOFFS),
        )

    def _collect_process_accuracy(self) -> Iterator[Metric]:
        monitor = self._monitor
        counters = monitor.counters
        reported_models = monitor.reported_models
        yield self._factory.create_gauge(
            "published_model",
            "1 for the model whose predictions are published.",
            ["model"],
            [((monitor.primary_model,), 1)],
        )

        counts_by_model = {
            (model,): counters.rank_counts[model_index].sum(axis=0) for model, model_index in reported_models.items()
        }
        yield from self._create_accuracy_metrics(CounterMetricFamily, "", ["model"], counts_by_model, "")

        counts_by_split = {
            (model, split): counters.rank_counts[model_index][group_mask].sum(axis=0)
            for model, model_index in reported_models.items()
            for split, group_mask in SPLIT_GROUP_MASKS.items()
        }
        yield from self._create_accuracy_metrics(
            CounterMetricFamily, "split_", ["model", "split"], counts_by_split, ", by type of target"
        )

        published_counts = counters.rank_counts[monitor.model_names.index(monitor.primary_model)].sum(axis=0)
        request_counts = counters.request_rank_counts.sum(axis=0)
        counts_by_mode = {
            (mode,): counts
            for mode, counts in group_rank_counts_by_mode(
                published_counts, request_counts, monitor.primary_model
            ).items()
        }
        yield from self._create_accuracy_metrics(
            CounterMetricFamily, "mode_", ["mode"], counts_by_mode, ", by when the prediction was made"
        )

        drift_counts = [((model,), monitor.drift_counts[model]) for model in reported_models]
        yield self._factory.create_counter(
            "drifts", f"Drops in HR@{HIT_RATE_CUTOFF} that ADWIN has detected.", ["model"], drift_counts
        )

    def _collect_partition_accuracy(self, stats_by_partition: Mapping[int, EngineStats]) -> Iterator[Metric]:
        label_names = ["partition", "model"]
        cumulative_counts = {}
        window_counts = {}
        diversity_metrics = {}
        for partition_id, stats in stats_by_partition.items():
            for model, model_index in stats.reported_models.items():
                cumulative_counts[partition_id, model] = stats.rank_counts[model_index].sum(axis=0)
                window_counts[partition_id, model] = stats.window_rank_counts[model_index]
                diversity_metrics[partition_id, model] = compute_diversity_metrics([stats], model_index)
        yield from self._create_accuracy_metrics(
            GaugeMetricFamily, "partition_", label_names, cumulative_counts, ", since the state was created"
        )
        yield from self._create_accuracy_metrics(
            GaugeMetricFamily, "window_", label_names, window_counts, ", in the sliding window"
        )
        for name, help_text in _DIVERSITY_HELP_TEXTS.items():
            samples = [(label_values, metrics[f"{name}@20"]) for label_values, metrics in diversity_metrics.items()]
            yield self._factory.create_gauge(f"{name}_ratio", help_text, label_names, samples)

    def _collect_impression_accuracy(self, stats_by_partition: Mapping[int, EngineStats]) -> Iterator[Metric]:
        label_names = ["partition", "surface", "variant"]
        totals_by_labels = {
            (partition_id, *impression_label): totals
            for partition_id, stats in stats_by_partition.items()
            for impression_label, totals in stats.impression_totals.items()
        }
        rank_counts = {label_values: totals.rank_counts for label_values, totals in totals_by_labels.items()}
        yield from self._create_accuracy_metrics(
            GaugeMetricFamily, "shown_", label_names, rank_counts, ", against the lists that the app displayed"
        )
        moment_samples = [
            ((*label_values, metric_name, moment_name), value)
            for label_values, totals in totals_by_labels.items()
            for metric_name in COMPARED_METRICS
            for moment_name, value in get_metric_moments(metric_name, totals.rank_counts, totals.moments).items()
        ]
        yield self._factory.create_gauge(
            "shown_moments",
            "Sums over users, from which a variance is computed.",
            [*label_names, "figure", "moment"],
            moment_samples,
        )


def _read_samples[Source](definition: MetricDefinition[Source], source: Source) -> MetricSamples:
    value = definition.get_value(source)
    if not definition.label_names:
        return [((), value)]
    if len(definition.label_names) == 1:
        return [((label_value,), sample_value) for label_value, sample_value in value.items()]
    return value.items()


def _sum_gains(rank_counts: RankCountsByLabels, metric_name: str, cutoffs: Sequence[int]) -> MetricSamples:
    return [
        ((*label_values, cutoff), counts @ GAINS_BY_METRIC[f"{metric_name}@{cutoff}"])
        for label_values, counts in rank_counts.items()
        for cutoff in cutoffs
    ]

"""The accuracy that clock skew, delays, duplicates and floods cost, relative to the clean log."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from nextapp.stream.metrics.accuracy import GAINS_BY_METRIC
from nextapp.stream.settings import EngineSettings
from nextapp.stream.wire.messages import Message

from tests.support.traffic import (
    HOUR_SECONDS,
    YEAR_SECONDS,
    TrafficResult,
    inject_batched_uploads,
    inject_delivery_delays,
    inject_device_clock_skew,
    inject_duplicates,
    inject_flood,
    inject_timestamp_outliers,
    replay_traffic,
    sample_second_device_mask,
)

from .common import (
    BenchmarkContext,
    print_table,
)

_MIN_USER_EVENT_COUNT = 500
_FLOOD_SIZE = 205_000

type _Rows = Iterator[tuple[str, Any]]


class _TrafficComparison:
    """Compares replays of modified traffic with a replay of the clean `events`."""

    def __init__(self, events: list[Message], settings: EngineSettings) -> None:
        self._events = events
        self._settings = settings
        self._baseline = replay_traffic(list(enumerate(events)), settings)
        self._is_last_fifth = np.arange(len(events)) >= len(events) * 4 // 5

    def generate_rows(self) -> _Rows:
        """Yield the label and the result of each scenario."""
        yield from self._measure_clock_errors()
        yield from self._measure_delays()
        yield from self._measure_duplicates()
        yield from self._measure_floods()

    def _compute_hit_rate_change(self, result: TrafficResult, mask: np.ndarray) -> float:
        """Return the change of HR@5 on the events in `mask`, in percentage points."""
        gains = GAINS_BY_METRIC["hr@5"]
        return 100 * (gains[result.ranks] - gains[self._baseline.ranks])[mask].mean()

    def _format_mrr_change(self, result: TrafficResult, mask: np.ndarray) -> str:
        gains = GAINS_BY_METRIC["mrr@10"]
        return f"{gains[result.ranks[mask]].sum() / gains[self._baseline.ranks[mask]].sum() - 1:+.2%}"

    def _measure_clock_errors(self) -> _Rows:
        _, user_indexes = np.unique([event.user for event in self._events], return_inverse=True)
        frequent_users = np.flatnonzero(np.bincount(user_indexes) >= _MIN_USER_EVENT_COUNT)
        offsets = {
            "20 hours ahead": 20 * HOUR_SECONDS,
            "ten years ahead": 10 * YEAR_SECONDS,
            "ten years behind": -10 * YEAR_SECONDS,
        }
        for label, offset_seconds in offsets.items():
            result = replay_traffic(inject_timestamp_outliers(self._events, offset_seconds), self._settings)
            worst_change = min(self._compute_hit_rate_change(result, user_indexes == index) for index in frequent_users)
            yield f"one event {label}: HR@5 of the worst hit user", f"{worst_change:+.2f}"
        for has_device_ids in (False, True):
            result = replay_traffic(inject_device_clock_skew(self._events, has_device_ids), self._settings)
            change = self._compute_hit_rate_change(result, np.ones(len(self._events), bool))
            yield f"a fast device, {'named' if has_device_ids else 'unnamed'}: HR@5", f"{change:+.2f}"

    def _measure_delays(self) -> _Rows:
        result = replay_traffic(inject_delivery_delays(self._events), self._settings)
        yield "delays: MRR@10 of the last fifth", self._format_mrr_change(result, self._is_last_fifth)
        is_live_event = ~sample_second_device_mask(self._events) & ~self._is_last_fifth
        for has_device_ids, has_arrival_times in itertools.product((False, True), repeat=2):
            traffic = inject_batched_uploads(self._events, has_device_ids, has_arrival_times)
            result = replay_traffic(traffic, self._settings)
            label = "uploads, named" if has_device_ids else "uploads, unnamed"
            if has_arrival_times:
                label += ", in Kafka"
            mrr_change = self._format_mrr_change(result, self._is_last_fifth)
            live_change = self._compute_hit_rate_change(result, is_live_event)
            yield f"{label}: MRR@10 of the last fifth; HR@5 of the live device", f"{mrr_change}; {live_change:+.2f}"

    def _measure_duplicates(self) -> _Rows:
        for has_event_ids in (False, True):
            expected = replay_traffic(inject_duplicates(self._events, 1, has_event_ids), self._settings).rankings
            actual = replay_traffic(inject_duplicates(self._events, 5000, has_event_ids), self._settings).rankings
            changed_count = sum(actual[index] != ranking for index, ranking in expected.items())
            yield f"a resend, {'with' if has_event_ids else 'without'} ids: lists changed", changed_count

    def _measure_floods(self) -> _Rows:
        leaked_item_count = self._baseline.leaked_item_count
        is_second_half = np.arange(len(self._events)) >= len(self._events) // 2
        name_functions = {"unique items": "flood {}".format, "three items": lambda index: f"flood {index % 3}"}
        for (label, get_item_name), is_spread in itertools.product(name_functions.items(), (False, True)):
            result = replay_traffic(inject_flood(self._events, _FLOOD_SIZE, get_item_name, is_spread), self._settings)
            leaked_item_count += result.leaked_item_count
            timing = "spread out" if is_spread else "at once"
            yield f"a flood of {label}, {timing}: later MRR@10", self._format_mrr_change(result, is_second_half)
        yield "listings of another's own item, with and without floods", leaked_item_count


def benchmark_irregular_traffic(context: BenchmarkContext) -> None:
    """Print the effect of each scenario on the phone datasets, or on the primary dataset if there are none."""
    names = [name for name in context.datasets if name in ("phones", "ubiqlog")] or [context.primary_dataset_name]
    columns = [
        _TrafficComparison(context.get_messages(name), context.build_settings(name)).generate_rows() for name in names
    ]
    rows = ([cells[0][0], *(value for _, value in cells)] for cells in zip(*columns, strict=True))
    print_table("Irregular traffic against the clean log; HR@5 in points", ["", *names], rows)

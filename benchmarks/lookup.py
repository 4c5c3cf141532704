"""The size and speed of the prediction table of `nextapp lookup`, filled without a broker."""

import contextlib
import random
import time
from typing import Any

from nextapp.stream.kafka.lookup.prediction_table import PredictionTable

from tests.support.prediction_records import find_unlinked_open_files, generate_prediction_batches
from tests.support.process_stats import get_process_memory_bytes

from .common import (
    BenchmarkContext,
    print_table,
    run_in_new_process,
)

_LOOKUP_COUNT = 50_000


def _measure_lookup_seconds(table: PredictionTable, user_count: int) -> float:
    """Return the mean CPU time of a lookup of a random user."""
    user_ids = [f"u{random.randrange(user_count)}" for _ in range(_LOOKUP_COUNT)]
    start_time = time.process_time()
    if not all(map(table.get_prediction, user_ids)):
        raise RuntimeError(f"the table has no prediction for one of its {user_count} users")
    return (time.process_time() - start_time) / _LOOKUP_COUNT


def _measure_table_growth(user_counts: list[int]) -> list[list[Any]]:
    rows = []
    with contextlib.closing(PredictionTable()) as table:
        for user_count in user_counts:
            initial_count = len(table)
            insert_seconds = 0.0
            for batch in generate_prediction_batches(initial_count, user_count):
                start_time = time.process_time()
                table.apply_records(0, batch)
                insert_seconds += time.process_time() - start_time
            lookup_seconds = _measure_lookup_seconds(table, user_count)
            resident_mb = round(get_process_memory_bytes("self", "VmRSS") / 1e6)
            disk_bytes = sum(path.stat().st_size for path in find_unlinked_open_files())
            insert_rate = round((user_count - initial_count) / insert_seconds)
            rows.append(
                [user_count, resident_mb, round(disk_bytes / user_count), insert_rate, f"{lookup_seconds * 1e6:.1f}"]
            )
    return rows


def benchmark_lookup_table(context: BenchmarkContext) -> None:
    """Print the table's memory, disk use, insert rate and lookup time at two sizes."""
    rows = run_in_new_process(_measure_table_growth, [200_000, 2_000_000])
    header = ["users", "resident MB", "disk bytes per user", "records per CPU second", "µs per get"]
    print_table("The table of `lookup`, with simulated lists of ten items", header, rows)

"""Simulated records of the predictions topic, for filling a PredictionTable without a broker."""

import itertools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
from nextapp.stream.kafka.client.protocols import MAX_POLL_RECORDS, RecordHeaders


class SimulatedRecord(NamedTuple):
    """An implementation of the ConsumerRecord protocol."""

    key: bytes
    value: bytes | None
    headers: RecordHeaders = None
    offset: int = 0
    timestamp: int = 0


def generate_prediction_batches(start_index: int, end_index: int) -> Iterator[list[SimulatedRecord]]:
    """Yield poll-sized batches with one ten-item prediction per user, from `u{start_index}` to before `end_index`."""
    rng = random.Random(start_index)
    rankings = [
        {
            "items": [f"com.example.app{rng.randrange(2000)}" for _ in range(10)],
            "scores": sorted((round(rng.random() / 5, 5) for _ in range(10)), reverse=True),
        }
        for _ in range(100)
    ]

    def create_record(index: int) -> SimulatedRecord:
        prediction = {
            "user": f"u{index}",
            "ts": 1.6e9 + index,
            **rankings[index % len(rankings)],
            "model": "blend",
            "source": {"partition": 0, "offset": index},
        }
        return SimulatedRecord(b"u%d" % index, msgspec.json.encode(prediction))

    for indexes in itertools.batched(range(start_index, end_index), MAX_POLL_RECORDS, strict=False):
        yield [create_record(index) for index in indexes]


def find_unlinked_open_files() -> list[Path]:
    """Return the /proc paths of this process's open files that have no name, such as SQLite's temporary files."""
    return [path for path in Path("/proc/self/fd").iterdir() if path.is_file() and not path.stat().st_nlink]

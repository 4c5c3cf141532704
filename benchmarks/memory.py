"""The size of user state in memory and on disk, and the cost of evicting users."""

import hashlib
import itertools
import statistics
import time
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nextapp.stream.engine import Engine, MessageBatch, export_user_data
from nextapp.stream.evaluation.prequential import PrequentialEvaluation
from nextapp.stream.serving.prediction_encoder import encode_predictions
from nextapp.stream.settings import MIN_MEMORY_BYTES, EngineSettings

from tests.support.process_stats import get_process_memory_bytes
from tests.support.synthetic_events import generate_synthetic_batches, train_engine_on_batches

from .common import (
    THROUGHPUT_HEADER,
    BenchmarkContext,
    print_table,
    run_in_new_process,
)

_SMALL_PRESET_PATH = Path(__file__).parents[1] / "deploy" / "small.toml"
_SAMPLE_USER_COUNT = 2000


class _PresetCost(NamedTuple):
    memory_bytes: float  # per user
    record_bytes: float  # per user
    cpu_seconds: float
    mrr: float


def _measure_preset(context: BenchmarkContext, dataset_name: str, **overrides: Any) -> _PresetCost:
    settings = context.build_settings(dataset_name, **overrides)
    evaluation = PrequentialEvaluation(context.datasets[dataset_name], settings).run()
    engine = evaluation.engines[0]
    records = engine.get_user_records(list(itertools.islice(engine.iterate_user_ids(), _SAMPLE_USER_COUNT)))
    return _PresetCost(
        memory_bytes=engine._state.get_used_user_bytes(engine.user_count) / engine.user_count,
        record_bytes=statistics.fmean(len(record) for _, record in records.values()),
        cpu_seconds=evaluation.cpu_seconds,
        mrr=float(evaluation.get_gains("blend", "mrr@10").mean()),
    )


def benchmark_small_preset(context: BenchmarkContext) -> None:
    """Print the state size, CPU time and accuracy of deploy/small.toml, relative to the default settings."""
    preset = tomllib.loads(_SMALL_PRESET_PATH.read_text())

    def measure_row(name: str) -> list[Any]:
        default = _measure_preset(context, name)
        small = _measure_preset(context, name, models=tuple(preset["models"]), options=preset["options"])
        return [
            name,
            f"{small.memory_bytes:,.0f} ({default.memory_bytes / small.memory_bytes:.1f})",
            f"{small.record_bytes:,.0f} ({default.record_bytes / small.record_bytes:.1f})",
            f"{small.cpu_seconds / default.cpu_seconds:.0%}",
            small.mrr,
            f"{small.mrr / default.mrr - 1:+.1%}",
        ]

    header = ["", "bytes in memory (times smaller)", "as a record", "share of the time", "MRR@10", "change"]
    print_table("deploy/small.toml against the defaults", header, map(measure_row, context.datasets))


def _hash_predictions(engine: Engine, batches: Iterator[MessageBatch]) -> bytes:
    """Process `batches` in `engine`, and return a hash of all encoded predictions."""
    digest = hashlib.sha256()
    for batch in batches:
        for result in engine.process_batch(batch):
            for *_, value in encode_predictions(engine, batch, result, 0, range(len(batch))):
                digest.update(value or b"")
    return digest.digest()


def _measure_user_sizes(context: BenchmarkContext) -> Iterator[list[Any]]:
    for name, dataset in context.datasets.items():
        engine = Engine(context.build_settings(name))
        expected_hash = _hash_predictions(engine, dataset.iter_batches())
        evicting_engine = Engine(context.build_settings(name, memory=MIN_MEMORY_BYTES))
        has_same_output = _hash_predictions(evicting_engine, dataset.iter_batches()) == expected_hash
        records = engine.get_user_records(list(engine.iterate_user_ids()))
        memory_sizes = [
            sum(export_user_data(user_id, *record, engine.item_overrides)["bytes"].values())
            for user_id, record in itertools.islice(records.items(), _SAMPLE_USER_COUNT)
        ]
        record_sizes = [len(record) for _, record in records.values()]
        yield [
            name,
            round(statistics.fmean(memory_sizes)),
            max(memory_sizes),
            round(statistics.fmean(record_sizes)),
            max(record_sizes),
            has_same_output,
        ]


def _measure_cache_misses(context: BenchmarkContext, user_count: int = 40_000) -> list[Any]:
    """Measure throughput when the memory budget is so small that every event loads its user from disk."""
    batches = list(generate_synthetic_batches(12 * user_count, user_count, 2000))
    warmup_batch_count = len(batches) * 10 // 12  # Ten of each user's twelve events.
    engine = train_engine_on_batches(EngineSettings(memory=64 * 10**6), batches[:warmup_batch_count])
    engine.flush_dirty_users()
    # A temporary database has no file size in the engine's statistics.
    ((file_bytes,),) = engine._user_cache.store.query(
        "select page_count * page_size from pragma_page_count, pragma_page_size"
    )
    timed_batches = batches[warmup_batch_count:]
    start_time = time.process_time()
    for batch in timed_batches:
        engine.learn_batch(batch)
    cpu_seconds = time.process_time() - start_time
    return [round(file_bytes / user_count), *context.format_throughput(sum(map(len, timed_batches)), cpu_seconds)]


def _measure_churn(event_count: int) -> list[list[Any]]:
    """Return a row after each fifth of `event_count` events, whose users and items are continuously replaced."""
    engine = Engine(EngineSettings(max_users=20_000, max_items=20_000))
    rows = []
    for batch in generate_synthetic_batches(event_count, user_count=5000, item_count=2000, churn_rate=0.02):
        engine.learn_batch(batch)
        if engine.event_count % (event_count // 5) == 0:
            resident_gb = get_process_memory_bytes("self", "VmRSS") / 1e9
            rows.append([engine.event_count, engine.user_count, engine.get_stats().item_count, f"{resident_gb:.2f}"])
    return rows


def benchmark_memory(context: BenchmarkContext) -> None:
    """Print the bytes per user, the throughput on cache misses, and the resident memory under churn."""
    print_table(
        "Bytes per user",
        ["", "in memory, mean", "most", "record, mean", "most", "the same output under `--memory 16MB`"],
        _measure_user_sizes(context),
    )
    print_table(
        "Simulated users of ten events, each event for one on disk",
        ["file bytes per user", *THROUGHPUT_HEADER],
        [_measure_cache_misses(context)],
    )
    print_table(
        "Simulated users and items under churn, with limits of 20,000",
        ["events", "users", "items", "resident GB"],
        run_in_new_process(_measure_churn, 5_000_000),
    )

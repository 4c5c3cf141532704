"""The speed of each model, of the Python API and of the commands, without a broker."""

import itertools
import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np
import polars as pl
from nextapp.models.neural.inference import GRU4Rec
from nextapp.models.registry import build_model
from nextapp.stream import Predictor
from nextapp.stream.datasets.dataset import read_dataset
from nextapp.stream.engine import Engine, MessageBatch
from nextapp.stream.settings import EngineSettings, InputSettings
from nextapp.stream.training.job import train_version

from deploy.processes import ServiceProcess
from tests.support.synthetic_events import generate_synthetic_batches, train_engine_on_batches

from .common import (
    THROUGHPUT_HEADER,
    BenchmarkContext,
    measure_command,
    measure_cpu_seconds,
    print_table,
)


def _measure_models(context: BenchmarkContext, dataset_name: str, *models: str) -> list[Any]:
    dataset = context.datasets[dataset_name]
    batches = list(dataset.iter_batches())
    settings = context.build_settings(dataset_name, models=models)
    cpu_seconds = measure_cpu_seconds(lambda: train_engine_on_batches(settings, batches))
    return context.format_throughput(len(dataset), cpu_seconds)


def _measure_neural_inference(context: BenchmarkContext) -> list[Any]:
    batch = MessageBatch.concatenate(list(context.primary_dataset.iter_batches()))
    settings = context.build_settings(context.primary_dataset_name, models=("gru4rec",))
    version = train_version("gru4rec", cast(GRU4Rec, build_model("gru4rec", {"epochs": 1})), batch, settings)

    def run_inference() -> None:
        engine = Engine(settings)
        engine.load_weights(version)
        engine.learn_batch(batch)

    return context.format_throughput(len(batch), measure_cpu_seconds(run_inference))


def benchmark_models(context: BenchmarkContext) -> None:
    """Print the engine's throughput with the default pipeline and with single models."""
    primary_name = context.primary_dataset_name

    def generate_rows() -> Iterator[list[Any]]:
        yield ["the River baseline", *context.format_throughput(1, 1 / context.river_events_per_second)]
        for name in context.datasets:
            yield [f"default pipeline, {name}", *_measure_models(context, name)]
        yield ["the engine and baselines alone", *_measure_models(context, primary_name, "recent")]
        for model in ("sr", "ct", "stan", "wime", "vstan_thesis", "wime_paper"):
            yield [f"`{model}`", *_measure_models(context, primary_name, model)]
        yield ["`sr`, `ct`, `stan` and `wime`", *_measure_models(context, primary_name, "sr", "ct", "stan", "wime")]
        yield ["`gru4rec`, inference", *_measure_neural_inference(context)]

    print_table(f"The engine, on {primary_name} unless named", ["", *THROUGHPUT_HEADER], generate_rows())


def _measure_python_api(context: BenchmarkContext) -> Iterator[list[Any]]:
    frame = context.primary_dataset.frame.select("user", "item", "ts")
    events = frame.rows()

    def learn_individually(*, should_predict: bool, has_query_time: bool = False) -> None:
        predictor = Predictor()
        for user_id, item, timestamp in events:
            predictor.learn_one(user_id, item, timestamp)
            if should_predict:
                predictor.predict(user_id, timestamp if has_query_time else None)

    workloads = {
        "`learn_one`": lambda: learn_individually(should_predict=False),
        "`learn_one` and `predict`": lambda: learn_individually(should_predict=True),
        "`learn_one` and `predict` at a time": lambda: learn_individually(should_predict=True, has_query_time=True),
        "`learn_many`": lambda: Predictor().learn_many(frame),
    }
    for label, run_workload in workloads.items():
        yield [label, *context.format_throughput(len(events), measure_cpu_seconds(run_workload, run_count=3))]


def _measure_demo_startup(context: BenchmarkContext) -> float:
    """Return the seconds until `demo` prints metrics. The first call has an empty kernel cache."""
    environment = {"NEXTAPP_CACHE": str(context.temporary_directory / "cache")}
    start_time = time.perf_counter()
    with ServiceProcess(["demo"], context.temporary_directory, environment=environment) as demo:
        demo.wait_until(lambda: "events learned" in demo.output, "the first metrics")
        return time.perf_counter() - start_time


def _measure_commands(context: BenchmarkContext) -> Iterator[list[Any]]:
    dataset_path = context.dataset_paths[context.primary_dataset_name]
    sample_path = context.temporary_directory / "sample.csv"
    context.primary_dataset.frame.select("user", "item", "ts").head(1000).write_csv(sample_path)
    output_path = context.temporary_directory / "output"
    commands = {
        "`--help`": ["--help"],
        "`evaluate`, 1,000 events": ["evaluate", sample_path],
        "`evaluate`": ["evaluate", dataset_path],
        "`evaluate --report`": ["evaluate", dataset_path, "--report", f"{output_path}.html"],
        "`inspect`": ["inspect", dataset_path],
        "`serve --input`": ["serve", "--input", dataset_path],
        "`study thesis --test-sessions 100`": [
            "study",
            "thesis",
            dataset_path,
            "--test-sessions",
            100,
            "--out",
            output_path,
        ],
        "`study wime`": ["study", "wime", dataset_path, "--out", output_path],
    }
    yield ["`demo` to its first figures, compiling", f"{_measure_demo_startup(context):.1f}"]
    yield ["`demo` to its first figures", f"{_measure_demo_startup(context):.1f}"]
    for label, arguments in commands.items():
        yield [label, f"{statistics.median(measure_command(*arguments).seconds for _ in range(3)):.2f}"]
    for model in ("ct", "wime", "vstan_thesis"):
        cost = measure_command("tune", dataset_path, "--model", model, "--out", f"{output_path}-{model}.toml")
        yield [f"`tune --model {model}`, 100 trials", f"{cost.seconds:.1f}"]


def benchmark_interfaces(context: BenchmarkContext) -> None:
    """Print the throughput of Predictor, and the wall time of each command."""
    print_table("The library", ["", *THROUGHPUT_HEADER], _measure_python_api(context))
    print_table(f"Whole commands, on {context.primary_dataset_name}", ["", "seconds"], _measure_commands(context))


def benchmark_cpu_scaling(context: BenchmarkContext) -> None:
    """Print the wall time of the parallel commands on the largest dataset, with one core and with two."""
    available_cores = sorted(os.sched_getaffinity(0))
    dataset_name = max(context.datasets, key=lambda name: len(context.datasets[name]))

    def measure_seconds(command: list[str], core_count: int) -> float:
        arguments: list[Any] = [*command, context.dataset_paths[dataset_name], "--partitions", 4]
        if "build" in command:
            arguments += ["--state", context.temporary_directory / f"{dataset_name}-{core_count}"]
        os.sched_setaffinity(0, available_cores[:core_count])  # The command inherits the affinity.
        try:
            return measure_command(*arguments).seconds
        finally:
            os.sched_setaffinity(0, available_cores)

    def measure_row(command: list[str]) -> list[Any]:
        one_core_seconds = measure_seconds(command, 1)
        two_core_seconds = measure_seconds(command, 2)
        label = f"`{' '.join(command)}`, {dataset_name}"
        return [
            label,
            f"{one_core_seconds:.1f}",
            f"{two_core_seconds:.1f}",
            f"{one_core_seconds / two_core_seconds:.2f}",
        ]

    rows = map(measure_row, [["evaluate"], ["state", "build"]])
    print_table("Seconds with four partitions, from start to exit", ["", "one core", "two", "ratio"], rows)


def _write_synthetic_file(path: Path, row_count: int) -> None:
    """Write `row_count` events. The name of `path` selects the file format, the time format and the extra columns."""
    frame = pl.concat(
        pl.DataFrame({"user": batch.users, "ts": batch.rows["time"].astype(np.int64), "item": batch.items})
        for batch in generate_synthetic_batches(row_count, user_count=1000, item_count=1000)
    )
    if "iso" in path.name:
        frame = frame.with_columns(pl.from_epoch("ts").dt.to_string("%Y-%m-%dT%H:%M:%SZ"))
    if "context" in path.name:
        frame = frame.with_columns(session=pl.col("ts") // 3000, wifi=pl.col("ts") // 30_000 % 3)
    writers = {".csv": frame.write_csv, ".jsonl": frame.write_ndjson, ".parquet": frame.write_parquet}
    writers[path.suffix](path)


def benchmark_file_formats(context: BenchmarkContext) -> None:
    """Print the time and peak memory of `evaluate` for each file format, and the fraction spent on reading."""

    def measure_row(row_count: int, file_name: str) -> list[Any]:
        path = context.temporary_directory / file_name
        context_columns = ("wifi",) if "context" in file_name else ()
        _write_synthetic_file(path, row_count)
        start_time = time.perf_counter()
        for _ in read_dataset([path], InputSettings(context=context_columns), EngineSettings()).iter_batches():
            pass
        read_seconds = time.perf_counter() - start_time
        cost = measure_command("evaluate", path, *(f"--context={name}" for name in context_columns))
        path.unlink()
        return [
            row_count,
            file_name,
            f"{cost.seconds:.1f}",
            f"{read_seconds / cost.seconds:.0%}",
            round(cost.peak_memory_mb),
        ]

    file_names = ["epoch.csv", "epoch.jsonl", "epoch.parquet", "sessions-and-context.csv", "iso.csv"]
    cases = [*((10**6, file_name) for file_name in file_names), (10**7, "iso.csv")]
    header = ["rows", "file", "seconds", "share spent reading", "peak MB"]
    print_table("`evaluate` on simulated files of 1,000 users", header, itertools.starmap(measure_row, cases))


def _measure_event_microseconds(event_count: int = 200_000, user_count: int = 1000, item_count: int = 1000) -> float:
    batches = list(generate_synthetic_batches(event_count, user_count, item_count))
    cpu_seconds = measure_cpu_seconds(lambda: train_engine_on_batches(EngineSettings(), batches), run_count=2)
    return cpu_seconds / event_count * 1e6


def benchmark_input_scaling(context: BenchmarkContext) -> None:
    """Print the CPU time per event with ten times the users, the items or the events."""
    cases = {
        "10 times the users": {"user_count": 10_000},
        "10 times the items": {"item_count": 10_000},
        "10 times the events": {"event_count": 2_000_000},
    }

    def generate_rows() -> Iterator[list[Any]]:
        baseline = _measure_event_microseconds()
        yield ["200,000 events, 1,000 users, 1,000 items", f"{baseline:.1f}", "1"]
        for label, sizes in cases.items():
            microseconds = _measure_event_microseconds(**sizes)
            yield [label, f"{microseconds:.1f}", f"{microseconds / baseline:.2f}"]

    print_table("The default pipeline as simulated input grows", ["", "µs per event", "ratio"], generate_rows())

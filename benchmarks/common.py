"""The datasets, measurement functions and table output that all benchmarks share."""

import collections
import contextlib
import dataclasses
import functools
import multiprocessing
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from nextapp.stream.datasets.dataset import Dataset, read_dataset
from nextapp.stream.datasets.readers import derive_user_ids, find_dataset_files
from nextapp.stream.reports.document import format_cell
from nextapp.stream.settings import EngineSettings, InputSettings
from nextapp.stream.wire.messages import Message
from river import naive_bayes

from deploy.broker import LocalBroker
from deploy.processes import NEXTAPP_COMMAND
from tests.support.process_stats import get_process_memory_bytes

THROUGHPUT_HEADER = ("events/s", "µs per event", "R")
_SESSION_GAP_SECONDS_BY_KEYWORD = {"checkins": 86400.0, "music": 1800.0}  # The keyword is part of a dataset's name.
_DEFAULT_SESSION_GAP_SECONDS = 300.0
_PREFERRED_PRIMARY_DATASET = "phones"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a Markdown table with `title` and `header`. Each of `rows` is printed as soon as it is generated."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(format_cell, row))} |", flush=True)


def measure_cpu_seconds(function: Callable[[], Any], run_count: int = 5) -> float:
    """Return the median CPU time of `run_count` calls of `function`, after one warm-up call."""
    function()
    durations = []
    for _ in range(run_count):
        start_time = time.process_time()
        function()
        durations.append(time.process_time() - start_time)
    return statistics.median(durations)


class CommandCost(NamedTuple):
    """The wall time and the peak resident memory of a command."""

    seconds: float
    peak_memory_mb: float


def measure_command(*arguments: Any) -> CommandCost:
    """Run nextapp with `arguments` and return its cost. Raise RuntimeError if it fails."""
    start_time = time.perf_counter()
    peak_bytes = 0
    command = [*NEXTAPP_COMMAND, *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    while True:
        # The peak is polled because the value from wait4 can be the parent's, inherited through fork.
        peak_bytes = max(peak_bytes, get_process_memory_bytes(process.pid))
        with contextlib.suppress(subprocess.TimeoutExpired):
            _, stderr = process.communicate(timeout=0.05)
            if process.returncode:
                raise RuntimeError(f"{command} failed with exit code {process.returncode}:\n{stderr.decode()}")
            return CommandCost(time.perf_counter() - start_time, peak_bytes / 1e6)


def run_in_new_process[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function` with `arguments` in a spawned process, whose memory use excludes that of earlier benchmarks."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def _run_river_baseline(events: Sequence[tuple[Any, ...]]) -> None:
    """Score, learn and rank each (user, timestamp, item) of `events` with one naive Bayes model per user."""
    models = collections.defaultdict(naive_bayes.MultinomialNB)
    user_states = {}
    for user_id, timestamp, item in events:
        recent_items, previous_features, ranking = user_states.get(user_id, (("", "", ""), None, []))
        if previous_features:
            _ = item in ranking and ranking.index(item)  # Includes the cost of scoring, as the engine's time does.
            models[user_id].learn_one(previous_features, item)
        recent_items = (item, *recent_items[:2])
        features: Any = {f"{lag}{name}": 1 for lag, name in enumerate(recent_items)}
        features[f"hour {timestamp // 3600 % 24}"] = 1
        probabilities = models[user_id].predict_proba_one(features)
        ranking = sorted(probabilities, key=probabilities.__getitem__, reverse=True)[:10]
        user_states[user_id] = (recent_items, features, ranking)


@dataclasses.dataclass
class BenchmarkContext:
    """The datasets in `dataset_directory`, loaded on first use, and a `temporary_directory` for output files."""

    dataset_directory: Path
    temporary_directory: Path

    @functools.cached_property
    def dataset_paths(self) -> dict[str, str]:
        """The path of each dataset by name. The primary dataset is first."""
        names_by_path = derive_user_ids(find_dataset_files([self.dataset_directory]))
        paths = {name: path for path, name in names_by_path.items()}
        return {name: paths[name] for name in sorted(paths, key=lambda name: name != _PREFERRED_PRIMARY_DATASET)}

    @functools.cached_property
    def datasets(self) -> dict[str, Dataset]:
        """The datasets by name."""
        return {
            name: read_dataset([path], InputSettings(), self.build_settings(name))
            for name, path in self.dataset_paths.items()
        }

    @property
    def primary_dataset_name(self) -> str:
        """The name of the dataset on which speed is measured."""
        return next(iter(self.dataset_paths))

    @property
    def primary_dataset(self) -> Dataset:
        """The dataset on which speed is measured."""
        return self.datasets[self.primary_dataset_name]

    @functools.cached_property
    def primary_events(self) -> list[Message]:
        """The messages of the primary dataset."""
        return self.get_messages(self.primary_dataset_name)

    def get_messages(self, dataset_name: str) -> list[Message]:
        """Return the messages of the dataset `dataset_name` in order."""
        return [message for batch in self.datasets[dataset_name].iter_messages() for message in batch]

    def create_broker(self) -> LocalBroker:
        """Return a broker with a new data directory. The caller starts it."""
        return LocalBroker(self.temporary_directory / f"kafka-{time.time_ns()}")

    def build_settings(self, dataset_name: str, **overrides: Any) -> EngineSettings:
        """Return the settings for `dataset_name`. Repeats are kept, because the reference logs are already merged."""
        session_gap = next(
            (seconds for keyword, seconds in _SESSION_GAP_SECONDS_BY_KEYWORD.items() if keyword in dataset_name),
            _DEFAULT_SESSION_GAP_SECONDS,
        )
        return EngineSettings(session_gap=session_gap, repeats="keep", **overrides)

    @functools.cached_property
    def river_events_per_second(self) -> float:
        """R, the machine-independent unit of throughput: the River baseline's events per CPU second."""
        events = self.primary_dataset.frame.select("user", "ts", "item").rows()
        start_time = time.process_time()
        _run_river_baseline(events)
        return len(events) / (time.process_time() - start_time)

    def format_throughput(self, event_count: int, seconds: float) -> list[Any]:
        """Return the cells of THROUGHPUT_HEADER for `event_count` events in `seconds`."""
        events_per_second = event_count / seconds
        return [
            round(events_per_second),
            f"{1e6 / events_per_second:.2f}",
            f"{events_per_second / self.river_events_per_second:.1f}",
        ]

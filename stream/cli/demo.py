"""`nextapp demo`: the whole pipeline in one process, with the live page."""

import functools
import itertools
import logging
import threading
import time
from collections.abc import Iterable, Iterator

from rich.console import Group, RenderableType
from rich.live import Live

from ..datasets.simulator import simulate_messages
from ..engine import Engine, MessageBatch, Outcome, warm_up
from ..metrics.accuracy import PRIMARY_METRICS, compute_metrics
from ..monitoring.monitor import WorkerMonitor
from ..monitoring.user_activity import UserActivityTracker
from ..options import AuthSettings, DemoOptions, RetrainingOptions
from ..serving.app import run_worker_http_server
from ..serving.batch_processor import BatchProcessor
from ..settings import EngineSettings, HttpSettings, TrainingSettings
from ..training.in_process import InProcessTrainer, resolve_training_settings
from ..wire.messages import Message
from . import terminal
from .parser import ParsedArgs
from .shutdown import handle_shutdown_signals
from .terminal import print_status, stdout_console

_BATCH_INTERVAL_SECONDS = 0.02
_MAX_BATCH_SIZE = 20_000
_MAX_CATCH_UP_SECONDS = 1.0
_FIRST_REFRESH_SECONDS = 0.1
_TERMINAL_REFRESH_SECONDS = 0.25
_PIPE_REFRESH_SECONDS = 5.0


def run_demo(args: ParsedArgs) -> None:
    """Process simulated events, or the log in `args`, at a fixed rate while serving HTTP."""
    options = args[DemoOptions]
    settings, training_settings = resolve_training_settings(
        args[EngineSettings], args[TrainingSettings], is_requested=args[RetrainingOptions].neural
    )
    trainer = InProcessTrainer(settings, training_settings) if training_settings else None
    dataset = terminal.load_dataset_from_args(args) if args.positionals else None
    if dataset:
        source_label = ", ".join(args.positionals)
        messages = itertools.chain.from_iterable(dataset.iter_messages())
    else:
        source_label = f"{options.people} simulated people"
        messages = simulate_messages(options.people, options.days, options.seed, include_signals=True)
    warm_up(settings)
    engine = Engine(settings, trainer.load_version) if trainer else Engine(settings)
    monitor = WorkerMonitor(engine)
    monitor.activity_tracker = UserActivityTracker()
    monitor.is_ready = True
    monitor.disable_liveness_timeout()
    if dataset:
        monitor.record_skipped_rows(dataset.read_statistics)
    # Drift warnings would break up the leaderboard, and the live page shows them.
    logging.getLogger(BatchProcessor.__module__).setLevel(logging.ERROR)
    processor = BatchProcessor(engine, 0, monitor)
    processor.status.is_serving = True

    server = run_worker_http_server(
        monitor,
        settings,
        args[HttpSettings].listen,
        args[AuthSettings].token,
        allow_port_fallback=True,
        source_label=source_label,
    )
    with server as (url, _), handle_shutdown_signals() as stop_event:
        print_status(f"The live page is at {url} and metrics are at {url}/metrics. Ctrl-C stops.")
        batches = map(MessageBatch.from_messages, _throttle_messages(messages, options.rate, stop_event))
        _process_with_leaderboard(
            processor, trainer.interleave_announcements(batches) if trainer else batches, source_label
        )
        monitor.is_finished = True
        if not (options.exit or stop_event.is_set()):
            print_status("That was the last event. The page stays up until Ctrl-C.")
            stop_event.wait()


def _process_with_leaderboard(processor: BatchProcessor, batches: Iterable[MessageBatch], source_label: str) -> None:
    with Live(console=stdout_console, auto_refresh=False) as live:
        if stdout_console.is_terminal:
            display = functools.partial(live.update, refresh=True)
            refresh_interval = _TERMINAL_REFRESH_SECONDS
        else:
            display = stdout_console.print
            refresh_interval = _PIPE_REFRESH_SECONDS
        next_refresh_time = time.monotonic() + _FIRST_REFRESH_SECONDS
        offset = 0
        for batch in batches:
            processor.process_batch(batch, range(offset, offset + len(batch)))
            offset += len(batch)
            if time.monotonic() >= next_refresh_time:
                display(_render_leaderboard(processor.engine, source_label))
                next_refresh_time = time.monotonic() + refresh_interval
        display(_render_leaderboard(processor.engine, source_label))


def _throttle_messages(
    messages: Iterable[Message], messages_per_second: float, stop_event: threading.Event
) -> Iterator[list[Message]]:
    batch_size = int(min(max(messages_per_second * _BATCH_INTERVAL_SECONDS, 1), _MAX_BATCH_SIZE))
    message_iterator = iter(messages)
    next_batch_time = time.monotonic()
    while not stop_event.wait(max(next_batch_time - time.monotonic(), 0)):
        batch = list(itertools.islice(message_iterator, batch_size))
        if not batch:
            return
        # The cap keeps a long pause, such as a training round, from being followed by a burst.
        next_batch_time = max(next_batch_time, time.monotonic() - _MAX_CATCH_UP_SECONDS)
        next_batch_time += len(batch) / messages_per_second
        yield batch


def _render_leaderboard(engine: Engine, source_label: str) -> RenderableType:
    stats = engine.get_stats()
    total_rank_counts = stats.rank_counts.sum(axis=1)
    metrics_by_model = {}
    for model_name, model_index in engine.reported_models.items():
        window_metrics = compute_metrics(stats.window_rank_counts[model_index])
        metrics_by_model[model_name] = compute_metrics(total_rank_counts[model_index]) | {
            "recent HR@5": window_metrics["hr@5"],
            "recent MRR@10": window_metrics["mrr@10"],
        }
    learned_count = int(stats.outcome_counts[Outcome.LEARNED])
    heading = f"\n{terminal.escape_unprintable(source_label)}: {learned_count:,} events learned, published mode\n"
    metric_names = (*PRIMARY_METRICS, "recent HR@5", "recent MRR@10")
    return Group(heading, terminal.build_leaderboard(metrics_by_model, engine.primary_model, metric_names))

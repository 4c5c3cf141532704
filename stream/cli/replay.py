"""`nextapp replay`: produces a log, or simulated events, to the events topic."""

import itertools
import math

from ..datasets.replay_rate import throttle_replay
from ..datasets.simulator import simulate_messages
from ..errors import NextappError
from ..kafka.client.cluster import connect_cluster
from ..kafka.replay import replay_messages
from ..options import ReplayOptions
from ..settings import KafkaSettings, PartitionSettings
from . import terminal
from .parser import ParsedArgs
from .shutdown import handle_shutdown_signals

_SIMULATED_DAY_COUNT = 730
_SIMULATED_BATCH_SIZE = 1000


def run_replay(args: ParsedArgs) -> None:
    """Send the events that `args` selects, at the requested speed, and print how many were sent."""
    options = args[ReplayOptions]
    speed = math.inf if options.speed == "max" else float(options.speed.rstrip("x"))
    if options.simulate == bool(args.positionals):
        raise NextappError("replay needs a log, or --simulate")
    with connect_cluster(args[KafkaSettings]) as cluster:
        dataset = terminal.load_dataset_from_args(args) if args.positionals else None
        if dataset:
            batches = dataset.iter_messages()
        else:
            messages = simulate_messages(day_count=_SIMULATED_DAY_COUNT, include_signals=True)
            batches = map(list, itertools.batched(messages, _SIMULATED_BATCH_SIZE, strict=False))
        with (
            handle_shutdown_signals() as stop_event,
            terminal.show_progress(len(dataset) if dataset else None, "sending") as advance_progress,
        ):
            sent_count = replay_messages(
                cluster,
                throttle_replay(batches, speed, options.max_wait, stop_event),
                partition_count=args[PartitionSettings].partitions,
                partitioner=args[PartitionSettings].partitioner,
                should_append=options.append,
                stop_event=stop_event,
                on_sent=advance_progress,
            )
    if not dataset:
        terminal.print_status(f"{sent_count:,} simulated events sent")
        return
    outcome_counts = {
        f"sent to {args[KafkaSettings].events_topic}": sent_count,
        "not sent": len(dataset) - sent_count,
        "filtered": dataset.read_statistics.filtered_count,
        "rejected": dataset.read_statistics.rejected_count,
    }
    terminal.print_status(terminal.format_outcome_counts(dataset.read_statistics.row_count, outcome_counts))

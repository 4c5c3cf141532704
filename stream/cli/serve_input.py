"""`nextapp serve --input`: processes files or standard input, and writes predictions to standard output."""

import contextlib
import io
import math
import sys
import threading
from collections.abc import Generator, Iterator

from ..datasets.stdin_reader import StdinReader
from ..engine import Engine, MessageBatch, Outcome, label_outcome_counts, warm_up
from ..errors import NextappError
from ..monitoring.monitor import WorkerMonitor
from ..options import ServeOptions
from ..serving.batch_processor import BatchProcessor
from ..serving.file_checkpoint import FileInputCheckpointer
from ..settings import DeploymentSettings, EngineSettings, InputSettings, PartitionSettings
from ..state.checkpoint import SourcePosition
from ..wire.decoder import MessageDecoder
from ..wire.messages import Message, encode_message
from . import terminal
from .parser import ParsedArgs
from .shutdown import handle_shutdown_signals

_MAX_PRINTED_REJECTIONS = 100
_FILE_BATCH_SIZE = 4096


def serve_input(args: ParsedArgs, engine: Engine, monitor: WorkerMonitor, url: str) -> None:
    """Run `engine` on the input in `args`, counting in `monitor`, whose HTTP server is at `url`."""
    if args[PartitionSettings].partitions > 1:
        raise NextappError("serve --input runs one partition; evaluate takes --partitions")
    deployment = args[DeploymentSettings]
    checkpointer = FileInputCheckpointer(deployment, engine) if deployment.state else None
    position = checkpointer.source_position if checkpointer else SourcePosition()
    offset = position.offset or 0
    processor = BatchProcessor(engine, 0, monitor, position.erased_below)
    warm_up(engine.settings)
    terminal.print_status(f"Metrics and the live page are at {url}")
    processor.status.is_serving = True
    monitor.is_ready = True
    monitor.disable_liveness_timeout()
    with contextlib.ExitStack() as stack:
        if checkpointer:
            stack.callback(checkpointer.close)
        stack.callback(monitor.unregister_partition, 0)
        stop_event = stack.enter_context(handle_shutdown_signals())
        batches = stack.enter_context(contextlib.closing(_read_batches(args, monitor, checkpointer, stop_event)))
        for batch in batches:
            if len(batch):
                predictions = processor.process_batch(batch, range(offset, offset + len(batch)))
                lines = ((value or _encode_tombstone(user_id)) + b"\n" for user_id, _, value in predictions)
                sys.stdout.buffer.write(b"".join(lines))
                sys.stdout.buffer.flush()
                offset += len(batch)
            if checkpointer:
                checkpointer.record_batch(batch, processor, offset)
            if stop_event.is_set():
                break
        if checkpointer:
            checkpointer.save_checkpoint()
    outcome_counts = label_outcome_counts(monitor.outcome_counts)
    terminal.print_status(terminal.format_outcome_counts(sum(outcome_counts.values()), outcome_counts))
    terminal.print_corrections(monitor.correction_counts)


def _encode_tombstone(user_id: str) -> bytes:
    return encode_message(Message("forget", user_id))


def _read_batches(
    args: ParsedArgs, monitor: WorkerMonitor, checkpointer: FileInputCheckpointer | None, stop_event: threading.Event
) -> Generator[MessageBatch]:
    """Stream JSON messages from standard input as they arrive. Any other input is read whole, as a log."""
    paths = args[ServeOptions].input
    if paths == ("-",) and args[InputSettings] == InputSettings():
        reader = StdinReader(sys.stdin.fileno(), stop_event)
        if reader.is_message_stream():
            yield from _decode_message_stream(reader, args[EngineSettings], monitor)
            return
        # The reader has consumed the start of the input, so the log is read from its buffer.
        sys.stdin = io.TextIOWrapper(io.BufferedReader(io.BytesIO(reader.read_remaining())))
    dataset = terminal.load_dataset_from_args(args, paths)
    monitor.record_skipped_rows(dataset.read_statistics)
    if checkpointer and "-" not in paths:
        dataset = checkpointer.skip_processed_rows(dataset)
    yield from dataset.iter_batches(_FILE_BATCH_SIZE)


def _decode_message_stream(
    reader: StdinReader, settings: EngineSettings, monitor: WorkerMonitor
) -> Iterator[MessageBatch]:
    decoder = MessageDecoder(settings)
    line_count = 0
    for lines in reader.iter_line_batches(settings.max_record_bytes):
        line_indices = [index for index, line in enumerate(lines) if line.strip()]
        messages, _, rejections = decoder.decode_batch((lines[index], math.inf) for index in line_indices)
        printable_count = max(_MAX_PRINTED_REJECTIONS - int(monitor.outcome_counts[Outcome.REJECTED]), 0)
        for record_index, error in rejections[:printable_count]:
            terminal.print_status(f"rejected: line {line_count + line_indices[record_index] + 1}: {error.detail}")
        monitor.record_skipped_messages([error.reason for _, error in rejections])
        monitor.record_dropped_fields(decoder.dropped_field_counts)
        line_count += len(lines)
        yield MessageBatch.from_messages(messages)

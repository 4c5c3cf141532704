"""Injects faults into a group of workers, and compares their output with a fault-free run of the same topic."""

import collections
import contextlib
import dataclasses
import itertools
import random
import resource
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from nextapp.stream.datasets.simulator import simulate_messages
from nextapp.stream.engine import Engine, MessageBatch
from nextapp.stream.kafka.client.protocols import get_timestamp_seconds
from nextapp.stream.serving.prediction_encoder import encode_predictions
from nextapp.stream.settings import EngineSettings
from nextapp.stream.wire.decoder import MessageDecoder
from nextapp.stream.wire.messages import Message

from deploy.broker import LocalBroker
from deploy.processes import ServiceProcess, wait_until

from .deployment import LocalDeployment
from .process_stats import get_process_memory_bytes

_WORKER_COUNT = 2
_BATCHES_PER_SECOND = 20
_MAX_TRAFFIC_SECONDS = 1800
# The time for SIGSTOP to take effect, and for a request that was already sent to complete.
_SUSPEND_DELAY_SECONDS = 0.05
_RECOVERY_SECONDS = 3

type Fault = Callable[[FaultInjectionRun], None]


@dataclasses.dataclass
class ConsistencyReport:
    """The differences between a deployment's predictions and final state, and those of a fault-free run."""

    expected_count: int = 0
    missing_count: int = 0
    mismatch_count: int = 0
    duplicate_count: int = 0
    has_matching_state: bool = True
    peak_memory_mb: float = 0
    fault_counts: dict[str, int] = dataclasses.field(default_factory=dict)

    @property
    def is_consistent(self) -> bool:
        """Whether there are predictions, each was published exactly once, and the final state matches."""
        return (
            self.expected_count > 0
            and self.missing_count == self.mismatch_count == self.duplicate_count == 0
            and self.has_matching_state
        )


def _summarize_state(engine: Engine) -> tuple[Any, ...]:
    user_ids = sorted(engine.iterate_user_ids())
    return engine.get_counters().rank_counts.tolist(), engine.user_count, engine.get_current_predictions(user_ids)


def _create_default_engine() -> Engine:
    return Engine(EngineSettings())


def verify_against_reference(
    deployment: LocalDeployment, new_engine: Callable[[], Engine] = _create_default_engine
) -> ConsistencyReport:
    """Replay each partition through `new_engine()`, and compare the predictions and the state with `deployment`'s.

    The workers must have consumed the events topic and shut down gracefully.
    """
    records_by_partition = collections.defaultdict(list)
    for partition, record in deployment.read_records(deployment.kafka_settings.events_topic):
        records_by_partition[partition].append(record)
    predictions_by_source = collections.defaultdict(list)
    for _, record in deployment.read_records(deployment.kafka_settings.predictions_topic):
        if record.value:
            source = msgspec.json.decode(record.value)["source"]
            predictions_by_source[source["partition"], source["offset"]].append(record.value)

    report = ConsistencyReport(duplicate_count=sum(len(values) - 1 for values in predictions_by_source.values()))
    for partition, records in records_by_partition.items():
        engine = new_engine()
        engine.partition_id = partition
        decoder = MessageDecoder(engine.settings)
        offsets = [record.offset for record in records]
        batch = MessageBatch.from_messages(
            [decoder.decode(record.value, get_timestamp_seconds(record)) for record in records]
        )
        for result in engine.process_batch(batch):
            for _, offset, expected in encode_predictions(engine, batch, result, partition, offsets):
                if expected:
                    actual_values = predictions_by_source.pop((partition, offset), [])
                    report.expected_count += 1
                    if not actual_values:
                        report.missing_count += 1
                    report.mismatch_count += sum(actual != expected for actual in actual_values)
        restored_engine = deployment.checkpoint_store.apply_to_latest(
            partition, lambda checkpoint: checkpoint.restore(new_engine())
        )
        if not restored_engine or _summarize_state(restored_engine) != _summarize_state(engine):
            report.has_matching_state = False
    report.mismatch_count += len(predictions_by_source)  # The reference run did not produce the remaining ones.
    return report


def stop_worker(worker: ServiceProcess) -> None:
    """Shut `worker` down gracefully, and raise RuntimeError unless it exits with code 0."""
    exit_code = worker.stop()
    if exit_code:
        raise RuntimeError(f"a worker exited with code {exit_code} during graceful shutdown:\n{worker.output}")


class FaultInjectionRun:
    """Two workers of `deployment` that receive simulated events while a fault is injected.

    Their memory budget is too small for all users, so they evict continuously. `flags` are additional worker flags.
    """

    def __init__(
        self, deployment: LocalDeployment, broker: LocalBroker, events_per_second: int = 1000, flags: Sequence[Any] = ()
    ) -> None:
        self.deployment = deployment
        self.broker = broker
        self.rng = random.Random(0)
        self.fault_counts: collections.Counter[str] = collections.Counter()
        self._events_per_second = events_per_second
        self._worker_flags = ("--snapshot-every", "1s", "--memory", "16MB", *flags)
        self._peak_memory_bytes = 0
        self._stop_traffic = threading.Event()
        self.workers = [self.start_worker() for _ in range(_WORKER_COUNT)]

    def start_worker(self, *flags: Any) -> ServiceProcess:
        """Start a worker with the additional `flags`. The caller adds it to `workers`."""
        return self.deployment.start_worker(*self._worker_flags, *flags)

    def _generate_batches(self) -> Iterator[list[Message]]:
        """Yield equal numbers of events of frequent and of infrequent users, and sample the workers' memory."""
        frequent_events = simulate_messages(user_count=200, day_count=3650)
        infrequent_events = (
            Message("event", f"visitor {index % 3000}", 1.6e9 + index, f"item {index % 31}")
            for index in itertools.count()
        )
        half_batch_size = self._events_per_second // (2 * _BATCHES_PER_SECOND)
        for _ in range(_BATCHES_PER_SECOND * _MAX_TRAFFIC_SECONDS):
            yield [
                *itertools.islice(frequent_events, half_batch_size),
                *itertools.islice(infrequent_events, half_batch_size),
            ]
            for worker in list(self.workers):  # Another thread modifies the list.
                self._peak_memory_bytes = max(self._peak_memory_bytes, get_process_memory_bytes(worker.popen.pid))
            if self._stop_traffic.wait(1 / _BATCHES_PER_SECOND):
                return

    def run(self, inject_fault: Fault, new_engine: Callable[[], Engine] = _create_default_engine) -> ConsistencyReport:
        """Call `inject_fault` under traffic, drain and stop the workers, and verify them against `new_engine()`."""
        self.deployment.wait_for_rebalance(*self.workers)
        producer = threading.Thread(target=self.deployment.send_batches, args=(self._generate_batches(),), daemon=True)
        producer.start()
        try:
            wait_until(
                lambda: any(entry.offset for entry in self.deployment.checkpoint_store.list_checkpoints()),
                "a checkpoint with a nonzero offset",
            )
            inject_fault(self)
            time.sleep(1)
        finally:
            self._stop_traffic.set()
            producer.join(120)
        last_worker, *other_workers = self.workers
        self.deployment.wait_until_consumed(last_worker.wait_until_ready())
        for worker in other_workers:
            stop_worker(worker.wait_until_ready())
        self.deployment.wait_for_rebalance(last_worker)
        stop_worker(last_worker.wait_until_ready())
        return dataclasses.replace(
            verify_against_reference(self.deployment, new_engine),
            peak_memory_mb=self._peak_memory_bytes / 1e6,
            fault_counts=dict(self.fault_counts),
        )

    def kill_workers(self, *workers: ServiceProcess) -> None:
        """Send SIGKILL to `workers`, which must still be running, and remove them from this run."""
        for worker in workers:
            if worker.popen.poll() is not None:
                raise RuntimeError(f"a worker exited unexpectedly:\n{worker.output}")
            worker.popen.kill()
        for worker in workers:
            worker.popen.wait()
            self.workers.remove(worker)
        self.fault_counts["kills"] += len(workers)


@contextlib.contextmanager
def suspend_processes(*processes: Any) -> Iterator[None]:
    """Suspend the Popen objects `processes` with SIGSTOP inside the context."""
    for process in processes:
        process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for process in processes:
            process.send_signal(signal.SIGCONT)


def kill_workers_when(workers: Sequence[ServiceProcess], condition: Callable[[], Any], description: str) -> None:
    """Send SIGKILL to `workers` while `condition` is true. It is checked again after they have been suspended."""

    def try_kill() -> bool:
        if not condition():
            return False
        with suspend_processes(*(worker.popen for worker in workers)):
            time.sleep(_SUSPEND_DELAY_SECONDS)
            if not condition():
                return False
            for worker in workers:
                worker.popen.kill()
        return True

    wait_until(try_kill, description, poll_interval_seconds=0.0002)
    for worker in workers:
        worker.popen.wait()
    if not condition():
        raise RuntimeError(f"the condition was false after the workers were killed: {description}")


def find_uncommitted_checkpoint_files(deployment: LocalDeployment) -> set[str]:
    """Return the paths of the checkpoint files that are newer than their partition's latest manifest."""
    files = deployment.checkpoint_store.list_files()
    # The first three fields of an entry order the checkpoints.
    latest_keys = {entry.partition: entry[:3] for entry in reversed(files) if entry.is_manifest}
    return {entry.path for entry in files if entry[:3] > latest_keys.get(entry.partition, ())}


def _kill_at_random_time(trial: FaultInjectionRun) -> None:
    time.sleep(trial.rng.uniform(0.2, 4))
    trial.kill_workers(trial.rng.choice(trial.workers))


def _kill_during_checkpoint(trial: FaultInjectionRun) -> None:
    existing_files = find_uncommitted_checkpoint_files(trial.deployment)
    workers = list(trial.workers)
    kill_workers_when(
        workers, lambda: find_uncommitted_checkpoint_files(trial.deployment) - existing_files, "a checkpoint"
    )
    trial.workers.clear()
    trial.fault_counts.update({"kills": len(workers), "mid-checkpoint": 1})


def _kill_during_eviction(trial: FaultInjectionRun) -> None:
    trial.kill_workers(*trial.workers)
    disk_directory = trial.deployment.directory / f"disk-{trial.fault_counts['kills']}"
    # A ready worker that takes no checkpoints writes to its SQLite files only to evict users.
    worker = trial.start_worker("--snapshot-every", "1000s", "--disk", disk_directory)
    trial.deployment.wait_for_rebalance(worker)
    journals = list(disk_directory.rglob("*-journal"))
    kill_workers_when([worker], lambda: any(journal.stat().st_size for journal in journals), "an eviction")
    trial.fault_counts.update({"kills": 1, "mid-eviction": 1})


def _kill_during_restore(trial: FaultInjectionRun) -> None:
    worker = trial.start_worker()
    trial.workers.append(worker)
    wait_until(lambda: "partition assigned" in worker.output, "a restore to begin", poll_interval_seconds=0.0005)
    trial.kill_workers(worker)
    restored_count = worker.output.count("partition restored") + worker.output.count("partition initialized")
    if worker.output.count("partition assigned") > restored_count:
        trial.fault_counts["mid-restore"] += 1


def _replace_worker_gracefully(trial: FaultInjectionRun) -> None:
    trial.workers.append(trial.start_worker().wait_until_ready())
    stop_worker(trial.workers.pop(0).wait_until_ready())
    trial.fault_counts["graceful shutdowns"] += 1


def make_kill_fault(kill_count: int) -> Fault:
    """Return a fault that kills at least `kill_count` workers, and also replaces workers gracefully.

    The kills happen at random times, and during checkpoints, evictions and restores.
    """
    fault_sequence = [
        _kill_during_checkpoint,
        _kill_during_restore,
        _replace_worker_gracefully,
        _kill_at_random_time,
        _kill_during_eviction,
        _kill_at_random_time,
        _kill_at_random_time,
    ]

    def inject_kills(trial: FaultInjectionRun) -> None:
        for inject_fault in itertools.cycle(fault_sequence):
            if trial.fault_counts["kills"] >= kill_count:
                return
            inject_fault(trial)
            trial.workers += [trial.start_worker() for _ in range(_WORKER_COUNT - len(trial.workers))]

    return inject_kills


def inject_broker_restart(trial: FaultInjectionRun) -> None:
    """Restart the broker while transactions are open.

    The workers are suspended during the shutdown so that no transaction is completing: Kafka can lose the end marker
    of a transaction in a partition that has no leader.
    """
    with suspend_processes(*(worker.popen for worker in trial.workers)):
        time.sleep(0.5)
        trial.broker.stop()
    trial.broker.start()
    time.sleep(_RECOVERY_SECONDS)


def _freeze_process(process: Any, seconds: float) -> None:
    with suspend_processes(process):
        time.sleep(seconds)
    time.sleep(_RECOVERY_SECONDS)


def make_broker_freeze_fault(seconds: float) -> Fault:
    """Return a fault that suspends the broker for `seconds`."""
    return lambda trial: _freeze_process(trial.broker.process, seconds)


def inject_worker_freeze(trial: FaultInjectionRun) -> None:
    """Suspend a worker for longer than its session timeout, so that it resumes with a stale assignment."""
    _freeze_process(trial.workers[0].popen, seconds=7)


def inject_unwritable_store(trial: FaultInjectionRun) -> None:
    """Replace the state directory with a file until checkpoints fail, then put it back and kill a worker.

    That worker's partitions must recover from outdated checkpoints.
    """
    store_directory = Path(trial.deployment.state_url, "main")
    with suspend_processes(*(worker.popen for worker in trial.workers)):
        time.sleep(_SUSPEND_DELAY_SECONDS)
        backup_directory = store_directory.rename(store_directory.with_name("backup"))
        store_directory.touch()
    wait_until(
        lambda: sum(worker.output.count("checkpoint failed") for worker in trial.workers) >= 4, "checkpoints to fail"
    )
    trial.fault_counts["failed checkpoints"] = int(
        sum(worker.get_metric("nextapp_snapshot_failures_total") for worker in trial.workers)
    )
    with suspend_processes(*(worker.popen for worker in trial.workers)):
        time.sleep(_SUSPEND_DELAY_SECONDS)
        store_directory.unlink()
        backup_directory.rename(store_directory)
        trial.kill_workers(trial.workers[0])
    trial.deployment.wait_for_rebalance(*trial.workers)
    trial.workers.append(trial.start_worker())


def inject_full_disk(trial: FaultInjectionRun) -> None:
    """Limit one worker's file size to 100 kB, and check that it exits with an error at its next eviction."""
    worker = trial.workers.pop(0)
    resource.prlimit(worker.popen.pid, resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
    exit_code = worker.popen.wait(120)
    if exit_code != 1 or "can't keep users in" not in worker.output.splitlines()[-1]:
        raise RuntimeError(f"expected exit code 1 and a user store error, got exit code {exit_code}:\n{worker.output}")
    trial.workers.append(trial.start_worker())

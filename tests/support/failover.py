"""Fault injection on a replicated cluster: broker restarts, broker crashes and coordinator moves."""

# The stubs that pyright ships are for kafka-python 2.
# pyright: reportAttributeAccessIssue=false

import contextlib
import itertools
import random
import time
from collections.abc import Iterator, Sequence
from typing import Any

import kafka
from nextapp.stream.kafka.client.admin import RETRIABLE_ERRORS

from deploy.broker import BrokerCluster
from deploy.processes import wait_until

from .faults import ConsistencyReport, FaultInjectionRun, stop_worker

GROUP_COORDINATOR_TOPIC = "__consumer_offsets"
TRANSACTION_COORDINATOR_TOPIC = "__transaction_state"
_PREFERRED_ELECTION = 0  # Elects the first replica of a partition.
FAST_FAILOVER_PROPERTIES = {
    "auto.leader.rebalance.enable": "false",
    "broker.heartbeat.interval.ms": "500",
    "broker.session.timeout.ms": "4000",
    "replica.fetch.backoff.ms": "100",
}


@contextlib.contextmanager
def connect_admin(cluster: BrokerCluster) -> Iterator[Any]:
    """Yield a new admin client, which has no stale cache entries."""
    addresses = [broker.address for broker in cluster.brokers if broker.is_running]
    with contextlib.closing(kafka.KafkaAdminClient(bootstrap_servers=addresses)) as admin:
        yield admin


def _describe_partition(admin: Any, topic: str) -> dict[str, Any]:
    (partition,) = admin.describe_topics([topic])[0]["partitions"]
    return partition


def get_coordinator_id(cluster: BrokerCluster, topic: str) -> int:
    """Return the node id of the leader of the internal `topic`, which has one partition."""
    with connect_admin(cluster) as admin:
        return _describe_partition(admin, topic)["leader_id"]


def move_coordinator(cluster: BrokerCluster, topic: str, target_id: int) -> None:
    """Make the broker `target_id` the leader of the internal `topic`."""

    def elect_target() -> bool:
        with contextlib.suppress(*RETRIABLE_ERRORS), connect_admin(cluster) as admin:
            replica_ids = _describe_partition(admin, topic)["replica_nodes"]
            replica_ids.sort(key=lambda node_id: node_id != target_id)
            admin.alter_partition_reassignments({kafka.TopicPartition(topic, 0): replica_ids})
            admin.elect_leaders(_PREFERRED_ELECTION, {topic: [0]})
            return _describe_partition(admin, topic)["leader_id"] == target_id
        return False

    wait_until(elect_target, f"broker {target_id} to lead {topic}")


def wait_until_replicated(cluster: BrokerCluster) -> None:
    """Wait until all replicas of all partitions are in sync."""

    def is_replicated() -> bool:
        with contextlib.suppress(*RETRIABLE_ERRORS), connect_admin(cluster) as admin:
            partitions = [partition for topic in admin.describe_topics() for partition in topic["partitions"]]
            return all(len(partition["isr_nodes"]) == len(partition["replica_nodes"]) for partition in partitions)
        return False

    wait_until(is_replicated, "all replicas to be in sync", poll_interval_seconds=0.3)


def _wait_for_commits(trials: Sequence[FaultInjectionRun]) -> None:
    """Wait until each trial's group has committed, in every partition, beyond its current committed offset."""

    def get_offsets(trial: FaultInjectionRun) -> dict[int, int]:
        commits = trial.deployment.cluster.get_committed_offsets(
            trial.deployment.kafka_settings.group, trial.deployment.kafka_settings.events_topic
        )
        return {partition: commit.offset for partition, commit in commits.items()}

    for trial, initial_offsets in [(trial, get_offsets(trial)) for trial in trials]:

        def has_advanced(trial: FaultInjectionRun = trial, initial_offsets: dict[int, int] = initial_offsets) -> bool:
            for worker in trial.workers:
                if worker.popen.poll() is not None:
                    raise RuntimeError(f"a worker exited unexpectedly:\n{worker.output}")
            return all(offset > initial_offsets.get(partition, 0) for partition, offset in get_offsets(trial).items())

        wait_until(
            has_advanced,
            f"new commits by the workers that log to {trial.deployment.directory}",
            poll_interval_seconds=0.2,
        )


def _replace_oldest_worker(trial: FaultInjectionRun, *, kill: bool) -> None:
    worker = trial.workers[0]
    trial.workers.append(trial.start_worker())
    if kill:
        trial.kill_workers(worker)
        return
    trial.workers.remove(worker)
    stop_worker(worker)
    trial.fault_counts["graceful shutdowns"] += 1


def _inject_faults(cluster: BrokerCluster, trials: Sequence[FaultInjectionRun], seed: int) -> None:
    """Restart, then kill, each broker after moving both coordinators to it. Workers must commit while it is down."""
    rng = random.Random(seed)
    broker_order = rng.sample(cluster.brokers, len(cluster.brokers))
    for round_index, (kill_broker, broker) in enumerate(itertools.product([False, True], broker_order)):
        with connect_admin(cluster) as admin:
            admin.elect_leaders(_PREFERRED_ELECTION, raise_errors=False)  # A restarted broker leads no partition.
        for topic in GROUP_COORDINATOR_TOPIC, TRANSACTION_COORDINATOR_TOPIC:
            move_coordinator(cluster, topic, broker.node_id)
        _wait_for_commits(trials)
        time.sleep(rng.uniform(0, 0.5))
        if kill_broker:
            broker.kill()
        else:
            broker.stop()
        for trial in trials:
            _replace_oldest_worker(trial, kill=round_index % 2 == 1)
            trial.fault_counts["broker kills" if kill_broker else "broker restarts"] += 1
        _wait_for_commits(trials)
        broker.start()
        wait_until_replicated(cluster)


def run_failover_trials(
    cluster: BrokerCluster, trials: Sequence[FaultInjectionRun], seed: int
) -> list[ConsistencyReport]:
    """Run all `trials` concurrently through one sequence of faults, and return their reports in order."""
    reports: list[ConsistencyReport] = []

    def run_from(index: int) -> None:
        if index == len(trials):
            _inject_faults(cluster, trials, seed)
        else:
            reports.insert(0, trials[index].run(lambda _: run_from(index + 1)))

    run_from(0)
    return reports

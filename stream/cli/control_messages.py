"""Delivers a command's control messages, to running workers or to the stored state of `serve --input`."""

import threading
import time
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from ..engine import Engine, MessageBatch
from ..errors import NextappError
from ..kafka.client.cluster import LATEST_OFFSET, KafkaCluster, TopicInfo, connect_cluster
from ..kafka.partitioning import detect_partitioner
from ..kafka.publisher import Publisher
from ..options import WaitOptions
from ..settings import DeploymentSettings, EngineSettings, KafkaSettings
from ..state.checkpoint import SourcePosition
from ..state.manager import CheckpointManager
from ..wire.decoder import MessageDecoder
from ..wire.messages import InvalidRecordError, Message
from ..wire.partitioner import PARTITIONERS
from .parser import ParsedArgs
from .state import open_checkpoint_store

_MAX_ID_LENGTH = 4096
_COMMIT_POLL_INTERVAL_SECONDS = 0.1


def create_permissive_decoder() -> MessageDecoder:
    """Return a decoder with the highest --max-id-length, for commands that don't know the workers' setting."""
    return MessageDecoder(EngineSettings(max_id_length=_MAX_ID_LENGTH))


def parse_control_messages(json_objects: Iterable[dict[str, Any]]) -> list[Message]:
    """Validate `json_objects` as messages. An invalid one raises `NextappError`."""
    decoder = create_permissive_decoder()
    try:
        return [decoder.decode_object(json_object) for json_object in json_objects]
    except InvalidRecordError as error:
        raise NextappError(error.detail) from None


def send_and_wait_for_commit(args: ParsedArgs, messages: list[Message]) -> None:
    """Produce `messages` to the events topic in `args`, and wait until the workers have committed past them."""
    group_id = args[DeploymentSettings].add_name_suffix(args[KafkaSettings].group)
    with connect_cluster(args[KafkaSettings]) as cluster:
        topic = cluster.get_topic(args[KafkaSettings].events_topic)
        _send_messages(cluster, topic, group_id, messages)
        _wait_for_commit(cluster, topic, group_id, args[WaitOptions].wait)


def _send_messages(cluster: KafkaCluster, topic: TopicInfo, group_id: str, messages: list[Message]) -> None:
    """Send each message to its user's partition, or to all partitions if it has no user."""
    publisher = Publisher(cluster.create_producer(), threading.Event())
    try:
        detected_partitioner = detect_partitioner(cluster, topic, "", group_id)
    except NextappError:
        detected_partitioner = ""  # Workers forward a misrouted message if they can.
    partitioners = [detected_partitioner] if detected_partitioner else PARTITIONERS
    for message in messages:
        if message.user:
            partition_ids = {topic._replace(partitioner=name).get_user_partition(message.user) for name in partitioners}
        else:
            partition_ids = range(topic.partition_count)
        for partition_id in partition_ids:
            publisher.send_to_partition(topic, partition_id, message)
        publisher.flush_if_full()
    publisher.flush()


def _wait_for_commit(cluster: KafkaCluster, topic: TopicInfo, group_id: str, timeout_seconds: float) -> None:
    end_offsets = cluster.list_offsets(topic, LATEST_OFFSET)
    deadline = time.monotonic() + timeout_seconds
    while True:
        commits = cluster.get_committed_offsets(group_id, topic.name)
        committed_offsets = {partition_id: commit.offset for partition_id, commit in commits.items()}
        if all(committed_offsets.get(partition_id, 0) >= end for partition_id, end in enumerate(end_offsets)):
            return
        if time.monotonic() > deadline:
            raise NextappError(
                f"it has been sent to {topic.name}, but the group {group_id} has not reached it in "
                f"{timeout_seconds:g} s. Its workers will act on it when they do"
            )
        time.sleep(_COMMIT_POLL_INTERVAL_SECONDS)


def apply_to_stored_state(deployment: DeploymentSettings, messages: list[Message]) -> None:
    """Apply `messages` to the latest checkpoint of `deployment`, whose state comes from files, and store the result."""
    store = open_checkpoint_store(deployment)
    checkpoint = store.open_latest(0)
    if not checkpoint:
        raise NextappError(f"there is no state in {store.url}: give --state, or --kafka for running workers")
    if topic_name := checkpoint.manifest.position.topic:
        raise NextappError(f"the state in {store.url} is of the topic {topic_name}: give --kafka")
    engine = Engine(checkpoint.manifest.config.to_settings())
    checkpoint_manager = CheckpointManager.restore(store, 0, engine, deployment, lambda position: None)
    if not checkpoint_manager:
        return
    try:
        for result in engine.process_batch(MessageBatch.from_messages(messages)):
            if result.rejection:
                raise NextappError(f"{result.rejection.detail}; the state is unchanged")
        manifest = checkpoint_manager.last_manifest
        position = manifest.position if manifest else SourcePosition()
        offset = (position.offset or 0) + len(messages)
        erased_below = offset if messages[0].type == "forget" else position.erased_below
        checkpoint_manager.save_checkpoint(replace(position, offset=offset, erased_below=erased_below))
    finally:
        checkpoint_manager.close()

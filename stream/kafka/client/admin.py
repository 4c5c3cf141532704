"""Admin requests that survive broker failover.

kafka-python's admin client caches the broker list, the controller and each group's coordinator, and does not
invalidate them after an error. It also does not retry.
"""

# The stubs that pyright ships are for kafka-python 2.
# pyright: reportAttributeAccessIssue=false, reportArgumentType=false

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from kafka import errors
from kafka.protocol.consumer import OffsetFetchRequest
from kafka.protocol.metadata import MetadataRequest

from . import kafka_python_overrides as overrides
from .retry import call_with_retries

RETRIABLE_ERRORS = (errors.RetriableError, errors.UnknownBrokerIdError)
"""Transient errors of admin requests. `UnknownBrokerIdError` means that a partition currently has no leader."""
RETRY_TIMEOUT_SECONDS = 20.0
"""Covers a controller election and the default `broker.session.timeout.ms` of 9 s, after which leaders move."""
_RETRY_BACKOFF_SECONDS = 0.1
_METADATA_TIMEOUT_MS = 5000


def call_with_failover[Result](admin: Any, operation: Callable[[], Result]) -> Result:
    """Call the idempotent `operation`, invalidating the caches of `admin` and retrying after each retriable error.

    The error is raised `RETRY_TIMEOUT_SECONDS` after the first failure. It is raised immediately if no broker is
    reachable or the topic does not exist, because a failover resolves neither.
    """

    def prepare_retry(error: Exception) -> bool:
        if isinstance(error, errors.UnknownTopicOrPartitionError) or not isinstance(error, RETRIABLE_ERRORS):
            return False
        overrides.invalidate_coordinators_and_controller(admin)
        return _refresh_brokers(admin)

    return call_with_retries(
        operation,
        should_retry=prepare_retry,
        backoff_seconds=_RETRY_BACKOFF_SECONDS,
        timeout_seconds=RETRY_TIMEOUT_SECONDS,
    )


def send_to_coordinator(admin: Any, group: str, request: Any) -> Any:
    """Send `request` to the coordinator of `group`, and return the response. The caller must check its error codes."""
    return overrides.send_request(admin, request, overrides.find_coordinator_id(admin, group))


def fetch_stable_offsets(admin: Any, group: str, partitions: Mapping[str, list[int]]) -> dict[Any, Any]:
    """Return the offsets that `group` has committed for `partitions`, which are keyed by topic.

    Raises a retriable error while an open transaction holds any of these offsets.
    """
    group_type = OffsetFetchRequest.OffsetFetchRequestGroup

    def build_topics(topic_type: Any) -> list[Any]:
        return [topic_type(name=topic, partition_indexes=indexes) for topic, indexes in partitions.items()]

    request = OffsetFetchRequest(
        group_id=group,
        topics=build_topics(OffsetFetchRequest.OffsetFetchRequestTopic),
        groups=[group_type(group_id=group, topics=build_topics(group_type.OffsetFetchRequestTopics))],
        require_stable=True,  # `list_group_offsets` has no parameter for this.
        max_version=8,
    )
    return overrides.parse_offset_fetch_response(admin, send_to_coordinator(admin, group, request), group)


def wait_for_coordinator(admin: Any, group: str) -> None:
    """Wait until reads from the coordinator of `group` include every acknowledged write.

    A newly elected coordinator serves reads at its own high watermark, which can trail its predecessor's, so it
    omits the latest commits and members. It answers a stable fetch only after the high watermark has caught up.
    """
    fetch_stable_offsets(admin, group, {})


def wait_for_partitions(admin: Any, topic: str, partition_count: int) -> None:
    """Wait until every reachable broker reports at least `partition_count` partitions of `topic`.

    Metadata propagates asynchronously, and the next request may go to any broker.
    """

    def check_brokers() -> None:
        for response in _fetch_metadata(admin, overrides.get_broker_ids(admin), [topic]):
            if len(response.topics[0].partitions) < partition_count:
                raise errors.StaleMetadata(f"a broker reports fewer than {partition_count} partitions of {topic}")

    call_with_failover(admin, check_brokers)


def _refresh_brokers(admin: Any) -> bool:
    """Update the broker list from a known broker, or else from a bootstrap server. Return whether any responded."""
    node_ids = overrides.get_broker_ids(admin) + overrides.get_bootstrap_ids(admin)
    preferred_id = overrides.find_least_loaded_node_id(admin)
    node_ids.sort(key=lambda node_id: node_id != preferred_id)
    response = next(_fetch_metadata(admin, node_ids, []), None)
    if response is None:
        return False
    overrides.update_cluster_metadata(admin, response)
    return True


def _fetch_metadata(admin: Any, node_ids: list[int | str], topics: list[str]) -> Iterator[Any]:
    """Yield the metadata response of each reachable broker in `node_ids`."""
    for node_id in node_ids:
        request = MetadataRequest(
            topics=[MetadataRequest.MetadataRequestTopic(name=topic) for topic in topics],
            allow_auto_topic_creation=False,
        )
        with contextlib.suppress(*RETRIABLE_ERRORS):
            yield overrides.send_request(admin, request, node_id, _METADATA_TIMEOUT_MS)

"""Topic configs that make Kafka retain the required records, and erase a deleted user's within `--erase-within`."""

import logging
from collections.abc import Mapping

from kafka import errors

from ..errors import NextappError
from .client.admin import RETRIABLE_ERRORS
from .client.cluster import KafkaCluster

logger = logging.getLogger(__name__)


def _divide_to_milliseconds(seconds: float, divisor: int) -> int:
    return max(int(seconds * 1000 / divisor), 1)


def get_predictions_topic_limits(erase_within_seconds: float) -> dict[str, int]:
    """Return the highest config values with which the predictions topic meets `erase_within_seconds`.

    A prediction is removed once its segment has rolled and been compacted, and its tombstone at a later compaction.
    """
    return {
        "segment.ms": _divide_to_milliseconds(erase_within_seconds, 8),
        "max.compaction.lag.ms": _divide_to_milliseconds(erase_within_seconds, 8),
        "delete.retention.ms": _divide_to_milliseconds(erase_within_seconds, 4),
    }


def get_dead_letter_topic_limits(erase_within_seconds: float) -> dict[str, int]:
    """Return the highest config values with which the dead-letter topic meets `erase_within_seconds`."""
    return {
        "segment.ms": _divide_to_milliseconds(erase_within_seconds, 4),
        "retention.ms": _divide_to_milliseconds(erase_within_seconds, 2),
    }


def get_segment_roll_interval(erase_within_seconds: float) -> float:
    """Return the interval in seconds at which an idle partition needs a record to meet `erase_within_seconds`.

    Kafka rolls a segment only when a record is appended.
    """
    return erase_within_seconds / 8


def _format_alter_command(cluster: KafkaCluster, topic_name: str, key: str, value: object) -> str:
    return (
        f"kafka-configs.sh --bootstrap-server {cluster.settings.kafka[0]} --alter --topic {topic_name} "
        f"--add-config {key}={value}"
    )


def require_cleanup_policy(cluster: KafkaCluster, topic_name: str, expected_policy: str, consequence: str) -> None:
    """Raise if the `cleanup.policy` of `topic_name` is not `expected_policy`, and warn if it cannot be read.

    `consequence` completes the error's clause "so it would ...".
    """
    try:
        policy = cluster.get_topic_configs(topic_name, ["cleanup.policy"]).get("cleanup.policy")
    except errors.AuthorizationError:
        policy = None
    if policy is None:
        logger.warning(
            "cleanup.policy not verified, grant DescribeConfigs topic=%s expected=%s", topic_name, expected_policy
        )
    elif policy != expected_policy:
        command = _format_alter_command(cluster, topic_name, "cleanup.policy", expected_policy)
        raise NextappError(f"{topic_name} has cleanup.policy={policy}, so it would {consequence}. Run: {command}")


def enforce_max_configs(cluster: KafkaCluster, topic_name: str, limits: Mapping[str, int]) -> None:
    """Lower each config of `topic_name` that exceeds its value in `limits`, and log those that the broker rejects.

    Each config has a separate request, because one rejected value fails a whole request.
    """
    for key, limit in limits.items():
        try:
            current_value = int(cluster.get_topic_configs(topic_name, [key]).get(key) or -1)
            if 0 <= current_value <= limit:  # A negative value is unlimited or unknown.
                continue
            cluster.alter_topic_configs(topic_name, {key: limit})
        except RETRIABLE_ERRORS:
            raise
        except errors.KafkaError as error:
            logger.warning(
                "topic config not set, so deleted users may be retained past --erase-within topic=%s error=%s. Run: %s",
                topic_name,
                error,
                _format_alter_command(cluster, topic_name, key, limit),
            )
        else:
            logger.info("topic config lowered to meet --erase-within topic=%s %s=%d", topic_name, key, limit)

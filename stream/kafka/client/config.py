"""Parsing of `--client-set`, and the client properties that it must not override."""

import re

from ...errors import NextappError
from ...settings import KafkaSettings

_PROTECTED_PATTERNS_BY_REASON = {
    "records could be lost, duplicated or reordered": (
        r"(request\.required\.)?acks|enable\.idempotence|(message\.send\.max\.)?retries|max\.in\.flight.*|queuing\..*"
        r"|(delivery|message)\.timeout\.ms|queue\.buffering\.max\.(messages|kbytes)|delivery\.report.*|check\.crcs"
        r"|(enable\.)?auto\.(commit|offset).*|enable\.partition\.eof|offset\.store.*|.*serializer|allow\.auto\.create.*"
    ),
    "fencing depends on it": r"isolation\.level|transaction.*|group\.(protocol|instance|remote).*|partition\.assign.*",
    "it bounds a worker's memory": (
        r"fetch\.(message\.)?max\.bytes|max\.partition\.fetch\.bytes|max\.poll\.records|queued\..*|receive\.message.*"
    ),
    "broker certificates are always verified": (
        r"ssl\.(check\.hostname|endpoint\..*|context)|enable\.ssl\.certificate.*"
    ),
    "nextapp has a dedicated setting for it": (
        r"bootstrap\.servers|metadata\.broker\.list|group\.id|session\.timeout\.ms|security\.protocol"
        r"|sasl\.(mechanisms?|username|plain\..*|oauth.*)|.*(password|secret).*"
    ),
}


def get_client_overrides(settings: KafkaSettings) -> dict[str, str]:
    """Return the values of `settings.client_set` by dotted property name. Raises if a property is protected."""
    overrides = {}
    for assignment in settings.client_set:
        name, value = assignment.split("=", 1)
        overrides[name.strip().replace("_", ".")] = value
    for name in overrides:
        for reason, pattern in _PROTECTED_PATTERNS_BY_REASON.items():
            # librdkafka accepts a topic property with or without the prefix `topic.`.
            if re.fullmatch(rf"(topic\.)?({pattern})", name):
                raise NextappError(f"--client-set can't change {name}: {reason}")
    return overrides

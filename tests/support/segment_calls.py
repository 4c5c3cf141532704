"""Encodes events as Segment calls, with the retries that an analytics platform delivers."""

import itertools
import random
from collections.abc import Iterable, Iterator

import msgspec
from nextapp.stream.wire.messages import Message
from nextapp.stream.wire.times import format_iso_timestamp


def encode_segment_calls(events: Iterable[Message]) -> list[bytes]:
    """Return a `screen` call for each of `events`, mixed with other calls. About half of the users are anonymous."""
    rng = random.Random(0)
    calls = []
    for event in events:
        is_identified = sum(event.user.encode()) % 2 == 1
        common_fields = {
            "userId": event.user if is_identified else None,
            "anonymousId": "device" if is_identified else event.user,
            "timestamp": format_iso_timestamp(event.ts).replace("+00:00", ".000Z"),
            "messageId": str(len(calls)),
        }
        screen_fields = {"type": "screen", "name": event.item, "context": {"library": {"name": "analytics"}}}
        calls.append(common_fields | screen_fields)
        if rng.random() < 0.2:
            other_fields = rng.choice([{"type": "identify", "traits": {}}, {"type": "track", "event": "Paid"}])
            calls.append(common_fields | other_fields)
    return list(map(msgspec.json.encode, calls))


def inject_duplicate_batches(records: list[bytes], batch_size: int = 20) -> Iterator[bytes]:
    """Yield `records`, and repeat a tenth of the batches of `batch_size` records up to three batches later."""
    rng = random.Random(0)
    duplicates_by_batch: dict[int, list[bytes]] = {}
    for batch_index, batch in enumerate(itertools.batched(records, batch_size, strict=False)):
        yield from batch
        if rng.random() < 0.1:
            duplicates_by_batch.setdefault(batch_index + rng.randrange(4), []).extend(batch)
        yield from duplicates_by_batch.pop(batch_index, ())

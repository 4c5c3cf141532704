"""The items topic, which tells `nextapp lookup` about renamed and withdrawn items. Its key is the item's name."""

from collections.abc import Iterable
from typing import Any

import msgspec

from ...engine import ItemOverrides
from ...wire.boundary import convert_to_rejection
from ...wire.messages import InvalidRecordError
from ..client.protocols import ConsumerRecord


class ItemOverrideRecord(msgspec.Struct, omit_defaults=True):
    """A value in the items topic: the item's `new_name` if it was renamed, and whether it `is_withdrawn`."""

    new_name: str | None = msgspec.field(name="to", default=None)
    is_withdrawn: bool = msgspec.field(name="withdrawn", default=False)


_NO_OVERRIDE = ItemOverrideRecord()


def get_items_topic_name(predictions_topic_name: str) -> str:
    """Return the name of the items topic that accompanies `predictions_topic_name`."""
    return f"{predictions_topic_name}-items"


def encode_item_override(item: str, overrides: ItemOverrides) -> bytes | None:
    """Return the record value for `item`, or None (a tombstone) if `overrides` do not affect it."""
    current_name = overrides.get_current_name(item)
    record = ItemOverrideRecord(
        new_name=None if current_name == item else current_name, is_withdrawn=item in overrides.withdrawn
    )
    return None if record == _NO_OVERRIDE else msgspec.json.encode(record)


class ItemOverrideTable:
    """The items topic in memory. One thread calls `apply_records`, and any thread may call `apply_overrides`."""

    def __init__(self) -> None:
        self._overrides: dict[str, ItemOverrideRecord] = {}

    def apply_records(self, partition: int, records: Iterable[ConsumerRecord]) -> list[tuple[int, InvalidRecordError]]:
        """Store the `records` of `partition`. Return the index and the error of each that cannot be decoded."""
        rejections = []
        for index, record in enumerate(records):
            try:
                override = msgspec.json.decode(record.value, type=ItemOverrideRecord) if record.value else _NO_OVERRIDE
                self._overrides[(record.key or b"").decode()] = override
            except ValueError, RecursionError:
                rejections.append((index, InvalidRecordError("invalid", "the record is not a rename or a withdrawal")))
            except Exception as error:
                rejections.append((index, convert_to_rejection(error)))
        return rejections

    def close(self) -> None:
        """Do nothing, as the table has no resource to release."""

    def apply_overrides(self, prediction: dict[str, Any], k: int) -> dict[str, Any]:
        """Return `prediction` with at most `k` items, under their current names and without those withdrawn."""
        scores_by_name = {}
        for item, score in zip(prediction["items"], prediction["scores"], strict=False):
            name = self._overrides.get(item, _NO_OVERRIDE).new_name or item
            if len(scores_by_name) < k and not self._overrides.get(name, _NO_OVERRIDE).is_withdrawn:
                scores_by_name.setdefault(name, score)
        return prediction | {"items": list(scores_by_name), "scores": list(scores_by_name.values())}

"""A hash of a sequence of messages, which identifies input that has been processed before."""

import hashlib
from collections.abc import Iterable

import msgspec
import numpy as np

from ...models.core.dtypes import define_record, get_field_names
from ..engine import FORGET, MessageBatch
from ..wire.messages import MESSAGE_TYPES

# Fingerprints are stored in checkpoints, so the hashed layout must stay that of format 1.
_HASHED_ROW_DTYPE = define_record(
    time="f8", lat="f8", lon="f8", utc_offset="i4", duration="f4", session="u4", row_code="u4", context=("u4", 8)
)
_DIGEST_LENGTH = 32


class InputFingerprint:
    """An incremental hash of `row_count` messages. It does not depend on how they are split into batches."""

    def __init__(self) -> None:
        self.row_count = 0
        self._user_hash = hashlib.sha256()
        self._item_hash = hashlib.sha256()
        self._row_hash = hashlib.sha256()

    def add_batches(self, batches: Iterable[MessageBatch]) -> None:
        """Append the messages of `batches`."""
        for batch in batches:
            if len(batch) == 0:
                continue
            rows = np.zeros(len(batch), _HASHED_ROW_DTYPE)
            for field_name in get_field_names(_HASHED_ROW_DTYPE):
                rows[field_name] = batch.rows[field_name]
            row_codes = batch.rows["row_code"]
            rows["time"][row_codes == FORGET] = 0
            rows["row_code"] = MESSAGE_TYPES.get_stored_codes(row_codes)
            self._user_hash.update(_encode_names(batch.users))
            self._item_hash.update(_encode_names(batch.items))
            self._row_hash.update(rows.view(np.uint8).data)
            self.row_count += len(batch)

    def hexdigest(self) -> str:
        """Return the fingerprint of the messages so far."""
        digests = self._user_hash.digest() + self._item_hash.digest() + self._row_hash.digest()
        return hashlib.sha256(digests).hexdigest()[:_DIGEST_LENGTH]


def _encode_names(names: Iterable[str]) -> bytes:
    """Encode each of `names` as a JSON string followed by a comma."""
    return msgspec.json.encode(names)[1:-1] + b","

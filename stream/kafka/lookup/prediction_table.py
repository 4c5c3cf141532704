"""Each user's current prediction, in a temporary SQLite database."""

import contextlib
import hashlib
import secrets
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from ...errors import NextappError
from ...wire.boundary import convert_to_rejection
from ...wire.messages import InvalidRecordError
from ..client.protocols import ConsumerRecord

_Scalar = str | int | float | bool | None
# Every field is decoded and nesting is limited, so that a stored value can always be decoded and encoded in a request.
_decode_fields = msgspec.json.Decoder(dict[str, _Scalar | list[_Scalar] | dict[str, _Scalar]]).decode

_SCHEMA = """
PRAGMA secure_delete = ON;
PRAGMA journal_mode = MEMORY;
CREATE TABLE predictions (user_key BLOB PRIMARY KEY, partition_id INTEGER, timestamp INTEGER, value BLOB);
"""


class _RequiredFields(msgspec.Struct):
    items: list[str]
    scores: list[float]
    is_current: bool = msgspec.field(name="standing", default=True)


def _remove_user_field(value: bytes) -> bytes | None:
    """Return the prediction `value` without its `user` field, or None if it is not the user's current prediction."""
    try:
        fields = _decode_fields(value)
        if not msgspec.convert(fields, _RequiredFields).is_current:
            return None
    except ValueError, RecursionError:
        raise InvalidRecordError("invalid", "the record is not a prediction") from None
    fields.pop("user", None)
    return msgspec.json.encode(fields)


class PredictionTable:
    """The predictions topic on disk. One thread calls `apply_records`, and any thread may call `get_prediction`.

    SQLite overwrites the pages of a temporary file only when it reuses them, so user ids are never stored. A user's
    key is a hash of the id, with a secret that exists only in this process's memory.
    """

    def __init__(self) -> None:
        self._hash_secret = secrets.token_bytes(16)
        self._lock = threading.Lock()
        self._user_count = 0
        self._connection = sqlite3.connect("", check_same_thread=False, isolation_level=None)
        self._connection.executescript(_SCHEMA)

    def __len__(self) -> int:
        return self._user_count

    def _hash_user_id(self, user_id: bytes) -> bytes:
        return hashlib.blake2b(user_id, digest_size=16, key=self._hash_secret).digest()

    @contextlib.contextmanager
    def _acquire_connection(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock:
                yield self._connection
        except sqlite3.Error as error:
            raise NextappError(
                f"can't store predictions on disk: {error}; free some space, or set SQLITE_TMPDIR to another directory"
            ) from None

    def get_prediction(self, user: str) -> dict[str, Any] | None:
        """Return the current prediction of `user`, or None if there is none."""
        user_key = self._hash_user_id(user.encode(errors="replace"))
        with self._acquire_connection() as connection:
            row = connection.execute("SELECT value FROM predictions WHERE user_key = ?", [user_key]).fetchone()
        return {"user": user} | _decode_fields(row[0]) if row else None

    def apply_records(self, partition: int, records: Iterable[ConsumerRecord]) -> list[tuple[int, InvalidRecordError]]:
        """Store the `records` of `partition`. Return the index and the error of each that cannot be decoded.

        The records are written in one transaction, but the lock is released after each. A request uses the same
        connection and sees uncommitted rows, so it waits for one record at most.
        """
        rejections = []
        with self._acquire_connection() as connection:
            connection.execute("BEGIN")
        for index, record in enumerate(records):
            try:
                value = None if record.value is None else _remove_user_field(record.value)
            except Exception as error:
                rejections.append((index, convert_to_rejection(error)))
                continue
            if value or record.value is None:
                self._write_row(self._hash_user_id(record.key or b""), partition, record, value)
        with self._acquire_connection() as connection:
            connection.execute("COMMIT")
        return rejections

    def _write_row(self, user_key: bytes, partition: int, record: ConsumerRecord, value: bytes | None) -> None:
        """Store `value`, or delete the user's row if it is None.

        Kafka orders records only within a partition. A user has predictions in several partitions if the topic's
        partition count or partitioner changed, and then the one with the latest record timestamp is retained.
        """
        with self._acquire_connection() as connection:
            row = connection.execute(
                "SELECT partition_id, timestamp FROM predictions WHERE user_key = ?", [user_key]
            ).fetchone()
            stored_partition, stored_timestamp = row or (partition, 0)
            is_from_other_partition = stored_partition != partition
            if value:
                if is_from_other_partition and stored_timestamp > record.timestamp:
                    return
                connection.execute(
                    "REPLACE INTO predictions VALUES (?, ?, ?, ?)", [user_key, partition, record.timestamp, value]
                )
                if row is None:
                    self._user_count += 1
            # A worker's tombstone has a `source` header and is sent to every partition, so each copy applies only
            # to a row from its partition. Any other tombstone applies to all partitions.
            elif row and not (is_from_other_partition and "source" in dict(record.headers or ())):
                connection.execute("DELETE FROM predictions WHERE user_key = ?", [user_key])
                self._user_count -= 1

    def close(self) -> None:
        """Close the database, which deletes its file."""
        with self._acquire_connection() as connection:
            connection.close()

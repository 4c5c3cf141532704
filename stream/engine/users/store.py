"""The SQLite database of serialized users. This is the only module that knows its schema.

The table `users` is a log. Each write appends a row with a higher id, and a user's current row is the one with the
highest id. Rows up to `UserStore.checkpoint_row_id` belong to a checkpoint and are immutable: a later row supersedes
them, and a later tombstone (a row without a record) marks the user as erased. So the changes since a checkpoint are the
rows above its row id, and deleting those rows rolls back to it.

The table `stale` lists the superseded rows that compaction has deleted here, but that a checkpoint's segment files
still contain. The table `metadata` has one JSON document, whose content is up to the owner of the file.

SQLite has no checksums, so corruption is detected here. Each row has a CRC-32 of its other columns. A corrupt index
can omit a row without an error, so each index has a duplicate, and a lookup must give the same result on both.
"""

import contextlib
import itertools
import json
import os
import sqlite3
import threading
import zlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import NextappError
from .. import forking
from .record import is_record_intact
from .sqlite_pages import MAX_PAGE_COUNT, PAGE_BYTES, InvalidPageError, zero_unallocated_regions

_SETUP_SQL = f"""
pragma page_size = {PAGE_BYTES}; pragma locking_mode = exclusive; pragma synchronous = off; pragma secure_delete = on;
pragma cache_size = -8000; pragma journal_mode = {{journal_mode}};
begin exclusive;
create table if not exists users
    (id integer primary key, name text, seen integer, form integer, record blob, checksum integer);
create index if not exists by_name on users (name);
create index if not exists by_name_copy on users (name);
create index if not exists by_age on users (seen) where seen is not null;
create index if not exists by_age_copy on users (seen) where seen is not null;
commit;
"""
_CREATE_STALE_TABLE_SQL = """
create table if not exists stale (id integer primary key, name text);
create index if not exists stale_by_name on stale (name);
create index if not exists stale_by_name_copy on stale (name);
"""
_FIND_CURRENT_ROW_SQL = """
select (select max(id) from users indexed by by_name_copy where name = ?1), latest.id, seen, form, record, checksum
from (select max(id) as id from users indexed by by_name where name = ?1) latest left join users using (id)
"""
_DELETE_ROWS_SQL = "delete from users where id in (select value from json_each(?))"

# `{copy}` selects an index or its duplicate. The parameters ?1 and ?2 are a range of row ids, of which ?1 is excluded.
_IS_CURRENT_ROW_SQL = """
not exists (select 1 from users newer indexed by by_name{copy} where newer.name = users.name and newer.id > users.id)
"""
_SUPERSEDED_ROWS_SQL = """
select old.id, old.name from users new join users old indexed by by_name{copy}
on old.name = new.name and old.id < new.id where new.id > ?1 and new.id <= ?2
"""
_ERASED_USERS_SQL = "select name from users where id > ?1 and id <= ?2 and seen is null"
_ERASED_ROWS_SQL = f"""
select id from stale indexed by stale_by_name{{copy}} where name in ({_ERASED_USERS_SQL})
union select id from users indexed by by_name{{copy}} where name in ({_ERASED_USERS_SQL})
"""

# A corrupt schema or file header gives SQLITE_ERROR or SQLITE_READONLY.
_CORRUPTION_CODES = {
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_CORRUPT_INDEX,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_ERROR,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_CONSTRAINT_PRIMARYKEY,
    sqlite3.SQLITE_IOERR_CORRUPTFS,
}
_INDEX_MISMATCH = "an index differs from its copy"

# Each statement releases the GIL and may wait long to reacquire it, so statements handle many rows.
_ROWS_PER_STATEMENT = 256
_ROWS_PER_SCAN = 512
# The engine blocks while the checkpoint thread holds the connection, so that thread's transactions are short.
_RECORDS_PER_TRANSACTION = 128
_ROW_IDS_PER_TRANSACTION = 512
_WIPED_BYTES_PER_TRANSACTION = 64 * PAGE_BYTES


class UserStoreError(NextappError):
    """The user database can't be read or written."""


class CorruptDiskError(UserStoreError):
    """The content of the user database differs from what was written."""


class UserRow(NamedTuple):
    """A row to append. In a tombstone, every field but `user_id` is None."""

    user_id: str
    last_seen: int | None  # the partition's event count at the user's last event
    schema_id: int | None
    record: bytes | None


class StoredRow(NamedTuple):
    """A row that has a record, with its id. Segment files store these fields in this order."""

    row_id: int
    user_id: str
    last_seen: int
    schema_id: int
    record: bytes


class RowChanges(NamedTuple):
    """The effect of a range of rows on earlier rows."""

    superseded_row_ids: set[int]
    erased_row_ids: set[int]  # all rows, compacted or not, of the users who have a tombstone in the range


class UserStore:
    """A database of user records. Any thread may use it.

    Parameters
    ----------
    path
        The database file, which is locked from its first use until `close`. By default, it is an unlinked temporary
        file that ends with the process. That file is copy-on-write across `os.fork()`: SQLite takes no file lock on
        it, and no process modifies it while another holds it, so reading through the inherited connection is safe.
    lock_timeout_seconds
        How long to wait for another connection to release the file.

    Attributes
    ----------
    checkpoint_row_id
        The highest row id that belongs to a checkpoint.
    last_row_id
        The highest row id assigned so far.
    corruption
        Once set, every transaction raises CorruptDiskError with this message.
    """

    def __init__(self, path: str = "", lock_timeout_seconds: float = 0.0) -> None:
        self.path = path
        self.checkpoint_row_id = 0
        self.last_row_id = 0
        self.corruption: str | None = None
        self._lock_timeout_seconds = lock_timeout_seconds
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._raw_descriptor: int | None = None
        self._generation = forking.get_generation()  # the latest in which no other process held the file
        forking.register_lock(self, "_lock")

    # Connection

    def query(self, statement: str, *parameters: Any) -> list[Any]:
        """Run `statement` in its own transaction and return all rows. Other modules use it only for diagnostics."""
        with self._transaction() as connection:
            return connection.execute(statement, parameters).fetchall()

    def set_cache_size(self, kibibytes: int) -> None:
        """Limit SQLite's page cache to `kibibytes`."""
        self.query(f"pragma cache_size = -{kibibytes}")

    def get_file_size(self) -> int | None:
        """Return the size of the file in bytes, or None if it is temporary or inaccessible."""
        with contextlib.suppress(OSError):
            return Path(self.path).stat().st_size if self.path else None

    def close(self) -> None:
        """Close the connection and release the file lock."""
        with self._lock:
            if self._connection:
                self._connection.close()
        # Closing any descriptor of a file drops the process's POSIX locks on it, so this one stays open until now.
        if self._raw_descriptor is not None:
            os.close(self._raw_descriptor)
            self._raw_descriptor = None

    def _connect(self) -> sqlite3.Connection:
        """Open a connection. If one is open already, the new one gets a copy of its database."""
        connection = sqlite3.connect(self.path, timeout=self._lock_timeout_seconds, check_same_thread=False)
        try:
            connection.executescript(_SETUP_SQL.format(journal_mode="truncate" if self.path else "memory"))
            if self.path:
                connection.executescript(f"pragma max_page_count = {MAX_PAGE_COUNT}")
            if self._connection:
                self._connection.backup(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def _get_connection(self, read_only: bool) -> sqlite3.Connection:
        """Return the connection. Before a write, copy a temporary file that a fork shares. Requires `_lock`."""
        if self._connection is None:
            self._connection = self._connect()
            self._generation = forking.get_generation()
        elif not (read_only or self.path):
            generation = forking.get_generation()
            if generation != self._generation and forking.is_shared_since(self._generation):
                shared_connection = self._connection
                self._connection = self._connect()
                shared_connection.close()
            self._generation = generation
        return self._connection

    @contextlib.contextmanager
    def _transaction(self, *, read_only: bool = False) -> Iterator[sqlite3.Connection]:
        """Run the block atomically, and convert SQLite's errors to UserStoreError.

        With `read_only`, the block must not write, and a file that is shared after a fork is not copied.
        """
        if self.corruption:
            raise CorruptDiskError(self.corruption)
        try:
            with self._lock, self._get_connection(read_only) as connection:
                yield connection
        except (sqlite3.Error, UnicodeDecodeError) as error:
            if _is_corruption_error(error):
                raise self.mark_corrupt(ascii(str(error)[:80])) from error
            location = f"{self.path} (see --disk)" if self.path else "the temporary directory (see TMPDIR)"
            raise UserStoreError(f"can't keep users in {location}: {error}") from error

    # Corruption detection

    def mark_corrupt(self, cause: str) -> CorruptDiskError:
        """Reject all further transactions, and return the error to raise. Its message includes `cause`."""
        if self.path:
            remedy = "It is discarded, and the state is restored from the last checkpoint when it is next opened"
            self.corruption = f"{self.path} is damaged ({cause}). {remedy}"
        else:
            remedy = "Start again from the input or from a saved state"
            self.corruption = f"the temporary user database (see TMPDIR) is damaged ({cause}). {remedy}"
        return CorruptDiskError(self.corruption)

    def verify_file(self) -> None:
        """Raise CorruptDiskError unless the structure and every row's checksum are valid. Reads the whole file."""
        self._verify_structure()
        with self._transaction(read_only=True) as connection:
            for row in connection.execute("select * from users"):
                self._verify_row(row)

    def add_checksums(self, schema_ids: Collection[int]) -> None:
        """Add the checksum column to a file of release 0.2. Any other file is left unchanged.

        Each row is verified first: it must be a tombstone, or an intact record with one of the `schema_ids`.
        """
        if len(self.query("pragma table_info(users)")) > len(StoredRow._fields):
            return
        self._verify_structure()  # The indexes duplicate `id`, `name` and `seen`, so this verifies those columns.
        with self._transaction() as connection:
            for row_id, last_seen, schema_id, record in connection.execute("select id, seen, form, record from users"):
                is_tombstone = last_seen is None and schema_id is None and record is None
                is_valid = schema_id in schema_ids and isinstance(record, bytes) and is_record_intact(record)
                if not (is_valid or is_tombstone):
                    raise self.mark_corrupt(f"row {row_id} has an invalid record")
            connection.create_function("compute_checksum", len(StoredRow._fields), _compute_checksum)
            connection.execute("begin")
            connection.execute("alter table users add column checksum integer")
            connection.execute("update users set checksum = compute_checksum(id, name, seen, form, record)")

    def _verify_structure(self) -> None:
        """Check every page, and the indexes against their tables."""
        if self.query("pragma integrity_check(1)") != [("ok",)]:
            raise self.mark_corrupt("SQLite's integrity check failed")

    def _verify_row(self, row: Sequence[Any]) -> None:
        """Check that the last of the six columns in `row` is the checksum of the others."""
        if not isinstance(row[4], bytes | None) or _compute_checksum(*row[:5]) != row[5]:
            raise self.mark_corrupt(f"checksum mismatch in row {row[0]}")

    def _query_both_indexes(self, statement: str, *parameters: Any) -> list[Any]:
        with self._transaction(read_only=True) as connection:
            return self._execute_on_both_indexes(connection, statement, parameters)

    def _execute_on_both_indexes(
        self, connection: sqlite3.Connection, statement: str, parameters: Sequence[Any]
    ) -> list[Any]:
        """Run `statement` on its indexes and on their duplicates. `{copy}` must follow each index name in it."""
        rows = connection.execute(statement.format(copy=""), parameters).fetchall()
        if rows != connection.execute(statement.format(copy="_copy"), parameters).fetchall():
            raise self.mark_corrupt(_INDEX_MISMATCH)
        return rows

    # Reading users

    def find_records(self, user_ids: Sequence[str], max_bytes: int) -> list[tuple[int, bytes] | None]:
        """Return the schema id and record of each of the `user_ids`, or None for an unknown or erased user.

        The list ends early, with the record that takes the total size above `max_bytes`.
        """
        if not self.last_row_id:
            return [None] * len(user_ids)
        results: list[tuple[int, bytes] | None] = []
        total_bytes = 0
        with self._transaction(read_only=True) as connection:
            cursor = connection.cursor()
            for user_id in user_ids:
                row = cursor.execute(_FIND_CURRENT_ROW_SQL, (user_id,)).fetchone()
                copy_row_id, row_id, last_seen, schema_id, record, checksum = row
                if row_id != copy_row_id:
                    raise self.mark_corrupt(_INDEX_MISMATCH)
                if row_id is not None:
                    self._verify_row((row_id, user_id, last_seen, schema_id, record, checksum))
                if not record:
                    results.append(None)
                    continue
                results.append((schema_id, record))
                total_bytes += len(record)
                if total_bytes > max_bytes:
                    break
        return results

    def find_record(self, user_id: str) -> tuple[int, bytes] | None:
        """Return the schema id and record of `user_id`, or None for an unknown or erased user."""
        return self.find_records([user_id], 0)[0]

    def count_rows(self) -> int:
        """Return the number of rows, including superseded rows and tombstones."""
        return self.query("select count(*) from users")[0][0]

    def list_user_ids_after(self, user_id: str, count: int) -> list[str]:
        """Return up to `count` ids that sort after `user_id`, in order. They may include erased users."""
        statement = "select distinct name from users indexed by by_name{copy} where name > ? order by name limit ?"
        return [row[0] for row in self._query_both_indexes(statement, user_id, count)]

    def iterate_least_recent(self) -> Iterator[tuple[int, str]]:
        """Yield `(last_seen, user_id)` for every user, in ascending order."""
        statement = f"""
        select seen, name from users indexed by by_age{{copy}}
        where seen >= ?1 and (seen > ?1 or name > ?2) and {_IS_CURRENT_ROW_SQL}
        order by seen, name limit {_ROWS_PER_SCAN}
        """
        previous_row = (-1, "")
        while self.last_row_id and (rows := self._query_both_indexes(statement, *previous_row)):
            for last_seen, user_id in rows:
                # `by_age` has no user ids, so this one was read from the table without its row's checksum.
                if (last_seen,) not in self.query("select seen from users indexed by by_name where name = ?", user_id):
                    raise self.mark_corrupt("a row's user id differs from its index entry")
                yield last_seen, user_id
            previous_row = rows[-1]

    def iterate_latest_rows(self) -> Iterator[list[UserRow]]:
        """Yield the current row of every user, in batches."""
        statement = f"""
        select * from users where id > ? and seen is not null and {_IS_CURRENT_ROW_SQL}
        order by id limit {_ROWS_PER_SCAN}
        """
        previous_row_id = 0
        while self.last_row_id and (rows := self._query_both_indexes(statement, previous_row_id)):
            for row in rows:
                self._verify_row(row)
            yield [UserRow(*row[1:5]) for row in rows]
            previous_row_id = rows[-1][0]

    # Writing users

    def put_rows(self, rows: Sequence[UserRow]) -> None:
        """Make `rows` the current rows of their users."""
        with self._transaction() as connection:
            self._delete_mutable_rows(connection, [row.user_id for row in rows])
            self._append_rows(connection, rows)

    def erase_users(self, user_ids: Sequence[str]) -> None:
        """Delete the records of `user_ids`. A user who has a row in a checkpoint gets a tombstone."""
        if not self.last_row_id:
            return
        statement = "select id from users indexed by by_name{copy} where name = ? and id <= ?"
        with self._transaction() as connection:
            self._delete_mutable_rows(connection, user_ids)
            tombstones = [
                UserRow(user_id, None, None, None)
                for user_id in user_ids
                if self._execute_on_both_indexes(connection, statement, (user_id, self.checkpoint_row_id))
            ]
            self._append_rows(connection, tombstones)

    def _delete_mutable_rows(self, connection: sqlite3.Connection, user_ids: Sequence[str]) -> None:
        """Delete the rows of `user_ids` that belong to no checkpoint, except tombstones."""
        for batch in itertools.batched(user_ids, _ROWS_PER_STATEMENT, strict=False):
            statement = f"""
            select json_group_array(id) from users indexed by by_name{{copy}}
            where name in ({",".join("?" * len(batch))}) and id > ?
            """
            ((row_ids_json,),) = self._execute_on_both_indexes(connection, statement, (*batch, self.checkpoint_row_id))
            connection.execute(f"{_DELETE_ROWS_SQL} and seen is not null", (row_ids_json,))

    def _append_rows(self, connection: sqlite3.Connection, rows: Sequence[UserRow]) -> None:
        _insert_rows(connection, [(row_id, *row) for row_id, row in enumerate(rows, self.last_row_id + 1)])
        self.last_row_id += len(rows)

    # Checkpoint support. Every range of row ids excludes `after_row_id` and includes `last_row_id`.

    def iterate_rows(self, after_row_id: int, last_row_id: int) -> Iterator[StoredRow]:
        """Yield the rows above `after_row_id` and up to `last_row_id`, superseded or not, except tombstones."""
        # The result is aggregated into one row, because each fetched row releases the GIL.
        statement = """
        select json_group_array(json_array(id, name, seen, form, ifnull(length(record), 0), checksum)),
        cast(group_concat(record, '') as blob)
        from users where id > ? and id <= ? and seen is not null
        """
        for id_range in self._split_id_range(after_row_id, last_row_id, _RECORDS_PER_TRANSACTION):
            ((columns_json, records),) = self.query(statement, *id_range)
            records = records or b""
            offset = 0
            for row_id, user_id, last_seen, schema_id, record_size, checksum in json.loads(columns_json):
                row = StoredRow(row_id, user_id, last_seen, schema_id, records[offset : offset + record_size])
                offset += record_size
                self._verify_row((*row, checksum))
                yield row

    def sum_record_bytes(self, after_row_id: int, last_row_id: int) -> float:
        """Return the total size of the records above `after_row_id` and up to `last_row_id`."""
        statement = "select total(length(record)) from users where id > ? and id <= ?"
        id_ranges = self._split_id_range(after_row_id, last_row_id, _ROW_IDS_PER_TRANSACTION)
        return sum(self.query(statement, *id_range)[0][0] for id_range in id_ranges)

    def find_row_changes(self, after_row_id: int, last_row_id: int) -> RowChanges:
        """Return the rows that those above `after_row_id` and up to `last_row_id` supersede or erase."""
        self._create_stale_table()
        changes = RowChanges(set(), set())
        for id_range in self._split_id_range(after_row_id, last_row_id, _ROW_IDS_PER_TRANSACTION):
            changes.superseded_row_ids.update(json.loads(self._select_ids_as_json(_SUPERSEDED_ROWS_SQL, id_range)))
            changes.erased_row_ids.update(json.loads(self._select_ids_as_json(_ERASED_ROWS_SQL, id_range)))
        return changes

    def insert_stored_rows(self, rows: Sequence[StoredRow]) -> None:
        """Insert `rows` under their own ids. The caller then sets `last_row_id`."""
        with self._transaction() as connection:
            _insert_rows(connection, rows)

    def delete_rows(self, row_ids: Collection[int]) -> None:
        """Delete the rows with `row_ids`, without listing them as stale."""
        self.query(_DELETE_ROWS_SQL, json.dumps(list(row_ids)))

    def truncate_rows(self, last_row_id: int) -> None:
        """Roll back to the checkpoint that ends with `last_row_id`, by deleting all later rows."""
        self.checkpoint_row_id = last_row_id
        self.last_row_id = last_row_id
        self.query("delete from users where id > ?", last_row_id)

    def compact_rows(self, after_row_id: int, last_row_id: int) -> None:
        """Delete what the rows above `after_row_id` and up to `last_row_id` supersede, and all trace of erased users.

        A stored checkpoint must already include that range.
        """
        self._create_stale_table()
        for id_range in self._split_id_range(after_row_id, last_row_id, _RECORDS_PER_TRANSACTION):
            row_ids_json = self._select_ids_as_json(_SUPERSEDED_ROWS_SQL, id_range)
            with self._transaction() as connection:
                connection.execute(f"insert or ignore into stale {_SUPERSEDED_ROWS_SQL.format(copy='')}", id_range)
                connection.execute(_DELETE_ROWS_SQL, (row_ids_json,))
                connection.execute(f"delete from stale where name in ({_ERASED_USERS_SQL})", id_range)
                connection.execute("delete from users where id > ?1 and id <= ?2 and seen is null", id_range)

    def delete_stale_entries(self, after_row_id: int, last_row_id: int | None = None) -> None:
        """Remove the ids above `after_row_id`, and up to `last_row_id` if it is given, from the table `stale`."""
        if last_row_id is None:
            self.query("delete from stale where id > ?", after_row_id)
        else:
            self.query("delete from stale where id > ? and id <= ?", after_row_id, last_row_id)

    def zero_free_space(self) -> None:
        """Zero the unallocated region of every page. It reads the whole file, which must have a path.

        When SQLite moves rows between pages it leaves copies in those regions, which `secure_delete` never reaches.
        """
        try:
            if self._raw_descriptor is None:
                self._raw_descriptor = os.open(self.path, os.O_RDWR)
            file_size = os.fstat(self._raw_descriptor).st_size
            for offset in range(PAGE_BYTES, file_size, _WIPED_BYTES_PER_TRANSACTION):
                with self._transaction() as connection:
                    zero_unallocated_regions(self._raw_descriptor, offset, _WIPED_BYTES_PER_TRANSACTION)
                    connection.execute("pragma shrink_memory")  # SQLite would write cached pages back as they were.
        except InvalidPageError as error:
            raise self.mark_corrupt(str(error)) from None
        except OSError as error:
            raise UserStoreError(f"can't erase users from {self.path} (see --disk): {error.strerror}") from None

    def _create_stale_table(self) -> None:
        with self._transaction() as connection:
            connection.executescript(_CREATE_STALE_TABLE_SQL)

    def _split_id_range(self, after_row_id: int, last_row_id: int, max_row_count: int) -> Iterator[tuple[int, int]]:
        """Yield consecutive subranges that each contain at most `max_row_count` rows."""
        statement = "select max(id) from (select id from users where id > ? and id <= ? order by id limit ?)"
        while end_row_id := self.query(statement, after_row_id, last_row_id, max_row_count)[0][0]:
            if not after_row_id < end_row_id <= last_row_id:
                raise self.mark_corrupt(f"row {end_row_id} is out of order")
            yield after_row_id, end_row_id
            after_row_id = end_row_id

    def _select_ids_as_json(self, subquery: str, id_range: tuple[int, int]) -> str:
        """Return the `id` column of `subquery` as one JSON array, because each fetched row releases the GIL."""
        return self._query_both_indexes(f"select json_group_array(id) from ({subquery})", *id_range)[0][0]

    # Metadata

    def read_metadata_json(self) -> Any:
        """Return the metadata document, or None if there is none.

        Release 0.2 stores it in the table `note` without a checksum, so the caller must validate the value.
        """
        self.query("create table if not exists note (json blob)")
        self.query("create table if not exists metadata (json blob, checksum integer)")
        if rows := self.query("select json, checksum from metadata"):
            document, checksum = rows[0]
            if not isinstance(document, bytes) or zlib.crc32(document) != checksum:
                raise self.mark_corrupt("checksum mismatch in its metadata")
            return document
        if rows := self.query("select * from note"):
            return rows[0][0] or b""
        return None

    def write_metadata_json(self, document: bytes, *, synchronous: bool = False) -> None:
        """Replace the metadata with `document`. With `synchronous`, wait until the file is flushed to the disk."""
        self.query(f"pragma synchronous = {'full' if synchronous else 'off'}")
        with self._transaction() as connection:
            # With `note` empty, release 0.2 discards this file instead of adding rows without checksums to it.
            connection.execute("delete from note")
            connection.execute("delete from metadata")
            connection.execute("insert into metadata values (?, ?)", (document, zlib.crc32(document)))
        self.query("pragma synchronous = off")


def _is_corruption_error(error: Exception) -> bool:
    if code := getattr(error, "sqlite_errorcode", None):
        return code in _CORRUPTION_CODES
    return isinstance(error, sqlite3.OperationalError | UnicodeDecodeError)  # Stored text is not valid UTF-8.


def _compute_checksum(
    row_id: int, user_id: str, last_seen: int | None, schema_id: int | None, record: bytes | None
) -> int:
    return zlib.crc32(record or b"", zlib.crc32(f"{row_id} {last_seen} {schema_id} {user_id}".encode()))


def _insert_rows(connection: sqlite3.Connection, rows: Sequence[Sequence[Any]]) -> None:
    """Insert `rows`, which have every column but the checksum."""
    for batch in itertools.batched(rows, _ROWS_PER_STATEMENT, strict=False):
        placeholders = ",".join(["(?,?,?,?,?,?)"] * len(batch))
        parameters = [value for row in batch for value in (*row, _compute_checksum(*row))]
        connection.execute(f"insert into users values {placeholders}", parameters)

"""Checkpoints: an engine snapshot at one source position, stored as a manifest and the files that it references."""

import dataclasses
import itertools
import secrets
import time
from collections.abc import Callable, Collection
from typing import IO

import msgspec
import numpy as np

from ..engine import Engine, EngineSnapshot, RecordSchema, RowChanges, SharedSnapshot, StateConfig, UserStore
from . import segments
from .archive import Archive, ArchiveWriter, write_archive
from .segments import FileReference, Segment
from .shared_snapshot import decode_shared_snapshot, encode_shared_snapshot

FileWriter = Callable[[str, bytes], None]
"""Stores a file, given its name and content."""


class SourcePosition(msgspec.Struct, frozen=True, kw_only=True):
    """The source of a partition's state, and how much of it has been processed.

    Attributes
    ----------
    topic, topic_id
        The events topic. Both are empty if the input is files.
    partitions, partition
        The topic's partition count, and this partition.
    partitioner
        The function that assigns users to partitions. Empty until it has been detected.
    partitioner_votes
        The `(partitioner, user hash)` pairs that detection has collected. See `kafka/partitioning.py`.
    offset
        The next record to process. None means the earliest record in the topic.
    start
        The first record processed. None if the state can't be rebuilt from the topic alone.
    erased_below
        Checkpoints with a lower offset contain a user who has since been forgotten.
    inputs
        The row count and hash of each dataset that was read.
    is_unpublished
        Whether the users' predictions are missing from the deployment's predictions topic.
    was_repartitioned
        Whether the state is the result of `nextapp state repartition`.
    """

    topic: str = msgspec.field(name="topic", default="")
    topic_id: str = msgspec.field(name="topic_id", default="")
    partitions: int = msgspec.field(name="partitions", default=1)
    partition: int = msgspec.field(name="partition", default=0)
    partitioner: str = msgspec.field(name="partitioner", default="")
    partitioner_votes: tuple[tuple[str, int], ...] = msgspec.field(name="partitioner_votes", default=())
    offset: int | None = msgspec.field(name="offset", default=None)
    start: int | None = msgspec.field(name="start", default=None)
    erased_below: int = msgspec.field(name="erased_below", default=0)
    inputs: tuple[tuple[int, str], ...] = msgspec.field(name="inputs", default=())
    is_unpublished: bool = msgspec.field(name="is_unpublished", default=False)
    was_repartitioned: bool = msgspec.field(name="was_repartitioned", default=False)


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """The description of a checkpoint. Storing it commits the checkpoint."""

    name: str = msgspec.field(name="name", default="")  # the prefix of the files that were written with it
    written_at: float = msgspec.field(name="written")
    position: SourcePosition = msgspec.field(name="origin")
    config: StateConfig = msgspec.field(name="recipe")
    user_count: int = msgspec.field(name="users")
    item_count: int = msgspec.field(name="items")
    event_count: int = msgspec.field(name="events")
    schemas: list[RecordSchema] = msgspec.field(name="forms")
    checkpoint_row_id: int = msgspec.field(name="mark")  # the highest row id of the user store that it includes
    writer_id: str = msgspec.field(name="writer", default="")  # as in that store's `LocalStoreMetadata`
    shared_file: FileReference = msgspec.field(name="shared", default=FileReference("", 0, 0))
    segments: list[Segment] = msgspec.field(name="segments", default_factory=list)

    @property
    def files(self) -> list[FileReference]:
        """All files that the checkpoint needs besides the manifest."""
        return [self.shared_file, *(segment.file for segment in self.segments)]

    def write(self, file: IO[bytes]) -> None:
        """Write the manifest to `file`, as an archive without arrays."""
        write_archive(file, self, {})


def create_checkpoint_name(position: SourcePosition) -> str:
    """Return a unique name for a checkpoint at `position`. Names sort by offset, and then by creation time."""
    return f"{position.offset or 0:020}-{time.time_ns() // 10**6}-{secrets.token_hex(3)}"


@dataclasses.dataclass
class PendingCheckpoint:
    """A `snapshot` that was taken at `position` and at the Unix time `created_at`, and has not been stored yet."""

    snapshot: EngineSnapshot
    position: SourcePosition
    created_at: float

    @classmethod
    def from_engine(cls, engine: Engine, position: SourcePosition) -> PendingCheckpoint:
        """Take a snapshot of `engine`, which has processed its input up to `position`."""
        return cls(engine.create_snapshot(), position, time.time())

    def write_files(
        self,
        write_file: FileWriter,
        changes: RowChanges | None = None,
        previous_manifest: Manifest | None = None,
        missing_files: Collection[str] = (),
    ) -> Manifest:
        """Store every file but the manifest, and return the manifest.

        Parameters
        ----------
        write_file
            Stores each file.
        changes
            The effect of the rows added since `previous_manifest`. Required if that is given.
        previous_manifest
            The checkpoint whose segments may be reused. By default, all users are written.
        missing_files
            The names of its files that can't be reused.
        """
        snapshot = self.snapshot
        name = create_checkpoint_name(self.position)
        file_indices = itertools.count()

        def write_numbered_file(data: bytes, suffix: str = "users") -> FileReference:
            file = FileReference.from_data(f"{name}-{next(file_indices)}.{suffix}", data)
            write_file(file.name, data)
            return file

        new_segments = segments.write_segments(
            snapshot.user_store,
            snapshot.last_row_id,
            write_numbered_file,
            changes or snapshot.user_store.find_row_changes(0, snapshot.last_row_id),
            previous_manifest.segments if previous_manifest else (),
            missing_files,
        )
        return Manifest(
            name=name,
            written_at=self.created_at,
            position=self.position,
            config=snapshot.config,
            user_count=snapshot.user_count,
            item_count=snapshot.item_count,
            event_count=snapshot.event_count,
            schemas=snapshot.record_schemas,
            checkpoint_row_id=snapshot.last_row_id,
            shared_file=write_numbered_file(encode_shared_snapshot(snapshot.shared), "shared"),
            segments=new_segments,
        )

    def save(self, file: IO[bytes]) -> None:
        """Write the whole checkpoint to `file`, as one archive."""
        writer = ArchiveWriter(file)
        manifest = self.write_files(lambda name, data: writer.add_array(name, np.frombuffer(data, np.uint8)))
        writer.finish(manifest)


@dataclasses.dataclass
class Checkpoint:
    """A stored checkpoint.

    Attributes
    ----------
    manifest
        Its description.
    read_file
        `read_file(name)` returns the content of a file, and `read_file(name, end)` at least its first `end` bytes.
    """

    manifest: Manifest
    read_file: Callable[..., bytes]

    @classmethod
    def open(cls, archive: Archive, read_external_file: Callable[..., bytes] | None = None) -> Checkpoint:
        """Open an `archive` in the current format. Files outside it come from `read_external_file(name, end)`."""

        def read_file(name: str, end: int | None = None) -> bytes:
            if read_external_file and name not in archive:
                return read_external_file(name, end)
            return archive.read_array(name).tobytes()

        return cls(archive.read_header(Manifest), read_file)

    def read_shared_snapshot(self) -> SharedSnapshot:
        """Read and verify the shared state."""
        file = self.manifest.shared_file
        return decode_shared_snapshot(file.verify(self.read_file(file.name)))

    def read_snapshot(self, user_store: UserStore | None = None) -> EngineSnapshot:
        """Read the whole state. A given `user_store` must contain the users; by default, a temporary one is filled."""
        manifest = self.manifest
        shared = self.read_shared_snapshot()
        if user_store is None:
            user_store = UserStore()
            segments.load_segments(user_store, manifest.segments, self.read_file, manifest.checkpoint_row_id)
        return EngineSnapshot(
            config=manifest.config,
            shared=shared,
            user_store=user_store,
            last_row_id=manifest.checkpoint_row_id,
            record_schemas=manifest.schemas,
            user_count=manifest.user_count,
            item_count=manifest.item_count,
            event_count=manifest.event_count,
        )

    def restore(self, engine: Engine) -> Engine:
        """Load the state into the new `engine`, and return it. If a file is unreadable, `engine` is unchanged."""
        engine.restore_snapshot(self.read_snapshot())
        return engine

    def find_user_record(self, user_id: str) -> tuple[RecordSchema, bytes] | None:
        """Return the schema and record of `user_id`. Only segments whose index matches are read in full."""
        schemas = {schema.schema_id: schema for schema in self.manifest.schemas}
        for segment in reversed(self.manifest.segments):
            index = self.read_file(segment.file.name, segment.index_bytes)[: segment.index_bytes]
            if not segments.may_contain_user(index, user_id):
                continue
            for row in reversed(segments.decode_segment(segment, self.read_file(segment.file.name))):
                if row.user_id == user_id:
                    return schemas[row.schema_id], row.record
        return None

    def derive(self, *, without: Collection[str] = (), **position_changes: object) -> Checkpoint:
        """Return a new checkpoint with the same segments.

        It lacks the state of the models named in `without`, and has `position_changes` applied to its position.
        """
        shared = self.read_shared_snapshot()
        config = self.manifest.config
        for model_name in without:
            shared = shared.drop_model(model_name)
            config = config.drop_model(model_name)
        position = msgspec.structs.replace(self.manifest.position, **position_changes)
        name = create_checkpoint_name(position)
        shared_data = encode_shared_snapshot(shared)
        shared_file = FileReference.from_data(f"{name}.shared", shared_data)
        manifest = msgspec.structs.replace(
            self.manifest, name=name, position=position, config=config, shared_file=shared_file, writer_id=""
        )

        def read_file(file_name: str, end: int | None = None) -> bytes:
            return shared_data if file_name == shared_file.name else self.read_file(file_name, end)

        return Checkpoint(manifest, read_file)

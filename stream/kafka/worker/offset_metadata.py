"""The metadata of a worker's committed offsets, through which workers agree even if they share no state store."""

import hashlib
from typing import Any

import msgspec

from ...engine import IncompatibleStateError, StateConfig
from ...errors import NextappError
from ...state.archive import FORMAT_VERSION
from ...state.checkpoint import SourcePosition
from ..client.protocols import OffsetCommit


def _compute_digest(value: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:10]


class RepartitionProgress(msgspec.Struct, frozen=True):
    """One partition's progress in an unfinished repartition.

    Attributes
    ----------
    target_partition_count
        The partition count after the repartition.
    end_offset
        The end of the records that the repartition processes.
    published_end_offsets
        How far the source engine and the target engine have published, in that order.
    """

    target_partition_count: int = msgspec.field(name="partitions")
    end_offset: int = msgspec.field(name="end")
    published_end_offsets: list[int] = msgspec.field(name="published_to")


class OffsetMetadata(msgspec.Struct, frozen=True):
    """The JSON that a worker commits with a partition's offset.

    Attributes
    ----------
    topic_id, partitions
        The id and the partition count of the events topic that the state was learned from.
    start_offset
        The offset at which the state was empty, as in `SourcePosition.start`.
    erased_below
        `SourcePosition.erased_below` of the newest checkpoint that is durably stored.
    settings_digest, model_digests
        Digests of the settings, and of each model's options, that all workers must share.
    partitioner
        The partitioner that the partition has decided on, or an empty string.
    format_version
        In format 1, the digests cover every option. In format 2, only those that shape the arrays. 0 has no digests.
    repartition
        The progress of an unfinished repartition.
    advertised_url
        The URL at which the committing worker serves requests.
    vote_counts
        The partition's votes for each partitioner, from `PartitionValidator.count_votes`.
    """

    topic_id: str = msgspec.field(name="topic_id")
    partitions: int = msgspec.field(name="partitions")
    start_offset: int | None = msgspec.field(name="start")
    erased_below: int = msgspec.field(name="erased_below")
    settings_digest: str = msgspec.field(name="settings")
    model_digests: dict[str, str] = msgspec.field(name="models")
    partitioner: str = msgspec.field(name="partitioner", default="")
    format_version: int = msgspec.field(name="format", default=1)
    repartition: RepartitionProgress | None = msgspec.field(name="moving", default=None)
    advertised_url: str = msgspec.field(name="address", default="")
    vote_counts: dict[str, int] = msgspec.field(name="vote_counts", default_factory=dict)

    @classmethod
    def from_source_position(cls, position: SourcePosition, config: StateConfig) -> OffsetMetadata:
        """Return the metadata for state at `position` that was learned with `config`."""
        return cls(
            topic_id=position.topic_id,
            partitions=position.partitions,
            start_offset=position.start,
            erased_below=position.erased_below,
            settings_digest=_compute_digest(config.settings["private"]),
            model_digests={name: _compute_digest(options) for name, options in config.shape_configs.items()},
            partitioner=position.partitioner,
            format_version=FORMAT_VERSION,
        )

    @classmethod
    def from_commit(cls, commit: OffsetCommit | None) -> OffsetMetadata | None:
        """Return the metadata of `commit`, or None if there is no commit or nextapp did not write it."""
        if not commit:
            return None
        try:
            return msgspec.json.decode(commit.metadata, type=cls)
        except msgspec.DecodeError:
            return None

    def to_commit(self, offset: int) -> OffsetCommit:
        """Return a commit of `offset` with this metadata."""
        return OffsetCommit(offset, msgspec.json.encode(self).decode())

    def find_conflict(self, expected: OffsetMetadata) -> IncompatibleStateError | None:
        """Return why this committed metadata is incompatible with a worker whose settings give `expected`, if it is.

        Digests of different formats are not comparable, so in that case only the models' names are compared. Raises
        if this metadata has a newer format.
        """
        if self.format_version > expected.format_version:
            raise NextappError("the group's other workers run a newer nextapp: upgrade this one")
        is_comparable = self.format_version == expected.format_version
        if is_comparable and self.settings_digest != expected.settings_digest:
            return IncompatibleStateError("the group's other workers differ in --private")
        for name, digest in self.model_digests.items():
            if name not in expected.model_digests or (is_comparable and expected.model_digests[name] != digest):
                cause = f"the group's other workers run the model {name}, which these settings lack or change"
                return IncompatibleStateError(cause, name)
        return None

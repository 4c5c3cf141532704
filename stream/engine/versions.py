"""The artifacts that a `model` message can announce: neural weights, and updates of the shared models."""

import dataclasses
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

SHARED_UPDATE_PREFIX = "counts"
"""The id of a shared-model update starts with this. The id of a neural version is hexadecimal."""


class VersionMetadata(msgspec.Struct, frozen=True):
    """The description of a neural version. It is stored, and `nextapp versions list --json` prints it.

    Attributes
    ----------
    version
        The version id.
    model, options
        The name of the model, and the options that it was trained with.
    trained
        The Unix time at which training finished.
    trained_until
        The sequence key of the newest training event. See `TrainingWindow`.
    events, items
        The number of training events, and of items that have weights.
    loss
        The mean loss of the last epoch, or None if it was not finite.
    score, rival_score
        MRR@20 on the validation events, of this version and of the version that was live, if there was one.
    promoted
        Whether the version was promoted to live.
    """

    version: str = msgspec.field(name="version")
    model: str = msgspec.field(name="model")
    options: dict[str, Any] = msgspec.field(name="options")
    trained: float = msgspec.field(name="trained")
    trained_until: float = msgspec.field(name="trained_until")
    events: int = msgspec.field(name="events")
    items: int = msgspec.field(name="items")
    loss: float | None = msgspec.field(name="loss")
    score: float = msgspec.field(name="score", default=0.0)
    rival_score: float | None = msgspec.field(name="rival_score", default=None)
    promoted: bool = msgspec.field(name="promoted", default=False)


@dataclasses.dataclass
class ModelVersion:
    """The trained weights of a neural model.

    Attributes
    ----------
    metadata
        How the weights were trained and validated.
    items
        The item name of each row of the weights, starting at row 1.
    arrays
        The arrays under `weights/` are for inference. Those under `parameters/` are for resuming the training.
    """

    metadata: VersionMetadata
    items: list[str]
    arrays: dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class SharedModelUpdate:
    """A sample of recent events of all partitions, without user ids, for each partition's shared models to learn.

    Attributes
    ----------
    version_id
        The id that announces the update. It starts with `SHARED_UPDATE_PREFIX`.
    created_at
        The Unix time at which it was built.
    items
        The name of each item id in `item_sequences`, starting at id 1.
    item_sequences
        One `ITEM_SEQUENCE_DTYPE` record for each event, with its stored field names.
    """

    version_id: str
    created_at: float
    items: list[str]
    item_sequences: np.ndarray


class NeuralStatus(msgspec.Struct, frozen=True):
    """The neural version that an engine uses, and whether a later one failed to load."""

    version: str = msgspec.field(name="version", default="")
    trained_at: float | None = msgspec.field(name="trained", default=None)
    is_degraded: bool = msgspec.field(name="degraded", default=False)


type VersionArtifact = ModelVersion | SharedModelUpdate
type VersionLoader = Callable[[str], VersionArtifact | None]
"""Returns the artifact with the given version id, or None if it is missing or corrupt."""


def is_shared_update_id(version_id: str) -> bool:
    """Return whether `version_id` identifies a `SharedModelUpdate` and not a `ModelVersion`."""
    return version_id.startswith(SHARED_UPDATE_PREFIX)

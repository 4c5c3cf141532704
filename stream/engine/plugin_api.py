"""The public types for writing a model in plain Python."""

import datetime
from collections.abc import Mapping
from typing import NamedTuple, Protocol


class Signal(NamedTuple):
    """A `signal` message: its `name`, the `item` that it refers to if any, and its `time`."""

    name: str
    item: str | None
    time: datetime.datetime


class Moment(NamedTuple):
    """The context in which a model learns an event or scores items.

    Attributes
    ----------
    user
        The user id.
    time
        The time of the message, in the user's time zone.
    history
        Up to 16 earlier items, newest first.
    context
        The message's context fields.
    place
        The message's latitude and longitude. None for a prediction that is computed just before an event.
    duration
        The event's duration in seconds. None for a prediction that is computed just before an event.
    signals
        Up to 16 signals since the user's previous event, newest first.
    """

    user: str
    time: datetime.datetime
    history: tuple[str, ...]
    context: Mapping[str, str]
    place: tuple[float, float] | None = None
    duration: float | None = None
    signals: tuple[Signal, ...] = ()


class OwnModel(Protocol):
    """A model in plain Python.

    It may also define `forget(user)`, `scope = "user"`, and `dump()` with `load(data)` to be checkpointed.
    With `dump_user(user)` and `load_user(user, data)`, inactive users are moved to disk, and `forget` is called for
    each user who is moved.
    """

    def learn(self, moment: Moment, item: str) -> None:
        """Learn that the user opened `item` in the context `moment`."""
        ...

    def scores(self, moment: Moment) -> Mapping[str, float]:
        """Return a positive score for each item to recommend in the context `moment`. It must not change any state."""
        ...

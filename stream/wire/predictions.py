"""The JSON format of published predictions."""

import msgspec

EncodedPrediction = tuple[str, int, bytes | None]
"""A user id, the offset of the record that caused the prediction, and its JSON, or None for a tombstone."""


class PredictionSource(msgspec.Struct, gc=False):
    """The position of the input record that caused a prediction."""

    partition: int
    offset: int


class Prediction(msgspec.Struct, gc=False, omit_defaults=True):
    """A user's ranked `items` and their `scores`."""

    user: str
    ts: float
    items: list[str]
    scores: list[float]
    model: str
    source: PredictionSource
    id: str | int | None = None
    degraded: bool = False
    standing: bool = True  # False for the response to a query that does not replace the user's current prediction

"""Encodes an engine's results as the JSON records that are published."""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from ..engine import HAS_PREDICTION, BatchResult, Engine, MessageBatch, Outcome
from ..wire.predictions import EncodedPrediction, Prediction, PredictionSource

_QUERY_OUTCOME = int(Outcome.QUERY)  # The outcomes below it are those of events, and they all have a prediction.
_SCORE_DECIMALS = 5
_encode_json = msgspec.json.Encoder().encode


def encode_predictions(
    engine: Engine,
    batch: MessageBatch,
    result: BatchResult,
    partition_id: int,
    offsets: Sequence[int],
    *,
    is_compacted_output: bool = False,
) -> Iterator[EncodedPrediction]:
    """Yield the predictions and tombstones for one result. Consume them before the engine processes more messages.

    Parameters
    ----------
    engine
        The engine that returned `result`.
    batch, offsets
        The messages that were passed to the engine, and the offset of each.
    result
        The results of consecutive messages of `batch`.
    partition_id
        The partition of the messages.
    is_compacted_output
        Whether only each user's last record is retained. That record must be the current prediction, so the response
        to a read-only query is then followed by the current prediction, or by a tombstone for an unknown user.
    """
    start_index = result.start_index
    end_index = start_index + len(result.outcomes)
    user_ids = batch.users
    model = engine.primary_model
    is_degraded = engine.neural_status.is_degraded
    timestamps = batch.rows["time"][start_index:end_index].tolist()
    outcomes = result.outcomes.tolist()
    for result_index, (items, scores) in enumerate(result.iter_rankings(engine.settings.top)):
        outcome = outcomes[result_index]
        if outcome > _QUERY_OUTCOME and not HAS_PREDICTION[outcome]:
            continue
        batch_index = start_index + result_index
        user_id = user_ids[batch_index]
        offset = offsets[batch_index]
        source = PredictionSource(partition_id, offset)
        prediction = Prediction(user_id, timestamps[result_index], items, scores, model, source, None, is_degraded)
        if batch_index in result.degraded_indices:
            prediction.degraded = True
        if outcome >= _QUERY_OUTCOME:
            prediction.standing = not result.inputs[result_index]["is_read_only"]
            if outcome == _QUERY_OUTCOME and (query := batch.get_extended_message(batch_index)):
                prediction.id = query.id
        yield user_id, offset, _encode_json(prediction)
        if is_compacted_output and not prediction.standing:
            if result.inputs["user_index"][result_index]:
                # A read-only query of a known user ends its micro-batch, so the engine has the state as of that query.
                yield from encode_current_predictions(engine, [user_id], source)
            else:
                yield user_id, offset, None
    if result.changed_user_ids:
        source = PredictionSource(partition_id, offsets[end_index - 1])
        yield from _encode_changed_users(engine, result.changed_user_ids, source)


def encode_current_predictions(
    engine: Engine, user_ids: Sequence[str], source: PredictionSource
) -> Iterator[EncodedPrediction]:
    """Yield the current prediction of each of `user_ids` that `engine` has, attributed to the record at `source`."""
    top_k = engine.settings.top
    for user_id, (timestamp, items, scores) in engine.get_current_predictions(user_ids).items():
        prediction = Prediction(
            user=user_id,
            ts=timestamp,
            items=items[:top_k],
            scores=np.round(scores[:top_k], _SCORE_DECIMALS).tolist(),
            model=engine.primary_model,
            source=source,
            degraded=engine.neural_status.is_degraded or engine.has_degraded_prediction(user_id),
        )
        yield user_id, source.offset, _encode_json(prediction)


def _encode_changed_users(
    engine: Engine, user_ids: Sequence[str], source: PredictionSource
) -> Iterator[EncodedPrediction]:
    """Yield the current prediction of each of `user_ids`, or a tombstone if the user was deleted."""
    payloads = {user_id: payload for user_id, _, payload in encode_current_predictions(engine, user_ids, source)}
    for user_id in user_ids:
        yield user_id, source.offset, payloads.get(user_id)

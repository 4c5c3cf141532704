"""Trains a partition's shared models on item sequences that were sampled from the other partitions."""

import numpy as np

from ....models.core.batch import ROLE_REMOTE_EVENT, SYNC_HISTORY_LENGTH, InputBatch
from ....models.core.dtypes import stored_record
from ....models.core.state_schema import from_stored_records
from ..buffers import MAX_BATCH_ROWS
from ..item_lifecycle import intern_public_items
from ..state import PartitionState
from ..versions import SharedModelUpdate

ITEM_SEQUENCE_DTYPE = stored_record(
    items=("items", "u4", SYNC_HISTORY_LENGTH),  # Newest first, as 1-based indices into the update's items; 0 for none.
    partition=("partition", "u2"),
    hour=("hour", "u1"),
    session_length=("session_length", "u1"),
    returning=("returning", "?"),  # The user had used the event's item before.
)
"""An event's item, and the items that preceded it."""

_SECONDS_PER_HOUR = 3600.0


def apply_shared_update(state: PartitionState, update: SharedModelUpdate, partition_id: int) -> None:
    """Train the shared models in `state` on the sequences of `update` that did not come from `partition_id`."""
    sequences = from_stored_records(update.item_sequences, ITEM_SEQUENCE_DTYPE, "runs")
    stages = [stage for stage in state.buffers.stages if stage.estimator.accepts_shared_updates]
    if not stages:
        return
    item_ids = np.append(np.uint32(0), intern_public_items(state, update.items))
    remote_sequences = sequences[sequences["partition"] != partition_id]
    for start in range(0, len(remote_sequences), MAX_BATCH_ROWS):
        batch = _build_input_batch(state, remote_sequences[start : start + MAX_BATCH_ROWS], item_ids)
        for stage in stages:
            stage.run(batch, stage.output)


def _build_input_batch(state: PartitionState, sequences: np.ndarray, item_ids: np.ndarray) -> InputBatch:
    """Write `sequences` to the batch buffers as remote events. `item_ids` maps their item indices to global ids."""
    batch = state.buffers.get_input_batches(MAX_BATCH_ROWS, state.sessions, state.sessions.hidden_mask)["shared"]
    history = item_ids[sequences["items"]]
    batch.history[: len(sequences), :SYNC_HISTORY_LENGTH] = history
    inputs = state.buffers.inputs[: len(sequences)]
    inputs.view(np.uint8)[:] = 0
    inputs["role"] = ROLE_REMOTE_EVENT
    inputs["item_id"] = history[:, 0]
    inputs["history_length"] = (history > 0).sum(axis=1)
    inputs["local_timestamp"] = sequences["hour"] * _SECONDS_PER_HOUR
    inputs["session_length"] = np.minimum(sequences["session_length"], inputs["history_length"])
    inputs["is_returning_item"] = sequences["returning"]
    inputs["should_learn"] = True
    inputs["local_id_offset"] = -1
    inputs["max_item_id"] = state.sessions.totals["max_item_id"][0]
    return batch._replace(inputs=inputs)

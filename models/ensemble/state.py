"""The arrays of the ensemble ranker."""

from typing import Annotated, NamedTuple

import numpy as np

from ..core.batch import ModelInput
from ..core.dtypes import Records, stored_record
from ..core.jit import inline
from ..core.ragged_array import RaggedArray
from ..core.state_schema import OWNER, USER, ItemIds
from ..core.stored_names import SCRATCH, Stored
from .mlp import MAX_SLOTS, Activations

# The ranker has separate weights for each mode.
MODE_PUBLISHED = 0
"""A prediction that is made after an event."""
MODE_ON_REQUEST = 1
"""A prediction that is made for a query."""
MODE_COUNT = 2

READ_ONLY_ROW = 0
"""The row of the per-user arrays that a read-only query writes. It belongs to no user."""

PREDICTION_DTYPE = stored_record(
    items=("items", "u4", MAX_SLOTS),  # The item id of each candidate, starting with the user's own items.
    candidate_count=("count", "i4"),
    user_item_count=("used", "i4"),
    best_slot=("best", "i4"),
    best_log_odds=("odds", "f4"),  # Before calibration.
    feature_count=("width", "u2"),
    is_on_request=("is_request", "?"),
)


class EnsembleState(NamedTuple):
    """The learned weights, each user's current prediction, and scratch space."""

    # The second axis of these five arrays is the mode.
    weights: Annotated[np.ndarray, Stored("weights"), OWNER]
    accumulators: Annotated[np.ndarray, Stored("squares"), OWNER]  # Adagrad's sums of squared gradients
    user_offsets: Annotated[np.ndarray, Stored("personal"), USER]  # added to the linear weights
    calibration: Annotated[np.ndarray, Stored("calibration"), OWNER]
    is_initialized: Annotated[np.ndarray, Stored("started"), OWNER]  # if false, `initial_weights` apply

    # The inputs of each user's current prediction, which become a training example at that user's next event.
    predictions: Annotated[Records, Stored("pending"), USER, ItemIds("items")]
    cached_features: Annotated[RaggedArray, Stored("pending_features"), USER]
    cached_context: Annotated[np.ndarray, Stored("pending_facts"), USER]

    initial_weights: Annotated[np.ndarray, SCRATCH]
    feature_sources: Annotated[Records, SCRATCH]
    signal_feature_count: Annotated[np.ndarray, SCRATCH]  # one value: the trailing features that require signals
    uncalibrated_probabilities: Annotated[np.ndarray, SCRATCH]  # of the latest prediction
    activations: Annotated[Activations, SCRATCH]


@inline
def get_prediction_row(model_input: ModelInput) -> int:
    """Return the row of `EnsembleState.predictions` to which the prediction for `model_input` is written."""
    return READ_ONLY_ROW if model_input.is_read_only else model_input.user_index

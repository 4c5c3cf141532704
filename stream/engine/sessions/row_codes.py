"""Tests of the row code of a message, for use in kernels."""

from ....models.core.dtypes import Record
from ....models.core.jit import inline
from ..message_batch import EVENT, FILTERED_QUERY, FOLDED, QUERY


@inline
def is_event_row(message: Record) -> bool:
    """Return whether `message` is an event, including one that an alias has moved from another user id."""
    return (message.row_code == EVENT) | (message.row_code == FOLDED)


@inline
def is_query_row(message: Record) -> bool:
    """Return whether `message` is a query, with or without a filter."""
    return (message.row_code == QUERY) | (message.row_code == FILTERED_QUERY)

"""Uses the order of a file's rows to resolve what timestamps leave ambiguous: ties and the repeated DST hour."""

import polars as pl

from ..wire.frame_decoder import DST_FOLD_SECONDS_COLUMN

SORT_KEY_COLUMN = "\0order"
"""The column by which a dataset is sorted. The sort is stable."""
_SECONDS_PER_DAY = 86_400


def _is_newest_first(frame: pl.DataFrame) -> bool:
    """Return whether timestamps mostly decrease within each session, or within each user if there are no sessions.

    Groups are examined separately, because their order does not imply the order of the rows within them.
    """
    if frame["ts"].is_sorted():
        return False
    frame = frame.filter(pl.col(DST_FOLD_SECONDS_COLUMN).is_null(), pl.col("ts").is_not_null())
    group_columns = ["user", "session"] if "session" in frame else ["user"]
    time_deltas = frame.select(pl.col("ts").diff().over(group_columns)).to_series()
    if (time_deltas != 0).any():
        return (time_deltas < 0).sum() > 2 * (time_deltas > 0).sum()

    # No group has two distinct times. The overall order is then evidence only if the users' rows are interleaved.
    is_grouped_by_user = frame["user"].rle_id().max() == frame["user"].n_unique() - 1
    return not is_grouped_by_user and "session" not in frame and frame["ts"].is_sorted(descending=True)


def _resolve_dst_folds(frame: pl.DataFrame) -> pl.DataFrame:
    """Assign local times in the hour that repeats when daylight saving time ends to its first or second occurrence.

    The second occurrence starts at the row where the time decreases, provided that it decreases exactly once.
    """
    timestamps = pl.col("ts")
    utc_offsets = pl.col("utc_offset")
    is_ambiguous = pl.col(DST_FOLD_SECONDS_COLUMN).is_not_null()
    # Adding 0.0 normalizes negative zero.
    local_days = (timestamps + utc_offsets) // _SECONDS_PER_DAY + 0.0
    group_keys = [pl.when(is_ambiguous).then(local_days), utc_offsets]

    # If the unambiguous rows show that the file is sorted by time, all users' rows are examined together.
    has_unambiguous_rows = frame[DST_FOLD_SECONDS_COLUMN].null_count() > 0
    is_sorted_by_time = has_unambiguous_rows and frame.filter(~is_ambiguous)["ts"].drop_nulls().is_sorted()
    if not is_sorted_by_time:
        group_keys.append(pl.col("user"))

    is_decrease = (timestamps.diff() < 0).fill_null(False)
    is_second_occurrence = is_ambiguous & ((is_decrease.cum_sum() > 0) & (is_decrease.sum() == 1)).over(group_keys)
    shift_seconds = pl.when(is_second_occurrence).then(DST_FOLD_SECONDS_COLUMN).otherwise(0)
    return frame.with_columns(timestamps + shift_seconds, utc_offsets - shift_seconds)


def normalize_row_order(frame: pl.DataFrame) -> pl.DataFrame:
    """Prepare the decoded rows of one file, `frame`, for a stable sort by time.

    A file that is sorted newest first is reversed, so that rows with equal times are also in chronological order.
    `DST_FOLD_SECONDS_COLUMN` is applied and removed, and `SORT_KEY_COLUMN` is added.
    """
    if _is_newest_first(frame):
        frame = frame.reverse()
    if frame[DST_FOLD_SECONDS_COLUMN].is_not_null().any():
        frame = _resolve_dst_folds(frame)

    # A message without a time, such as a `forget`, gets the latest time so far and sorts after all preceding rows.
    filled_timestamps = pl.col("ts").fill_null(pl.col("ts").cum_max().forward_fill())
    message_timestamps = filled_timestamps
    if "type" in frame:
        # A broadcast message has no user. It is sorted in the same way, but its own time is unchanged.
        message_timestamps = pl.when(pl.col("user").is_null()).then("ts").otherwise(filled_timestamps)
    return frame.drop(DST_FOLD_SECONDS_COLUMN).with_columns(
        message_timestamps.alias("ts"), filled_timestamps.fill_null(0).alias(SORT_KEY_COLUMN)
    )

"""The order of rows resolves equal timestamps and the repeated hour at the end of daylight saving time."""

import pytest
from support.logs import SAMPLE_TIMESTAMP, format_csv, get_event_tuples, get_messages, read_dataset_content

parametrize_row_direction = pytest.mark.parametrize("direction", [1, -1], ids=["ascending", "descending"])


@parametrize_row_direction
def test_equal_timestamps_stay_in_order_when_sessions_are_descending(direction):
    session_events = [(0, "a"), (0, "b"), (1, "c")][::direction]
    rows = [
        ("u", day, SAMPLE_TIMESTAMP - day * 86400 + second, item) for day in range(5) for second, item in session_events
    ]
    dataset = read_dataset_content(format_csv(rows, ["user", "session", "ts", "item"]))
    assert [item for _, _, item in get_event_tuples(dataset)] == list("abc" * 5)


@parametrize_row_direction
def test_rows_of_other_users_resolve_a_dst_fold(direction):
    local_times = ["01:50", "02:10", "02:40", "02:05", "02:30", "03:10"]
    rows = [
        (user, f"2026-10-25 {local_time}", local_time) for user, local_time in zip("aabcba", local_times, strict=True)
    ]
    messages = get_messages(read_dataset_content(format_csv(rows[::direction]), timezone="Europe/Berlin"))
    expected_offsets = [7200] * 3 + [3600] * 3
    expected = list(zip(local_times, expected_offsets, strict=True))
    assert [(message.item, message.utc_offset) for message in messages] == expected

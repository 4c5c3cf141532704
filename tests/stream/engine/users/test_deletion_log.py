"""The in-memory log of deleted users."""

from hypothesis import given
from hypothesis import strategies as st
from nextapp.stream.engine.users.deletion_log import DeletionLog


@given(st.lists(st.tuples(st.integers(0, 2), st.text(max_size=2), st.floats(1, 4e9))))
def test_merged_logs_have_the_latest_cutoff_of_each_user(entries):
    logs = [DeletionLog() for _ in range(3)]
    expected_cutoffs = {"never deleted": 0.0}
    for log_index, user_id, cutoff in entries:
        logs[log_index].add(user_id, cutoff)
        expected_cutoffs[user_id] = max(expected_cutoffs.get(user_id, 0), cutoff)
    merged_log, *other_logs = logs
    for log in other_logs:
        merged_log.update(log)
    assert merged_log.get_cutoffs(list(expected_cutoffs)).tolist() == list(expected_cutoffs.values())

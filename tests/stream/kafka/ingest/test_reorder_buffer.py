"""`ReorderBuffer` releases each user's messages in time order, within a bounded delay and capacity."""

from hypothesis import given
from hypothesis import strategies as st
from nextapp.stream.kafka.ingest import reorder_buffer
from nextapp.stream.kafka.ingest.reorder_buffer import ReorderBuffer
from support.engines import make_event, make_forget

DELAY_SECONDS = 5
PARTITION_COUNT = 3
USER_IDS = "uv"
# The partition, the user id, and the lateness in seconds, which is below DELAY_SECONDS.
RECORD_SPECS = st.tuples(st.integers(0, PARTITION_COUNT - 1), st.sampled_from(USER_IDS), st.floats(0, 4.9))


def pop_due_items(buffer, now):
    return [message.item for message in buffer.pop_due_messages(now, {})]


@given(st.lists(RECORD_SPECS, max_size=60), st.randoms())
def test_records_within_the_delay_are_released_in_order_for_any_partition_interleaving(record_specs, rng):
    unread_records = {partition: [] for partition in range(PARTITION_COUNT)}
    for event_time, (partition, user_id, lateness) in enumerate(record_specs):
        unread_records[partition].append((event_time + lateness, make_event(user_id, event_time, "a")))
    for records in unread_records.values():
        records.sort(key=lambda record: record[0], reverse=True)  # pop() returns the earliest record.

    buffer = ReorderBuffer(DELAY_SECONDS)
    released_messages = []
    watermarks = dict.fromkeys(unread_records, 0.0)
    now = 1000
    while lagging_partitions := [partition for partition, records in unread_records.items() if records]:
        partition = rng.choice(lagging_partitions)
        now += 10
        record_time, message = unread_records[partition].pop()
        watermarks[partition] = record_time
        buffer.add_message(message, partition, 0, record_time, now)
        lagging_watermarks = {index: watermark for index, watermark in watermarks.items() if unread_records[index]}
        released_messages += buffer.pop_due_messages(now, lagging_watermarks)
    released_messages += buffer.pop_due_messages(now + DELAY_SECONDS, {})

    assert len(released_messages) == len(record_specs)
    for user_id in USER_IDS:
        timestamps = [message.ts for message in released_messages if message.user == user_id]
        assert timestamps == sorted(timestamps)


def test_forget_is_not_reordered_and_first_buffered_offset_tracks_releases():
    buffer = ReorderBuffer(DELAY_SECONDS)
    messages = [make_event("u", 2, "b"), make_event("u", 1, "a"), make_forget("u"), make_event("u", 3, "c")]
    for offset, message in enumerate(messages, start=10):
        buffer.add_message(message, 0, offset, 0, now=offset)

    assert pop_due_items(buffer, now=14) == []
    assert buffer.get_first_buffered_offset(0) == 10
    assert pop_due_items(buffer, now=15) == ["a", "b"]
    assert buffer.get_first_buffered_offset(0) == 12
    assert pop_due_items(buffer, now=99) == ["", "c"]
    assert buffer.get_first_buffered_offset(0) is None


def test_full_buffer_releases_its_oldest_messages_early(monkeypatch):
    monkeypatch.setattr(reorder_buffer, "MAX_BUFFERED_MESSAGES", 3)
    buffer = ReorderBuffer(3600)
    for index in range(5):
        buffer.add_message(make_event("u", index, index), 0, index, index, now=0)
    assert pop_due_items(buffer, now=0) == ["0", "1"]

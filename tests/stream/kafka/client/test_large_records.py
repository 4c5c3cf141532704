"""Both Kafka clients consume very large and highly compressed records with bounded memory."""

import kafka
import pytest
from nextapp.stream.kafka.client import confluent
from nextapp.stream.kafka.client.protocols import MAX_POLL_BYTES
from nextapp.stream.wire.messages import encode_message
from support.broker_data import read_json_values
from support.commands import generate_events, parametrize_kafka_clients

from deploy.processes import wait_until

pytestmark = parametrize_kafka_clients


def send_record_batches(deployment, codec, batches, partition_id=0):
    """Send each list of values in `batches` to the events topic as one record batch, compressed with `codec`."""
    settings = deployment.kafka_settings
    producer = kafka.KafkaProducer(
        bootstrap_servers=settings.kafka[0],
        compression_type=codec,
        batch_size=2**28,
        max_request_size=2**28,
        linger_ms=60_000,
    )
    for values in batches:
        futures = [producer.send(settings.events_topic, value, b"key", partition=partition_id) for value in values]
        producer.flush(60)
        assert all(future.succeeded() for future in futures)
    producer.close()


def poll_records(consumer, record_count):
    """Poll until `record_count` records have arrived, and return a list of records for each poll."""
    polls = []

    def poll_once():
        polls.append([record for records in consumer.poll(0.1).records.values() for record in records])
        return sum(map(len, polls)) >= record_count

    wait_until(poll_once, f"{record_count} records", timeout_seconds=30, poll_interval_seconds=0)
    return polls


def test_oversized_compressed_records_are_rejected_with_their_size(create_deployment):
    deployment = create_deployment()
    valid_values = [encode_message(event) for event in generate_events(10)]
    oversized_value = b"x" * (MAX_POLL_BYTES + 1)
    deployment.send_messages([])
    for index, codec in enumerate(["gzip", "snappy", "lz4", "zstd"]):
        batch = [valid_values[2 * index], oversized_value, valid_values[2 * index + 1]]
        send_record_batches(deployment, codec, [batch])
    # This exceeds the default decompression limit of librdkafka.
    send_record_batches(deployment, "zstd", [[b"x" * 120_000_000], valid_values[8:]])

    deployment.wait_until_consumed(deployment.start_worker(), timeout=60)
    rejections = read_json_values(deployment, deployment.kafka_settings.rejected_topic)
    assert [rejection["bytes"] for rejection in rejections] == [len(oversized_value)] * 4 + [120_000_000]
    assert {(rejection["reason"], rejection["record"]) for rejection in rejections} == {("too_large", "x" * 65_536)}
    assert len(deployment.read_records(deployment.kafka_settings.predictions_topic)) == 10


@pytest.mark.parametrize(("codec", "value_bytes"), [("zstd", 10**7), ("gzip", 10**7), ("lz4", 5 * 10**6)])
def test_poll_returns_a_bounded_number_of_bytes(create_deployment, codec, value_bytes):
    deployment = create_deployment(2)
    deployment.send_messages([])
    consumer = deployment.cluster.create_consumer(deployment.kafka_settings.events_topic)
    for partition_id in range(2):
        send_record_batches(deployment, codec, [[b"x" * value_bytes]] * 6, partition_id)
    for partition_id in range(2):
        consumer.start_partition(partition_id, 0)
    polls = poll_records(consumer, 12)
    assert sorted(record.offset for records in polls for record in records) == sorted([*range(6)] * 2)
    assert max(map(len, polls)) <= 4


def test_consumer_continues_in_order_after_batches_too_large_for_librdkafka(create_deployment, monkeypatch):
    monkeypatch.setattr(confluent, "_FALLBACK_DURATION_SECONDS", 0.5)
    deployment = create_deployment()
    topic_name = deployment.kafka_settings.events_topic
    admin = deployment.cluster._admin
    admin.create_topics({topic_name: {"num_partitions": 1, "configs": {"max.message.bytes": str(2**25)}}})
    admin.wait_for_topics([topic_name])
    consumer = deployment.cluster.create_consumer(topic_name)
    consumer.start_partition(0, 0)

    oversized_value = b"x" * 2 * MAX_POLL_BYTES
    cases = [("zstd", oversized_value), (None, b"small"), (None, oversized_value), (None, b"small")]
    for index, (codec, value) in enumerate(cases):
        first_offset = 3 * index
        send_record_batches(deployment, codec, [[b"before"], [value, b"after"]])
        sizes = [(record.offset, len(record.value)) for records in poll_records(consumer, 3) for record in records]
        assert sizes == list(enumerate([len(b"before"), len(value), len(b"after")], first_offset))
        assert not consumer.poll(0.6).records
        assert consumer.get_position(0) == first_offset + 3

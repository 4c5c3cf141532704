"""The effect of invalid and of highly compressed records on a worker's output and memory."""

import itertools
from typing import Any

import kafka
from nextapp.stream.datasets.simulator import simulate_messages
from nextapp.stream.kafka.client.protocols import CLIENT_MODULES

from tests.support.deployment import open_deployment
from tests.support.invalid_records import read_predictions_by_user, send_with_invalid_records
from tests.support.process_stats import get_process_memory_bytes

from .common import (
    BenchmarkContext,
    print_table,
)

_VALID_RECORD_COUNT = 50_000
_INVALID_RECORD_COUNT = 100_000
_OVERSIZED_RECORD_COUNT = 75
_OVERSIZED_RECORD_BYTES = 20_000_000
# (codec, records per batch). A compressed batch must fit in the broker's limit of 1 MB. The first case sends none.
_COMPRESSION_CASES = [
    ("gzip", 0),
    ("zstd", 1),
    ("zstd", _OVERSIZED_RECORD_COUNT),
    ("gzip", 1),
    ("gzip", 25),
    ("lz4", 1),
    ("lz4", 5),
    ("snappy", 1),
]


def _compare_with_clean_topic(context: BenchmarkContext, address: str) -> list[Any]:
    messages = list(itertools.islice(simulate_messages(), _VALID_RECORD_COUNT))
    with (
        open_deployment(address, context.temporary_directory, 4) as reference,
        open_deployment(address, context.temporary_directory, 4) as deployment,
    ):
        reference.send_messages(messages)
        reference.wait_until_consumed(reference.start_worker())
        send_with_invalid_records(deployment, messages, _INVALID_RECORD_COUNT)
        deployment.wait_until_consumed(deployment.start_worker())
        return [
            _INVALID_RECORD_COUNT,
            len(deployment.read_records(deployment.kafka_settings.rejected_topic)),
            read_predictions_by_user(deployment) == read_predictions_by_user(reference),
        ]


def _send_oversized_records(address: str, topic: str, codec: str, batch_size: int) -> None:
    options = {"compression_type": codec, "linger_ms": 60_000, "max_request_size": 2**31 - 1}
    batch_bytes = (batch_size + 1) * _OVERSIZED_RECORD_BYTES
    producer = kafka.KafkaProducer(bootstrap_servers=address, batch_size=batch_bytes, **options)
    for index in range(_OVERSIZED_RECORD_COUNT):
        producer.send(topic, b"x" * _OVERSIZED_RECORD_BYTES)
        if (index + 1) % batch_size == 0:
            producer.flush()
    producer.close()


def _measure_oversized_records(
    context: BenchmarkContext, address: str, client: str, codec: str, batch_size: int
) -> list[Any]:
    """Measure a worker's peak memory on records that are oversized only after decompression."""
    messages = list(itertools.islice(simulate_messages(), 200))
    with open_deployment(address, context.temporary_directory, 1, client) as deployment:
        deployment.send_messages(messages[:100])
        if batch_size:
            _send_oversized_records(address, deployment.kafka_settings.events_topic, codec, batch_size)
        deployment.send_messages(messages[100:])
        worker = deployment.start_worker()
        deployment.wait_until_consumed(worker)
        rejected_count = len(deployment.read_records(deployment.kafka_settings.rejected_topic))
        prediction_count = len(deployment.read_records(deployment.kafka_settings.predictions_topic))
        peak_memory_mb = round(get_process_memory_bytes(worker.popen.pid) / 1e6)
    return [client, codec, batch_size, rejected_count, prediction_count, peak_memory_mb]


def benchmark_invalid_records(context: BenchmarkContext) -> None:
    """Print whether invalid records change any prediction, and the peak memory that oversized records cause."""
    with context.create_broker() as broker:
        print_table(
            f"Invalid records among {_VALID_RECORD_COUNT:,} valid ones",
            ["sent", "reported", "predictions unchanged"],
            [_compare_with_clean_topic(context, broker.address)],
        )
    with context.create_broker() as broker:
        print_table(
            f"{_OVERSIZED_RECORD_COUNT} records of {_OVERSIZED_RECORD_BYTES / 1e6:g} MB, compressed, among 200 others",
            ["client", "codec", "records per batch (0: none sent)", "reported", "predictions", "peak MB"],
            (
                _measure_oversized_records(context, broker.address, client, codec, batch_size)
                for client in CLIENT_MODULES
                for codec, batch_size in _COMPRESSION_CASES
            ),
        )

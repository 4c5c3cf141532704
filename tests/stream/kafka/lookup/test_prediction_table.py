"""`PredictionTable`, the on-disk table from which `nextapp lookup` serves predictions."""

import asyncio
import contextlib
import json
import resource
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp.test_utils import make_mocked_request
from nextapp.stream.errors import NextappError
from nextapp.stream.kafka.lookup.prediction_table import PredictionTable
from nextapp.stream.kafka.lookup.service import LookupService
from nextapp.stream.serving.http import AccessPolicy
from support.prediction_records import SimulatedRecord, find_unlinked_open_files, generate_prediction_batches


@pytest.fixture
def table():
    with contextlib.closing(PredictionTable()) as prediction_table:
        yield prediction_table


def make_prediction(item, timestamp, user_id="u"):
    fields = {"user": user_id, "ts": 1.5, "items": [item], "scores": [1.0], "source": {"partition": 0, "offset": 7}}
    return SimulatedRecord(user_id.encode(), json.dumps(fields).encode(), timestamp=timestamp)


def make_tombstone(user_id="u"):
    return SimulatedRecord(user_id.encode(), None, [("source", b'{"partition":0,"offset":8}')])


def insert_generated_users(table, start_index, end_index):
    for batch in generate_prediction_batches(start_index, end_index):
        table.apply_records(0, batch)


@pytest.mark.parametrize(
    ("partitioned_records", "expected_item"),
    [
        ([(0, make_prediction("a", 10)), (0, make_prediction("b", 9))], "b"),
        ([(0, make_prediction("a", 10)), (1, make_prediction("b", 9))], "a"),
        ([(0, make_prediction("a", 10)), (0, make_tombstone())], None),
        ([(0, make_tombstone()), (0, make_prediction("b", 11))], "b"),
        (
            [
                (1, make_tombstone()),
                (1, make_prediction("b", 11)),
                (0, make_prediction("a", 10)),
                (0, make_tombstone()),
            ],
            "b",
        ),
        ([(0, make_prediction("a", 10)), (1, make_prediction("b", 11)), (1, make_tombstone())], None),
        ([(1, make_prediction("b", 11)), (0, make_prediction("a", 10)), (1, make_tombstone())], None),
        ([(0, make_prediction("a", 10)), (1, SimulatedRecord(b"u", None))], None),
    ],
)
def test_records_are_ordered_by_offset_within_a_partition_and_by_timestamp_across(
    table, partitioned_records, expected_item
):
    for partition, record in partitioned_records:
        table.apply_records(partition, [record])
    prediction = table.get_prediction("u")
    if expected_item is None:
        assert prediction is None
        assert len(table) == 0
    else:
        assert prediction["items"][0] == expected_item
        assert len(table) == 1


def test_prediction_round_trips_with_its_key_order(table):
    record = make_prediction("é", 1, user_id="a/b ü")
    table.apply_records(0, [record])
    assert list(table.get_prediction("a/b ü").items()) == list(json.loads(record.value).items())


@pytest.mark.skipif(sys.platform != "linux", reason="find_unlinked_open_files reads /proc")
def test_file_contains_no_user_id_and_no_deleted_prediction(table):
    # The generated users overflow the page cache, which forces earlier pages to be written to the file.
    table.apply_records(0, [make_prediction("private-app", 1, user_id="deleted-user")])
    insert_generated_users(table, 0, 15_000)
    file_content = b"".join(path.read_bytes() for path in find_unlinked_open_files())
    assert b"private-app" in file_content
    assert b"deleted-user" not in file_content

    table.apply_records(0, [make_tombstone("deleted-user")])
    insert_generated_users(table, 15_000, 30_000)
    assert not any(b"private-app" in path.read_bytes() for path in find_unlinked_open_files())


def test_reads_from_threads_are_consistent_during_writes(table):
    table.apply_records(0, [make_prediction("a", 1)])
    with ThreadPoolExecutor(3) as executor:
        predictions = executor.map(table.get_prediction, ["u"] * 3000)
        insert_generated_users(table, 0, 5000)
        assert all(prediction["items"] == ["a"] for prediction in predictions)
    assert len(table) == 5001


def test_full_disk_error_names_sqlite_tmpdir(table):
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, hard_limit))
    try:
        with pytest.raises(NextappError, match="SQLITE_TMPDIR"):
            insert_generated_users(table, 0, 30_000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


def test_unreadable_table_responds_with_503_instead_of_unknown_user():
    service = LookupService(AccessPolicy("", "localhost"), "main")
    service.prediction_loader.is_ready = True
    service.item_override_loader.is_ready = True
    service.prediction_loader.table.close()
    response = asyncio.run(service.request_handler(make_mocked_request("GET", "/users/u/next")))
    assert response.status == 503

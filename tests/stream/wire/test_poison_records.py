"""No record stops a process: it is either processed, or rejected with a reason."""

import json
import zoneinfo

import pytest
from nextapp.stream import Predictor
from nextapp.stream.datasets import json_reader
from nextapp.stream.datasets.record_mapper import RecordMapper
from nextapp.stream.engine import Outcome
from nextapp.stream.errors import NextappError
from nextapp.stream.settings import EngineSettings, InputSettings
from nextapp.stream.wire import boundary, decoder
from nextapp.stream.wire.decoder import MessageDecoder
from nextapp.stream.wire.messages import InvalidRecordError, Message
from nextapp.stream.wire.requests import parse_predict_request
from nextapp.stream.wire.times import parse_timezone
from support.dataset_files import read_dataset_path
from support.engines import BASE_TIMESTAMP, create_engine, make_event, make_forget, process_messages
from support.logs import get_messages

EVENT_FIELDS = {"user": "u", "ts": BASE_TIMESTAMP, "item": "mail"}
parametrize_malformed_timezone = pytest.mark.parametrize(
    "timezone", ["a/" * 300 + "a", "__init__/UTC"], ids=["deep", "module"]
)


def encode_event(**fields):
    return json.dumps(EVENT_FIELDS | fields).encode()


def write_and_read_dataset(path, records):
    path.write_bytes(b"\n".join(records))
    return read_dataset_path(path)


@parametrize_malformed_timezone
def test_worker_drops_a_malformed_timezone(timezone):
    worker_decoder = MessageDecoder(EngineSettings())
    assert worker_decoder.decode(encode_event(timezone=timezone)) == make_event("u", 0, "mail")
    assert worker_decoder.dropped_field_counts == {"timezone": 1}


@parametrize_malformed_timezone
def test_file_drops_a_malformed_timezone(timezone, tmp_path):
    dataset = write_and_read_dataset(tmp_path / "log.jsonl", [encode_event(timezone=timezone)])
    assert (len(dataset), dataset.read_statistics.dropped_field_counts) == (1, {"timezone": 1})


@parametrize_malformed_timezone
def test_python_api_warns_of_a_malformed_timezone(timezone):
    with pytest.warns(UserWarning, match="bad timezone"):
        Predictor(models=["recent"]).learn_one("u", "mail", BASE_TIMESTAMP, timezone=timezone)


@parametrize_malformed_timezone
def test_predict_rejects_a_malformed_timezone(timezone):
    with pytest.raises(InvalidRecordError, match="the timezone is unknown"):
        parse_predict_request(
            json.dumps({"user": "u", "timezone": timezone}).encode(), MessageDecoder(EngineSettings())
        )


def test_every_iana_timezone_is_accepted():
    names = sorted(zoneinfo.available_timezones() - {"localtime"})
    assert [str(parse_timezone(name)) for name in names if "/" in name] == [name for name in names if "/" in name]
    assert all(map(parse_timezone, names))


def test_forget_follows_an_alias_chain_longer_than_the_recursion_limit():
    engine = create_engine("recent")
    user_count = 1200
    process_messages(engine, [make_event("u0", 0, "mail")])
    for index in range(1, user_count):
        # Each id is an alias of the previous one, and then begins a new user.
        process_messages(
            engine,
            [Message("alias", f"u{index}", BASE_TIMESTAMP, to=f"u{index - 1}"), make_event(f"u{index}", 1, "mail")],
        )
    assert engine.user_count == user_count
    assert process_messages(engine, [make_forget("u0", 2)]) == [(Outcome.FORGET, [])]
    assert engine.user_count == 0


@pytest.mark.parametrize("message_type", ["rename", "withdraw", "restore", "model"])
def test_broadcast_message_with_a_user_is_rejected(message_type):
    record = encode_event(type=message_type, to="post", version="1")
    ((_, rejection),) = MessageDecoder(EngineSettings()).decode_batch([(record, BASE_TIMESTAMP)]).rejections
    (mapped,) = RecordMapper(InputSettings(), EngineSettings()).map_records([record])
    assert rejection.reason == mapped.result.reason == "invalid"
    assert rejection.detail == mapped.result.detail
    assert "`user`" in rejection.detail


def test_file_without_a_user_column_keeps_its_item_messages(tmp_path):
    dataset = write_and_read_dataset(
        tmp_path / "ann.csv",
        [b"ts,item,type", b"%d,mail," % BASE_TIMESTAMP, b"%d,mail,withdraw" % (BASE_TIMESTAMP + 1)],
    )
    assert {(message.type, message.user) for message in get_messages(dataset)} == {("event", "ann"), ("withdraw", "")}


@pytest.mark.parametrize("field", ["user", "id"])
@pytest.mark.parametrize("value", ["\0", "\x005", "\0null", '\0"a"', float("inf")])
def test_ingest_and_a_worker_agree_on_an_id_that_resembles_a_typed_cell(field, value):
    record = encode_event(type="query", **{field: value})
    messages, _, rejections = MessageDecoder(EngineSettings()).decode_batch([(record, float("inf"))])
    (mapped,) = RecordMapper(InputSettings(), EngineSettings()).map_records([record])
    if isinstance(value, str):
        assert [mapped.result] == messages
    else:
        assert mapped.result.reason == rejections[0][1].reason == "invalid"


@pytest.fixture
def inject_failure(monkeypatch):
    """Return a function that makes `module.name` raise whenever its arguments contain the word `poison`."""
    monkeypatch.setattr(boundary, "_next_log_times", {})

    def patch_function(module, name, error_type=ZeroDivisionError):
        original = getattr(module, name)

        def fail_on_poison(*arguments):
            if "poison" in repr(arguments):
                raise error_type(repr(arguments))
            return original(*arguments)

        monkeypatch.setattr(module, name, fail_on_poison)

    return patch_function


RECORDS_WITH_POISON = [
    encode_event(ts=BASE_TIMESTAMP + index, timezone=timezone)
    for index, timezone in enumerate(["UTC", "poison", "UTC"])
]


def test_unexpected_exception_rejects_one_record_and_is_logged_once_without_its_data(inject_failure, caplog):
    inject_failure(decoder, "parse_timezone")
    decoded = MessageDecoder(EngineSettings()).decode_batch(
        (record, BASE_TIMESTAMP) for record in RECORDS_WITH_POISON * 2
    )
    assert decoded.record_indices == [0, 2, 3, 5]
    assert [(index, rejection.reason) for index, rejection in decoded.rejections] == [
        (1, "internal_error"),
        (4, "internal_error"),
    ]
    (log_message,) = caplog.messages
    assert "ZeroDivisionError" in log_message
    assert "('poison',)" not in log_message


def test_memory_error_is_not_attributed_to_the_record(inject_failure):
    inject_failure(decoder, "parse_timezone", MemoryError)
    with pytest.raises(MemoryError):
        MessageDecoder(EngineSettings()).decode_batch((record, BASE_TIMESTAMP) for record in RECORDS_WITH_POISON)


@pytest.mark.parametrize(
    ("module", "name"),
    [(json_reader, "extract_events"), (json_reader, "values_to_text_series"), (decoder, "parse_timezone")],
)
def test_unexpected_exception_in_ingest_rejects_one_record(inject_failure, caplog, module, name):
    inject_failure(module, name)
    mapper = RecordMapper(InputSettings(), EngineSettings())
    first_record, poison_record, *remaining_records = mapper.map_records(
        [*RECORDS_WITH_POISON, encode_event(timezone="unknown")]
    )
    assert poison_record.result.reason == "internal_error"
    assert [record.result.item for record in (first_record, *remaining_records)] == ["mail"] * 3
    assert mapper.dropped_field_counts == {"timezone": 1}
    assert "ZeroDivisionError" in caplog.text


def test_unexpected_exception_in_a_file_rejects_one_row(inject_failure, tmp_path):
    inject_failure(decoder, "parse_timezone")
    dataset = write_and_read_dataset(tmp_path / "log.jsonl", RECORDS_WITH_POISON)
    assert (len(dataset), dataset.read_statistics.rejection_counts) == (2, {"internal_error": 1})


def test_unexpected_exception_in_the_python_api_is_a_nextapp_error(inject_failure):
    inject_failure(decoder, "parse_timezone")
    with pytest.raises(NextappError, match="unexpected ZeroDivisionError"):
        Predictor(models=["recent"]).learn_one("u", "mail", BASE_TIMESTAMP, timezone="poison")


def test_unexpected_exception_on_standard_input_rejects_one_line(inject_failure, monkeypatch, run_cli, tmp_path):
    inject_failure(decoder, "parse_timezone")
    path = tmp_path / "input.jsonl"
    path.write_bytes(b"\n".join(RECORDS_WITH_POISON))
    with path.open() as standard_input:
        monkeypatch.setattr("sys.stdin", standard_input)
        result = run_cli("serve", "--input", "-", "--models", "recent")
    assert (result.exit_code, len(result.stdout.splitlines())) == (0, 2)
    assert "line 2: unexpected ZeroDivisionError" in result.stderr

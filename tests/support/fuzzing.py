"""A seeded fuzzer for every decoder, and for the messages that they pass to the engine."""

import base64
import collections
import contextlib
import dataclasses
import itertools
import json
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from nextapp.stream.datasets.record_mapper import RecordMapper
from nextapp.stream.engine import Engine, MessageBatch, QueryOptions, label_outcome_counts
from nextapp.stream.kafka.lookup.item_table import ItemOverrideTable
from nextapp.stream.kafka.lookup.prediction_table import PredictionTable
from nextapp.stream.monitoring.monitor import WorkerMonitor
from nextapp.stream.serving.batch_processor import BatchProcessor
from nextapp.stream.settings import EngineSettings, InputSettings
from nextapp.stream.wire.decoder import MessageDecoder
from nextapp.stream.wire.messages import InvalidRecordError, Message, encode_message
from nextapp.stream.wire.requests import parse_predict_request

from .prediction_records import SimulatedRecord

_START_TIME = 1_800_000_000
_BATCH_SIZE = 1000
_EDGE_VALUES: list[Any] = [
    *(None, True, False, 0, -1, 7, 2**31, 2**63, 2**64, -(2**63) - 1, 10**400, 0.5, -0.0, 5e-324, 1e308, -1e308),
    *(float("nan"), float("inf"), float("-inf"), 31_536_000, 4_102_444_799, 20270102, 99999999, 202701020814, 6.4e17),
    *("", " ", "\0", "\x005", '\0"a"', "\0[", "\0nan", "\ud800", "é" * 256, "x" * 257, "٣", "²", "1" * 5000, "a: b"),
    *("nan", "1e999", "1,011", "1:00:00", "9" * 400 + ":00:00", "{", "{}", '{"a":1}', "[1]", "[" * 300, "eyJ", "^a$"),
    *("a/" * 300 + "a", "__init__/UTC", "../UTC", "/etc", "Europe", "Europe/Berlin", "+23:59", "-99:00", "localtime"),
    *("0001-01-01T00:00+23:59", "9999-12-31T23:59:60-23:59", "2027-03-28T02:30", "1/2/27", "31 Feb 2027", "2027-W01-1"),
    *("2027-01-02T08:14:00+01:00:30.5", "Jan 2 99999999999999999999", "2027-01-02 8:14 pm +99", "passed on"),
    *("event", "query", "forget", "model", "signal", "shown", "alias", "folded", "rename", "withdraw", "restore"),
    *([], [[]], [None], [""], ["", "a"], [1.5], ["a"] * 21, list(range(1001)), [{"key": "a", "value": {}}]),
    *({}, {"": ""}, {"\0": 1}, {"a": {}}, {"a": None}, {"a": float("nan")}, {"schema": None, "payload": "{"}),
]
_FIELD_NAMES = *Message.__struct_fields__, "timezone", "k", "explain", "scores", "standing", "withdrawn"


def _generate_message(rng: random.Random, timestamp: float) -> dict[str, Any]:
    """Return a valid message. Ids come from small sets, so that aliases, forgets and renames interact."""
    user, other_user = (f"u{index}" for index in rng.sample(range(40), 2))
    items = [f"i{int(rng.paretovariate(0.4))}"[:8] for _ in range(3)]
    common_fields = {"user": user, "ts": timestamp - rng.choice([0, 0, 0, 0, 60, 1e5])}
    event = common_fields | {"item": items[0]}
    optional = {"lat": 48.1, "lon": 11.6, "context": {"wifi": "home"}, "timezone": "Asia/Tokyo", "device": "phone"}
    weighted_messages = [
        (30, event),
        (15, event | optional | {"duration": 30, "session": "s", "id": str(rng.random())}),
        (3, common_fields | {"type": "query", "id": 7}),
        (3, common_fields | {"type": "query", rng.choice(["only", "exclude"]): items}),
        (3, event | {"type": "signal", "name": "notification"}),
        (3, common_fields | {"type": "shown", "items": items, "surface": "row", "variant": "a"}),
        (1, event | {"type": "folded"}),
        (1, common_fields | {"type": "folded", "alias": other_user}),
        (2, common_fields | {"type": "alias", "to": other_user}),
        (1, common_fields | {"type": "forget"}),
        (2, {"type": "rename", "item": items[0], "to": items[1]}),
        (1, {"type": "withdraw", "item": items[0]}),
        (2, {"type": "restore", "item": items[0]}),
        (1, {"type": "model", "version": rng.choice(["9f2c41d0", "counts-9f2c41d0"])}),
        (3, common_fields | optional | {"k": 30, "explain": True}),  # a `/predict` request
        (3, common_fields | {"items": items, "scores": [0.5, 0.2, 0.1]}),  # a prediction
        (1, {"to": items[0], "withdrawn": True}),  # a record of the items topic
    ]
    weights, messages = zip(*weighted_messages, strict=True)
    return rng.choices(messages, weights)[0]


def _generate_vendor_event(rng: random.Random, timestamp: float) -> dict[str, Any]:
    """Return a record in one of the formats that only `ingest` reads."""
    segment = {"type": "track", "userId": "u", "anonymousId": "a", "event": "mail", "timestamp": timestamp}
    amplitude = {
        "event_type": "mail",
        "user_id": "u",
        "device_id": "a",
        "time": timestamp,
        "event_properties": {"a": 1},
    }
    mixpanel = {"event": "mail", "properties": {"distinct_id": "u", "time": timestamp}}
    schema = {"type": "struct", "fields": [{"field": "ts", "name": "org.apache.kafka.connect.data.Date"}]}
    return rng.choice(
        [
            *(segment, segment | {"type": "identify"}, {"batch": [segment, dict(segment)], "writeKey": "k"}),
            *(amplitude, {"api_key": "k", "events": [amplitude, dict(amplitude)]}, mixpanel),
            {"schema": schema, "payload": {"user": "u", "item": "mail", "ts": 20_000}},
            mixpanel | {"properties": base64.b64encode(json.dumps(mixpanel["properties"]).encode()).decode()},
        ]
    )


def _mutate_value(rng: random.Random, value: Any) -> Any:
    """Return a copy of `value` with one leaf or subtree replaced."""
    if isinstance(value, dict | list) and value and rng.random() < 0.9:
        key: Any = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        mutated = value.copy()
        mutated[key] = _mutate_value(rng, value[key])
        return mutated
    return rng.choice(_EDGE_VALUES)


def _mutate_bytes(rng: random.Random, record: bytes) -> bytes:
    start = rng.randrange(len(record))
    if rng.random() < 0.02:
        depth = rng.choice([255, 257, 30_000])
        return record[:-1] + b',"x":' + b"[" * depth + b"]" * depth + b"}"
    inserted = rng.choice([b"", rng.randbytes(1), b'"', b"\\", b"9" * 20, b"e999", b"-", record[start:]])
    return record[:start] + inserted + record[start + rng.choice([0, 1, 1, 5, len(record)]) :]


def generate_records(seed: int) -> Iterator[tuple[bytes, float]]:
    """Yield records with their timestamps, without end. About a quarter are not mutated."""
    rng = random.Random(seed)
    for timestamp in itertools.count(_START_TIME, 3):
        value: Any = (_generate_vendor_event if rng.random() < 0.05 else _generate_message)(rng, timestamp)
        if rng.random() < 0.3:
            value = value | {rng.choice(_FIELD_NAMES): rng.choice(_EDGE_VALUES)}
        for _ in range(rng.choice([0, 0, 1, 2])):
            value = _mutate_value(rng, value)
        record = json.dumps(value).encode()
        yield _mutate_bytes(rng, record) if rng.random() < 0.2 else record, timestamp


@dataclasses.dataclass
class FuzzReport:
    """The record counts and the internal errors of one fuzzer run."""

    record_counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)  # by decoder
    reject_counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    internal_errors: list[tuple[str, str, bytes]] = dataclasses.field(default_factory=list)
    """The decoder, the detail and the record of each exception that only the error boundary caught."""
    engine_outcomes: dict[str, int] = dataclasses.field(default_factory=dict)

    def add_batch(
        self, decoder: str, records: Sequence[bytes], rejects: Iterable[tuple[int, InvalidRecordError]]
    ) -> None:
        """Count `records` and their (index, error) `rejects` for `decoder`."""
        self.record_counts[decoder] += len(records)
        for index, rejection in rejects:
            rejection.detail.encode()  # The rejected topic and HTTP responses need valid UTF-8.
            self.reject_counts[decoder] += 1
            if rejection.reason == "internal_error":
                self.internal_errors.append((decoder, rejection.detail, records[index]))


def _fuzz_worker(
    processor: BatchProcessor, records: Sequence[bytes], timestamps: Sequence[float], report: FuzzReport
) -> None:
    messages, indexes, rejects = MessageDecoder(processor.engine.settings).decode_batch(
        zip(records, timestamps, strict=True)
    )
    report.add_batch("worker", records, rejects)
    for message in messages:
        encode_message(message)  # A worker re-encodes the messages that it forwards.
    processor.process_batch(MessageBatch.from_messages(messages), indexes)


def _fuzz_predict(engine: Engine, records: Sequence[bytes], report: FuzzReport) -> None:
    decoder = MessageDecoder(engine.settings)
    rejects = []
    for index, record in enumerate(records):
        try:
            request, query = parse_predict_request(record, decoder)
        except InvalidRecordError as rejection:
            rejects.append((index, rejection))
        else:
            engine.predict_batch(MessageBatch.from_messages([query]), [QueryOptions(request.k or 10, request.explain)])
    report.add_batch("/predict", records, rejects)


def _fuzz_ingest(
    mapper: RecordMapper, records: Sequence[bytes], timestamps: Sequence[float], report: FuzzReport
) -> None:
    results = [(mapped.record_index, mapped.result) for mapped in mapper.map_records(records, timestamps)]
    report.add_batch(
        "ingest", records, [(index, result) for index, result in results if isinstance(result, InvalidRecordError)]
    )
    for _, result in results:
        if isinstance(result, Message):
            encode_message(result)


def _fuzz_lookup(prediction_table: PredictionTable, records: Sequence[bytes], report: FuzzReport) -> None:
    item_table = ItemOverrideTable()
    keyed_records: Any = [SimulatedRecord(b"i%d" % (index % 20), record) for index, record in enumerate(records)]
    for name, table in ("lookup, predictions", prediction_table), ("lookup, items", item_table):
        rejects = table.apply_records(0, keyed_records)
        report.add_batch(name, records, rejects)
    for index in range(20):
        if prediction := prediction_table.get_prediction(f"i{index}"):
            item_table.apply_overrides(prediction, 10)


def run_fuzzer(record_count: int, seed: int = 0, ingest_every: int = 1) -> FuzzReport:
    """Give `record_count` records to each decoder, and one batch in `ingest_every` to `ingest`, which is the slowest.

    An exception that escapes from a decoder or from the engine propagates to the caller.
    """
    settings = EngineSettings(max_users=32, max_items=400, user_items=20, memory=16 * 10**6)  # Evictions are frequent.
    engine = Engine(settings)
    processor = BatchProcessor(engine, 0, WorkerMonitor(engine), is_compacted_output=True)
    mapper = RecordMapper(InputSettings(), settings)
    report = FuzzReport()
    batches = itertools.batched(itertools.islice(generate_records(seed), record_count), _BATCH_SIZE, strict=False)
    with contextlib.closing(PredictionTable()) as prediction_table:
        for batch_index, batch in enumerate(batches):
            records, timestamps = zip(*batch, strict=True)
            _fuzz_worker(processor, records, timestamps, report)
            _fuzz_predict(engine, records, report)
            _fuzz_lookup(prediction_table, records, report)
            if batch_index % ingest_every == 0:
                _fuzz_ingest(mapper, records, timestamps, report)
    report.engine_outcomes = label_outcome_counts(engine.get_counters().outcome_counts)
    return report

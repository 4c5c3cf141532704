"""Presets detect and map the formats of public datasets and analytics vendors."""

import base64
import gzip
import json
from pathlib import Path

import polars as pl
import pytest
from nextapp.stream.datasets.record_mapper import RecordMapper
from nextapp.stream.settings import EngineSettings, InputSettings
from nextapp.stream.wire.times import format_iso_timestamp
from support.dataset_files import format_json_lines, read_dataset_path
from support.logs import SAMPLE_TIMESTAMP, format_csv, get_event_tuples, get_messages, read_dataset_content

LSAPP_TSV = format_csv(
    [(0, 1, "2018-01-16 06:01:05", "Mail", event_type) for event_type in ("Opened", "Closed")],
    ["user_id", "session_id", "timestamp", "app_name", "event_type"],
    delimiter="\t",
)


def test_lsapp_preset_reads_only_opened_events():
    messages = get_messages(read_dataset_content(LSAPP_TSV))
    assert [(message.user, message.item, message.session) for message in messages] == [("0", "Mail", "1")]


def test_preset_none_disables_detection():
    assert len(read_dataset_content(LSAPP_TSV, preset="none")) == 2


def test_android_app_usage_preset_maps_system_rows_to_signals():
    app_names = [
        "Appareil photo",
        "Appareil allumé",
        "Écran éteint (verrouillé)",
        "Screen off",
        "Screen Recorder",
        "Notification posted (Mail)",
    ]
    rows = [(app_name, "5/17/19", "10:00:00", "0:00:01") for app_name in app_names]
    dataset = read_dataset_content(format_csv(rows, ["App name", "Date", "Time", "Duration"]))
    assert dataset.events["item"].to_list() == ["Appareil photo", "Screen Recorder"]
    signal_names = [message.name for message in get_messages(dataset) if message.name]
    assert signal_names == [*app_names[1:4], "Notification posted"]
    assert "Android App Usage" in str(dataset.read_statistics.column_mappings["log.csv"])


@pytest.fixture
def segment_export():
    call = {"type": "screen", "anonymousId": "anon", "messageId": "m", "timestamp": "2019-05-17T18:28:30.000Z"}
    context = {"timezone": "Europe/Berlin", "location": {"latitude": 1.5, "longitude": 2.5}}
    return format_json_lines(
        [
            call | {"userId": None, "name": "Home"},
            call | {"userId": 7, "name": "Feed", "context": context},
            call | {"type": "identify"},
            call | {"type": "track", "event": "Paid"},
        ]
    )


def test_segment_preset_reads_screen_calls_by_default(segment_export):
    dataset = read_dataset_content(segment_export)
    assert [
        (message.user, message.ts, message.item, message.utc_offset, message.lat) for message in get_messages(dataset)
    ] == [("anon", SAMPLE_TIMESTAMP, "Home", None, None), ("7", SAMPLE_TIMESTAMP, "Feed", 7200, 1.5)]
    assert dataset.read_statistics.filtered_count == 2
    assert dataset.read_statistics.rejected_count == 0


def test_where_setting_selects_segment_track_calls(segment_export):
    dataset = read_dataset_content(segment_export, where="type=track")
    assert get_event_tuples(dataset) == [("anon", SAMPLE_TIMESTAMP, "Paid")]


def test_amplitude_preset_maps_sessions_and_utc_times():
    common_fields = {"amplitude_id": 1, "user_id": None, "device_id": "d", "event_time": "2019-05-17 18:28:30.000000"}
    records = [
        common_fields | {"event_type": "play", "session_id": -1},
        common_fields | {"event_type": "stop", "session_id": 5},
        common_fields | {"event_type": "$identify"},
    ]
    messages = get_messages(read_dataset_content(format_json_lines(records), timezone="Asia/Tokyo"))
    assert [(message.user, message.ts, message.session, message.utc_offset) for message in messages] == [
        ("d", SAMPLE_TIMESTAMP, None, 32400),
        ("d", SAMPLE_TIMESTAMP, "5", 32400),
    ]


PAGE_NAMES = ("home", "cart")
EXPECTED_PAGE_VIEWS = [("u", SAMPLE_TIMESTAMP, "home"), ("u", SAMPLE_TIMESTAMP, "cart")]
SAMPLE_ISO_TIME = format_iso_timestamp(SAMPLE_TIMESTAMP)[:19]


def make_ga4_export_row(page_name):
    return {
        "event_timestamp": SAMPLE_TIMESTAMP * 10**6,
        "event_name": "screen_view",
        "event_params": [
            {"key": "other", "value": {"string_value": "x", "int_value": None}},
            {"key": "firebase_screen", "value": {"string_value": page_name, "int_value": None}},
        ],
        "user_id": None,
        "user_pseudo_id": "u",
    }


def make_ga4_request_event(page_name):
    return {"name": "page_view", "params": {"page_location": page_name}}


def make_amplitude_event(page_name):
    return {
        "device_id": "u",
        "time": SAMPLE_TIMESTAMP * 1000,
        "event_type": "[Amplitude] Page Viewed",
        "event_properties": {"[Amplitude] Page Path": page_name},
    }


def make_segment_call(page_name):
    return {"type": "screen", "anonymousId": "u", "name": page_name, "timestamp": SAMPLE_ISO_TIME}


def make_mixpanel_event(page_name):
    return {
        "event": "$mp_web_page_view",
        "properties": {"distinct_id": "u", "time": SAMPLE_TIMESTAMP, "current_url_path": page_name},
    }


def make_snowplow_enriched_event(page_name):
    return {
        "domain_userid": "u",
        "user_id": None,
        "collector_tstamp": SAMPLE_ISO_TIME,
        "app_id": "site",
        "event_name": "page_view",
        "page_urlpath": page_name,
        "os_timezone": "Asia/Tokyo",
    }


def make_snowplow_tracker_event(page_name):
    payload = json.dumps({"data": {"data": {"name": page_name}}}).encode()
    encoded_payload = base64.urlsafe_b64encode(payload).rstrip(b"=").decode()
    return {"e": "ue", "duid": "u", "dtm": str(SAMPLE_TIMESTAMP * 1000), "ue_px": encoded_payload}


def make_page_views(make_record):
    return [make_record(page_name) for page_name in PAGE_NAMES]


RECORDS_BY_VENDOR_FORMAT = {
    "ga4 export": make_page_views(make_ga4_export_row),
    "ga4 body": [
        {
            "client_id": "u",
            "timestamp_micros": SAMPLE_TIMESTAMP * 10**6,
            "events": make_page_views(make_ga4_request_event),
        }
    ],
    "amplitude": make_page_views(make_amplitude_event),
    "amplitude body": [{"api_key": "k", "events": make_page_views(make_amplitude_event)}],
    "segment body": [{"context": {"timezone": "Asia/Tokyo"}, "batch": make_page_views(make_segment_call)}],
    "mixpanel": make_page_views(make_mixpanel_event),
    "mixpanel body": [make_page_views(make_mixpanel_event)],
    "snowplow": make_page_views(make_snowplow_enriched_event),
    "snowplow body": [{"schema": "iglu:payload_data", "data": make_page_views(make_snowplow_tracker_event)}],
}


@pytest.mark.parametrize("vendor_format", RECORDS_BY_VENDOR_FORMAT)
@pytest.mark.parametrize("repeat_count", [1, 2])
def test_vendor_records_are_read_from_a_file(vendor_format, repeat_count):
    content = format_json_lines(RECORDS_BY_VENDOR_FORMAT[vendor_format] * repeat_count)
    assert get_event_tuples(read_dataset_content(content)) == EXPECTED_PAGE_VIEWS * repeat_count


@pytest.mark.parametrize("vendor_format", RECORDS_BY_VENDOR_FORMAT)
def test_vendor_records_are_mapped_for_ingest(vendor_format):
    records = [json.dumps(record).encode() for record in RECORDS_BY_VENDOR_FORMAT[vendor_format]]
    mapped_records = RecordMapper(InputSettings(), EngineSettings()).map_records(records)
    assert [(message.user, message.ts, message.item) for _, message, _ in mapped_records] == EXPECTED_PAGE_VIEWS


def test_nested_properties_are_read_from_parquet():
    pl.DataFrame(make_page_views(make_ga4_export_row)).write_parquet("log.parquet")
    assert get_event_tuples(read_dataset_path("log.parquet")) == EXPECTED_PAGE_VIEWS


def test_json_properties_are_read_from_a_csv_cell():
    records = [
        event | {"event_properties": json.dumps(event["event_properties"])}
        for event in make_page_views(make_amplitude_event)
    ]
    content = format_csv([record.values() for record in records], header=list(records[0]))
    assert get_event_tuples(read_dataset_content(content)) == EXPECTED_PAGE_VIEWS


def test_segment_archive_of_gzip_files_without_a_format_suffix_is_read():
    content = format_json_lines(RECORDS_BY_VENDOR_FORMAT["segment body"])
    Path("logs/1558051200000").mkdir(parents=True)
    Path("logs/1558051200000/1558117710.abc.gz").write_bytes(gzip.compress(content.encode()))
    assert get_event_tuples(read_dataset_path("logs")) == EXPECTED_PAGE_VIEWS

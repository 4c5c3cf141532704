"""Sample events, and helpers that serialize them and read them with the default settings."""

import datetime
import json

from nextapp.stream.datasets.dataset import read_dataset
from nextapp.stream.settings import EngineSettings, InputSettings

from .logs import SAMPLE_TIMESTAMP

# The ids resemble numbers and null markers, and one item needs CSV quoting and is not ASCII.
SAMPLE_EVENTS = [
    ("007", SAMPLE_TIMESTAMP, "NA"),
    ("1e5", SAMPLE_TIMESTAMP + 61, 'say "é", twice'),
    ("007", SAMPLE_TIMESTAMP + 61, "null"),
    ("NA", SAMPLE_TIMESTAMP + 40_000, "1.0"),
]


def format_event_times(time_format, utc_offset_hours=0):
    """Return `SAMPLE_EVENTS` with each timestamp as local time in the strftime format `time_format`."""
    timezone = datetime.timezone(datetime.timedelta(hours=utc_offset_hours))
    return [
        (user, datetime.datetime.fromtimestamp(timestamp, timezone).strftime(time_format), item)
        for user, timestamp, item in SAMPLE_EVENTS
    ]


def format_json_lines(records):
    """Return `records` as JSON Lines without a trailing newline."""
    return "\n".join(map(json.dumps, records))


def read_dataset_path(path):
    """Read the file or directory at `path` with the default settings."""
    return read_dataset([path], InputSettings(), EngineSettings())

"""Writes event logs and reads them back as datasets."""

import csv
import io
from pathlib import Path

from nextapp.stream.config import parse_settings
from nextapp.stream.datasets.dataset import read_dataset
from nextapp.stream.settings import EngineSettings, InputSettings

SAMPLE_TIMESTAMP = 1_558_117_710  # 2019-05-17 18:28:30
DEFAULT_HEADER = ["user", "ts", "item"]


def read_dataset_content(content, name="log.csv", timezone="", **input_settings):
    """Write the text or bytes `content` to the file `name`, and read it with `timezone` and `input_settings`."""
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_dataset([name], parse_settings(InputSettings, input_settings), EngineSettings(timezone=timezone))


def get_messages(dataset):
    """Return all messages of `dataset` in order."""
    return [message for batch in dataset.iter_messages() for message in batch]


def get_event_tuples(dataset):
    """Return (user, timestamp, item) for each message of `dataset`."""
    return [(message.user, message.ts, message.item) for message in get_messages(dataset)]


def format_csv(rows, header=DEFAULT_HEADER, **dialect):
    """Return `header`, if any, and `rows` as CSV text. `dialect` holds the parameters of `csv.writer`."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, **({"lineterminator": "\n"} | dialect))
    if header:
        writer.writerow(header)
    writer.writerows(rows)
    return buffer.getvalue()

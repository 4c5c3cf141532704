"""Builds and inspects the sessionized events that the thesis' protocol takes."""

from nextapp.stream.datasets.dataset import read_dataset
from nextapp.stream.settings import EngineSettings, InputSettings
from nextapp.stream.studies.sessions import sessionize_dataset

from .commands import write_messages


def sessionize_messages(messages, **settings):
    """Return the sessionized events of `messages` under the engine `settings`. Writes log.jsonl."""
    path = write_messages("log.jsonl", messages)
    return sessionize_dataset(read_dataset([path], InputSettings(), EngineSettings(**settings)))


def format_sessions(events):
    """Return one string per session of `events`: its concatenated item names."""
    sessions = events.group_by("session", maintain_order=True).agg("item")
    return ["".join(items) for items in sessions["item"]]

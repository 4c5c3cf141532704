"""Generates events with a known pattern, and splits them for the WIME paper's baselines. Requires torch."""

import random

from nextapp.stream.datasets.dataset import read_dataset
from nextapp.stream.evaluation.prequential import PrequentialEvaluation
from nextapp.stream.settings import EngineSettings, InputSettings
from nextapp.stream.studies.comparators import build_baseline_splits

from .commands import write_messages
from .engines import make_event

USER_COUNT = 8


def generate_patterned_events(choose_item, event_count=2000):
    """Return `event_count` events of eight users in round-robin order.

    `choose_item(user_index, history, rng)` returns the next item and its latitude, or None for no location.
    """
    rng = random.Random(0)
    histories = [[0, 0] for _ in range(USER_COUNT)]
    events = []
    for event_index in range(event_count):
        user_index = event_index % USER_COUNT
        item, latitude = choose_item(user_index, histories[user_index], rng)
        histories[user_index].append(item)
        location = {} if latitude is None else {"lat": latitude, "lon": 1.0}
        events.append(make_event(f"u{user_index}", event_index * 60, item, **location))
    return events


def choose_by_transition_and_user(user_index, history, rng):
    """The previous item determines a pair of items, and the user determines which of the two is next."""
    pair_index = (history[-1] // 2 + 3) % 8
    return pair_index * 2 + user_index % 2, None


def choose_adjacent_item(user_index, history, rng):
    """A random walk on a ring of 16 items, in which adjacent items are 0.1 degrees of latitude apart."""
    item = (history[-1] + rng.choice([-1, 1])) % 16
    return item, 40 + abs(item - 8) / 10


def split_events(events):
    """Return the validation split and the test split of `events`. Writes log.jsonl."""
    settings = EngineSettings(models=("recent",), repeats="keep")
    dataset = read_dataset([write_messages("log.jsonl", events)], InputSettings(), settings)
    return build_baseline_splits(PrequentialEvaluation(dataset, dataset.settings).run())

"""Injects clock skew, delays, duplicates and floods into a clean event log, and replays the result."""

import collections
import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from nextapp.stream.engine import Engine, MessageBatch
from nextapp.stream.settings import EngineSettings
from nextapp.stream.wire.messages import Message

HOUR_SECONDS = 3600.0
YEAR_SECONDS = 365.25 * 86400
_SESSION_GAP_SECONDS = 300
_UPLOAD_INTERVAL_SECONDS = 6 * HOUR_SECONDS
_INJECTED_INDEX = -1

type Traffic = list[tuple[int, Message]]
"""Messages in arrival order, each with its index in the clean log, or -1 if it was injected."""


class TrafficResult(NamedTuple):
    """The outputs of one replay. `ranks` and `rankings` are indexed like the clean log."""

    ranks: np.ndarray  # The rank of each event's item in its user's previous ranking, or 0.
    rankings: dict[int, list[str]]
    leaked_item_count: int  # The number of ranked items that only one other user had used.


def replay_traffic(traffic: Traffic, settings: EngineSettings) -> TrafficResult:
    """Process `traffic` in a new engine with `settings`, and score each event against its user's previous ranking."""
    engine = Engine(settings)
    ranks = np.zeros(max(index for index, _ in traffic) + 1, int)
    rankings = {}
    latest_rankings = {}
    users_by_item = collections.defaultdict(set)
    leaked_item_count = 0
    for result in engine.process_batch(MessageBatch.from_messages([message for _, message in traffic])):
        entries = traffic[result.start_index : result.start_index + len(result.rankings)]
        for (index, message), item_ids in zip(entries, result.rankings.tolist(), strict=True):
            ranking = [result.item_names[item_id] for item_id in item_ids if item_id]
            users_by_item[message.item].add(message.user)
            leaked_item_count += sum(
                len(users_by_item[item]) < 2 and message.user not in users_by_item[item] for item in ranking
            )
            if index != _INJECTED_INDEX:
                previous_ranking = latest_rankings.get(message.user, [])
                ranks[index] = previous_ranking.index(message.item) + 1 if message.item in previous_ranking else 0
                rankings[index] = ranking
            latest_rankings[message.user] = ranking
    return TrafficResult(ranks, rankings, leaked_item_count)


def sample_second_device_mask(events: Sequence[Message], session_fraction: float = 0.4) -> np.ndarray:
    """Return a mask of `events` that selects a random `session_fraction` of each user's sessions."""
    rng = random.Random(0)
    user_states = {}
    mask = []
    for event in events:
        previous_timestamp, is_second_device = user_states.get(event.user, (0, False))
        if event.ts - previous_timestamp > _SESSION_GAP_SECONDS:
            is_second_device = rng.random() < session_fraction
        user_states[event.user] = (event.ts, is_second_device)
        mask.append(is_second_device)
    return np.array(mask)


def inject_timestamp_outliers(events: Sequence[Message], offset_seconds: float) -> Traffic:
    """Add `offset_seconds` to one event per user, a third of the way through that user's `events`."""
    total_counts = collections.Counter(event.user for event in events)
    seen_counts = collections.Counter[str]()
    traffic = []
    for index, event in enumerate(events):
        seen_counts[event.user] += 1
        is_outlier = seen_counts[event.user] == total_counts[event.user] // 3
        traffic.append((index, replace(event, ts=event.ts + offset_seconds) if is_outlier else event))
    return traffic


def _assign_devices(events: Sequence[Message], has_device_ids: bool) -> Iterator[tuple[Message, bool]]:
    """Yield a copy of each of `events`, and whether it comes from the user's second device."""
    for event, is_second_device in zip(events, sample_second_device_mask(events).tolist(), strict=True):
        device = "tablet" if is_second_device else "phone"
        yield replace(event, device=device if has_device_ids else None), is_second_device


def inject_device_clock_skew(
    events: Sequence[Message], has_device_ids: bool, skew_seconds: float = HOUR_SECONDS
) -> Traffic:
    """Add `skew_seconds` to the events of each user's second device. `has_device_ids` sets the `device` field."""
    return [
        (index, replace(event, ts=event.ts + skew_seconds) if is_second_device else event)
        for index, (event, is_second_device) in enumerate(_assign_devices(events, has_device_ids))
    ]


def _sort_by_arrival(events: Sequence[Message], delays: Sequence[float], has_arrival_times: bool = False) -> Traffic:
    """Apply `delays` to the first four fifths of `events`, all of which arrive before the last fifth."""
    delayed_count = len(events) * 4 // 5
    arrival_times = [
        min(event.ts + delay, events[delayed_count].ts)
        for event, delay in zip(events[:delayed_count], delays, strict=False)
    ]
    arrival_times += [event.ts for event in events[delayed_count:]]
    return [
        (index, replace(events[index], received=arrival_times[index] if has_arrival_times else 0.0))
        for index in sorted(range(len(events)), key=arrival_times.__getitem__)
    ]


def inject_delivery_delays(events: Sequence[Message]) -> Traffic:
    """Delay each of the first four fifths of `events` by up to 60 seconds."""
    return _sort_by_arrival(events, np.random.default_rng(0).uniform(0, 60, len(events)).tolist())


def inject_batched_uploads(events: Sequence[Message], has_device_ids: bool, has_arrival_times: bool) -> Traffic:
    """Deliver the events of each user's second device every six hours.

    `has_device_ids` sets the `device` field, and `has_arrival_times` sets `received`, as a Kafka record does.
    """
    assignments = list(_assign_devices(events, has_device_ids))
    delays = [
        -event.ts % _UPLOAD_INTERVAL_SECONDS if is_second_device else 0.0 for event, is_second_device in assignments
    ]
    return _sort_by_arrival([event for event, _ in assignments], delays, has_arrival_times)


def inject_duplicates(events: Sequence[Message], duplicate_count: int, has_event_ids: bool) -> Traffic:
    """After three quarters of `events`, resend the latest `duplicate_count` events of the most active user."""
    traffic = [(index, replace(event, id=f"e{index}" if has_event_ids else None)) for index, event in enumerate(events)]
    split_index = len(events) * 3 // 4
    ((user_id, _),) = collections.Counter(event.user for event in events[:split_index]).most_common(1)
    duplicates = [(_INJECTED_INDEX, event) for _, event in traffic[:split_index] if event.user == user_id]
    return traffic[:split_index] + duplicates[-duplicate_count:] + traffic[split_index:]


def inject_flood(
    events: Sequence[Message], flood_size: int, get_item_name: Callable[[int], str], is_spread: bool
) -> Traffic:
    """Insert `flood_size` events of one new user in the middle of `events`, over a tenth of them if `is_spread`."""
    start_index = len(events) // 2
    span = len(events) // 10 if is_spread else 0
    entries: list[tuple[float, int, Message]] = []
    for flood_index in range(flood_size):
        flood_event = Message("event", "flooder", events[start_index].ts + flood_index, get_item_name(flood_index))
        entries.append((start_index + span * flood_index / flood_size, _INJECTED_INDEX, flood_event))
    entries += [(index, index, event) for index, event in enumerate(events)]
    entries.sort(key=lambda entry: entry[0])
    return [(index, event) for _, index, event in entries]

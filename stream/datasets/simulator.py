"""Generates synthetic phone usage for the demo and the tests. Accuracy on it says nothing about real data.

Recorded test results depend on the exact sequence of random draws in this module.
"""

import heapq
import itertools
import random
from collections.abc import Iterator

from ..wire.messages import Message

START_TIMESTAMP = 1_578_268_800  # Monday, 6 January 2020, 00:00 UTC
_SECONDS_PER_HOUR = 3600
_SECONDS_PER_DAY = 86_400
_WAKING_HOURS = 16
_MIN_SESSION_GAP_SECONDS = 400
_SESSION_TIMEOUT_SECONDS = 300
_SESSION_CONTINUATION_PROBABILITY = 0.62
_SUCCESSOR_PROBABILITY = 0.6
_ACTIVITY_WEIGHT_MULTIPLIER = 3
_LOCATION_NOISE_DEGREES = 2e-4
_UNLOCK_LEAD_SECONDS = 2
_APPS_BY_ACTIVITY = {
    "morning": ["alarm", "weather", "news", "calendar", "coffee", "meditation"],
    "transit": ["maps", "tickets", "podcasts", "music", "ebooks", "puzzle", "taxi"],
    "work": ["mail", "team chat", "documents", "video call", "notes", "authenticator", "tasks", "lunch"],
    "evening": ["video", "recipes", "shopping", "banking", "fitness", "chess", "lights", "streaming"],
    "anytime": ["messages", "browser", "camera", "photos", "social", "phone", "settings", "wallet"],
}
_ALL_APPS = list(itertools.chain(*_APPS_BY_ACTIVITY.values()))


class _SimulatedUser:
    """A user with a daily commute, a preference weight for each app, and a habitual successor for each app."""

    def __init__(self, user_id: str, seed: int) -> None:
        self._user_id = user_id
        self._rng = random.Random(f"{seed} {user_id}")
        self._utc_offset = _SECONDS_PER_HOUR * self._rng.choice([-5, 0, 1, 1, 2])
        self._sessions_per_day = self._rng.uniform(12, 30)
        self._sample_routine()

    def _sample_routine(self) -> None:
        """Draw new locations, waking time, preferences and successors, as after a move or a change of work shift."""
        rng = self._rng
        home_latitude = 48 + rng.uniform(-3, 3)
        home_longitude = 11 + rng.uniform(-3, 3)
        work_latitude = home_latitude + rng.uniform(-0.15, 0.15)
        work_longitude = home_longitude + rng.uniform(-0.2, 0.2)
        self._home_location = (home_latitude, home_longitude)
        self._work_location = (work_latitude, work_longitude)
        self._transit_location = ((home_latitude + work_latitude) / 2, (home_longitude + work_longitude) / 2)
        self._wake_hour = rng.choice([5.0, 6.5, 7.0, 7.5, 8.0, 13.0])
        self._preferences = {app: rng.lognormvariate(0, 1.2) for app in _ALL_APPS}
        self._successors = {app: rng.choice([other for other in _ALL_APPS if other != app]) for app in _ALL_APPS}

    def _get_context(self, hours_awake: float, is_workday: bool) -> tuple[str, tuple[float, float], str]:
        """Return the activity, the (latitude, longitude) and the Wi-Fi network."""
        if hours_awake < 1:
            return "morning", self._home_location, "home"
        if is_workday and 2 <= hours_awake < 10:
            return "work", self._work_location, "office"
        if is_workday and hours_awake < 11:
            return "transit", self._transit_location, "none"
        return "evening", self._home_location, "home"

    def _sample_session_apps(self, activity: str) -> Iterator[str]:
        """Yield the apps of one session during `activity`."""
        rng = self._rng
        activity_apps = _APPS_BY_ACTIVITY[activity]
        candidates = activity_apps + _APPS_BY_ACTIVITY["anytime"]
        weights = [
            self._preferences[app] * (_ACTIVITY_WEIGHT_MULTIPLIER if app in activity_apps else 1) for app in candidates
        ]
        app = rng.choices(candidates, weights)[0]
        yield app
        while rng.random() < _SESSION_CONTINUATION_PROBABILITY:
            app = (
                self._successors[app] if rng.random() < _SUCCESSOR_PROBABILITY else rng.choices(candidates, weights)[0]
            )
            yield app

    def generate_events(self, day_count: int, drift_day: int | None) -> Iterator[Message]:
        """Yield the events of `day_count` days. The routine changes abruptly on the 0-based `drift_day`, if any."""
        rng = self._rng
        timestamp = 0.0
        for day in range(day_count):
            if day == drift_day:
                self._sample_routine()
            # Preferences also drift gradually, as a random walk.
            for app in self._preferences:
                self._preferences[app] *= rng.lognormvariate(0, 0.05)

            day_start = START_TIMESTAMP + day * _SECONDS_PER_DAY
            wake_timestamp = day_start + self._wake_hour * _SECONDS_PER_HOUR - self._utc_offset
            for hours_awake in sorted(rng.uniform(0, _WAKING_HOURS) for _ in range(round(self._sessions_per_day))):
                timestamp = max(timestamp + _MIN_SESSION_GAP_SECONDS, wake_timestamp + hours_awake * _SECONDS_PER_HOUR)
                activity, (latitude, longitude), wifi = self._get_context(hours_awake, is_workday=day % 7 < 5)
                for app in self._sample_session_apps(activity):
                    yield Message(
                        "event",
                        self._user_id,
                        float(int(timestamp)),
                        app,
                        self._utc_offset,
                        context={"wifi": wifi},
                        lat=round(latitude + rng.gauss(0, _LOCATION_NOISE_DEGREES), 5),
                        lon=round(longitude + rng.gauss(0, _LOCATION_NOISE_DEGREES), 5),
                    )
                    timestamp += 3 + rng.expovariate(1 / 40)


def _generate_session_signals(first_event: Message, rng: random.Random) -> Iterator[Message]:
    """Yield the signals that precede a session's `first_event`, in time order.

    Every session follows an unlock. Half of the sessions respond to a notification from their first app, and half
    follow a notification from a random app.
    """
    notifying_apps = []
    if rng.random() < 0.5:
        notifying_apps.append(first_event.item)
    random_app = rng.choice(_APPS_BY_ACTIVITY["anytime"])
    if rng.random() < 0.5:
        notifying_apps.append(random_app)

    signals = [(rng.uniform(5, 40 if app == first_event.item else 290), "notification", app) for app in notifying_apps]
    signals.append((_UNLOCK_LEAD_SECONDS, "unlock", ""))
    for lead_seconds, name, app in sorted(signals, reverse=True):
        timestamp = first_event.ts - int(lead_seconds)
        yield Message(
            "signal", first_event.user, timestamp, app, first_event.utc_offset, context=first_event.context, name=name
        )


def _insert_signals(events: Iterator[Message], rng: random.Random) -> Iterator[Message]:
    """Yield one user's `events`, with signals before each session."""
    previous_timestamp = 0.0
    for event in events:
        if event.ts - previous_timestamp > _SESSION_TIMEOUT_SECONDS:
            yield from _generate_session_signals(event, rng)
        previous_timestamp = event.ts
        yield event


def simulate_messages(
    user_count: int = 24, day_count: int = 60, seed: int = 0, *, include_signals: bool = False
) -> Iterator[Message]:
    """Generate messages in time order. Two thirds of the users change their routine after 60% of the days.

    Parameters
    ----------
    user_count
        The number of users.
    day_count
        The number of days, starting at `START_TIMESTAMP`.
    seed
        The random seed. Equal arguments give equal messages.
    include_signals
        Whether to add unlock and notification signals. The events are the same either way.
    """
    user_streams = []
    digit_count = len(str(user_count))
    for user_index in range(user_count):
        user = _SimulatedUser(f"simulated-{user_index + 1:0{digit_count}}", seed)
        drift_day = day_count * 3 // 5 if user_index % 3 else None
        messages = user.generate_events(day_count, drift_day)
        if include_signals:
            messages = _insert_signals(messages, random.Random(f"signals {seed} {user_index}"))
        user_streams.append(messages)
    return heapq.merge(*user_streams, key=lambda message: message.ts)

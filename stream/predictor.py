"""`Predictor`: the engine as a Python library."""

import contextlib
import datetime
import io
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, get_args

import msgspec
import numpy as np

from .config import parse_settings, require_known_settings
from .datasets.frames import load_dataset
from .engine import MAX_BATCH_ROWS, Engine, MessageBatch, QueryOptions, register_lock
from .errors import NextappError
from .evaluation.prequential import EvaluationMode
from .metrics.ab_test import compare_variants
from .metrics.accuracy import MetricValues, compute_metrics
from .settings import EngineSettings, InputSettings
from .state.archive import Archive, CorruptFileError
from .state.blob_store import write_atomically
from .state.checkpoint import Checkpoint, PendingCheckpoint, SourcePosition
from .state.migrations import migrate_archive
from .wire.decoder import MessageDecoder
from .wire.messages import MAX_FILTER_ITEMS, InvalidRecordError, Message
from .wire.values import json_value_to_text

Id = str | int | float
Timestamp = datetime.datetime | str | float
"""A datetime, its text, or a number from an epoch. One without a zone is in the `timezone` setting."""
Context = Mapping[str, str | int | float | bool | None]


def _to_json_value(value: Any) -> Any:
    """Convert a Python, numpy or pandas `value` to a JSON type. NaN, NaT and pandas' NA become None."""
    if value is None or type(value) in (str, int):
        return value
    if isinstance(value, np.datetime64):
        return None if np.isnat(value) else str(value)
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (str, int, bool):
        return value
    if type(value).__name__ == "NAType" or (isinstance(value, float | datetime.date) and value != value):
        return None
    if isinstance(value, float):
        return float(value)
    if isinstance(value, str):
        return str.__str__(value)  # For a string enum, this is the value and not the member's name.
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, Mapping):
        return {str(key): _to_json_value(element) for key, element in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        return [_to_json_value(element) for element in value]
    return str(value)


def normalize_id(value: Any) -> str:
    """Return the canonical text of the id `value`. 7, 7.0 and "7" are the same id."""
    return value if type(value) is str else json_value_to_text(_to_json_value(value))


def _normalize_ids(values: Any) -> list[str]:
    """Normalize `values`, which is an iterable of ids or a single id."""
    is_collection = hasattr(values, "__iter__") and type(values) is not str
    return list(map(normalize_id, values if is_collection else [values]))


class Ranking(dict[str, float]):
    """Items and their scores, in descending order of score."""

    known: bool = True
    """False for an unknown user, who gets the cold-start ranking."""
    why: dict[str, list[str]] | None = None
    """With `explain`, the main reasons for each item."""


class Predictor:
    """Learns from events one at a time, and predicts what each user will open next. It is thread-safe.

    Parameters
    ----------
    settings
        The learning settings, named as in the TOML file:
        `Predictor(session_gap="30m", models=["ct", "sr"], options={"ct": {"depth": 2}})`.
    """

    def __init__(self, **settings: Any) -> None:
        require_known_settings(settings, [EngineSettings])
        self._attach_engine(Engine(parse_settings(EngineSettings, settings)))

    def _attach_engine(self, engine: Engine) -> None:
        self._engine = engine
        self._decoder = MessageDecoder(engine.settings)
        # Messages are buffered until a result is read. Batching changes no result, and amortizes the kernel calls.
        self._pending_messages: list[Message] = []
        register_lock(engine, "lock")

    def _enqueue_message(self, **fields: Any) -> None:
        with self._engine.lock:
            self._pending_messages.append(self._decode_message(fields))
            if len(self._pending_messages) >= MAX_BATCH_ROWS:
                self._flush_pending()

    def _decode_message(self, fields: Mapping[str, Any]) -> Message:
        json_fields: dict[str, Any] = {
            name: value if type(value) is str else _to_json_value(value)
            for name, value in fields.items()
            if value is not None
        }
        try:
            msgspec.json.encode(json_fields)  # Rejects lone surrogates, which could not be stored.
            message = self._decoder.decode_object(json_fields)
        except UnicodeError as error:
            raise NextappError(f"the text is not valid Unicode: {error}") from None
        except InvalidRecordError as error:
            raise NextappError(error.detail) from None
        while self._decoder.dropped_field_counts:
            field_name, _ = self._decoder.dropped_field_counts.popitem()
            warnings.warn(f"a bad {field_name} is left out", stacklevel=4)
        return message

    def _flush_pending(self) -> Engine:
        """Process the buffered messages, and return the engine. The caller holds the engine's lock.

        After an error, such as a full disk, the unprocessed messages stay in the buffer.
        """
        if not self._pending_messages:
            return self._engine
        processed_count = 0
        try:
            for result in self._engine.process_batch(MessageBatch.from_messages(self._pending_messages)):
                processed_count = result.start_index + len(result.outcomes)
        finally:
            del self._pending_messages[:processed_count]
        return self._engine

    @contextlib.contextmanager
    def _acquire_engine(self) -> Iterator[Engine]:
        """Lock the engine, and yield it with all buffered messages processed."""
        with self._engine.lock:
            yield self._flush_pending()

    def learn_one(
        self,
        user: Id,
        item: Id,
        ts: Timestamp,
        *,
        lat: float | None = None,
        lon: float | None = None,
        context: Context | None = None,
        session: Id | None = None,
        duration: float | None = None,
        timezone: str | None = None,
        id: Id | None = None,
        device: Id | None = None,
    ) -> None:
        """Score the user's current prediction against an event, and then learn the event.

        Parameters
        ----------
        user, item, ts
            Who opened what, and when.
        lat, lon
            The location, in degrees.
        context
            Categorical fields to learn from.
        session
            The session's id. Without one, `session_gap` separates sessions.
        duration
            How long the item was used, in seconds.
        timezone
            The user's zone, as a name or an offset.
        id
            The event's id, for deduplication.
        device
            Which of the user's devices produced the event.
        """
        self._enqueue_message(
            user=user,
            item=item,
            ts=ts,
            lat=lat,
            lon=lon,
            context=context,
            session=session,
            duration=duration,
            timezone=timezone,
            id=id,
            device=device,
        )

    def learn_many(self, data: Any, **reading: Any) -> None:
        """Learn `data`, a pandas or polars frame or paths, in time order. `reading` holds the settings for reading."""
        require_known_settings(reading, [InputSettings])
        dataset = load_dataset(data, parse_settings(InputSettings, reading), self._engine.settings)
        for batch in dataset.iter_batches():
            with self._acquire_engine() as engine:
                engine.learn_batch(batch)

    def predict(
        self,
        user: Id,
        ts: Timestamp | None = None,
        *,
        k: int | None = None,
        lat: float | None = None,
        lon: float | None = None,
        context: Context | None = None,
        only: Iterable[Id] | None = None,
        exclude: Iterable[Id] = (),
        explain: bool = False,
        timezone: str | None = None,
        device: Id | None = None,
        session: Id | None = None,
    ) -> Ranking:
        """Rank items for a user, as `POST /predict` does. No state changes.

        With no argument but `user`, `k` and `exclude`, the result is the user's current prediction, if that has
        enough items.

        Parameters
        ----------
        user
            The user's id.
        ts
            The time to predict for. The default is now.
        k
            The maximum number of items. The default is the `top` setting.
        lat, lon, context, timezone, device, session
            The circumstances of the request, as in `learn_one`.
        only, exclude
            The items that may be returned, and those that may not.
        explain
            Whether to set `Ranking.why`.
        """
        if k is None:
            k = self._engine.settings.top
        if k < 1:
            raise NextappError("k must be at least 1")
        excluded_items = _normalize_ids(exclude)
        query_fields = {
            "ts": ts,
            "lat": lat,
            "lon": lon,
            "context": context or None,
            "timezone": timezone,
            "device": device,
            "session": session,
            "only": None if only is None else _normalize_ids(only),
        }
        with self._engine.lock:
            engine = self._flush_pending()
            if not explain and all(_to_json_value(value) is None for value in query_fields.values()):
                ranking = self._get_current_ranking(user, k, excluded_items)
                if ranking is not None:
                    return ranking
            query_fields |= {
                "type": "query",
                "user": user,
                "ts": time.time() if ts is None else ts,
                "exclude": excluded_items or None,
            }
            queries = MessageBatch.from_messages([self._decode_message(query_fields)])
            [result] = engine.predict_batch(queries, [QueryOptions(min(k, MAX_FILTER_ITEMS), explain)])
        ranking = Ranking(zip(result.items, result.scores, strict=True))
        ranking.known = result.known
        ranking.why = None if result.why is None else dict(zip(result.items, result.why, strict=True))
        return ranking

    def _get_current_ranking(self, user: Id, k: int, excluded_items: list[str]) -> Ranking | None:
        """Return the top `k` of the current prediction, or None if there is none or exclusions leave too few."""
        user_id = normalize_id(user)
        prediction = self._engine.get_current_predictions([user_id]).get(user_id)
        if prediction is None:
            return None
        _, items, scores = prediction
        excluded_names = set(map(self._engine.item_overrides.get_current_name, excluded_items))
        entries = [(item, score) for item, score in zip(items, scores, strict=True) if item not in excluded_names]
        return Ranking(entries[:k]) if len(entries) >= min(k, len(items)) else None

    def signal(
        self,
        user: Id,
        name: str,
        ts: Timestamp,
        *,
        item: Id | None = None,
        timezone: str | None = None,
        device: Id | None = None,
    ) -> None:
        """Record the signal `name`, such as a notification, for `user` at `ts`. It is a feature, and not a target.

        `item` is the item that it refers to. `timezone` and `device` are as in `learn_one`.
        """
        self._enqueue_message(type="signal", user=user, name=name, ts=ts, item=item, timezone=timezone, device=device)

    def shown(
        self, user: Id, items: Iterable[Id], ts: Timestamp, *, surface: str | None = None, variant: str | None = None
    ) -> None:
        """Record an impression: `items` were displayed to `user` at `ts`, on `surface`, under the A/B `variant`.

        The user's next event is scored against it. `variants` returns the results.
        """
        self._enqueue_message(
            type="shown", user=user, items=_normalize_ids(items), ts=ts, surface=surface, variant=variant
        )

    def alias(self, user: Id, to: Id, ts: Timestamp | None = None) -> None:
        """Merge the id `user` into the id `to` at `ts`, as when a visitor logs in."""
        self._enqueue_message(type="alias", user=user, to=to, ts=ts)

    def rename(self, item: Id, to: Id) -> None:
        """Rename `item` to `to`, in the learned state and in later events."""
        self._apply_item_message(type="rename", item=item, to=to)

    def withdraw(self, item: Id) -> None:
        """Exclude `item` from all predictions."""
        self._apply_item_message(type="withdraw", item=item)

    def restore(self, item: Id) -> None:
        """Undo the withdrawal of `item`."""
        self._apply_item_message(type="restore", item=item)

    def _apply_item_message(self, **fields: Any) -> None:
        """Apply an item message without buffering, so that the call that exceeds the limit is the one that raises."""
        with self._acquire_engine() as engine:
            for result in engine.process_batch(MessageBatch.from_messages([self._decode_message(fields)])):
                if result.rejection:
                    raise NextappError(result.rejection.detail)

    def forget(self, user: Id, ts: Timestamp | None = None) -> None:
        """Delete `user`, and from now on ignore their events up to `ts`, by default the time of their latest."""
        with self._acquire_engine():
            self._enqueue_message(type="forget", user=user, ts=ts)
            self._flush_pending()

    def figures(self, mode: EvaluationMode = "published") -> dict[str, MetricValues]:
        """Return each model's prequential HR and MRR so far. In the `mode` `on-request`, only the ensemble has any."""
        if mode not in get_args(EvaluationMode):
            raise NextappError(f"mode is published or on-request, not {mode!r}")
        with self._acquire_engine() as engine:
            counters = engine.get_counters()
            if mode == "published":
                return {
                    name: compute_metrics(counters.rank_counts[index].sum(axis=0))
                    for name, index in engine.reported_models.items()
                }
            if "blend" not in engine.model_names:
                return {}
            return {"blend": compute_metrics(counters.request_rank_counts.sum(axis=0))}

    def variants(self) -> dict[str, list[dict[str, Any]]]:
        """Return HR and MRR of the impressions, and the differences between variants with 95% intervals."""
        with self._acquire_engine() as engine:
            return compare_variants([engine])

    def save(self, path: str | Path) -> None:
        """Write the learned state and the settings to one file at `path`."""
        with self._acquire_engine() as engine:
            write_atomically(Path(path), PendingCheckpoint.from_engine(engine, SourcePosition(offset=0)).save)

    @classmethod
    def load(cls, path: str | Path, *, own_models: Iterable[str] = (), memory: int | str = 0) -> Self:
        """Open a saved predictor or a worker's `.snapshot` file.

        Parameters
        ----------
        path
            The file.
        own_models
            The plugins, as `module:Class`, that may be imported. A file that uses any other is refused.
        memory
            The `memory` setting, which is not stored.
        """
        memory_bytes = parse_settings(EngineSettings, {"memory": memory}).memory
        predictor = cls.__new__(cls)
        with Path(path).open("rb") as file:
            try:
                archive = migrate_archive(Archive(file))
                checkpoint = Checkpoint.open(archive, lambda name, end: Path(path).with_name(name).read_bytes())
                settings = checkpoint.manifest.config.to_settings(memory=memory_bytes)
                _require_allowed_plugins(settings, set(own_models), path)
                predictor._attach_engine(checkpoint.restore(Engine(settings)))
            except (CorruptFileError, FileNotFoundError) as error:
                raise NextappError(
                    f"{path} is damaged, or is not a saved predictor ({error}): restore a backup, or train it again"
                ) from None
        return predictor

    def __getstate__(self) -> tuple[bytes, int]:
        """Serialize to the stored format, for `copy` and `pickle`."""
        buffer = io.BytesIO()
        with self._acquire_engine() as engine:
            PendingCheckpoint.from_engine(engine, SourcePosition(offset=0)).save(buffer)
        return buffer.getvalue(), self._engine.settings.memory

    def __setstate__(self, state: tuple[bytes, int]) -> None:
        data, memory_bytes = state
        checkpoint = Checkpoint.open(Archive(data))
        self._attach_engine(checkpoint.restore(Engine(checkpoint.manifest.config.to_settings(memory=memory_bytes))))


def _require_allowed_plugins(settings: EngineSettings, allowed_plugins: set[str], path: str | Path) -> None:
    for name in (*settings.models, *settings.add_models):
        if ":" in name and name not in allowed_plugins:
            raise NextappError(f"{path} uses the model {name}: to let it be imported, pass own_models=[{name!r}]")

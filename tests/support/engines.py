"""Builds messages and engines, and converts an engine's results to plain Python values."""

import io
import itertools
import random

import numpy as np
import zstandard
from nextapp.stream.datasets.simulator import simulate_messages
from nextapp.stream.engine import SnapshotRedistributor, UserStore, export_user_data
from nextapp.stream.engine.engine import Engine
from nextapp.stream.engine.message_batch import HAS_PREDICTION, MessageBatch, Outcome
from nextapp.stream.engine.prequential import NOT_A_TARGET
from nextapp.stream.settings import EngineSettings
from nextapp.stream.state import segments
from nextapp.stream.state.archive import Archive
from nextapp.stream.state.checkpoint import Checkpoint, PendingCheckpoint, SourcePosition
from nextapp.stream.wire.messages import Message

BASE_TIMESTAMP = 1_600_000_000


def make_event(user, seconds, item, **fields):
    """Return an event of `user` with `item`, `seconds` after BASE_TIMESTAMP."""
    return Message("event", user, float(BASE_TIMESTAMP + seconds), str(item), **fields)


def make_query(user, seconds, **fields):
    """Return a query of `user`, `seconds` after BASE_TIMESTAMP."""
    return Message("query", user, float(BASE_TIMESTAMP + seconds), **fields)


def make_forget(user, seconds=None):
    """Return a deletion of `user`. It has a timestamp only if `seconds` is not None."""
    if seconds is None:
        return Message("forget", user)
    return Message("forget", user, float(BASE_TIMESTAMP + seconds))


def create_engine(model=None, options=None, **settings):
    """Return an engine with `settings`. With a `model`, it runs only that model, and `options` are that model's."""
    if model:
        return Engine(EngineSettings(models=(model,), options={model: options or {}}, **settings))
    return Engine(EngineSettings(options=options or {}, **settings))


def process_messages(engine, messages, batch_size=4096):
    """Process `messages`, and return each one's outcome and published ranking, as (item, score) pairs."""
    outputs = []
    for batch in itertools.batched(messages, batch_size, strict=False):
        for result in engine.process_batch(MessageBatch.from_messages(list(batch))):
            item_names = result.item_names
            for outcome, item_ids, scores in zip(result.outcomes, result.rankings, result.scores, strict=True):
                ranking = []
                if HAS_PREDICTION[outcome]:
                    scored_ids = zip(item_ids.tolist(), scores.tolist(), strict=False)
                    ranking = [(item_names[item_id], score) for item_id, score in scored_ids if item_id]
                outputs.append((Outcome(outcome), ranking))
    return outputs


def train_engine(messages, *arguments, **settings):
    """Return a new engine that has processed `messages`. The other parameters are those of `create_engine`."""
    engine = create_engine(*arguments, **settings)
    process_messages(engine, messages)
    return engine


def serialize_engine(engine):
    """Return the state of `engine` as the bytes of a single-file checkpoint."""
    buffer = io.BytesIO()
    PendingCheckpoint.from_engine(engine, SourcePosition()).save(buffer)
    return buffer.getvalue()


def load_checkpoint(data):
    """Open the single-file checkpoint `data`."""
    return Checkpoint.open(Archive(data))


def merge_snapshots(snapshots, engine):
    """Repartition `snapshots` into one partition, which has the first one's shared state, and restore `engine`."""
    redistributor = SnapshotRedistributor([UserStore()], lambda user_id: 0)
    for snapshot in snapshots:
        redistributor.add_source(snapshot, lambda user_id: True)
    engine.restore_snapshot(redistributor.create_target_snapshot(0, snapshots[0].shared))


def get_user_data(engine, user):
    """Return the exported data of `user`, or None if `engine` does not have that user."""
    record = engine.get_user_records([user]).get(user)
    return record and export_user_data(user, *record, engine.item_overrides)


def decompress_checkpoint(checkpoint):
    """Return the shared arrays, the user ids and the decompressed user records of `checkpoint`, concatenated."""
    parts = [array.tobytes() for array in checkpoint.read_shared_snapshot().arrays.values()]
    for segment in checkpoint.manifest.segments:
        for row in segments.decode_segment(segment, checkpoint.read_file(segment.file.name)):
            parts += [row.user_id.encode(), zstandard.decompress(row.record)]
    return b"".join(parts)


def get_rankings(engine, messages, batch_size=4096):
    """Process `messages`, and return the item names of each one's ranking."""
    return [[item for item, _ in ranking] for _, ranking in process_messages(engine, messages, batch_size)]


def get_last_scores(engine, messages):
    """Process `messages`, and return the scores of the last one's ranking by item name."""
    _, ranking = process_messages(engine, messages)[-1]
    return dict(ranking)


def get_target_ranks(engine, messages):
    """Process `messages`, and return the ranks as an array of shape [target, model]."""
    results = engine.process_batch(MessageBatch.from_messages(list(messages)))
    return np.concatenate([result.ranks[result.groups != NOT_A_TARGET] for result in results])


def generate_mixed_messages(count=1500, user_count=6, seed=0):
    """Return `count` simulated events, mixed with rare items, queries, duplicates, late events and deletions."""
    rng = random.Random(seed)
    messages = []
    for message in itertools.islice(simulate_messages(user_count, day_count=400, seed=seed), count):
        sample = rng.random()
        if sample < 0.15:
            message.item = f"rare {rng.randrange(200)}"
        elif sample < 0.25:
            exclude = [previous.item for previous in messages[-2:] if previous.item]
            messages.append(Message("query", message.user, message.ts, context=message.context, exclude=exclude))
        elif sample < 0.28 and messages:
            messages.append(rng.choice(messages[-50:]))
        elif sample < 0.30:
            messages.append(Message("event", message.user, message.ts - 90_000, f"rare {rng.randrange(200)}"))
        elif sample < 0.303:
            messages.append(make_forget(message.user))
        messages.append(message)
    return messages

"""Trains one neural version on a batch of events, and computes a version's validation score."""

import collections
import contextlib
import dataclasses
import hashlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ...models.core.state_schema import export_arrays
from ...models.neural.inference import REBUILD_HISTORY_LENGTH, GRU4Rec
from ..engine import Engine, MessageBatch, ModelVersion, VersionMetadata, Vocabulary
from ..errors import NextappError
from ..metrics.accuracy import compute_metrics
from ..settings import EngineSettings
from .window import compute_event_masks, restrict_to_models

if TYPE_CHECKING:
    from ...models.neural.networks import Network

MAX_TRAINING_ITEMS = 50_000

_ARCHITECTURE_OPTIONS = ("units", "embedding", "timing", "propagation")
_PARAMETERS_PREFIX = "parameters/"
_VERSION_ID_LENGTH = 12


def require_torch(device: str = "cpu") -> Any:
    """Import and return torch. Raises `NextappError` if it is not installed, or cannot use `device`."""
    try:
        import torch
    except ImportError:
        raise NextappError(
            "neural training needs torch, which is the extra `neural`: pip install '.[neural]'"
        ) from None
    try:
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError) as error:
        raise NextappError(f"can't use --device {device}: {str(error).splitlines()[0]}") from None
    return torch


@contextlib.contextmanager
def use_torch_seed(seed: int) -> Iterator[None]:
    """Make torch deterministic from `seed`, and restore its random state and thread count when the context exits."""
    torch = require_torch()
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # The matrices are small, and a single thread gives the same weights on every run.
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            yield
    finally:
        torch.set_num_threads(previous_thread_count)


def train_version(
    model_name: str,
    model: GRU4Rec,
    events: MessageBatch,
    settings: EngineSettings,
    previous: ModelVersion | None = None,
    *,
    trained_until: float = 0.0,
    device: str = "cpu",
    should_stop: Callable[[], bool] = lambda: False,
) -> ModelVersion:
    """Train a neural version. Its metadata has no score yet.

    Parameters
    ----------
    model_name, model
        The name of the model, and its options.
    events
        The training events, oldest first.
    settings
        The engine settings, which determine the sessions and the events that are learned.
    previous
        A version to warm-start from. It is ignored if its architecture differs.
    trained_until
        The sequence key of the newest event, which is recorded in the metadata.
    device
        The torch device.
    should_stop
        Polled during training, which ends early once it returns True.
    """
    require_torch(device)
    from ...models.neural.networks import Network
    from ...models.neural.training import Histories, fit_network

    options = dataclasses.asdict(model)
    if previous and any(previous.metadata.options.get(name) != options.get(name) for name in _ARCHITECTURE_OPTIONS):
        previous = None

    # The learned events are grouped by user, and stay in order within each user.
    is_learned, is_session_start = compute_event_masks(events, settings, exclude_throttled=True)
    all_user_indices = Vocabulary().intern_names(events.users)
    event_indices = np.flatnonzero(is_learned)[np.argsort(all_user_indices[is_learned], kind="stable")]
    user_indices = all_user_indices[event_indices]
    event_items = [events.items[index] for index in event_indices.tolist()]

    items = _select_items(event_items, user_indices.tolist(), settings.min_users, previous)
    rows_by_item = {item: row for row, item in enumerate(items, start=1)}
    timestamps = events.rows["time"][event_indices]
    is_user_start = np.diff(user_indices, prepend=-1) != 0
    histories = Histories(
        np.array([rows_by_item.get(item, 0) for item in event_items]),
        timestamps,
        timestamps + events.rows["utc_offset"][event_indices],
        is_user_start,
        is_session_start[event_indices] | is_user_start,
    )

    seed = len(events)
    with use_torch_seed(seed):
        network = Network(model, len(items) + 1).to(device)
        if previous:
            _copy_previous_weights(network, previous, rows_by_item)
        loss = fit_network(network, histories, seed, should_stop)
        arrays = export_arrays(network.export_weights(), "weights")
    arrays |= {_PARAMETERS_PREFIX + name: array for name, array in network.export_parameters().items()}

    digest = hashlib.sha256(repr((model_name, items, trained_until)).encode())
    for array in arrays.values():
        digest.update(array.tobytes())
    metadata = VersionMetadata(
        version=digest.hexdigest()[:_VERSION_ID_LENGTH],
        model=model_name,
        options=options,
        trained=time.time(),
        trained_until=trained_until,
        events=len(event_indices),
        items=len(items),
        loss=loss if math.isfinite(loss) else None,
    )
    return ModelVersion(metadata, items, arrays)


def _select_items(
    event_items: Sequence[str], user_indices: Sequence[int], min_user_count: int, previous: ModelVersion | None
) -> list[str]:
    """Return the items that get weights, the most frequent first.

    An item with fewer than `min_user_count` users is omitted: it must not be shown to others, and must disappear when
    its users are deleted. Items of `previous` that have left the window keep their weights while there is capacity.
    """
    user_counts = collections.Counter(item for item, _ in set(zip(event_items, user_indices, strict=True)))
    items = [item for item, _ in collections.Counter(event_items).most_common() if user_counts[item] >= min_user_count]
    if previous:
        items += previous.items
    return list(dict.fromkeys(items))[:MAX_TRAINING_ITEMS]


def _copy_previous_weights(network: Network, previous: ModelVersion, rows_by_item: dict[str, int]) -> None:
    row_pairs = [(0, 0)]  # Row 0 stands for any item without weights.
    for previous_row, item in enumerate(previous.items, start=1):
        if item in rows_by_item:
            row_pairs.append((previous_row, rows_by_item[item]))
    previous_rows, new_rows = np.array(row_pairs).T
    parameters = {path.removeprefix(_PARAMETERS_PREFIX): array for path, array in previous.arrays.items()}
    network.load_previous_weights(parameters, previous_rows, new_rows)


def score_version(
    version: ModelVersion, events: MessageBatch, validation_count: int, settings: EngineSettings
) -> float:
    """Return the MRR@20 of `version` on the last `validation_count` of `events`, in an engine with `settings`.

    A version whose training diverged scores 0.
    """
    parameters = [array for path, array in version.arrays.items() if path.startswith(_PARAMETERS_PREFIX)]
    if not all(np.isfinite(array).all() for array in parameters):
        return 0.0
    validation_start = len(events) - validation_count
    earlier_indices, latest_indices = _select_context_events(events.users, validation_start)
    engine = Engine(restrict_to_models(settings, version.metadata.model))
    engine.learn_batch(events.select_rows(earlier_indices))
    # Each user's latest context event follows the weights, so that the version makes the user's current prediction.
    engine.load_weights(version)
    engine.learn_batch(events.select_rows(latest_indices))
    context_rank_counts = engine.get_counters().rank_counts[-1].sum(axis=0)
    engine.learn_batch(events.select_rows(np.arange(validation_start, len(events))))
    rank_counts = engine.get_counters().rank_counts[-1].sum(axis=0) - context_rank_counts
    return compute_metrics(rank_counts)["mrr@20"] or 0.0


def _select_context_events(user_ids: Sequence[str], validation_start: int) -> tuple[np.ndarray, np.ndarray]:
    """Select the events before `validation_start` from which the hidden states of the validation users are rebuilt.

    Returns the sorted indices of all but each user's latest such event, and the sorted indices of those latest events.
    """
    selected_counts = dict.fromkeys(user_ids[validation_start:], 0)
    earlier_indices = []
    latest_indices = []
    for index in reversed(range(validation_start)):
        selected_count = selected_counts.get(user_ids[index])
        if selected_count is None or selected_count == REBUILD_HISTORY_LENGTH:
            continue
        selected_counts[user_ids[index]] += 1
        if selected_count == 0:
            latest_indices.append(index)
        else:
            earlier_indices.append(index)
    return np.array(earlier_indices[::-1], int), np.array(latest_indices[::-1], int)

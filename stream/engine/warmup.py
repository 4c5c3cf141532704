"""Prepares a process so that no live message waits for the compiler or for a long garbage collection.

Running this module starts a compile worker: see `precompile`.
"""

import gc
import sys

import msgspec

from ..settings import EngineSettings
from ..wire.messages import Message
from .engine import Engine
from .message_batch import MessageBatch
from .model_set import build_model_set
from .pipeline import ModelPipeline
from .precompile import KernelCalls, run_compile_worker
from .query import QueryOptions
from .state import PartitionState

_EVENT_TIMESTAMP = 1e9
_QUERY_TIMESTAMP = 2e9
_EVENTS_PER_USER = 4
_GC_THRESHOLD_ALLOCATIONS = 50_000


def warm_up(settings: EngineSettings, *, thorough: bool = False) -> None:
    """Compile or load the kernels that `settings` needs, by running a temporary engine on synthetic events.

    With `thorough`, this includes the kernels for the user store, eviction, impressions and queries.
    """
    if thorough:
        settings = _minimize_limits(settings)
    engine = Engine(settings)
    engine.set_plugin_error_handler(lambda *_: None)  # A plugin may fail on synthetic events.
    event_count = 4 * _EVENTS_PER_USER if thorough else 2
    events = [
        Message("event", f"user {index // _EVENTS_PER_USER}", _EVENT_TIMESTAMP + index, f"item {index}")
        for index in range(event_count)
    ]
    engine.learn_batch(MessageBatch.from_messages(events))
    if not thorough:
        return

    user_id = events[-1].user
    query = Message("query", user_id, _QUERY_TIMESTAMP)
    engine.predict_batch(MessageBatch.from_messages([query]), [QueryOptions(explain=True)])
    engine.learn_batch(MessageBatch.from_messages([Message("shown", user_id, _QUERY_TIMESTAMP, items=["item 0"])]))
    engine.unload_users()
    engine.learn_batch(MessageBatch.from_messages(events[::-1]))


def _minimize_limits(settings: EngineSettings) -> EngineSettings:
    """Return `settings` with limits so low that a few events cause every kind of eviction and activate every model."""
    settings = msgspec.structs.replace(settings, max_users=3, max_items=4, user_items=2)
    if "session" not in build_model_set(settings).ranking_models:
        return settings
    return msgspec.structs.replace(settings, options=settings.options | {"session": {"min_items": 1}})


def tune_garbage_collector() -> None:
    """Exclude the existing objects from garbage collection, and collect less often."""
    gc.freeze()  # A full collection would traverse the compiler's objects, which takes tens of milliseconds.
    gc.set_threshold(_GC_THRESHOLD_ALLOCATIONS)


def _get_kernel_calls(settings: EngineSettings) -> KernelCalls:
    state = PartitionState(settings, build_model_set(settings))
    state.reserve_capacity()
    return ModelPipeline(state).get_kernel_calls()


if __name__ == "__main__":
    run_compile_worker(_get_kernel_calls, sys.argv[1])

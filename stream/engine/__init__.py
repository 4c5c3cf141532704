"""The public interface of the engine, which turns one partition's messages into predictions and metrics.

Code outside this package imports only the names declared here, and uses only the public attributes of `Engine`.
Each name is imported on first use, so that importing one lightweight module does not load numba and the models.
"""

# ruff: noqa: F401
# pyright: reportUnusedImport=false

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .buffers import MAX_BATCH_ROWS
    from .compatibility import IncompatibleStateError, StateConfig
    from .engine import Engine
    from .forking import register_lock
    from .handlers.impressions import MOMENTS, ImpressionLabel
    from .handlers.shared_sync import ITEM_SEQUENCE_DTYPE
    from .item_overrides import ItemOverrides
    from .message_batch import EVENT, FORGET, HAS_PREDICTION, MODEL, MessageBatch, Outcome, label_outcome_counts
    from .model_set import build_model_set
    from .partitioned import MAX_PENDING_BATCHES, PartitionedEngine
    from .plugin_api import Moment, OwnModel, Signal
    from .plugin_invoker import PLUGIN_METHODS, PluginError
    from .prequential import GROUP_COUNT, NOT_A_TARGET, SESSION_START, SPLITS
    from .query import QueryOptions
    from .repartition import SnapshotRedistributor
    from .resources import get_cpu_count, get_memory_budget
    from .results import BatchResult, CurrentPrediction, QueryResult
    from .sessions.state import CORRECTIONS
    from .snapshot import EngineSnapshot, SharedSnapshot, SharedSnapshotHeader
    from .stats import EngineCounters, EngineStats, ImpressionTotals
    from .user_lookup import UserHistory
    from .users.deletion_log import DeletionLog
    from .users.export import export_user_data
    from .users.record import RecordSchema, is_record_intact
    from .users.store import CorruptDiskError, RowChanges, StoredRow, UserStore, UserStoreError
    from .versions import (
        SHARED_UPDATE_PREFIX,
        ModelVersion,
        NeuralStatus,
        SharedModelUpdate,
        VersionArtifact,
        VersionMetadata,
        is_shared_update_id,
    )
    from .vocabulary import Vocabulary, hash_name
    from .warmup import tune_garbage_collector, warm_up

PUBLIC_NAMES_BY_MODULE = {
    "buffers": ["MAX_BATCH_ROWS"],
    "compatibility": ["IncompatibleStateError", "StateConfig"],
    "engine": ["Engine"],
    "forking": ["register_lock"],
    "handlers.impressions": ["MOMENTS", "ImpressionLabel"],
    "handlers.shared_sync": ["ITEM_SEQUENCE_DTYPE"],
    "item_overrides": ["ItemOverrides"],
    "message_batch": ["EVENT", "FORGET", "HAS_PREDICTION", "MODEL", "MessageBatch", "Outcome", "label_outcome_counts"],
    "model_set": ["build_model_set"],
    "partitioned": ["MAX_PENDING_BATCHES", "PartitionedEngine"],
    "plugin_invoker": ["PLUGIN_METHODS", "PluginError"],
    "plugin_api": ["Moment", "OwnModel", "Signal"],
    "prequential": ["GROUP_COUNT", "NOT_A_TARGET", "SESSION_START", "SPLITS"],
    "query": ["QueryOptions"],
    "repartition": ["SnapshotRedistributor"],
    "resources": ["get_cpu_count", "get_memory_budget"],
    "results": ["BatchResult", "CurrentPrediction", "QueryResult"],
    "sessions.state": ["CORRECTIONS"],
    "snapshot": ["EngineSnapshot", "SharedSnapshot", "SharedSnapshotHeader"],
    "stats": ["EngineCounters", "EngineStats", "ImpressionTotals"],
    "user_lookup": ["UserHistory"],
    "users.deletion_log": ["DeletionLog"],
    "users.export": ["export_user_data"],
    "users.record": ["RecordSchema", "is_record_intact"],
    "users.store": ["CorruptDiskError", "RowChanges", "StoredRow", "UserStore", "UserStoreError"],
    "versions": [
        "SHARED_UPDATE_PREFIX",
        "ModelVersion",
        "NeuralStatus",
        "SharedModelUpdate",
        "VersionArtifact",
        "VersionMetadata",
        "is_shared_update_id",
    ],
    "vocabulary": ["Vocabulary", "hash_name"],
    "warmup": ["tune_garbage_collector", "warm_up"],
}


def __getattr__(name: str) -> Any:
    for module_name, public_names in PUBLIC_NAMES_BY_MODULE.items():
        if name in public_names:
            return getattr(importlib.import_module(f".{module_name}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

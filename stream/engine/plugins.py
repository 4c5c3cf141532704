"""Adapts a plugin, which is a user-supplied model in plain Python, to the interface of the compiled models."""

import dataclasses
import datetime
import importlib
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import msgspec

from ...models.base import Model
from ...models.core.batch import (
    ROLE_EVENT,
    ROLE_MERGED_REPEAT,
    ROLE_SYNTHETIC_QUERY,
    TOP_K,
    InputBatch,
    ItemIdRemapping,
    ModelInput,
)
from ...models.core.top_k import ModelOutput
from ..errors import NextappError
from .message_batch import MessageBatch
from .plugin_api import Moment, Signal
from .plugin_invoker import CALL_FAILED, PluginError, PluginInvoker

PLUGIN_HISTORY_LENGTH = 16
DEGRADED_PREFIX = "degraded by "
"""The prefix of the stored name of a user record's section that marks the current prediction as degraded."""
_SIGNALS_PREFIX = "signals for "
_MAX_SCORE = 1e30  # It keeps the sum of the scores finite in float32.


class _EmptyState(NamedTuple):
    pass


def _create_instance(target: str, arguments: dict[str, Any]) -> Any:
    """Import the class `target`, call it with `arguments`, and check that the instance has the required methods."""
    module_name, _, class_name = target.partition(":")
    if "" not in sys.path:
        sys.path.append("")  # Search the working directory, as `python -m` does.
    try:
        instance = getattr(importlib.import_module(module_name), class_name)(**arguments)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise NextappError(f"can't make the model {target}: {error}") from None
    if not (hasattr(instance, "learn") and hasattr(instance, "scores")):
        raise NextappError(f"the model {target} needs the methods learn and scores")
    if hasattr(instance, "dump_user") and not (hasattr(instance, "load_user") and hasattr(instance, "forget")):
        raise NextappError(f"the model {target} has dump_user, so it needs load_user and forget")
    return instance


def _is_item_visible(batch: InputBatch, model_input: ModelInput, item_id: int) -> bool:
    """The equivalent in plain Python of the compiled `is_item_visible`."""
    public_from, first_user_from, first_user_key, _ = batch.item_visibility.item(item_id)
    event_count = model_input["partition_event_count"]
    if 0 < public_from <= event_count:
        return True
    return first_user_key == model_input["user_key"] and first_user_from <= event_count


@dataclasses.dataclass
class PluginModel(Model):
    """Runs a plugin one message at a time, with item names instead of ids.

    Parameters
    ----------
    target
        The plugin's class, as `package.module:Class`.
    arguments
        The keyword arguments of its constructor.

    Attributes
    ----------
    failed_indices
        The indices of the messages of the latest micro-batch on which the plugin failed.
    degraded_users
        The active users whose current prediction was computed for such a message.
    unsaved_users
        The users for whom `dump_user` failed. The plugin retains their data, because their records may lack it.
    """

    target: str = ""
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)

    kind = "Plugin"

    def __post_init__(self) -> None:
        self.instance: Any = _create_instance(self.target, self.arguments)
        self.invoker = PluginInvoker(self.target, self.instance)
        self.scope = getattr(self.instance, "scope", "shared")
        self.state = _EmptyState()
        self.is_per_user = hasattr(self.instance, "dump_user")
        self.failed_indices: set[int] = set()
        self.degraded_users: set[str] = set()
        self.unsaved_users: set[str] = set()
        self._signals_by_user: dict[str, tuple[Signal, ...]] = {}
        # The data on which `load_user` failed, by user. It is written back to the user's record unchanged.
        self._failed_loads: dict[str, bytes] = {}
        # The erased users on whom `forget` failed.
        self._failed_erasures: set[str] = set()

    @property
    def history_length(self) -> int:
        return PLUGIN_HISTORY_LENGTH + 1

    @property
    def id_space(self) -> Any:
        return "shared"

    def bind_batch(
        self,
        messages: MessageBatch,
        start_index: int,
        rows_per_message: int,
        item_names: list[str],
        get_item_id: Callable[[str], int],
    ) -> None:
        """Set the `messages` from `start_index` that the next `run_batch` is for, and the item id conversions."""
        self._messages = messages
        self._start_index = start_index
        self._rows_per_message = rows_per_message
        self._item_names = item_names
        self._get_item_id = get_item_id
        self.failed_indices.clear()

    def run_batch(self, batch: InputBatch, output: ModelOutput) -> None:
        """Call the plugin for each input of `batch` that is learned or ranked, and write rankings to `output`."""
        inputs = batch.inputs
        is_relevant = inputs["should_rank"] | inputs["should_learn_user_state"] | (inputs["role"] == ROLE_MERGED_REPEAT)
        for row_index, should_process in enumerate(is_relevant.tolist()):
            message_index = self._start_index + row_index // self._rows_per_message
            if should_process:
                self._process_input(batch, row_index, message_index, output)
            is_last_row_of_message = (row_index + 1) % self._rows_per_message == 0
            if is_last_row_of_message and (self.failed_indices or self.degraded_users):
                self._update_degraded_status(inputs[row_index], message_index)

    def _process_input(self, batch: InputBatch, row_index: int, message_index: int, output: ModelOutput) -> None:
        model_input = batch.inputs[row_index]
        role = model_input["role"]
        item_ids = batch.history[row_index, : model_input["history_length"]].tolist()
        history = tuple(self._item_names[item_id] for item_id in item_ids if item_id)
        moment = self._build_moment(model_input, message_index, history[:PLUGIN_HISTORY_LENGTH])

        if model_input["should_learn_user_state" if self.scope == "user" else "should_learn"]:
            moment_before_event = moment._replace(
                history=history[1 : PLUGIN_HISTORY_LENGTH + 1], signals=moment.signals if role == ROLE_EVENT else ()
            )
            self._invoke(message_index, "learn", moment_before_event, history[0])
        if role in (ROLE_EVENT, ROLE_MERGED_REPEAT):
            self._signals_by_user.pop(moment.user, None)
            moment = moment._replace(signals=())
        elif model_input["signal_name_hash"] and model_input["user_index"]:
            self._signals_by_user[moment.user] = moment.signals
        if model_input["should_rank"]:
            self._write_ranking(self._invoke(message_index, "scores", moment) or {}, batch, row_index, output)

    def _update_degraded_status(self, model_input: ModelInput, message_index: int) -> None:
        if model_input["is_read_only"] or not model_input["user_index"]:
            return
        user_id = self._messages.users[message_index]
        if not model_input["should_rank"]:
            if user_id in self.degraded_users:  # The message is answered with the user's current prediction.
                self.failed_indices.add(message_index)
        elif message_index in self.failed_indices:
            self.degraded_users.add(user_id)
        else:
            self.degraded_users.discard(user_id)

    def _invoke(self, message_index: int, method_name: str, moment: Moment, *arguments: Any) -> Any:
        """Call the plugin and return its result. On a failure, record `message_index` and return None."""
        has_invalid_state = moment.user in self._failed_loads or moment.user in self._failed_erasures
        result = CALL_FAILED if has_invalid_state else self.invoker.call(method_name, moment, *arguments)
        if result is CALL_FAILED:
            self.failed_indices.add(message_index)
            return None
        return result

    def _build_moment(self, model_input: ModelInput, message_index: int, history: tuple[str, ...]) -> Moment:
        user_id = self._messages.users[message_index]
        row = self._messages.rows[message_index]
        message = self._messages.get_extended_message(message_index)
        utc_offset_seconds = int(model_input["utc_offset"])
        time_zone = datetime.timezone(datetime.timedelta(seconds=utc_offset_seconds))
        time = datetime.datetime.fromtimestamp(model_input["local_timestamp"] - utc_offset_seconds, time_zone)

        signals = self._signals_by_user.get(user_id, ())
        if model_input["signal_name_hash"] and message:
            signals = (Signal(message.name or "", message.item or None, time), *signals)[:PLUGIN_HISTORY_LENGTH]

        location = None
        duration_seconds = None
        if model_input["role"] != ROLE_SYNTHETIC_QUERY:  # A synthetic query must not see its event's fields.
            duration_seconds = round(float(row["duration"]), 3) or None
            if not math.isnan(row["lat"]):
                location = (float(row["lat"]), float(row["lon"]))
        context = message.context if message and message.context else {}
        return Moment(user_id, time, history, context, location, duration_seconds, signals)

    def _write_ranking(
        self, scores_by_name: Mapping[str, float], batch: InputBatch, row_index: int, output: ModelOutput
    ) -> None:
        model_input = batch.inputs[row_index]
        candidate_ids = batch.candidates[row_index, : model_input["candidate_count"]].tolist()
        scores: dict[int, float] = {}
        for name, score in scores_by_name.items():
            item_id = self._get_item_id(name)
            is_valid = item_id and 0 < score < math.inf
            if is_valid and (item_id in candidate_ids or _is_item_visible(batch, model_input, item_id)):
                scores[item_id] = min(score, _MAX_SCORE)

        sorted_ids = sorted(scores, key=scores.__getitem__, reverse=True)
        ranking = [item_id for item_id in sorted_ids if not batch.excluded_mask[item_id]][:TOP_K]
        output.rankings[row_index] = 0
        output.rankings[row_index, : len(ranking)] = ranking
        output.scores[row_index] = 0
        output.scores[row_index, : len(ranking)] = [scores[item_id] for item_id in ranking]
        output.scores[row_index, TOP_K] = sum(scores.values())
        if len(output.candidate_features):
            candidate_scores = [scores.get(item_id, 0) for item_id in candidate_ids]
            output.candidate_features[0, row_index, : len(candidate_ids)] = candidate_scores

    def export_user(self, user_id: str, label: str) -> dict[str, bytes]:
        """Return the JSON sections of the record of `user_id`, under names that end with `label`."""
        sections = {}
        if user_id in self._signals_by_user:
            sections[_SIGNALS_PREFIX + label] = msgspec.json.encode(self._signals_by_user[user_id])
        if user_id in self.degraded_users:
            sections[DEGRADED_PREFIX + label] = b"true"
        if not self.is_per_user or user_id in self._failed_erasures:
            return sections
        user_data = self._failed_loads.get(user_id) or self.invoker.call("dump_user", user_id)
        if user_data is CALL_FAILED:
            self.unsaved_users.add(user_id)
            return sections
        return {label: user_data} | sections

    def import_user(self, user_id: str, label: str, sections: Mapping[str, bytes]) -> None:
        """Load `user_id` from the `sections` that `export_user` returned for `label`."""
        if self.is_per_user and label in sections and user_id not in self.unsaved_users:
            user_data = msgspec.json.decode(sections[label])
            if self.invoker.call("load_user", user_id, user_data) is CALL_FAILED:
                self._failed_loads[user_id] = sections[label]
        if DEGRADED_PREFIX + label in sections:
            self.degraded_users.add(user_id)
        if encoded_signals := sections.get(_SIGNALS_PREFIX + label):
            self._signals_by_user[user_id] = msgspec.json.decode(encoded_signals, type=tuple[Signal, ...])

    def drop_users(self, user_ids: Iterable[str], *, should_erase: bool) -> None:
        """Remove `user_ids` from memory. Unless `should_erase` is set, their records must have been exported."""
        for user_id in user_ids:
            self._signals_by_user.pop(user_id, None)
            self._failed_loads.pop(user_id, None)
            self.degraded_users.discard(user_id)
            if should_erase:
                self.unsaved_users.discard(user_id)
                self._erase_user(user_id)
            elif self.is_per_user and user_id not in self.unsaved_users:
                self.invoker.call("forget", user_id)

    def _erase_user(self, user_id: str) -> None:
        self._failed_erasures.add(user_id)  # It is added first, because the call may raise.
        if not hasattr(self.instance, "forget") or self.invoker.call("forget", user_id) is not CALL_FAILED:
            self._failed_erasures.remove(user_id)

    def remap_item_ids(self, remapping: ItemIdRemapping) -> None:
        """Ignore `remapping`, because a plugin refers to items by name."""

    @property
    def shape_config(self) -> dict[str, Any]:
        return super().shape_config | {"target": self.target, "arguments": self.arguments}

    @property
    def metadata(self) -> dict[str, Any]:
        """The plugin's shared data. Raises `PluginError` if a checkpoint would lack a user or contain an erased one."""
        for user_id in sorted(self._failed_erasures):
            self._erase_user(user_id)
        for method_name, user_ids in (("forget", self._failed_erasures), ("dump_user", self.unsaved_users)):
            if user_ids:
                raise PluginError(
                    f"the model {self.target} still fails in {method_name}, for {len(user_ids)} of its users"
                )
        if hasattr(self.instance, "dump") and hasattr(self.instance, "load"):
            encoded_data = self.invoker.call("dump")
            if encoded_data is CALL_FAILED:
                raise PluginError(f"the model {self.target} failed in dump")
            return {"data": msgspec.Raw(encoded_data)}
        if not self.is_per_user:
            raise NextappError(f"the model {self.target} needs the methods dump and load for its state to be stored")
        return {}

    def restore_state(self, state: Any, metadata: dict[str, Any]) -> None:
        """Load the plugin's shared data from `metadata`. A plugin has no arrays, so `state` is ignored."""
        if "data" in metadata:
            self.invoker.call("load", metadata["data"])
        if self.is_per_user:  # A migration lists the users whose data is in `data` and not yet in their records.
            self.unsaved_users.update(metadata.get("unsaved_users", ()))

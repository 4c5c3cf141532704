"""The configuration under which state was learned, and its compatibility with another configuration."""

import json
from typing import Any

import msgspec

from ..errors import NextappError
from ..settings import EngineSettings
from .model_set import ModelSet
from .plugins import PluginModel


class IncompatibleStateError(NextappError):
    """Stored state can't be used with the current settings, for the reason in `cause`.

    Resetting `model` resolves the error. If `model` is empty, the whole state must be reset.
    """

    def __init__(self, cause: str, model: str = "") -> None:
        super().__init__(cause)
        self.model = model


class StateConfig(msgspec.Struct, frozen=True):
    """The resolved configuration of an engine, as stored in a checkpoint.

    Attributes
    ----------
    settings
        The engine settings. Every model and option is explicit, because defaults may change between releases.
    shape_configs
        By model name, the options that determine the shapes of its arrays.
    limits
        The limits that truncate a user's or a model's state, by the command-line text that precedes their value.
    """

    settings: dict[str, Any] = msgspec.field(name="settings")
    shape_configs: dict[str, dict[str, Any]] = msgspec.field(name="structures")
    limits: dict[str, float] = msgspec.field(name="limits")

    @classmethod
    def from_model_set(cls, settings: EngineSettings, model_set: ModelSet) -> StateConfig:
        """Return the configuration of an engine that has `settings` and runs `model_set`."""
        options = {}
        limits = {"--user-items ": float(settings.user_items)}
        for name, model in model_set.all_models.items():
            resolved_options = {} if isinstance(model, PluginModel) else model.all_options
            options[name] = settings.options.get(name, {}) | resolved_options
            limits |= {f"--set {name}.{option}=": getattr(model, option) for option in model.limit_options}
        model_names = tuple(model_set.ranking_models)
        if model_set.primary_model != "blend":  # Without the ensemble, the first model in `models` is the primary one.
            model_names = tuple(dict.fromkeys([model_set.primary_model, *model_names]))
        resolved = msgspec.structs.replace(settings, models=model_names, add_models=(), options=options, memory=0)
        shape_configs = {name: model.shape_config for name, model in model_set.all_models.items()}
        return cls(_to_json_value(resolved), _to_json_value(shape_configs), limits)

    def to_settings(self, **overrides: Any) -> EngineSettings:
        """Return the engine settings, with the fields in `overrides` replaced."""
        return msgspec.convert(self.settings | overrides, EngineSettings, strict=False)

    def drop_model(self, model_name: str) -> StateConfig:
        """Return the configuration of the same state after `model_name` has been removed from it."""
        shape_configs = {name: config for name, config in self.shape_configs.items() if name != model_name}
        limits = {flag: limit for flag, limit in self.limits.items() if not flag.startswith(f"--set {model_name}.")}
        return StateConfig(self.settings, shape_configs, limits)

    def find_conflict(self, requested: StateConfig) -> IncompatibleStateError | None:
        """Return the reason why state with this configuration can't be used under `requested`, if there is one.

        Only settings that determine the shapes of arrays can conflict.
        """
        if self.settings["private"] != requested.settings["private"]:
            preposition = "with" if self.settings["private"] else "without"
            return IncompatibleStateError(f"it was learned {preposition} --private")
        for name, shape_config in self.shape_configs.items():
            if name not in requested.shape_configs:
                return IncompatibleStateError(f"it holds the model {name}, which these settings lack", name)
            for option, stored_value in shape_config.items():
                requested_value = requested.shape_configs[name].get(option)
                if requested_value != stored_value:
                    message = f"it was learned with {name}.{option}={stored_value}, not {requested_value}"
                    return IncompatibleStateError(message, name)
        return None

    def find_added_models(self, requested: StateConfig) -> list[str]:
        """Return the ranking models of `requested` that have no state under this configuration."""
        return [name for name in requested.settings["models"] if name not in self.shape_configs]

    def find_truncations(self, requested: StateConfig, user_count: int, item_count: int) -> list[str]:
        """Describe each limit of `requested` that would drop data from state with `user_count` and `item_count`."""
        truncations = [
            f"{flag}{requested.limits[flag]:.0f} is below the {limit:.0f} that it was learned with"
            for flag, limit in self.limits.items()
            if requested.limits.get(flag, limit) < limit
        ]
        for entity, count in ("users", user_count), ("items", item_count):
            max_count = requested.settings[f"max_{entity}"]
            if max_count < min(count, self.settings[f"max_{entity}"]):
                truncations.append(
                    f"--max-{entity} {max_count} would evict {count - max_count:,} of its {count:,} {entity}"
                )
        return truncations


def _to_json_value(value: Any) -> Any:
    """Return `value` as it is after a JSON round trip. Infinity, which JSON lacks, becomes a string."""
    return json.loads(json.dumps(msgspec.to_builtins(value)), parse_constant=str)

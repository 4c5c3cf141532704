"""The interfaces between the engine and its estimators: `Model` and `FeatureExtractor`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, get_args, get_origin, get_type_hints

import numpy as np
from msgspec import Meta

from .core import state_schema
from .core.batch import InputBatch, ItemIdRemapping
from .core.dtypes import Record, create_records, define_record, get_field_names
from .core.jit import bind_kernel
from .core.top_k import ModelOutput
from .explanation_groups import MODEL_NAME_GROUP, ExplanationGroup
from .search_space import DECAY_CHOICES, EXTENSION_RANGES, SearchRange, SearchSpace

Scope = Literal["user", "shared"]
Positive = Annotated[float, Meta(gt=0)]
NonNegative = Annotated[float, Meta(ge=0)]
Fraction = Annotated[float, Meta(gt=0, le=1)]
Count = Annotated[int, Meta(ge=1, le=2**30)]

NO_DECAY = float("inf")
"""The half-life that disables decay."""
SCORE_FEATURE = "score"
"""The name of the feature that holds a model's own score for each candidate."""


@dataclasses.dataclass
class Estimator:
    """The base of everything that learns from events: a dataclass of options, with its arrays in `state`.

    A concrete subclass defines `kind`, `kernel`, `create_state` and `remap_item_ids`. The kernel has the signature
    `(state, options, batch, output, start)`. It processes the model inputs from index `start`, and returns the index
    of the first input for which its state lacks capacity, or else the number of inputs.

    Parameters
    ----------
    scope
        `user` keeps separate state for each user, and `shared` keeps one state for the partition.
    """

    scope: Scope = "user"

    kind: ClassVar[str]
    """The stored name of the class. Each concrete class declares its own, and it never changes."""
    kernel: ClassVar[Callable[..., int]]
    shared_defaults: ClassVar[dict[str, Any]] = {}
    """The options whose default differs in `shared` scope."""
    shape_options: ClassVar[tuple[str, ...]] = ()
    """The options, besides `scope`, that determine array shapes. Stored state is incompatible if one changes."""
    limit_options: ClassVar[tuple[str, ...]] = ()
    """The options that truncate stored state when they are lowered."""
    is_time_dependent: ClassVar[bool] = False
    """Whether its output depends on the query time. It must then also run if `uses_cached_features` is set."""

    def __post_init__(self) -> None:
        if "kind" not in vars(type(self)):
            raise TypeError(f"{type(self).__name__} must declare its stored `kind`")
        self.options: Record = _build_options_record(self)
        self.state: Any = self.create_state()
        self._kernel = bind_kernel(type(self).kernel, self.options)

    def create_state(self) -> Any:
        """Return the state before any event, as a named tuple of arrays."""
        raise NotImplementedError

    def remap_item_ids(self, remapping: ItemIdRemapping, /) -> None:
        """Apply `remapping`, which is in the estimator's `id_space` and may remove items.

        Global ids change only while every user is evicted to disk, so only shared state needs updating then.
        """
        raise NotImplementedError

    @property
    def history_length(self) -> int:
        """The number of history entries that it needs in each model input."""
        return 1

    @property
    def id_space(self) -> Scope:
        """Whether its batches have the user's local item ids (`user`) or global ids (`shared`)."""
        return self.scope

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The names of the features that it gives the ensemble for each candidate."""
        raise NotImplementedError

    @property
    def explanation_groups(self) -> Mapping[str, ExplanationGroup]:
        """The explanation group of each feature, by name. A feature without one is never reported as a reason."""
        raise NotImplementedError

    @property
    def has_cacheable_features(self) -> bool:
        """Whether the features of a user's current prediction stay valid until that user's next event."""
        return self.id_space == "user" and not self.is_time_dependent

    @property
    def accepts_shared_updates(self) -> bool:
        """Whether it learns from inputs with the role `ROLE_REMOTE_EVENT`."""
        return False

    @property
    def is_inactive(self) -> bool:
        """Whether it has no output yet, because it is waiting for weights or for a large enough catalogue."""
        return False

    def reserve_capacity(self, user_count: int, item_count: int, /) -> None:
        """Grow the state to hold user indices below `user_count` and global item ids below `item_count`."""
        row_counts = {
            state_schema.USER: user_count,
            state_schema.ITEM: item_count,
            state_schema.OWNER: user_count if self.scope == "user" else 1,
        }
        self.state = state_schema.reserve_rows(self.state, row_counts)

    def add_items(self, first_item_id: int, item_names: Sequence[str], /) -> None:
        """Record that `item_names` were assigned consecutive global ids, starting at `first_item_id`."""

    def erase_users(self, user_keys: np.ndarray, /) -> None:
        """Remove the users with `user_keys` from shared state. The engine clears their per-user rows."""

    @property
    def all_options(self) -> dict[str, Any]:
        """The value of every option, by name."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def shape_config(self) -> dict[str, Any]:
        """The configuration that must match for stored state to be restored."""
        return {"kind": self.kind} | {name: getattr(self, name) for name in ("scope", *self.shape_options)}

    @property
    def dependency_versions(self) -> dict[str, str]:
        """By stored path, the version of the shared state that a per-user field depends on. Stale rows load empty."""
        return {}

    @property
    def axis_labels(self) -> dict[str, list[str]]:
        """By stored path, the labels of the last axis of each per-user array in which that axis can change."""
        return {}

    @property
    def metadata(self) -> dict[str, Any]:
        """The JSON values that are stored with the arrays, and are needed to interpret them."""
        return {}

    def restore_state(self, state: Any, metadata: dict[str, Any], /) -> None:
        """Continue from a stored `state`, which was saved with `metadata`."""
        self.state = state


@dataclasses.dataclass
class Model(Estimator):
    """An estimator that ranks items. `protocols.py` defines the optional capabilities."""

    description: ClassVar[str] = ""
    """One sentence for the glossaries of reports and of the dashboard."""

    def run_batch(self, batch: InputBatch, output: ModelOutput, /) -> None:
        """Learn from and rank the inputs of `batch` in order, and write the rankings to `output`."""
        self.state = state_schema.run_kernel(self._kernel, self.state, len(batch.inputs), batch, output)

    @property
    def feature_names(self) -> tuple[str, ...]:
        return (SCORE_FEATURE,)

    @property
    def explanation_group(self) -> ExplanationGroup:
        """The explanation group of all its features."""
        return MODEL_NAME_GROUP

    @property
    def explanation_groups(self) -> Mapping[str, ExplanationGroup]:
        return dict.fromkeys(self.feature_names, self.explanation_group)

    def get_search_space(self, *, is_frozen: bool) -> SearchSpace:
        """Return the model's own options to tune. If `is_frozen`, it will not learn during the evaluation."""
        return {}


class FeatureOutput(NamedTuple):
    """The buffers that a feature extractor writes."""

    candidate_features: np.ndarray  # [feature, input, candidate]
    context_features: np.ndarray  # [input, context feature]
    score_buffer: np.ndarray  # [item id]: scratch space, which must be all zeros between inputs


@dataclasses.dataclass
class FeatureExtractor(Estimator):
    """An estimator that computes features of the user's candidates for the ensemble, and ranks nothing."""

    is_time_dependent = True
    requires_signals: ClassVar[bool] = False
    """Whether all its features are zero for a user who has sent no signal, so that the ensemble can skip them."""

    def extract_features(self, batch: InputBatch, output: FeatureOutput, /) -> None:
        """Learn from the inputs of `batch` in order, and write the features of those to be ranked to `output`."""
        self.state = state_schema.run_kernel(self._kernel, self.state, len(batch.inputs), batch, output)


@dataclasses.dataclass
class CountingModel(Model):
    """A model that keeps decaying counts of items in a tree of contexts.

    Parameters
    ----------
    half_life
        The number of events in which every count halves: the user's events in `user` scope, else the partition's.
    visit_decay
        The factor by which a context's counts are multiplied each time that the context occurs again.
    prune_below
        Counts and contexts that have decayed below this value are removed.
    width
        The maximum number of items per context. A new item replaces the one with the lowest count.
    max_kb
        The memory limit per user, or per partition in `shared` scope. Above it, the lowest counts are removed.
    """

    half_life: Annotated[float, Meta(ge=1)] = 10_000.0
    visit_decay: Annotated[float, Meta(ge=0.1, le=1)] = 1.0
    prune_below: NonNegative = 0.05
    width: Count = 256
    max_kb: Annotated[int, Meta(ge=1, le=1_000_000)] = 48

    shared_defaults: ClassVar[dict[str, Any]] = {"half_life": 500_000.0, "width": 64, "max_kb": 32_000}
    limit_options = ("max_kb",)

    @property
    def accepts_shared_updates(self) -> bool:
        return self.scope == "shared"

    def get_search_space(self, *, is_frozen: bool) -> SearchSpace:
        if is_frozen:  # Decay serves no purpose in a model that has stopped learning.
            return {}
        return {"half_life": SearchRange(200.0, 1e6), "visit_decay": DECAY_CHOICES}


def build_search_space(model: Model, *, is_frozen: bool) -> SearchSpace:
    """Return `model.get_search_space(is_frozen)`, followed by the ranges of the extensions that `model` enables."""
    options = model.all_options
    extension_ranges = {name: search_range for name, search_range in EXTENSION_RANGES.items() if options.get(name)}
    return model.get_search_space(is_frozen=is_frozen) | extension_ranges


@functools.cache
def _get_options_layout(estimator_class: type) -> tuple[np.dtype, dict[str, tuple[str, ...]]]:
    """Return the dtype of the options record of `estimator_class`, and the choices of each `Literal` option."""
    type_hints = get_type_hints(estimator_class)
    option_types = {field.name: type_hints[field.name] for field in dataclasses.fields(estimator_class)}
    choices = {name: get_args(hint) for name, hint in option_types.items() if get_origin(hint) is Literal}
    numeric_types = {name: hint for name, hint in option_types.items() if hint in (bool, int, float)}
    return define_record(**numeric_types, **dict.fromkeys(choices, int)), choices


def _build_options_record(estimator: Estimator) -> Record:
    """Return the options of `estimator` for its kernel. A `Literal` option becomes the index of its choice."""
    dtype, choices = _get_options_layout(type(estimator))
    values = {name: getattr(estimator, name) for name in get_field_names(dtype)}
    values |= {name: allowed_values.index(values[name]) for name, allowed_values in choices.items()}
    return create_records([list(values.values())], dtype)[0]

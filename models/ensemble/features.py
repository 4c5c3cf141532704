"""Selects the ensemble's candidates, builds their features from the base models' outputs, and caches them per user."""

from collections.abc import Mapping
from typing import NamedTuple, get_type_hints

import numpy as np

from ..base import SCORE_FEATURE, Estimator, FeatureExtractor
from ..core.batch import TOP_K, InputBatch, ModelInput
from ..core.dtypes import Record, Records, define_record
from ..core.intrinsics import copy_values, prefetch, row_view, slice_view
from ..core.jit import inline
from ..core.ragged_array import resize_row
from ..core.simd import VECTOR_WIDTH, approximate_log2, load, load_bytes, store, store_bytes
from ..protocols import BaseModelOutputs
from .behavior_features import CONTEXT_FEATURE_NAMES
from .mlp import MAX_SLOTS, pad_to_vector_width
from .state import READ_ONLY_ROW, EnsembleState, get_prediction_row

_USER_ITEM_FEATURE = "used"
"""The feature that is 1 for the user's own items, and 0 for other candidates."""
_QUANTIZATION_SCALE = 32
"""A cached feature is multiplied by this number and rounded to one byte."""
_SHARE_RESOLUTION = 2.0**-10
"""Normalization maps shares far below this value to nearly zero."""
_EXTRACTED_CONTEXT_COUNT = len(CONTEXT_FEATURE_NAMES)


class FeatureSource(NamedTuple):
    """The origin of one feature of the ensemble, and the conditions under which its cached value is valid."""

    buffer_index: int  # in `BaseModelOutputs.candidate_features`; -1 if the ensemble computes the feature
    model_index: int = 0  # in `BaseModelOutputs.rankings` and `scores`
    is_score: bool = False
    adds_candidates: bool = False  # The items of its model's ranking become candidates.
    is_cacheable: bool = False  # The cached value is valid until the user's next event.
    is_volatile: bool = True  # The cached value is invalid even shortly after an event.
    requires_signals: bool = False  # It is zero for a user who has sent no signal.


FEATURE_SOURCE_DTYPE = define_record(
    **{name: "i4" if field_type is int else "?" for name, field_type in get_type_hints(FeatureSource).items()}
)


def qualify_feature_name(member_name: str, feature_name: str) -> str:
    """Return the ensemble's name for `feature_name` of the member `member_name`. A score takes its model's name."""
    return member_name if feature_name == SCORE_FEATURE else feature_name


def build_feature_sources(members: Mapping[str, Estimator], without: str) -> dict[str, FeatureSource]:
    """Return the source of each feature of `members` by name, except those that the option `without` lists.

    The kernels depend on the order. The features that add candidates come first. The last are `used`, and then the
    features that require signals.
    """
    sources: dict[str, FeatureSource] = {}
    buffer_index = 0
    for model_index, (member_name, member) in enumerate(members.items()):
        for feature_name in member.feature_names:
            is_score = feature_name == SCORE_FEATURE
            sources[qualify_feature_name(member_name, feature_name)] = FeatureSource(
                buffer_index=buffer_index,
                model_index=model_index,
                is_score=is_score,
                adds_candidates=is_score and member.scope == "shared",
                is_cacheable=member.has_cacheable_features,
                is_volatile=isinstance(member, FeatureExtractor),
                requires_signals=isinstance(member, FeatureExtractor) and member.requires_signals,
            )
            buffer_index += 1
    for name in filter(None, without.split("+")):
        if name not in sources:
            raise ValueError(f"the blend has no feature {name!r} for the option without; it has {', '.join(sources)}")
        del sources[name]
    sources[_USER_ITEM_FEATURE] = FeatureSource(buffer_index=-1)
    names = sorted(sources, key=lambda name: (sources[name].requires_signals, not sources[name].adds_candidates))
    return {name: sources[name] for name in names}


@inline
def _get_cached_slot_count(state: EnsembleState, user_index: int, feature: int) -> int:
    """Return the number of slots in which `feature` can be non-zero, padded to whole vectors."""
    prediction = state.predictions[user_index]
    adds_candidates = state.feature_sources[feature].adds_candidates
    return pad_to_vector_width(prediction.candidate_count if adds_candidates else prediction.user_item_count)


@inline
def _is_cached(source: Record, model_input: ModelInput) -> bool:
    """Return whether `model_input` takes the feature of `source` from the cache."""
    return model_input.uses_cached_features and (
        source.is_cacheable or (model_input.uses_cached_scores and not source.is_volatile)
    )


@inline
def _clear_feature(features: np.ndarray, feature: int) -> None:
    for slot in range(0, MAX_SLOTS, VECTOR_WIDTH):
        store(features, (feature, slot), 0.0)


@inline
def cache_features(state: EnsembleState, user_index: int) -> None:
    """Save the features in `state.activations` as those of the current prediction of `user_index`."""
    features = state.activations.features
    feature_count = state.predictions[user_index].feature_count
    byte_count = 0
    for feature in range(feature_count):
        byte_count += _get_cached_slot_count(state, user_index, feature)
    resize_row(state.cached_features, user_index, byte_count)
    cache = row_view(state.cached_features, user_index)
    offset = 0
    for feature in range(feature_count):
        for slot in range(0, _get_cached_slot_count(state, user_index, feature), VECTOR_WIDTH):
            store_bytes(cache, offset, load(features, (feature, slot)) * _QUANTIZATION_SCALE + 0.5)
            offset += VECTOR_WIDTH
    copy_values(state.cached_context[user_index], state.activations.context)


@inline
def load_cached_features(state: EnsembleState, model_input: ModelInput, only_reusable: bool) -> None:
    """Load the features of the user's current prediction into `state.activations`.

    If `only_reusable`, load only those that are still valid for `model_input`, and copy the context features to
    READ_ONLY_ROW of `state.cached_context` for `normalize_features`.
    """
    user_index = model_input.user_index
    features = state.activations.features
    prediction = state.predictions[user_index]
    extent = state.activations.extent[0]
    extent.feature_count = prediction.feature_count
    extent.user_item_count = prediction.user_item_count
    cache = row_view(state.cached_features, user_index)
    offset = 0
    for feature in range(prediction.feature_count or len(features)):
        slot_count = _get_cached_slot_count(state, user_index, feature)
        if not only_reusable or _is_cached(state.feature_sources[feature], model_input):
            _clear_feature(features, feature)
            for slot in range(0, slot_count, VECTOR_WIDTH):
                store(features, (feature, slot), load_bytes(cache, offset + slot) * (1 / _QUANTIZATION_SCALE))
        offset += slot_count
    destination = state.cached_context[READ_ONLY_ROW] if only_reusable else state.activations.context
    copy_values(destination, state.cached_context[user_index])


@inline
def _copy_user_item_features(
    state: EnsembleState, sources: Records, base_outputs: BaseModelOutputs, model_input: ModelInput, input_index: int
) -> None:
    """Copy the raw features of the user's own items from `base_outputs`, except for the cached features."""
    features = state.activations.features
    user_item_count = state.activations.extent[0].user_item_count
    user_item_feature = len(features) - state.signal_feature_count[0] - 1
    for slot in range(MAX_SLOTS):
        features[user_item_feature, slot] = slot < user_item_count
    for feature, source in enumerate(sources):
        if _is_cached(source, model_input) or feature == user_item_feature:
            continue
        prefetch(base_outputs.candidate_features[source.buffer_index, input_index + 1])
        _clear_feature(features, feature)
        for slot in range(0, user_item_count, VECTOR_WIDTH):
            mask = load(features, (user_item_feature, slot))  # The lanes after the last item have stale values.
            values = load(base_outputs.candidate_features, (source.buffer_index, input_index, slot))
            store(features, (feature, slot), values * mask)


@inline
def gather_candidates(
    state: EnsembleState,
    options: Record,
    base_outputs: BaseModelOutputs,
    batch: InputBatch,
    input_index: int,
    slot_lookup: np.ndarray,
) -> int:
    """Select the candidates for the input `input_index` of `batch`, write their raw features, and return their count.

    The candidates are the user's most recent items, followed by the shared models' best items in `base_outputs`.
    `slot_lookup` is scratch space that maps an item id to its slot plus 1. It is all zeros before and after the call.
    """
    model_input = batch.inputs[input_index]
    features = state.activations.features
    current_prediction = state.predictions[model_input.user_index]
    prediction = state.predictions[get_prediction_row(model_input)]
    item_ids = prediction.items

    reuses_candidates = model_input.uses_cached_scores and current_prediction.candidate_count > 0
    user_item_count = min(model_input.candidate_count, options.recent)
    if reuses_candidates:
        user_item_count = min(current_prediction.user_item_count, user_item_count)
    feature_count = len(features) if model_input.has_signals else len(features) - state.signal_feature_count[0]
    prediction.user_item_count = user_item_count
    prediction.feature_count = feature_count
    extent = state.activations.extent[0]
    extent.user_item_count = user_item_count
    extent.feature_count = feature_count
    sources = slice_view(state.feature_sources, 0, feature_count)
    _copy_user_item_features(state, sources, base_outputs, model_input, input_index)
    if reuses_candidates:
        copy_values(item_ids, current_prediction.items)
        return current_prediction.candidate_count

    for slot in range(user_item_count):
        item_ids[slot] = batch.candidates[input_index, slot]
        slot_lookup[item_ids[slot]] = slot + 1
    candidate_count = user_item_count
    max_candidate_count = min(user_item_count + options.suggested, MAX_SLOTS)
    for rank in range(0 if model_input.uses_cached_scores else TOP_K):
        for feature, source in enumerate(sources):
            if not source.adds_candidates:
                break
            item_id = base_outputs.rankings[source.model_index, input_index, rank]
            if item_id and not slot_lookup[item_id] and candidate_count < max_candidate_count:
                item_ids[candidate_count] = item_id
                candidate_count += 1
                slot_lookup[item_id] = candidate_count
            if slot_lookup[item_id] > user_item_count:
                score = base_outputs.scores[source.model_index, input_index, rank]
                features[feature, int(slot_lookup[item_id]) - 1] = score
    for slot in range(candidate_count):
        slot_lookup[item_ids[slot]] = 0
    for slot in range(candidate_count, MAX_SLOTS):
        item_ids[slot] = 0
    return candidate_count


@inline
def normalize_features(
    state: EnsembleState,
    base_outputs: BaseModelOutputs,
    model_input: ModelInput,
    input_index: int,
    candidate_count: int,
) -> None:
    """Convert the raw features of `candidate_count` candidates to log shares, and write the context features.

    The context features are the constant 1, those that the extractors wrote to `base_outputs` at `input_index`, and
    the evidence of each base model, which is the logarithm of its sum of scores.
    """
    features = state.activations.features
    context = state.activations.context
    extent = state.activations.extent[0]
    context[0] = 1
    for index in range(_EXTRACTED_CONTEXT_COUNT):
        context[1 + index] = base_outputs.context_features[input_index, index]
    evidence_index = 1 + _EXTRACTED_CONTEXT_COUNT
    for feature, source in enumerate(slice_view(state.feature_sources, 0, extent.feature_count)):
        if _is_cached(source, model_input) or source.buffer_index < 0:
            if source.is_score:
                context[evidence_index] = state.cached_context[READ_ONLY_ROW, evidence_index]
                evidence_index += 1
            continue
        score_sum = np.float32(1)
        if source.is_score:
            score_sum = max(base_outputs.scores[source.model_index, input_index, TOP_K], np.float32(1e-20))
            context[evidence_index] = np.log2(np.float32(1) + score_sum) * np.float32(1 / 8)
            evidence_index += 1
        scale = np.float32(1 / _SHARE_RESOLUTION) / score_sum
        for slot in range(0, candidate_count if source.adds_candidates else extent.user_item_count, VECTOR_WIDTH):
            scaled_shares = min(load(features, (feature, slot)) * scale, 4 / _SHARE_RESOLUTION)
            store(features, (feature, slot), approximate_log2(max(scaled_shares, 0.0) + 1.0) * 0.25)

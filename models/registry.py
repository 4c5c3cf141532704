"""Every built-in estimator by name, with the presets that reproduce the published variants.

To add a compiled model, write its module and add it to `PRESETS`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from .base import NO_DECAY, Estimator, Model
from .baselines import Frequent, Recent
from .context_tree import ContextTree
from .ensemble.behavior_features import BehaviorFeatures
from .ensemble.ranker import EnsembleRanker
from .ensemble.signal_features import SignalFeatures
from .knn import SKNN, STAN, VSTAN
from .neural.inference import GRU4Rec, HGRU4Rec
from .popular import Popular
from .rules import AR, SR
from .session_rules import SessionRules
from .wime import WIME
from .wime_paper import PaperWIME


class Preset(NamedTuple):
    """An estimator class, and the options that override its defaults."""

    estimator_class: type[Estimator]
    options: dict[str, Any]


BASELINES = "recent", "frequent"

_MODELS_WITH_BOTH_SCOPES = {"ar": AR, "sr": SR, "ct": ContextTree, "sknn": SKNN, "stan": STAN, "vstan": VSTAN}

# The thesis' models are shared, learn within sessions, and discard counts only at a high memory limit.
_THESIS = {"scope": "shared", "within_session": True, "half_life": NO_DECAY}
_THESIS_COUNTING = _THESIS | {"visit_decay": 1.0, "width": 2**20, "max_kb": 500_000}
_THESIS_RULES = _THESIS_COUNTING | {"pruning": 20}
_THESIS_KNN = _THESIS | {"forward": False, "extend": 0, "boost": 0, "max_length": 64, "capacity": 2**20}
_THESIS_VSTAN = _THESIS_KNN | {"k": 200, "lambda_spw": 7.24, "lambda_inh": 1.81}
_THESIS_NEURAL = {
    "units": 100,
    "embedding": "none",
    "within_session": True,
    "timing": False,
    "input_dropout": 0,
    "carry_dropout": True,
    "optimiser": "adagrad",
    "epochs": 10,
    "unroll": 1,
}
_THESIS_GRU4REC = _THESIS_NEURAL | {
    "loss": "bpr-max",
    "activation": "elu",
    "samples": 2048,
    "sample_power": 0.75,
    "rate": 0.01,
}
_THESIS_HGRU4REC = _THESIS_NEURAL | {
    "loss": "top1",
    "activation": "relu",
    "samples": 0,
    "rate": 0.03,
    "momentum": 0.1,
    "lanes": 100,
    "dropout": 0.2,
    "start_dropout": 0.3,
    "propagation": "init",
}

PRESETS: dict[str, Preset] = {
    "recent": Preset(Recent, {}),
    "frequent": Preset(Frequent, {}),
    "popular": Preset(Popular, {}),
    "habits": Preset(BehaviorFeatures, {}),
    "cues": Preset(SignalFeatures, {}),
    "session": Preset(SessionRules, {}),
    "blend": Preset(EnsembleRanker, {}),
    **{name: Preset(model_class, {}) for name, model_class in _MODELS_WITH_BOTH_SCOPES.items()},
    **{
        f"{name}_shared": Preset(model_class, {"scope": "shared"})
        for name, model_class in _MODELS_WITH_BOTH_SCOPES.items()
    },
    "wime": Preset(WIME, {}),
    "wime_paper": Preset(PaperWIME, {}),
    "gru4rec": Preset(GRU4Rec, {}),
    "hgru4rec": Preset(HGRU4Rec, {}),
    # The app-level options of the thesis' Table 12.
    "gru4rec_thesis": Preset(GRU4Rec, _THESIS_GRU4REC | {"dropout": 0.4}),
    "gru4rec_r": Preset(
        GRU4Rec, _THESIS_GRU4REC | {"dropout": 0.1, "momentum": 0.4, "embedding": "shared", "remind_recency": 1}
    ),
    "hgru4rec_thesis": Preset(HGRU4Rec, _THESIS_HGRU4REC),
    # The app-level options of the thesis' Table 11.
    "ar_thesis": Preset(AR, _THESIS_RULES | {"steps": 63}),
    "sr_thesis": Preset(SR, _THESIS_RULES | {"steps": 2, "weighting": "div"}),
    "sr_br": Preset(SR, _THESIS_RULES | {"steps": 13, "weighting": "quadratic", "boost": 3.9}),
    "ct_thesis": Preset(ContextTree, _THESIS_COUNTING | {"depth": 50, "weights": "frozen", "grow_slowly": False}),
    "sknn_thesis": Preset(SKNN, _THESIS_KNN | {"k": 1500, "sample_size": 500}),
    "stan_thesis": Preset(
        STAN,
        _THESIS_KNN | {"k": 100, "sample_size": 10_000, "lambda_spw": 7.24, "lambda_snh": 100, "lambda_inh": 1e-5},
    ),
    "vstan_thesis": Preset(
        VSTAN, _THESIS_VSTAN | {"sample_size": 10_000, "lambda_snh": 5, "lambda_ipw": 7.24, "lambda_idf": 5}
    ),
    "vstan_ebr": Preset(
        VSTAN,
        _THESIS_VSTAN
        | {"sample_size": 5000, "lambda_snh": 10, "lambda_ipw": 0.4525, "lambda_idf": 2}
        | {"extend": 24, "boost": 2.5, "remind_recency": 2, "remind_similarity": 3},
    ),
}

_VARIANT_DESCRIPTIONS = {
    "shared": "Learned from all users together.",
    "thesis": "As in the thesis.",
    "paper": "As in the paper.",
    "br": "With a boost for the latest item.",
    "ebr": "With earlier sessions, a boost for the latest item, and reminders of recent ones.",
    "r": "With reminders of recent items.",
}
"""By the suffix of a preset's name, the sentence that follows its model's description."""

_SEQUENCE_LEVEL_VSTAN = {"lambda_inh": 1e-5, "lambda_ipw": 3.62, "lambda_idf": 0}
SEQUENCE_LEVEL_OPTIONS: dict[str, dict[str, Any]] = {
    "sr_thesis": {"steps": 30},
    "sr_br": {"steps": 15, "weighting": "div", "boost": 0.9, "remind_recency": 1},
    "sknn_thesis": {"k": 100},
    "stan_thesis": {"sample_size": 1000, "lambda_spw": 0.4525, "lambda_snh": 40, "lambda_inh": 0.4525},
    "vstan_thesis": _SEQUENCE_LEVEL_VSTAN | {"k": 500, "lambda_spw": 0.905, "lambda_snh": 2.5},
    "vstan_ebr": _SEQUENCE_LEVEL_VSTAN
    | {"k": 100, "sample_size": 2500, "lambda_spw": 1.81, "extend": 6, "boost": 3.1, "remind_recency": 3},
    "gru4rec_thesis": {"loss": "top1-max", "activation": "linear", "dropout": 0.7, "rate": 0.4, "embedding": "shared"},
    "gru4rec_r": {"loss": "top1-max", "dropout": 0.7, "momentum": 0.2, "remind_recency": 3},
    "hgru4rec_thesis": {"activation": "linear", "user_dropout": 0.2, "dropout": 0.7, "start_dropout": 0.1}
    | {"momentum": 0.6, "rate": 0.5, "propagation": "all", "lanes": 50},
}
"""By preset, the sequence-level options of the thesis' Tables 11 and 12 that differ from the app-level ones."""


def build_model(name: str, options: Mapping[str, Any] | None = None) -> Estimator:
    """Create the estimator of a preset.

    Parameters
    ----------
    name
        The name of the preset. If `options` has the key `model`, that names the preset and `name` is an alias.
    options
        Values that override those of the preset.

    Raises
    ------
    ValueError
        If the preset or an option is unknown, or an option's value is invalid.
    """
    overrides = dict(options or {})
    preset_name = overrides.pop("model", name)
    if preset_name not in PRESETS:
        raise ValueError(f"there is no model {preset_name!r}; choose from {', '.join(PRESETS)}")
    estimator_class, preset_options = PRESETS[preset_name]
    option_names = [field.name for field in dataclasses.fields(estimator_class)]
    for option_name in overrides:
        if option_name not in option_names:
            raise ValueError(f"{name} has no option {option_name!r}; it has {', '.join(option_names)}")
    merged_options = preset_options | overrides
    if merged_options.get("scope") == "shared":
        merged_options = estimator_class.shared_defaults | merged_options
    try:
        return msgspec.convert(merged_options, estimator_class, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"{name}: {error}") from None


def describe_model(name: str) -> str | None:
    """Return the description of the preset `name`, or None if `name` is not a built-in model."""
    preset = PRESETS.get(name)
    if preset is None or not issubclass(preset.estimator_class, Model):
        return None
    sentences = ["Baseline."] if name in BASELINES else []
    sentences.append(preset.estimator_class.description)
    _, _, suffix = name.partition("_")
    if suffix in _VARIANT_DESCRIPTIONS:
        sentences.append(_VARIANT_DESCRIPTIONS[suffix])
    return " ".join(sentences)

"""The hyperparameter search spaces of the built-in models."""

import pytest
from nextapp.models.base import build_search_space
from nextapp.models.registry import PRESETS, SEQUENCE_LEVEL_OPTIONS, build_model, describe_model


@pytest.mark.parametrize("model_name", [name for name in PRESETS if describe_model(name)])
def test_search_space_bounds_are_valid_options(model_name):
    default_model = build_model(model_name, SEQUENCE_LEVEL_OPTIONS.get(model_name))
    search_space = build_search_space(default_model, is_frozen=False)
    for bound_index in (0, -1):
        options = {option: values[bound_index] for option, values in search_space.items()}
        model = build_model(model_name, options)
        assert {option: getattr(model, option) for option in options} == options

"""The registry, and the declarations through which a registered model reaches reports, explanations and the tuner."""

import dataclasses

import pytest
from nextapp.models.base import FeatureExtractor, Model, build_search_space
from nextapp.models.explanation_groups import ExplanationGroup
from nextapp.models.protocols import Ensemble, NeuralModel, PopularityModel
from nextapp.models.registry import PRESETS, Preset, build_model, describe_model
from nextapp.models.rules import SR
from nextapp.models.search_space import SearchRange
from nextapp.stream import Predictor
from nextapp.stream.engine.model_set import FEATURE_EXTRACTORS, build_model_set
from nextapp.stream.errors import NextappError
from nextapp.stream.reports.formatting import describe_models
from nextapp.stream.settings import EngineSettings


@dataclasses.dataclass
class ExampleModel(SR):
    kind = "Example"
    description = "An example."

    @property
    def explanation_group(self):
        return ExplanationGroup("{model} expects it after {item}")

    def get_search_space(self, *, is_frozen):
        return {"steps": SearchRange(1, 3)}


@pytest.fixture
def registered_example(monkeypatch):
    monkeypatch.setitem(PRESETS, "example", Preset(ExampleModel, {}))


@pytest.mark.usefixtures("registered_example")
def test_reports_describe_a_new_model():
    assert describe_models(["example"]) == {"example": "An example."}


@pytest.mark.usefixtures("registered_example")
def test_search_space_has_declared_options_and_enabled_extensions():
    assert list(build_search_space(build_model("example"), is_frozen=False)) == ["steps"]
    assert list(build_search_space(build_model("example", {"boost": 1.0}), is_frozen=False)) == ["steps", "boost"]


@pytest.mark.usefixtures("registered_example")
def test_ensemble_reports_the_explanation_group_of_a_new_model():
    predictor = Predictor(models=("example", "blend"))
    for index in range(60):
        predictor.learn_one(user="user", item="abc"[index % 3], ts=1e9 + 10 * index)
    prediction = predictor.predict("user", explain=True)
    assert "example expects it after c" in prediction.why["a"]


def test_every_model_has_a_description():
    model_classes = [preset.estimator_class for preset in PRESETS.values() if issubclass(preset.estimator_class, Model)]
    assert all(model_class.description for model_class in model_classes)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("recent", "Baseline. The user's latest items."),
        ("sr_shared", "Sequential rules: what follows the latest item. Learned from all users together."),
        ("habits", None),
        ("package.module:Class", None),
    ],
)
def test_describe_model(name, expected):
    assert describe_model(name) == expected


@pytest.mark.parametrize(
    ("interface", "expected_kinds"),
    [
        (Ensemble, {"Blend"}),
        (NeuralModel, {"GRU4Rec", "HGRU4Rec"}),
        (PopularityModel, {"Popular"}),
        (FeatureExtractor, {"Habits", "Cues"}),
    ],
)
def test_only_the_expected_classes_implement_an_interface(interface, expected_kinds):
    estimator_classes = [preset.estimator_class for preset in PRESETS.values()]
    assert {cls.kind for cls in estimator_classes if issubclass(cls, interface)} == expected_kinds


@pytest.mark.parametrize("name", FEATURE_EXTRACTORS)
def test_feature_extractor_cannot_be_selected_under_an_alias(name):
    with pytest.raises(NextappError, match="invalid model alias: a feature extractor"):
        build_model_set(EngineSettings(models=("alias",), options={"alias": {"model": name}}))

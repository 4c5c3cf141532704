"""Selects, builds and orders the models that an engine runs."""

from typing import NamedTuple, cast

from ...models import registry
from ...models.base import Estimator, FeatureExtractor, Model
from ...models.protocols import Ensemble
from ..errors import NextappError
from ..settings import EngineSettings
from .plugins import PluginModel

ENSEMBLE_MODEL = "blend"
FEATURE_EXTRACTORS = ("habits", "cues")
USER_BASE_MODELS = ("ct", "sr", "stan", "wime")
SHARED_BASE_MODELS = ("ct_shared", "sr_shared", "session", "popular", "gru4rec")


class ModelSet(NamedTuple):
    """The models of one engine, by name."""

    ranking_models: dict[str, Model]  # The baselines are first, and the ensemble is last.
    all_models: dict[str, Estimator]  # In execution order. The feature extractors come just before the ensemble.
    primary_model: str  # The model whose rankings are published.

    @property
    def ensemble(self) -> Ensemble | None:
        """The ensemble, if there is one. It is then the primary model."""
        return cast("Ensemble | None", self.ranking_models.get(ENSEMBLE_MODEL))

    @property
    def primary_model_index(self) -> int:
        """The index of the primary model in `ranking_models`."""
        return list(self.ranking_models).index(self.primary_model)


def build_model_set(settings: EngineSettings) -> ModelSet:
    """Build the models that `settings` selects, with empty state. Raise `NextappError` for an invalid selection."""
    requested_names = _get_requested_names(settings)
    names = _get_execution_order(requested_names, is_private=settings.private)
    for name in settings.options:
        if name not in names:
            raise NextappError(f"options are set for {name}, which is not among the models: {', '.join(names)}")

    all_models = {name: _build_model(name, settings) for name in names}
    for name, model in all_models.items():
        if isinstance(model, Ensemble) != (name == ENSEMBLE_MODEL):
            raise NextappError(f"invalid model {name}: there is only one ensemble, and its name is {ENSEMBLE_MODEL}")
        if isinstance(model, FeatureExtractor) != (name in FEATURE_EXTRACTORS):
            raise NextappError(f"invalid model {name}: a feature extractor can't be renamed or replaced by a model")
        if settings.private and model.scope != "user":
            raise NextappError(f"--private can't run {name}, which learns from all users")
    ranking_models = {name: model for name, model in all_models.items() if isinstance(model, Model)}
    primary_model = ENSEMBLE_MODEL if ENSEMBLE_MODEL in names else requested_names[0]
    return ModelSet(ranking_models, all_models, primary_model)


def _get_requested_names(settings: EngineSettings) -> list[str]:
    """Return the names in `settings`, with the default base models if the ensemble was given none."""
    names = list(settings.models or [ENSEMBLE_MODEL])
    for name in (*names, *settings.add_models):
        if name in FEATURE_EXTRACTORS:
            raise NextappError(
                f"{name} is a feature extractor, not a ranking model: it runs whenever {ENSEMBLE_MODEL} does"
            )
    if ENSEMBLE_MODEL in names and set(names) <= {ENSEMBLE_MODEL, *registry.BASELINES}:
        names += USER_BASE_MODELS
        if not settings.private:
            names += SHARED_BASE_MODELS
    return [*names, *settings.add_models]


def _get_execution_order(requested_names: list[str], *, is_private: bool) -> list[str]:
    """Return the baselines, `requested_names`, and last the ensemble after the models that it depends on."""
    names = [name for name in dict.fromkeys([*registry.BASELINES, *requested_names]) if name != ENSEMBLE_MODEL]
    if ENSEMBLE_MODEL not in requested_names:
        return names
    if not is_private and "popular" not in names:
        names.append("popular")
    return [*names, *FEATURE_EXTRACTORS, ENSEMBLE_MODEL]


def _build_model(name: str, settings: EngineSettings) -> Estimator:
    options = settings.options.get(name, {})
    if ":" in name:
        return PluginModel(target=name, arguments=options)
    if name in (ENSEMBLE_MODEL, "cues") and settings.private:
        options = {"scope": "user"} | options
    try:
        return registry.build_model(name, options)
    except ValueError as error:
        raise NextappError(str(error)) from None

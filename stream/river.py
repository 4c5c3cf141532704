"""River integration: nextapp as a classifier, HR and MRR as metrics, and River classifiers as plugins."""

from collections.abc import Callable, Mapping
from typing import Any

from river import base, metrics

from .engine import Moment
from .predictor import Predictor, normalize_id

_LOCATION_FIELDS = ("lat", "lon")
_QUERY_FIELDS = ("context", "timezone")
_EVENT_FIELDS = (*_LOCATION_FIELDS, *_QUERY_FIELDS, "session", "duration", "id", "device")
_DEFAULT_USER_ID = "user"
_PREDICTED_ITEM_COUNT = 20


class NextItemClassifier(base.Classifier):
    """Predicts the item `y` from `x = {"user": ..., "ts": ...}`, which may hold any other field of an event.

    `progressive_val_score` requests a prediction with each event's `x`, so it measures `on-request` mode.
    It skips empty predictions, which `nextapp evaluate` counts as misses.

    Parameters
    ----------
    settings
        The keyword arguments of `Predictor`. `repeats` defaults to `keep`, because River scores every row.
    query_place
        Whether predictions use the location in `x`. It is always learned, but by default it is withheld from
        predictions, because an event's own location leaks the target.
    """

    def __init__(self, settings: Mapping[str, Any] | None = None, query_place: bool = False) -> None:
        self.settings = settings
        self.query_place = query_place
        self.predictor = Predictor(**{"repeats": "keep", **(settings or {})})
        self._labels_by_item: dict[str, Any] = {}  # only the labels that are not strings

    @property
    def _multiclass(self) -> bool:
        return True

    def learn_one(self, x: dict[Any, Any], y: Any) -> None:
        """Learn that the user in `x` opened the item `y`."""
        fields = {name: x[name] for name in _EVENT_FIELDS if name in x}
        self.predictor.learn_one(x.get("user", _DEFAULT_USER_ID), y, x["ts"], **fields)
        if not isinstance(y, str):
            self._labels_by_item[normalize_id(y)] = y

    def predict_proba_one(self, x: dict[Any, Any], **kwargs: Any) -> dict[Any, float]:
        """Return the probabilities of the top 20 items for `x`. The remaining mass belongs to all other items."""
        field_names = _LOCATION_FIELDS + _QUERY_FIELDS if self.query_place else _QUERY_FIELDS
        fields = {name: x[name] for name in field_names if name in x}
        ranking = self.predictor.predict(x.get("user", _DEFAULT_USER_ID), x["ts"], k=_PREDICTED_ITEM_COUNT, **fields)
        return {self._labels_by_item.get(item, item): probability for item, probability in ranking.items()}


class _TopKMetric(metrics.base.MeanMetric, metrics.base.MultiClassMetric):
    _fmt = ".4f"

    def __init__(self, k: int = 10) -> None:
        super().__init__()
        self.k = k

    @property
    def requires_labels(self) -> bool:
        return False

    def _find_rank(self, y_true: Any, y_pred: Mapping[Any, float]) -> int:
        """Return the 1-based rank of `y_true` in the top k of `y_pred`, or 0 for a miss. Ties keep their order."""
        top_items = [normalize_id(item) for item in sorted(y_pred, key=y_pred.__getitem__, reverse=True)[: self.k]]
        target = normalize_id(y_true)
        return top_items.index(target) + 1 if target in top_items else 0

    def __repr__(self) -> str:
        return f"{type(self).__name__}@{self.k}: {self.get():{self._fmt}}"


class HitRate(_TopKMetric):
    """The fraction of targets that are among the `k` most probable items."""

    def _eval(self, y_true: Any, y_pred: Mapping[Any, float]) -> float:
        return float(self._find_rank(y_true, y_pred) > 0)


class MRR(_TopKMetric):
    """The mean reciprocal rank of the target. A rank beyond `k` counts as 0."""

    def _eval(self, y_true: Any, y_pred: Mapping[Any, float]) -> float:
        rank = self._find_rank(y_true, y_pred)
        return 1 / rank if rank else 0.0


class RiverModel:
    """Adapts a River classifier to the plugin interface, `OwnModel`.

    Parameters
    ----------
    classifier
        The classifier to clone.
    features
        A function from a `Moment` to the classifier's features.
    scope
        `user` trains one clone per user, and `shared` one for all users.
    """

    def __init__(
        self, classifier: base.Classifier, features: Callable[[Moment], dict[Any, Any]], scope: str = "user"
    ) -> None:
        self.classifier = classifier
        self.features = features
        self.scope = scope
        self._clones: dict[str, base.Classifier] = {}

    def _get_clone_key(self, user_id: str) -> str:
        return user_id if self.scope == "user" else ""

    def learn(self, moment: Moment, item: str) -> None:
        """Learn that `item` was opened at `moment`."""
        key = self._get_clone_key(moment.user)
        if key not in self._clones:
            self._clones[key] = self.classifier.clone()
        self._clones[key].learn_one(self.features(moment), item)

    def scores(self, moment: Moment) -> Mapping[Any, float]:
        """Return the class probabilities at `moment`, or no scores before the first event."""
        clone = self._clones.get(self._get_clone_key(moment.user))
        return {} if clone is None else clone.predict_proba_one(self.features(moment))

    def forget(self, user: str) -> None:
        """Delete the clone of `user`."""
        self._clones.pop(user, None)

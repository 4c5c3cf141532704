"""The classifier and the metrics for River's evaluation loop."""

import pytest
from nextapp.stream.river import MRR, HitRate, NextItemClassifier
from river.evaluate import progressive_val_score
from river.metrics import Accuracy
from support.commands import generate_events


def test_predicted_labels_keep_their_type():
    dataset = [({"ts": 1.6e9 + index}, index % 3) for index in range(200)]
    assert progressive_val_score(dataset, NextItemClassifier(), Accuracy()).get() > 0.9


def test_progressive_validation_matches_the_on_request_metrics():
    """River skips empty predictions. In private mode, those are for first events, which are not targets either."""
    dataset = [({"user": event.user, "ts": event.ts}, event.item) for event in generate_events(1200)]
    classifier = NextItemClassifier({"private": True}).clone()
    hit_rate, mrr = progressive_val_score(dataset, classifier, HitRate(5) + MRR(10))
    expected = classifier.predictor.figures("on-request")["blend"]
    assert (hit_rate.get(), mrr.get()) == pytest.approx((expected["hr@5"], expected["mrr@10"]))

"""The frame of prediction targets that `evaluate(..., targets=True)` returns."""

import polars as pl
import pytest
from nextapp.stream import Predictor, evaluate
from support.commands import generate_events, write_messages


@pytest.mark.parametrize("settings", [{}, {"max_items": 8, "partitions": 2, "mode": "on-request"}])
def test_target_ranks_match_their_lists_and_the_metrics(settings):
    dataset_path = write_messages("log.jsonl", generate_events(600))
    metrics, targets = evaluate(dataset_path, targets=True, splits=True, ranks="ranks.csv", **settings)
    for target in targets.rows(named=True):
        ranked_items = target["list"]
        expected_rank = ranked_items.index(target["item"]) + 1 if target["item"] in ranked_items else None
        assert target["rank"] == target["rank_blend"] == expected_rank
        assert len(ranked_items) == len(target["probabilities"])

    session_start_metrics = metrics.filter(model="blend", split="session_start").row(0, named=True)
    hit_count = (targets.filter("session_start")["rank"] == 1).sum()
    assert session_start_metrics["hr@1"] == hit_count / session_start_metrics["targets"]
    assert len(pl.read_csv("ranks.csv")) == len(targets)


def test_target_list_equals_the_prediction_from_preceding_events():
    events = generate_events(80, user_count=1)
    _, targets = evaluate(write_messages("log.jsonl", events), targets=True)
    last_target = targets.row(-1, named=True)

    predictor = Predictor()
    predictor.learn_many(write_messages("earlier.jsonl", [event for event in events if event.ts < last_target["ts"]]))
    probabilities = dict(zip(last_target["list"], last_target["probabilities"], strict=True))
    assert probabilities == predictor.predict(last_target["user"], k=20)

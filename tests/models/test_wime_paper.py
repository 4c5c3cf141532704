"""WIME as published, against a worked example."""

import pytest
from support.engines import create_engine, get_rankings, train_engine
from support.reference_scores import create_wime_example


def test_ranking_matches_worked_example():
    assert get_rankings(create_engine("wime_paper"), create_wime_example())[-1] == list("BACEFD")


def test_nodes_match_worked_example():
    engine = train_engine(create_wime_example(), "wime_paper")
    (block,) = engine._state.model_set.ranking_models["wime_paper"].state.blocks.get_row(1)
    assert sorted(block["serial"][:6]) == [1, 4, 5, 6, 7, 8]
    assert block["position"][:4, 0] == pytest.approx([0.8548, -0.5189, 0.2224, -0.0446], abs=1e-4)
    assert block["weight"][0] == pytest.approx(1.6448, abs=1e-4)

"""Detection of a decrease in the hit rate."""

import numpy as np
import pytest
from nextapp.stream.datasets.simulator import simulate_messages
from nextapp.stream.metrics.drift import DriftDetector
from support.engines import create_engine, get_target_ranks

pytestmark = pytest.mark.bounds_checked


def detect_drifts(hit_rates, batch_size=1000):
    """Return the drifts detected in a stream that has 50,000 targets at each of `hit_rates`."""
    rng = np.random.default_rng(0)
    is_hit = np.concatenate([rng.random(50_000) < hit_rate for hit_rate in hit_rates])
    ranks = is_hit.astype(np.uint8)[:, None]
    detector = DriftDetector(["m"])
    drifts = []
    for start in range(0, len(ranks), batch_size):
        drifts += detector.observe_ranks(ranks[start : start + batch_size])
    return drifts


def test_hit_rate_decrease_is_detected_once_for_any_batch_size():
    (drift,) = detect_drifts([0.7, 0.5])
    assert 50_000 < drift.target_count < 51_000
    assert drift.hit_rate_before == pytest.approx(0.7, abs=0.02)
    assert detect_drifts([0.7, 0.5], batch_size=37) == [drift]


@pytest.mark.parametrize("hit_rates", [[0.5, 0.7], [0.6, 0.6, 0.6, 0.6]], ids=["increase", "constant"])
def test_no_drift_is_detected_without_a_decrease(hit_rates):
    assert detect_drifts(hit_rates) == []


@pytest.mark.parametrize("seed", range(2))
def test_simulated_behaviour_change_is_the_only_drift(seed):
    engine = create_engine()
    ranks = get_target_ranks(engine, simulate_messages(seed=seed, include_signals=True))
    detector = DriftDetector(list(engine._state.model_set.ranking_models))
    (drift,) = [drift for drift in detector.observe_ranks(ranks) if drift.model == "blend"]
    assert drift.target_count / len(ranks) == pytest.approx(0.6, abs=0.02)

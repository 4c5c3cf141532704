"""The conditions that trigger a training round."""

import numpy as np
import pytest
from nextapp.stream.engine import MessageBatch
from nextapp.stream.settings import EngineSettings, TrainingSettings
from nextapp.stream.training.trainer import Trainer
from support.commands import generate_events, require_dependencies
from support.engines import make_event


@pytest.fixture(autouse=True)
def require_torch():
    require_dependencies(modules=["torch"])


def observe_events(trainer, events, first_timestamp=0):
    timestamps = np.arange(first_timestamp, first_timestamp + len(events), dtype=float)
    trainer.observe_batch(MessageBatch.from_messages(events), timestamps)


def create_trainer(event_count, **training_settings):
    trainer = Trainer(EngineSettings(), TrainingSettings(**training_settings))
    observe_events(trainer, generate_events(event_count))
    return trainer


def test_round_is_due_after_train_after_events():
    assert create_trainer(500, train_after=500).is_round_due()
    assert not create_trainer(499, train_after=500).is_round_due(use_wall_clock=True)


def test_round_is_due_after_train_every_only_with_the_wall_clock():
    assert create_trainer(300, train_every=1e-9).is_round_due(use_wall_clock=True)
    assert not create_trainer(300, train_every=1e-9).is_round_due()


def test_round_is_due_after_drift():
    cyclic_events = [make_event(f"u{index // 50}", index, index % 30) for index in range(8000)]
    trainer = Trainer(EngineSettings(options={"gru4rec": {"units": 32}}), TrainingSettings())
    trainer.event_count = 10**6  # Simulates a long-running trainer, whose rounds are far apart.
    observe_events(trainer, cyclic_events[:4000])
    trainer.promote_version(*trainer.train_candidates())
    observe_events(trainer, cyclic_events[4000:], first_timestamp=4000)
    trainer.has_drifted = False
    assert not trainer.is_round_due()

    drifted_events = [make_event("v", index, index * 17 % 30) for index in range(500)]
    observe_events(trainer, drifted_events, first_timestamp=8000)
    assert trainer.is_round_due()

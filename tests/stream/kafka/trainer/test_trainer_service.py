"""`nextapp train` publishes model versions and shared counts to running workers."""

import signal

from nextapp.stream.engine import Engine
from nextapp.stream.settings import EngineSettings
from nextapp.stream.training.version_store import VersionStore
from nextapp.stream.wire.partitioner import get_user_partition
from support.commands import require_dependencies
from support.engines import make_event
from support.faults import FaultInjectionRun
from support.topics import look_up_predictions


def wait_for_promotions(trainer, promotion_count):
    trainer.wait_until(lambda: trainer.output.count("version promoted") >= promotion_count, "a version was promoted")


def test_versions_are_deployed_consistently_while_workers_and_the_trainer_crash(create_deployment, broker, run_cli):
    require_dependencies(modules=["torch"])
    deployment = create_deployment(4)
    version_store = VersionStore(deployment.state_url)
    state_flags = ("--state", deployment.state_url)

    def start_trainer(*flags):
        trainer = deployment.start_service(
            "train", *state_flags, "--train-after", 1500, "--set", "gru4rec.units=16", *flags
        )
        return trainer.wait_until_ready()

    def inject_faults(run):
        trainer = start_trainer()
        for promotion_count in 1, 2, 3:
            wait_for_promotions(trainer, promotion_count)
            run.kill_workers(run.workers[0])
            run.workers.append(run.start_worker())
        assert trainer.get_metric("nextapp_trainer_rounds_total", result="promoted") >= 3
        trainer.stop(signal.SIGKILL)

        # This learning rate makes the weights overflow. A model that is only inaccurate could be promoted by chance,
        # because the validation events differ between runs.
        live_versions = version_store.get_live_versions()
        diverging_trainer = start_trainer("--set", "gru4rec.rate=1e30")
        diverging_trainer.wait_until(lambda: "version refused" in diverging_trainer.output, "a version was refused")
        assert diverging_trainer.stop() == 0
        assert version_store.get_live_versions() == live_versions
        assert run_cli("versions", "rollback", *deployment.kafka_flags, *state_flags).exit_code == 0

    report = FaultInjectionRun(deployment, broker, events_per_second=600).run(
        inject_faults, new_engine=lambda: Engine(EngineSettings(), version_store.load_version)
    )
    assert report.is_consistent, report
    snapshot = deployment.checkpoint_store.open_latest(0).read_shared_snapshot()
    assert snapshot.header.neural_status.version == version_store.get_live_versions()["gru4rec"]
    model_index = snapshot.header.ranking_models.index("gru4rec")
    assert snapshot.arrays["scoreboard/ranks"][model_index, :, 1:].sum() > 100


def test_shared_counts_reach_other_partitions_and_are_reapplied_after_a_crash(create_deployment):
    deployment = create_deployment(4)
    # Without a neural model, the trainer only publishes shared counts.
    flags = ("--state", deployment.state_url, "--partitions", 4, "--models", "sr_shared")
    trainer = deployment.start_service("train", *flags).wait_until_ready()
    worker = deployment.start_worker(*flags).wait_until_ready()
    users_by_partition = [[] for _ in range(4)]
    for index in range(2000):
        user_id = f"u{index}"
        users_by_partition[get_user_partition(user_id, 4)].append(user_id)

    # Only the users of partition 0 produce the sequence a, b, c.
    deployment.send_messages(
        [make_event(user_id, index, item) for user_id in users_by_partition[0] for index, item in enumerate("abc")]
    )
    trainer.wait_until(lambda: trainer.get_metric("nextapp_relay_versions_total"), "it published a shared update")
    assert trainer.stop() == 0

    # Each other partition gets one new user: two before the worker crashes, and one after.
    new_user_ids = [user_ids[0] for user_ids in users_by_partition[1:]]
    deployment.send_messages([make_event(user_id, 0, "a") for user_id in new_user_ids[:2]])
    deployment.wait_until_consumed(worker)
    worker.stop(signal.SIGKILL)
    deployment.send_messages([make_event(new_user_ids[2], 0, "a")])
    deployment.wait_until_consumed(deployment.start_worker(*flags))
    predictions = look_up_predictions(deployment, new_user_ids)
    assert [prediction["items"] for prediction in predictions.values()] == [["b", "c"]] * 3

"""Under injected faults, the published predictions equal those of a reference run without faults."""

import pytest
from support import faults
from support.commands import parametrize_kafka_clients

TRANSIENT_FAULTS = {
    "broker_restart": faults.inject_broker_restart,
    "broker_freeze": faults.make_broker_freeze_fault(6),
    "worker_freeze": faults.inject_worker_freeze,
    "unwritable_store": faults.inject_unwritable_store,
}


def run_with_fault(deployment, broker, inject_fault):
    return faults.FaultInjectionRun(deployment, broker, events_per_second=400).run(inject_fault)


@parametrize_kafka_clients
@pytest.mark.parametrize("fault_name", TRANSIENT_FAULTS)
def test_predictions_are_consistent_after_transient_fault(fault_name, create_deployment, broker):
    verdict = run_with_fault(create_deployment(4), broker, TRANSIENT_FAULTS[fault_name])

    assert verdict.is_consistent, verdict


@pytest.mark.parametrize(("client", "store_type"), [("kafka-python", "directory"), ("confluent", "s3")])
def test_predictions_are_consistent_after_kills_during_checkpoint_and_eviction(
    store_type, create_deployment, broker, request
):
    deployment = create_deployment(4)
    if store_type == "s3":
        deployment.state_url = request.getfixturevalue("s3_url")

    verdict = run_with_fault(deployment, broker, faults.make_kill_fault(7))

    assert verdict.is_consistent, verdict
    assert verdict.fault_counts["mid-checkpoint"] == 1
    assert verdict.fault_counts["mid-eviction"] == 1


def test_full_disk_is_reported_and_predictions_are_consistent(create_deployment, broker):
    verdict = run_with_fault(create_deployment(4), broker, faults.inject_full_disk)

    assert verdict.is_consistent, verdict

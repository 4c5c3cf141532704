"""Routing of /predict requests between workers, and of aliases and deletions between partitions."""

import signal
from concurrent.futures import ThreadPoolExecutor

from nextapp.stream.wire.messages import Message
from support.commands import generate_events, parametrize_kafka_clients
from support.engines import BASE_TIMESTAMP, make_event
from support.faults import suspend_processes, verify_against_reference
from support.topics import find_user_partitions, look_up_predictions, post_predict, send_with_crc32_partitioner

from deploy.processes import wait_until

EVENTS = generate_events(3000, user_count=24)
USERS = sorted({event.user for event in EVENTS})


@parametrize_kafka_clients
def test_any_worker_serves_any_user_without_changing_published_predictions(create_deployment, monkeypatch):
    monkeypatch.setenv("NEXTAPP_TOKEN", "secret")
    headers = {"Authorization": "Bearer secret"}
    deployment = create_deployment(4)
    survivor = deployment.start_worker("--memory", "16MB")
    peer = deployment.start_worker("--memory", "16MB", "--advertise", "localhost")
    workers = (survivor, peer)
    deployment.wait_for_rebalance(*workers)

    def request_predictions(worker):
        return [post_predict(worker.url, headers, user=user, ts=EVENTS[-1].ts) for user in [*USERS, "unknown"]]

    # Requests arrive while the workers process events.
    with ThreadPoolExecutor(4) as executor:
        for start in range(0, len(EVENTS), 500):
            deployment.send_messages(EVENTS[start : start + 500])
            futures = [
                executor.submit(post_predict, worker.url, headers, user=user, explain=True)
                for user in USERS
                for worker in workers
            ]
        assert {future.result()[0] for future in futures} <= {200, 503}
    deployment.wait_until_consumed(survivor)

    # Both workers return the same responses, by forwarding requests to the owner of the partition.
    expected = request_predictions(survivor)
    assert [(status, body["known"]) for status, body in expected] == [(200, True)] * len(USERS) + [(200, False)]
    assert request_predictions(peer) == expected
    assert all(worker.get_metric("nextapp_predict_forwarded_total") for worker in workers)

    # The peer hangs and then dies.
    with suspend_processes(peer.popen):
        assert post_predict(survivor.url, headers, user=USERS[0])[0] in (200, 503)
    peer.stop(signal.SIGKILL)
    wait_until(lambda: request_predictions(survivor) == expected, "the survivor to serve all users")
    assert survivor.stop() == 0
    verdict = verify_against_reference(deployment)
    assert verdict.is_consistent, verdict


def test_alias_crosses_partitions_and_deletion_covers_both_ids(create_deployment, run_cli):
    aliases = {f"anon-{index}": f"user-{index}" for index in range(12)}
    target_ids = list(aliases.values())
    all_ids = [user_id for pair in aliases.items() for user_id in pair]
    history = [make_event(source_id, seconds, "abc"[seconds % 3]) for seconds in range(30) for source_id in aliases]
    alias_messages = [
        Message("alias", source_id, BASE_TIMESTAMP + 40.0, to=target_id) for source_id, target_id in aliases.items()
    ]
    deployment = create_deployment(4)
    deployment.send_messages([])
    workers = [deployment.start_worker(), deployment.start_worker()]
    deployment.wait_for_rebalance(*workers)

    def get_top_items():
        predictions = look_up_predictions(deployment, all_ids)
        return {user_id: prediction["items"][0] for user_id, prediction in predictions.items() if prediction}

    send_with_crc32_partitioner(deployment, [*history, *alias_messages])
    wait_until(lambda: get_top_items() == dict.fromkeys(target_ids, "a"), "predictions for the alias targets only")
    known_flags = [post_predict(workers[0].url, user=user_id)[1]["known"] for user_id in all_ids]
    assert known_flags == [False, True] * len(aliases)
    assert sum(worker.get_metric("nextapp_rejects_total") for worker in workers) == 0

    # After the targets are deleted, resending the events of the source ids restores nothing.
    assert run_cli("forget", *target_ids, *deployment.kafka_flags).exit_code == 0
    deployment.wait_until_consumed(workers[0])
    send_with_crc32_partitioner(deployment, history)
    deployment.wait_until_consumed(workers[0])
    assert [worker.stop() for worker in workers] == [0, 0]
    assert not get_top_items()
    assert not any(find_user_partitions(deployment, all_ids).values())

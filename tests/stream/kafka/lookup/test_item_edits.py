"""Propagation of item edits and queries from the events topic to /predict and to the lookup service."""

from support.commands import generate_events
from support.engines import BASE_TIMESTAMP, make_query
from support.topics import get_json_or_error_status, look_up_predictions, post_predict

from deploy.processes import wait_until

EVENTS = generate_events(3000, user_count=24)
USERS = sorted({event.user for event in EVENTS})


def fetch_item_lists(lookup):
    """Return the items that `lookup` serves for each of USERS, with an empty list for an HTTP error."""
    responses = [get_json_or_error_status(f"{lookup.url}/users/{user}/next") for user in USERS]
    return [response["items"] if isinstance(response, dict) else [] for response in responses]


def test_lookup_applies_item_edits_and_ignores_read_only_queries(create_deployment, run_cli):
    deployment = create_deployment(2)
    deployment.send_messages(EVENTS)
    worker = deployment.start_worker()
    lookup = deployment.start_service("lookup")
    deployment.wait_until_consumed(worker)
    published_lists = [prediction["items"] for prediction in look_up_predictions(deployment, USERS).values()]
    wait_until(lambda: fetch_item_lists(lookup) == published_lists, "lookup to load the published predictions")

    # Queries for an unknown user, with a filter or with a past timestamp must not replace the served predictions.
    last_event_seconds = EVENTS[-1].ts - BASE_TIMESTAMP
    deployment.send_messages(
        [
            make_query("unknown", last_event_seconds),
            *(make_query(user, last_event_seconds, only=["x"]) for user in USERS),
            *(make_query(user, -(10**8)) for user in USERS),
        ]
    )

    assert run_cli("items", "rename", "mail", "post", *deployment.kafka_flags).exit_code == 0
    assert run_cli("items", "withdraw", "messages", *deployment.kafka_flags).exit_code == 0
    predicted_items = {item for user in USERS for item in post_predict(worker.url, user=user, k=20)[1]["items"]}
    assert predicted_items & {"mail", "post", "messages"} == {"post"}
    renamed_lists = [["post" if item == "mail" else item for item in items] for items in published_lists]
    filtered_lists = [[item for item in items if item != "messages"] for items in renamed_lists]
    wait_until(lambda: fetch_item_lists(lookup) == filtered_lists, "lookup to apply the rename and the withdrawal")

    assert run_cli("items", "restore", "messages", *deployment.kafka_flags).exit_code == 0
    wait_until(lambda: fetch_item_lists(lookup) == renamed_lists, "lookup to serve the restored item")

    assert get_json_or_error_status(f"{lookup.url}/users/unknown/next") == 404
    assert lookup.get_metric("nextapp_lookup_users") == len(USERS)
    assert get_json_or_error_status(f"{lookup.url}/users/{USERS[0]}/next?ts=now") == 400

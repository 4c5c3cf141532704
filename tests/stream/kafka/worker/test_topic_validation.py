"""A worker validates the configuration of existing topics at startup."""

import pytest


@pytest.mark.parametrize(
    ("setting_name", "actual_policy", "required_policy"),
    [
        ("events_topic", "compact", "delete"),
        ("predictions_topic", "delete", "compact"),
        ("predictions_topic", "compact,delete", "compact"),
    ],
)
def test_cleanup_policy_that_loses_records_fails_with_the_corrective_command(
    setting_name, actual_policy, required_policy, create_deployment
):
    deployment = create_deployment()
    topic_name = getattr(deployment.kafka_settings, setting_name)
    topic_options = {"num_partitions": 1, "configs": {"cleanup.policy": actual_policy}}
    deployment.cluster._admin.create_topics({topic_name: topic_options})
    worker = deployment.start_worker()
    assert worker.popen.wait(60) == 1
    last_line = worker.output.splitlines()[-1]
    assert last_line.endswith(f"--alter --topic {topic_name} --add-config cleanup.policy={required_policy}")

"""The `demo` command and its simulated events."""

import json
import subprocess

from support.commands import REPOSITORY_ROOT, generate_events, require_dependencies

from deploy.processes import ServiceProcess, fetch_url, wait_until


def test_demo_announces_simulated_data_and_serves_metrics_until_stopped(tmp_path):
    with ServiceProcess(["demo", "--rate", 500], tmp_path).wait_until_ready() as demo:
        demo.wait_until(lambda: demo.get_metric("nextapp_hits_total", model="blend", k=5), "a hit")
        assert "simulated-" not in fetch_url(f"{demo.url}/metrics")
        assert demo.stop() == 0
    assert "simulated people" in demo.output


def test_simulated_events_are_determined_by_the_seed():
    assert generate_events(200) == generate_events(200) != generate_events(200, seed=1)


def test_curl_example_in_the_readme_returns_a_prediction(tmp_path):
    require_dependencies("curl")
    readme_lines = (REPOSITORY_ROOT / "README.md").read_text().splitlines()
    (example,) = (line for line in readme_lines if line.startswith("curl "))
    with ServiceProcess(["demo"], tmp_path) as demo:
        port = demo.wait_until_ready().port
        command = example.replace("9108", str(port)).replace("curl", "curl -s --noproxy '*'")

        def fetch_prediction_for_known_user():
            response = json.loads(subprocess.check_output(command, shell=True))
            return response if response["known"] else None

        prediction = wait_until(fetch_prediction_for_known_user, "a prediction for a known user")
    assert len(prediction["why"]) == len(prediction["items"]) > 0

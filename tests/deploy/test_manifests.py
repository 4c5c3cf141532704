"""The Dockerfile, Kubernetes manifests, Compose file and Prometheus configuration agree with each other and the CLI."""

import re
import tomllib

import pytest
import yaml
from nextapp.stream.cli.commands import COMMANDS
from nextapp.stream.cli.parser import parse_args
from nextapp.stream.settings import DeploymentSettings, HttpSettings
from support.commands import REPOSITORY_ROOT

DEPLOY_DIRECTORY = REPOSITORY_ROOT / "deploy"


def load_yaml_documents(relative_path):
    return list(yaml.safe_load_all((DEPLOY_DIRECTORY / relative_path).read_text()))


def load_yaml_document(relative_path):
    (document,) = load_yaml_documents(relative_path)
    return document


def get_container(workload_spec):
    (container,) = workload_spec["template"]["spec"]["containers"]
    return container


DOCKERFILE = (DEPLOY_DIRECTORY / "Dockerfile").read_text()
PROJECT_METADATA = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
KUSTOMIZATION = load_yaml_document("kubernetes/kustomization.yaml")
POD_TEMPLATE = load_yaml_document("kubernetes/pod.yaml")["spec"]["template"]
WORKLOAD_SPEC_BY_COMMAND = {
    get_container(resource["spec"])["args"][0]: resource["spec"]
    for file_name in KUSTOMIZATION["resources"]
    for resource in load_yaml_documents(f"kubernetes/{file_name}")
    if "template" in resource["spec"]
}
NEXTAPP_COMPOSE_SERVICES = {
    name: service for name, service in load_yaml_document("compose.yaml")["services"].items() if "build" in service
}
SETTING_NAMES = {
    name for command in COMMANDS.values() for group in command.settings_groups for name in group.__struct_fields__
}


def parse_command(arguments, environment):
    """Parse `arguments` with the NEXTAPP_ variables of `environment`, each of which must name a setting."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name, value in environment.items():
            if name.startswith("NEXTAPP_"):
                assert name.removeprefix("NEXTAPP_").lower() in SETTING_NAMES
                monkeypatch.setenv(name, value)
        return parse_args(arguments)


def parse_workload_command(workload_spec):
    container = get_container(workload_spec)
    environment = dict(literal.split("=", 1) for literal in KUSTOMIZATION["configMapGenerator"][0]["literals"])
    environment |= {variable["name"]: variable.get("value", "") for variable in container.get("env", ())}
    return parse_command(container["args"], environment)


def test_image_tags_equal_the_project_version():
    assert {image["newTag"] for image in KUSTOMIZATION["images"]} == {PROJECT_METADATA["version"]}


def test_workloads_use_images_built_with_their_extras():
    extras_by_image = dict(re.findall(r"docker build .* -t (\S+)(?: --build-arg EXTRAS=(\S+))? \.", DOCKERFILE))
    default_extras = re.findall(r"ARG EXTRAS=(\S+)", DOCKERFILE)[0]
    tagged_images = {image["name"]: f"{image['name']}:{image['newTag']}" for image in KUSTOMIZATION["images"]}
    assert set(WORKLOAD_SPEC_BY_COMMAND) == {"serve", "train", "ingest"}
    for command, workload_spec in WORKLOAD_SPEC_BY_COMMAND.items():
        image = tagged_images[get_container(workload_spec)["image"]]
        extras = set((extras_by_image[image] or default_extras).split(","))
        assert {"s3"} <= extras <= set(PROJECT_METADATA["optional-dependencies"])
        assert ("neural" in extras) == (command == "train")


def test_image_installs_the_cpu_build_of_torch():
    assert "--torch-backend cpu" in DOCKERFILE


def test_pods_run_as_the_image_user():
    assert f"USER {POD_TEMPLATE['spec']['securityContext']['runAsUser']}" in DOCKERFILE


@pytest.mark.parametrize("command", WORKLOAD_SPEC_BY_COMMAND)
def test_workload_listens_on_the_probed_and_scraped_port(command):
    settings = parse_workload_command(WORKLOAD_SPEC_BY_COMMAND[command])
    port = POD_TEMPLATE["spec"]["containers"][0]["ports"][0]["containerPort"]
    assert settings[HttpSettings].listen == f"0.0.0.0:{port}"
    assert POD_TEMPLATE["metadata"]["annotations"]["prometheus.io/port"] == str(port)


def test_worker_disk_is_mounted_from_its_volume_claim():
    worker_spec = WORKLOAD_SPEC_BY_COMMAND["serve"]
    (volume_claim,) = worker_spec["volumeClaimTemplates"]
    disk_path = parse_workload_command(worker_spec)[DeploymentSettings].disk
    assert {"name": volume_claim["metadata"]["name"], "mountPath": disk_path} in get_container(worker_spec)[
        "volumeMounts"
    ]


def test_alert_rules_select_the_worker_label():
    app_label = WORKLOAD_SPEC_BY_COMMAND["serve"]["template"]["metadata"]["labels"]["app"]
    assert f'up{{app="{app_label}"}}' in (DEPLOY_DIRECTORY / "prometheus/rules.yml").read_text()


def test_prometheus_scrapes_every_listening_compose_service():
    listen_addresses = set()
    for name, service in NEXTAPP_COMPOSE_SERVICES.items():
        settings = parse_command(service["command"], service["environment"])
        if "--listen" in service["command"]:
            listen_addresses.add(settings[HttpSettings].listen.replace("0.0.0.0", name))
    scrape_jobs = load_yaml_document("prometheus/prometheus.yml")["scrape_configs"]
    assert listen_addresses == {target for job in scrape_jobs for target in job["static_configs"][0]["targets"]}


def test_compose_workers_have_separate_disk_volumes():
    disk_volumes = set()
    for service in NEXTAPP_COMPOSE_SERVICES.values():
        if service["command"][0] == "serve":
            disk_path = parse_command(service["command"], service["environment"])[DeploymentSettings].disk
            disk_volumes.update(volume for volume in service["volumes"] if volume.endswith(f":{disk_path}"))
    assert len(disk_volumes) == 2

"""Fixtures and environment settings that all tests share."""

import contextlib
import os
import secrets

import fsspec.config
import pytest
from hypothesis import HealthCheck, settings
from nextapp.stream.cli import main
from support.browser import open_checked_page
from support.commands import CommandResult, require_dependencies
from support.deployment import open_deployment
from support.forking import ForkedProcess

from deploy.broker import LocalBroker
from deploy.processes import ServiceProcess
from deploy.s3 import run_local_s3

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# A developer's fsspec configuration could name another S3 endpoint.
os.environ["FSSPEC_CONFIG_DIR"] = os.devnull
# Test brokers are too short-lived to benefit from the JVM's optimizing compiler.
os.environ.setdefault("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1")


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    """Run each test in its own working directory, without the developer's NEXTAPP_* variables."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith("NEXTAPP_") and name != "NEXTAPP_CACHE":
            monkeypatch.delenv(name)
    monkeypatch.setenv("NEXTAPP_LISTEN", "0")  # Concurrent tests need distinct ports.
    monkeypatch.setattr(ServiceProcess, "spawn_process", ForkedProcess)


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    """A Kafka broker that the tests of one pytest process share."""
    require_dependencies("java", "mvn")
    with LocalBroker(tmp_path_factory.mktemp("kafka")) as local_broker:
        yield local_broker


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """An S3 server that the tests of one pytest process share."""
    require_dependencies(modules=["s3fs", "moto", "flask", "flask_cors"])
    with run_local_s3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3_url(s3_server, monkeypatch):
    """An unused s3:// prefix. This process and its children are configured to use the local S3 server."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_S3")):
            monkeypatch.delenv(name)
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    for protocol in list(fsspec.config.conf):
        monkeypatch.delitem(fsspec.config.conf, protocol)
    return f"{s3_server.bucket_url}/{secrets.token_hex(4)}"


@pytest.fixture
def client():
    """The Kafka client library of `create_deployment`. `parametrize_kafka_clients` overrides it."""
    return "kafka-python"


@pytest.fixture
def create_deployment(broker, client, tmp_path):
    """A function that creates a deployment on the shared broker. Its services are killed after the test."""
    with contextlib.ExitStack() as exit_stack:

        def create(partition_count=1):
            return exit_stack.enter_context(open_deployment(broker.address, tmp_path, partition_count, client))

        yield create


@pytest.fixture
def run_cli(capfd):
    """A function that runs a nextapp command in this process and returns its CommandResult."""

    def run_command(*arguments):
        capfd.readouterr()  # Discards earlier output.
        try:
            exit_code = main(list(map(str, arguments)))
        except SystemExit as system_exit:
            exit_code = system_exit.code
        return CommandResult(exit_code, *capfd.readouterr())

    return run_command


@pytest.fixture
def page():
    """A browser page. Script errors, dialogs and external requests fail the test."""
    with open_checked_page() as checked_page:
        yield checked_page

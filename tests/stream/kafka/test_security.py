"""TLS, SASL and ACLs. Services use the broker's secured listeners, and the tests use its plaintext listener."""

import base64
import contextlib
import os
import re
import subprocess
import time
from unittest import mock
from urllib.parse import parse_qs, urlsplit

import pytest
from kafka.admin import (
    ACL,
    ACLOperation,
    ACLPermissionType,
    ACLResourcePatternType,
    KafkaAdminClient,
    ResourcePattern,
    ResourceType,
    ScramMechanism,
    UserScramCredentialUpsertion,
)
from support.commands import (
    REPOSITORY_ROOT,
    generate_events,
    parametrize_kafka_clients,
    require_dependencies,
    write_messages,
)
from support.deployment import open_deployment
from support.gateway import SizeLimitingProxy
from support.issuer import MockTokenIssuer

from deploy.broker import LocalBroker, find_free_port
from deploy.processes import fetch_url

pytestmark = parametrize_kafka_clients

PASSWORD = "not-to-be-seen"
WRONG_PASSWORD = f"{PASSWORD}?"
SECURITY_PACKAGE = "org.apache.kafka.common.security"


def read_documented_acls():
    """Parse the table in docs/clusters.md into a list of (resource label, operation) pairs for each command."""
    document = (REPOSITORY_ROOT / "docs/clusters.md").read_text()
    section = document.partition("## Rights")[2].partition("\n## ")[0]
    header, _, *rows = [line.strip("|").split("|") for line in section.splitlines() if line.startswith("|")]
    acls_by_command = {}
    for command_cell, *operation_cells in rows:
        acls = []
        for resource_label, cell in zip(header[1:], operation_cells, strict=True):
            acls.extend((resource_label.strip(), operation) for operation in re.findall(r"\w+", cell))
        for command in re.findall("`(.*?)`", command_cell):
            acls_by_command[command] = acls
    return acls_by_command


DOCUMENTED_ACLS = read_documented_acls()


def get_username(command):
    """Return the name of the SASL user that is granted the ACLs of `command`."""
    return command.replace(" ", "_")


def create_certificate(directory, name):
    """Write a self-signed certificate to `name`.crt, its key to `name`.key, and both to `name`.pem."""
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    key_path = directory / f"{name}.key"
    certificate_path = directory / f"{name}.crt"
    subprocess.run([*command.split(), "-keyout", key_path, "-out", certificate_path], check=True, capture_output=True)
    (directory / f"{name}.pem").write_text(key_path.read_text() + certificate_path.read_text())


@pytest.fixture(scope="module")
def certificate_directory(tmp_path_factory):
    require_dependencies("openssl")
    directory = tmp_path_factory.mktemp("certificates")
    for name in "broker", "worker", "unrelated":
        create_certificate(directory, name)
    return directory


@pytest.fixture(scope="module")
def issuer(tmp_path_factory):
    require_dependencies(modules=["authlib"])
    with MockTokenIssuer("app", PASSWORD, tmp_path_factory.mktemp("issuer") / "keys.json") as issuer:
        yield issuer


@pytest.fixture(scope="module")
def proxy():
    with SizeLimitingProxy(find_free_port()) as proxy:
        yield proxy


def build_listener_properties(plaintext_port, secured_addresses, proxy):
    listeners = ",".join(f"{protocol}://{address}" for protocol, address in secured_addresses.items())
    protocol_map = ",".join(f"{protocol}:{protocol}" for protocol in secured_addresses)
    return {
        "listeners": f"{listeners},PROXIED://127.0.0.1:{proxy.upstream_port}",
        "advertised.listeners": f"PLAINTEXT://127.0.0.1:{plaintext_port},{listeners},PROXIED://{proxy.address}",
        "listener.security.protocol.map": f"PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,PROXIED:PLAINTEXT,{protocol_map}",
    }


def build_password_properties():
    users = " ".join(f'user_{get_username(name)}="{PASSWORD}"' for name in ("app", *DOCUMENTED_ACLS))
    prefix = "listener.name.sasl_ssl"
    return {
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512",
        f"{prefix}.plain.sasl.jaas.config": f"{SECURITY_PACKAGE}.plain.PlainLoginModule required {users};",
        f"{prefix}.scram-sha-512.sasl.jaas.config": f"{SECURITY_PACKAGE}.scram.ScramLoginModule required;",
    }


def build_oauth_properties(issuer):
    prefix = "listener.name.sasl_plaintext.oauthbearer"
    package = f"{SECURITY_PACKAGE}.oauthbearer"
    return {
        "listener.name.sasl_plaintext.sasl.enabled.mechanisms": "OAUTHBEARER",
        f"{prefix}.sasl.jaas.config": f"{package}.OAuthBearerLoginModule required;",
        f"{prefix}.sasl.server.callback.handler.class": f"{package}.OAuthBearerValidatorCallbackHandler",
        f"{prefix}.connections.max.reauth.ms": 60_000,
        "sasl.oauthbearer.jwks.endpoint.url": issuer.jwks_url,
        "sasl.oauthbearer.expected.audience": "kafka",
        "sasl.oauthbearer.expected.issuer": issuer.url,
    }


def build_tls_properties(certificate_directory):
    return {
        "listener.name.ssl.ssl.client.auth": "required",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": certificate_directory / "broker.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": certificate_directory / "worker.crt",
    }


@pytest.fixture(scope="module")
def listener_addresses(tmp_path_factory, certificate_directory, issuer, proxy):
    """Start a secured broker, and yield its address for each security protocol."""
    require_dependencies("java", "mvn")
    addresses = {protocol: f"127.0.0.1:{find_free_port()}" for protocol in ("SASL_SSL", "SSL", "SASL_PLAINTEXT")}
    plaintext_port = find_free_port()
    properties = {
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS;User:app;User:CN=test",
        **build_listener_properties(plaintext_port, addresses, proxy),
        **build_password_properties(),
        **build_oauth_properties(issuer),
        **build_tls_properties(certificate_directory),
    }
    jwks_option = f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={issuer.jwks_url}"
    with (
        mock.patch.dict(os.environ, JAVA_TOOL_OPTIONS=f"{os.environ['JAVA_TOOL_OPTIONS']} {jwks_option}"),
        LocalBroker(tmp_path_factory.mktemp("kafka"), plaintext_port, properties) as broker,
    ):
        with contextlib.closing(KafkaAdminClient(bootstrap_servers=broker.address)) as admin:
            credential = UserScramCredentialUpsertion("app", ScramMechanism.SCRAM_SHA_512, PASSWORD)
            admin.alter_user_scram_credentials([credential])
        yield addresses | {"PLAINTEXT": broker.address}


@pytest.fixture
def deployment(listener_addresses, tmp_path, client):
    with open_deployment(listener_addresses["PLAINTEXT"], tmp_path, 1, client) as deployment:
        yield deployment


def set_bootstrap_address(deployment, address):
    """Make the services that `deployment` starts from now on connect to `address`."""
    deployment.kafka_flags[deployment.kafka_flags.index("--kafka") + 1] = address


@pytest.fixture
def start_worker(deployment, listener_addresses, certificate_directory, monkeypatch):
    """Return a function that starts a worker on the listener for a security protocol."""

    def start_worker(protocol, *flags, password=PASSWORD, ca_name="broker"):
        monkeypatch.setenv("NEXTAPP_SASL_PASSWORD", password)
        set_bootstrap_address(deployment, listener_addresses[protocol])
        security_flags = ["--security-protocol", protocol]
        if protocol.endswith("SSL"):
            security_flags += ["--ssl-cafile", certificate_directory / f"{ca_name}.crt"]
        return deployment.start_worker(*security_flags, "--connect-timeout", "3s", *flags)

    return start_worker


def count_predictions(deployment):
    return len(deployment.read_records(deployment.kafka_settings.predictions_topic))


def assert_connection_fails(worker, expected_error):
    assert worker.popen.wait(120) == 1
    assert expected_error in worker.output
    assert len(worker.output.splitlines()) == 1
    assert PASSWORD not in worker.output


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-512"])
def test_sasl_over_tls_authenticates_without_exposing_the_password(mechanism, deployment, start_worker):
    login_flags = ("--sasl-username", "app", "--sasl-mechanism", mechanism)
    deployment.send_messages(generate_events(100))
    worker = start_worker("SASL_SSL", *login_flags)
    deployment.wait_until_consumed(worker)
    responses = [fetch_url(f"{worker.url}/{path}") for path in ("", "live.json", "metrics")]
    assert worker.stop() == 0
    assert count_predictions(deployment) == 100
    store = deployment.checkpoint_store
    file_contents = [str(store.read(entry.path)) for entry in store.list_files()]
    assert not any(PASSWORD in text for text in [*responses, worker.output, *file_contents])

    assert_connection_fails(start_worker("SASL_SSL", *login_flags, password=WRONG_PASSWORD), "Authentication")


def test_mutual_tls_requires_a_client_certificate_and_a_trusted_broker(deployment, start_worker, certificate_directory):
    certificate_flags = (
        *("--ssl-certfile", certificate_directory / "worker.crt"),
        *("--ssl-keyfile", certificate_directory / "worker.key"),
    )
    deployment.send_messages(generate_events(100))
    deployment.wait_until_consumed(start_worker("SSL", *certificate_flags))
    assert count_predictions(deployment) == 100

    worker_without_certificate = start_worker("SSL")
    worker_with_wrong_ca = start_worker("SSL", *certificate_flags, ca_name="unrelated")
    assert_connection_fails(worker_without_certificate, "can't connect to Kafka")
    assert_connection_fails(worker_with_wrong_ca, "CERTIFICATE")


def test_oauth_worker_survives_token_expiry_and_an_issuer_outage(deployment, start_worker, issuer, client):
    login_flags = ("--sasl-mechanism", "OAUTHBEARER", "--sasl-username", "app", "--oauth-url", issuer.url)
    events = generate_events(200)
    deployment.send_messages(events[:100])
    worker = start_worker(
        "SASL_PLAINTEXT", *login_flags, "--oauth-scope", "events", "--oauth-extension", "logicalCluster=one"
    )
    deployment.wait_until_consumed(worker)
    assert issuer.last_requested_scope == "events"

    expiry_timestamp = issuer.last_token_expiry
    # librdkafka has a long backoff after a failed token refresh, so only kafka-python is tested with an outage.
    outage = issuer.simulate_outage() if client == "kafka-python" else contextlib.nullcontext()
    with outage:
        worker.wait_until(lambda: time.time() > expiry_timestamp + 1, "its token had expired")
        deployment.send_messages(events[100:])
    deployment.wait_until_consumed(worker)
    assert count_predictions(deployment) == 200
    assert PASSWORD not in worker.output

    assert_connection_fails(start_worker("SASL_PLAINTEXT", *login_flags, password=WRONG_PASSWORD), "invalid_client")


def test_iam_token_is_signed_for_the_configured_region(client, listener_addresses, monkeypatch, run_cli):
    """Only Amazon MSK accepts the token, so a proxy records it on the way to the local broker."""
    require_dependencies(modules=["aws_msk_iam_sasl_signer"])
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "KEY")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", PASSWORD)
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    login_flags = ("--security-protocol", "SASL_PLAINTEXT", "--sasl-mechanism", "AWS_MSK_IAM")
    listener_port = int(listener_addresses["SASL_PLAINTEXT"].rpartition(":")[2])
    with SizeLimitingProxy(listener_port) as proxy:
        result = run_cli(
            "lookup", "--kafka", proxy.address, "--client", client, *login_flags, "--connect-timeout", "3s"
        )
        assert "can't connect" in result.error_line

    token = re.search(rb"auth=Bearer ([\w-]+)", b"".join(proxy.request_prefixes))[1]
    signed_url = base64.urlsafe_b64decode(token + b"==").decode()
    parameters = parse_qs(urlsplit(signed_url).query)
    assert parameters["Action"] == ["kafka-cluster:Connect"]
    assert re.fullmatch(r"KEY/\d+/eu-west-1/kafka-cluster/aws4_request", parameters["X-Amz-Credential"][0])


@pytest.mark.usefixtures("listener_addresses")
def test_requests_fit_the_event_hubs_size_limit_and_use_client_overrides(proxy, tmp_path, client):
    proxy.request_sizes.clear()
    overrides = ("client.id=passed-through", "linger.ms=300")
    with open_deployment(proxy.address, tmp_path, 1, client, client_set=overrides) as deployment:
        large_records = [(partition_id, None, b"x" * 52_200) for partition_id in range(20)]
        deployment.send_raw_records(large_records, partition_count=20)
        deployment.send_raw_records([(0, None, b"x" * 1000)] * 3000)
    assert 400_000 < max(proxy.request_sizes) <= SizeLimitingProxy.MAX_REQUEST_BYTES
    assert b"passed-through" in proxy.request_prefixes[-1]


def grant_documented_acls(deployment, command, excluded_operations=()):
    """Grant the SASL user of `command` its documented ACLs, except for `excluded_operations`."""
    settings = deployment.kafka_settings
    literal = ACLResourcePatternType.LITERAL
    prefixed = ACLResourcePatternType.PREFIXED
    patterns = {
        "events": ResourcePattern(ResourceType.TOPIC, settings.events_topic, literal),
        "predictions": ResourcePattern(ResourceType.TOPIC, settings.predictions_topic, prefixed),
        "rejected": ResourcePattern(ResourceType.TOPIC, settings.rejected_topic, literal),
        "source": ResourcePattern(ResourceType.TOPIC, f"source-{settings.group}", literal),
        "group": ResourcePattern(ResourceType.GROUP, settings.group, literal),
        "ingest's group": ResourcePattern(ResourceType.GROUP, f"{settings.group}-ingest", literal),
        "transactions": ResourcePattern(ResourceType.TRANSACTIONAL_ID, settings.group, prefixed),
    }
    principal = f"User:{get_username(command)}"
    acls = []
    for resource_label, operation_name in DOCUMENTED_ACLS[command]:
        if operation_name in excluded_operations:
            continue
        operation = ACLOperation[re.sub(r"(?<=.)([A-Z])", r"_\1", operation_name).upper()]
        acls.append(ACL(principal, "*", operation, ACLPermissionType.ALLOW, patterns[resource_label]))
    assert not deployment.cluster._admin.create_acls(acls)["failed"]


def test_each_command_works_with_only_its_documented_acls(
    deployment, listener_addresses, certificate_directory, monkeypatch, run_cli
):
    settings = deployment.kafka_settings
    source_topic = f"source-{settings.group}"
    events = generate_events(300)
    for command in DOCUMENTED_ACLS:
        grant_documented_acls(deployment, command)
    deployment.cluster.ensure_topic(settings.events_topic, 2)
    deployment.cluster.ensure_topic(settings.predictions_topic, 2, is_compacted=True)
    deployment.cluster.ensure_topic(f"{settings.predictions_topic}-items", 1, is_compacted=True)
    deployment.cluster.ensure_topic(settings.rejected_topic, 1)
    source_values = [b'{"user": "ingested", "ts": 1600000000, "item": "a"}', b"garbage"]
    deployment.send_raw_records([(0, None, value) for value in source_values], source_topic)

    monkeypatch.setenv("NEXTAPP_SASL_PASSWORD", PASSWORD)
    set_bootstrap_address(deployment, listener_addresses["SASL_SSL"])
    deployment.kafka_flags += ["--security-protocol", "SASL_SSL", "--ssl-cafile", certificate_directory / "broker.crt"]
    state_flags = ("--state", deployment.state_url)
    model_flags = ("--models", "ct_shared")

    def run_command(command, *arguments):
        result = run_cli(
            *command.split(), *arguments, *deployment.kafka_flags, "--sasl-username", get_username(command)
        )
        assert result.exit_code == 0, result.stderr

    def start_service(command, *arguments):
        return deployment.start_service(command, *arguments, "--sasl-username", command).wait_until_ready()

    run_command("state build", write_messages("old.jsonl", events[:100]), *state_flags, *model_flags, "--partitions", 2)
    run_command("replay", write_messages("new.jsonl", events[100:]))
    worker = start_service("serve", *state_flags, *model_flags)
    ingester = start_service("ingest", "--from", source_topic, "--delay", 0)
    lookup = start_service("lookup")
    trainer = start_service("train", *state_flags, *model_flags)
    lookup.wait_until(lambda: fetch_url(f"{lookup.url}/users/ingested/next"), "the ingested user had a prediction")
    run_command("items withdraw", "mail", *state_flags)
    run_command("forget", "simulated-1", *state_flags)

    services = [worker, ingester, lookup, trainer]
    assert [service.stop() for service in services] == [0] * 4
    assert not re.search("(?i)authoriz|can't check", "".join(service.output for service in services))
    run_command("state repartition", "--partitions", 4, "--yes", *state_flags)
    run_command("state reset", "--yes", *state_flags)


def test_worker_without_config_acls_runs_and_logs_each_required_config(deployment, start_worker):
    settings = deployment.kafka_settings
    grant_documented_acls(deployment, "serve", excluded_operations={"DescribeConfigs", "AlterConfigs"})
    deployment.cluster.ensure_topic(settings.predictions_topic, 1, is_compacted=True)
    deployment.cluster.ensure_topic(settings.rejected_topic, 1)
    deployment.send_messages(generate_events(100))
    worker = start_worker("SASL_SSL", "--sasl-username", "serve", "--connect-timeout", "30s")
    deployment.wait_until_consumed(worker)
    assert count_predictions(deployment) == 100
    for config_name in "segment.ms", "max.compaction.lag.ms", "delete.retention.ms":
        assert f"--topic {settings.predictions_topic} --add-config {config_name}=" in worker.output

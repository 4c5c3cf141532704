#!/usr/bin/env python3
"""Run an Apache Kafka cluster on loopback until Ctrl-C. Requires Java 25, and Maven to download Kafka."""

import argparse
import base64
import contextlib
import hashlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

POM_PATH = Path(__file__).parent / "kafka" / "pom.xml"
_STARTUP_TIMEOUT_SECONDS = 120
_SHUTDOWN_TIMEOUT_SECONDS = 30
_STARTUP_POLL_INTERVAL_SECONDS = 0.1
_LOG_TAIL_CHARACTERS = 2000
_MAX_REPLICA_COUNT = 3


class BrokerStartError(Exception):
    """A broker could not be downloaded, formatted or started."""


def find_free_port() -> int:
    """Return an unused loopback port.

    The port is left in TIME_WAIT. A server can still bind it, but the kernel does not assign it to another socket.
    """
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        connection, _ = server.accept()
        connection.close()
        return server.getsockname()[1]


def is_listening(port: int) -> bool:
    """Return whether a server accepts connections on the loopback `port`."""
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _fetch_kafka_jars() -> Path:
    """Return the cache directory of the jars that pom.xml lists, and download them if it does not exist."""
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nextapp")
    jar_directory = cache_directory / f"kafka-{hashlib.sha256(POM_PATH.read_bytes()).hexdigest()[:12]}"
    if not jar_directory.exists():
        cache_directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache_directory) as download_directory:
            shutil.copy(POM_PATH, download_directory)
            command = ["mvn", "-q", "-B", "dependency:copy-dependencies", "-DoutputDirectory=jars"]
            _run_command(command, Path(download_directory))
            with contextlib.suppress(OSError):  # A concurrent process has already created `jar_directory`.
                Path(download_directory, "jars").rename(jar_directory)
    return jar_directory


def _run_command(command: list[str], working_directory: Path) -> None:
    result = subprocess.run(command, cwd=working_directory, capture_output=True, text=True, check=False)
    if result.returncode:
        output = result.stdout + result.stderr
        raise BrokerStartError(
            f"{command[0]} failed with exit code {result.returncode}:\n{output[-_LOG_TAIL_CHARACTERS:]}"
        )


def _get_cluster_id(directory: Path) -> str:
    """Return the cluster id of any broker whose data is under `directory`, or else a new one."""
    for metadata_file in directory.glob("broker-*/data/meta.properties"):
        if match := re.search(r"^cluster\.id=(.+)$", metadata_file.read_text(), re.MULTILINE):
            return match[1]
    return _generate_cluster_id()


def _generate_cluster_id() -> str:
    return base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")


class LocalBroker:
    """A Kafka broker on loopback that is also a KRaft controller. As a context manager, it starts and stops.

    Parameters
    ----------
    directory
        The directory of the configuration, the log file and the data. The data is kept across restarts.
    port
        The port of the plaintext listener, or 0 for a free port.
    properties
        Broker properties that override the defaults. `listeners` is appended to the default listeners.
    cluster_id
        The id with which new storage is formatted. The default is a random id.
    """

    def __init__(
        self, directory: Path, port: int = 0, properties: Mapping[str, str] | None = None, cluster_id: str = ""
    ) -> None:
        self.directory = directory.absolute()
        self.port = port or find_free_port()
        self.address = f"127.0.0.1:{self.port}"
        self._cluster_id = cluster_id or _generate_cluster_id()
        self._log_path = self.directory / "broker.log"
        overrides = dict(properties or {})
        self.node_id = int(overrides.get("node.id", 1))
        voters = overrides.get("controller.quorum.voters") or f"{self.node_id}@127.0.0.1:{find_free_port()}"
        controller_address = dict(voter.split("@") for voter in voters.split(","))[str(self.node_id)]
        listeners = [
            f"PLAINTEXT://{self.address}",
            f"CONTROLLER://{controller_address}",
            overrides.pop("listeners", ""),
        ]
        self._properties = {
            "process.roles": "broker,controller",
            "node.id": str(self.node_id),
            "controller.quorum.voters": voters,
            "controller.listener.names": "CONTROLLER",
            "listeners": ",".join(filter(None, listeners)),
            "log.dirs": (self.directory / "data").as_posix(),
            "auto.create.topics.enable": "false",
            "group.initial.rebalance.delay.ms": "0",
            "group.min.session.timeout.ms": "1000",
            "offsets.topic.num.partitions": "1",
            "offsets.topic.replication.factor": "1",
            "transaction.abort.timed.out.transaction.cleanup.interval.ms": "1000",
            "transaction.state.log.num.partitions": "1",
            "transaction.state.log.replication.factor": "1",
            "transaction.state.log.min.isr": "1",
        } | overrides
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        """Launch the broker and wait until it is ready."""
        try:
            self.launch_process()
            self.wait_until_ready()
        except BaseException:
            self.stop()
            raise

    def launch_process(self) -> None:
        """Write the configuration, format the storage if it is new, and launch the broker without waiting for it."""
        missing_programs = [program for program in ("java", "mvn") if not shutil.which(program)]
        if missing_programs:
            raise BrokerStartError(f"a local Kafka broker requires {' and '.join(missing_programs)} on the PATH")
        if is_listening(self.port):
            raise BrokerStartError(f"port {self.port} is in use")
        self.directory.mkdir(parents=True, exist_ok=True)
        config_path = self.directory / "server.properties"
        config_path.write_text("".join(f"{name}={value}\n" for name, value in self._properties.items()))
        java_command = ["java", "-Xmx1g", "-XX:+UseSerialGC", "-cp", str(_fetch_kafka_jars() / "*")]
        if not (self.directory / "data").exists():
            format_arguments = ["format", f"--cluster-id={self._cluster_id}", "-c", str(config_path)]
            _run_command([*java_command, "kafka.tools.StorageTool", *format_arguments], self.directory)
        with self._log_path.open("wb") as log_file:
            # A new session does not receive the terminal's SIGINT, so the clients can be stopped before the broker.
            command = [*java_command, "kafka.Kafka", str(config_path)]
            self.process = subprocess.Popen(command, stdout=log_file, stderr=log_file, start_new_session=True)

    @property
    def is_running(self) -> bool:
        """Whether the broker process has been launched and has not exited."""
        return self.process is not None and self.process.poll() is None

    def wait_until_ready(self) -> None:
        """Wait for the startup log line. Raise BrokerStartError if the process exits or the wait times out."""
        deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
        while b"Kafka Server started" not in self._log_path.read_bytes():
            if not self.is_running or time.monotonic() > deadline:
                raise BrokerStartError(f"Kafka did not start:\n{self._log_path.read_text()[-_LOG_TAIL_CHARACTERS:]}")
            time.sleep(_STARTUP_POLL_INTERVAL_SECONDS)

    def stop(self) -> None:
        """Shut down gracefully, which first transfers partition leadership to the other brokers."""
        if self.process:
            self.process.terminate()
            try:
                self.process.wait(_SHUTDOWN_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                self.kill()

    def kill(self) -> None:
        """Send SIGKILL and wait for the process to exit."""
        if self.process:
            self.process.kill()
            self.process.wait()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class BrokerCluster:
    """`broker_count` brokers, each also a controller. They listen on consecutive ports from `port`, or on free ports.

    Topics have up to three replicas. With three or more brokers, the cluster tolerates the loss of one.
    """

    def __init__(
        self, directory: Path, broker_count: int, port: int = 0, properties: Mapping[str, str] | None = None
    ) -> None:
        stored_count = 1 if (directory / "data").exists() else len(list(directory.glob("broker-*")))
        if stored_count not in (0, broker_count):
            raise BrokerStartError(
                f"{directory} was created with --brokers {stored_count}: use that, or another --data"
            )
        node_ids = range(1, broker_count + 1)
        replica_count = min(broker_count, _MAX_REPLICA_COUNT)
        min_insync_count = max(replica_count - 1, 1)
        common_properties = {
            "controller.quorum.voters": ",".join(f"{node_id}@127.0.0.1:{find_free_port()}" for node_id in node_ids),
            "default.replication.factor": str(replica_count),
            "min.insync.replicas": str(min_insync_count),
            "offsets.topic.replication.factor": str(replica_count),
            "transaction.state.log.replication.factor": str(replica_count),
            "transaction.state.log.min.isr": str(min_insync_count),
            **(properties or {}),
        }
        cluster_id = _get_cluster_id(directory)
        self.brokers = [
            LocalBroker(
                directory if broker_count == 1 else directory / f"broker-{node_id}",
                port + node_id - 1 if port else 0,
                common_properties | {"node.id": str(node_id)},
                cluster_id,
            )
            for node_id in node_ids
        ]
        self.address = ",".join(broker.address for broker in self.brokers)

    def start(self) -> None:
        """Launch all brokers and wait until they are ready."""
        for broker in self.brokers:
            broker.directory.mkdir(parents=True, exist_ok=True)  # Records `broker_count` even if startup fails.
        try:
            # No broker becomes ready until a majority of the controllers is running.
            with ThreadPoolExecutor(len(self.brokers)) as executor:
                list(executor.map(LocalBroker.launch_process, self.brokers))
            for broker in self.brokers:
                broker.wait_until_ready()
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        """A graceful shutdown blocks without a controller majority, so several brokers are killed instead.

        Acknowledged records are already in the page cache, and Kafka recovers its logs at the next start.
        """
        for broker in self.brokers:
            if len(self.brokers) == 1:
                broker.stop()
            else:
                broker.kill()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def main() -> None:
    """Run the cluster that the command line describes until it exits or is interrupted."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--brokers", type=int, default=1, metavar="N", help="number of brokers (default: 1)")
    parser.add_argument("--port", type=int, default=9092, help="the first broker's port; the others use the next ones")
    parser.add_argument(
        "--data", type=Path, help="the data directory (default: a temporary directory, deleted on exit)"
    )
    arguments = parser.parse_args()
    if arguments.brokers < 1:
        parser.error(f"--brokers must be at least 1, got {arguments.brokers}")
    if not 0 <= arguments.port <= 65536 - arguments.brokers:
        parser.error(f"--port must be between 0 and {65536 - arguments.brokers}, got {arguments.port}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with (
            tempfile.TemporaryDirectory() as temporary_directory,
            BrokerCluster(arguments.data or Path(temporary_directory), arguments.brokers, arguments.port) as cluster,
        ):
            print(f"Kafka is at {cluster.address}. Ctrl-C stops it.", flush=True)
            processes = [broker.process for broker in cluster.brokers if broker.process]
            if len(processes) > 1:
                print("Broker process ids:", *(process.pid for process in processes), flush=True)
            exit_codes = [process.wait() for process in processes]
            sys.exit(next(filter(None, exit_codes), 0))
    except BrokerStartError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()

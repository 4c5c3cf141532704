"""Runs moto's in-memory S3 server on loopback, for tests and benchmarks."""

import contextlib
import http.client
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .broker import find_free_port, is_listening
from .processes import ManagedProcess

BUCKET_NAME = "nextapp"


class LocalS3(NamedTuple):
    """A running S3 server, and the environment variables that direct a client to it."""

    bucket_url: str
    environment: dict[str, str]
    process: ManagedProcess


def build_s3_environment(port: int) -> dict[str, str]:
    """Return environment variables with which a client contacts only `port`, even for credentials and its region."""
    endpoint = f"http://127.0.0.1:{port}"
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "false",
        "AWS_ACCESS_KEY_ID": "local",
        "AWS_SECRET_ACCESS_KEY": "local",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1,localhost",
    }


@contextlib.contextmanager
def run_local_s3(log_directory: Path) -> Iterator[LocalS3]:
    """Run a server that has one empty bucket and writes its log file in `log_directory`."""
    port = find_free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
    environment = build_s3_environment(port)
    with ManagedProcess(command, log_directory / f"s3-{port}.log", port, environment) as server:
        server.wait_until(lambda: is_listening(port), f"the S3 server to listen on port {port}")
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("PUT", f"/{BUCKET_NAME}")
            status = connection.getresponse().status
            if status != http.client.OK:
                raise RuntimeError(f"creating bucket {BUCKET_NAME} failed with HTTP {status}:\n{server.output[-2000:]}")
        yield LocalS3(f"s3://{BUCKET_NAME}", environment, server)

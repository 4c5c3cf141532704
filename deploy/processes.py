"""Runs nextapp services and Prometheus as child processes that listen on loopback."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Self

from .broker import find_free_port

NEXTAPP_COMMAND = (sys.executable, "-m", "nextapp.stream")
PROMETHEUS_RULES_PATH = Path(__file__).parent / "prometheus" / "rules.yml"
_HTTP_TIMEOUT_SECONDS = 20
_SHUTDOWN_TIMEOUT_SECONDS = 60
_LOG_TAIL_CHARACTERS = 3000
_PROXYLESS_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch_url(url: str, headers: Mapping[str, str] | None = None, body: bytes | None = None) -> str:
    """Request `url` without a proxy and return the response text. The method is POST if there is a `body`."""
    request = urllib.request.Request(url, body, dict(headers or {}))
    with _PROXYLESS_OPENER.open(request, timeout=_HTTP_TIMEOUT_SECONDS) as response:
        return response.read().decode()


def wait_until(
    condition: Callable[[], Any], description: str, timeout_seconds: float = 120, poll_interval_seconds: float = 0.05
) -> Any:
    """Poll `condition` and return its first truthy result, or raise a TimeoutError that names `description`.

    An OSError counts as a false result, because a server refuses connections while it starts.
    """
    deadline = time.monotonic() + timeout_seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if result := condition():
                return result
        time.sleep(poll_interval_seconds)
    raise TimeoutError(f"timed out after {timeout_seconds:g} s waiting for: {description}")


class ManagedProcess:
    """A child process whose stdout and stderr go to a log file. As a context manager, it stops on exit.

    Parameters
    ----------
    command
        The program and its arguments, which are converted to strings.
    log_path
        The log file to create.
    port
        The loopback port on which the process listens, if any.
    environment
        Environment variables to set in addition to those of this process.
    """

    def __init__(
        self, command: Sequence[Any], log_path: Path, port: int = 0, environment: Mapping[str, str] | None = None
    ) -> None:
        self.log_path = log_path
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        with log_path.open("wb") as log_file:
            self.popen = self.spawn_process(list(map(str, command)), log_file, {**os.environ, **(environment or {})})

    @staticmethod
    def spawn_process(command: list[str], log_file: IO[bytes], environment: dict[str, str]) -> subprocess.Popen[bytes]:
        """Start `command` with `environment`, and redirect its output to `log_file`."""
        # A new session does not receive the terminal's SIGINT, so the parent controls the shutdown order.
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file, start_new_session=True, env=environment
        )

    @property
    def output(self) -> str:
        """The current content of the log file."""
        return self.log_path.read_text(errors="replace")

    def wait_until(self, condition: Callable[[], Any], description: str, timeout_seconds: float = 120) -> Any:
        """Poll `condition` like the function `wait_until`, but raise RuntimeError as soon as the process exits."""

        def check_condition() -> Any:
            exit_code = self.popen.poll()
            if exit_code is not None:
                raise RuntimeError(
                    f"{self.log_path.stem} exited with code {exit_code} while waiting for: {description}\n"
                    f"{self.output[-_LOG_TAIL_CHARACTERS:]}"
                )
            return condition()

        return wait_until(check_condition, f"{description} (see {self.log_path})", timeout_seconds)

    def stop(self, stop_signal: signal.Signals = signal.SIGTERM) -> int:
        """Send `stop_signal` and return the exit code. Kill the process if it does not exit within the timeout."""
        self.popen.send_signal(stop_signal)
        try:
            return self.popen.wait(_SHUTDOWN_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self.popen.kill()
            return self.popen.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class ServiceProcess(ManagedProcess):
    """The nextapp command `arguments`, which serves HTTP on `port` (0 for a free one) and logs in `log_directory`."""

    def __init__(
        self, arguments: Sequence[Any], log_directory: Path, port: int = 0, environment: Mapping[str, str] | None = None
    ) -> None:
        port = port or find_free_port()
        log_path = log_directory / f"{arguments[0]}-{port}-{time.time_ns()}.log"
        super().__init__([*NEXTAPP_COMMAND, *arguments, "--listen", port], log_path, port, environment)

    def wait_until_ready(self) -> Self:
        """Wait until /readyz succeeds, and return this process."""
        self.wait_until(lambda: fetch_url(f"{self.url}/readyz"), "/readyz to succeed")
        return self

    def get_metric(self, name: str, **labels: Any) -> float:
        """Return the sum of the samples of the metric `name` that have all of `labels`."""
        samples = re.findall(rf"^{name}(\{{.*\}})? (\S+)$", fetch_url(f"{self.url}/metrics"), re.MULTILINE)
        required_labels = [f'{label}="{value}"' for label, value in labels.items()]
        return sum(
            float(value) for sample_labels, value in samples if all(label in sample_labels for label in required_labels)
        )


class PrometheusProcess(ManagedProcess):
    """A Prometheus server that scrapes loopback ports.

    Parameters
    ----------
    ports_by_job
        The ports to scrape, by job name.
    directory
        The directory of the configuration, the database and the log file.
    port
        The port of the HTTP API, or 0 for a free port.
    scrape_interval
        The interval of scrapes and of rule evaluations, as a Prometheus duration.
    rules_path
        The file of recording and alerting rules.
    """

    def __init__(
        self,
        ports_by_job: Mapping[str, Sequence[int]],
        directory: Path,
        *,
        port: int = 0,
        scrape_interval: str = "1s",
        rules_path: Path = PROMETHEUS_RULES_PATH,
    ) -> None:
        port = port or find_free_port()
        config = {
            "global": {"scrape_interval": scrape_interval, "evaluation_interval": scrape_interval},
            "rule_files": [str(rules_path.absolute())],
            "scrape_configs": [
                {"job_name": job, "static_configs": [{"targets": [f"127.0.0.1:{job_port}" for job_port in job_ports]}]}
                for job, job_ports in ports_by_job.items()
            ],
        }
        config_path = directory / "prometheus.yml"
        config_path.write_text(json.dumps(config))
        command = [
            "prometheus",
            f"--config.file={config_path}",
            f"--storage.tsdb.path={directory / 'tsdb'}",
            f"--web.listen-address=127.0.0.1:{port}",
        ]
        super().__init__(command, directory / "prometheus.log", port)

    def run_query(self, expression: str) -> list[tuple[dict[str, str], float]]:
        """Evaluate the instant query `expression`, and return the labels and the value of each series."""
        response = json.loads(fetch_url(f"{self.url}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"))
        return [(series["metric"], float(series["value"][1])) for series in response["data"]["result"]]

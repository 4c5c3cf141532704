"""Run Kafka, two workers, the trainer, a replay and Prometheus on this machine, without Docker, until Ctrl-C."""

import argparse
import contextlib
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from .broker import BrokerStartError, LocalBroker, find_free_port, is_listening
from .processes import NEXTAPP_COMMAND, ManagedProcess, PrometheusProcess, ServiceProcess, fetch_url

_KAFKA_PORT = 9092
_WORKER_PORTS = (9108, 9118)
_TRAINER_PORT = 9109
_PROMETHEUS_PORT = 9090
_POLL_INTERVAL_SECONDS = 0.5


def _choose_port(default_port: int) -> int:
    return find_free_port() if is_listening(default_port) else default_port


def run_stack(arguments: argparse.Namespace, directory: Path, exit_stack: contextlib.ExitStack) -> None:
    """Start the processes that `arguments` describe, and raise RuntimeError when one of them fails.

    Their data and log files are in `directory`. Closing `exit_stack` stops them in reverse order.
    """
    print(f"Starting. The logs are in {directory}", flush=True)
    broker = exit_stack.enter_context(LocalBroker(directory / "kafka", _choose_port(_KAFKA_PORT)))
    kafka_flags = ["--kafka", broker.address, "--partitions", "4"]

    def start_service(command: str, default_port: int, *flags: str) -> ServiceProcess:
        service_arguments = [command, *kafka_flags, "--state", directory / "state", *flags]
        service = exit_stack.enter_context(ServiceProcess(service_arguments, directory, _choose_port(default_port)))
        return service.wait_until_ready()

    workers = [start_service("serve", port) for port in _WORKER_PORTS]
    model_flags = [] if arguments.neural else ["--models", "ct"]
    trainer = start_service("train", _TRAINER_PORT, *model_flags)

    ports_by_job = {"nextapp-worker": [worker.port for worker in workers], "nextapp-trainer": [trainer.port]}
    prometheus = exit_stack.enter_context(
        PrometheusProcess(ports_by_job, directory, port=_choose_port(_PROMETHEUS_PORT), scrape_interval="5s")
    )
    prometheus.wait_until(lambda: fetch_url(f"{prometheus.url}/-/ready"), "Prometheus to be ready")

    source_arguments = arguments.logs or ["--simulate"]
    replay_command = [*NEXTAPP_COMMAND, "replay", *source_arguments, *kafka_flags, "--speed", arguments.speed]
    replay = exit_stack.enter_context(ManagedProcess(replay_command, directory / "replay.log"))
    print(
        f"Kafka       {broker.address}\n"
        f"Workers     {' and '.join(worker.url for worker in workers)}\n"
        f"Prometheus  {prometheus.url}\n"
        f"Replaying {', '.join(arguments.logs) or 'simulated users'}. Ctrl-C stops it all.",
        flush=True,
    )
    while True:
        for process in (*workers, trainer, prometheus, replay):
            # Exit code 0 is not a failure: the replay exits at the end of its input.
            if process.popen.poll():
                raise RuntimeError(f"{process.log_path.stem} failed:\n{process.output[-2000:]}")
        time.sleep(_POLL_INTERVAL_SECONDS)


def main() -> None:
    """Run the stack that the command line describes until a process fails or a signal arrives."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", metavar="LOG", nargs="*", help="the event logs to replay (default: simulated users)")
    parser.add_argument("--speed", default="15000", help="a multiple of real time, or max")
    parser.add_argument("--neural", action="store_true", help="also train the neural model")
    arguments = parser.parse_args()
    if not shutil.which("prometheus"):
        sys.exit("the stack requires prometheus on the PATH")
    for stop_signal in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop_signal, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="nextapp-") as directory, contextlib.ExitStack() as exit_stack:
            run_stack(arguments, Path(directory), exit_stack)
    except KeyboardInterrupt:
        print("\nStopped.")
    except (BrokerStartError, RuntimeError, TimeoutError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()

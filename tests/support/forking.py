"""Starts services from a fork server that has preloaded nextapp, because the imports take longer than most tests."""

import multiprocessing
import multiprocessing.forkserver
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

from nextapp.stream.cli import main

from deploy.processes import NEXTAPP_COMMAND

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["support.preloaded"])


def _run_service(arguments, log_path, environment):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    for file_descriptor in (1, 2):  # stdout and stderr
        os.dup2(os.open(log_path, os.O_WRONLY | os.O_APPEND), file_descriptor)
    sys.exit(main(arguments))


class ForkedProcess:
    """Replaces `ServiceProcess.spawn_process`, and implements the part of `subprocess.Popen` that tests use."""

    def __init__(self, command, log_file, environment):
        tests_directory = Path(__file__).parents[1]
        python_path = os.pathsep.join(map(str, [tests_directory, tests_directory.parent, *sys.path]))
        with mock.patch.dict(os.environ, PYTHONPATH=python_path):
            multiprocessing.forkserver.ensure_running()
        arguments = command[len(NEXTAPP_COMMAND) :]
        self._process = _context.Process(target=_run_service, args=(arguments, log_file.name, environment))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("nextapp", timeout)
        return self.poll()

    def send_signal(self, signal_number):
        if self.poll() is None:
            os.kill(self.pid, signal_number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

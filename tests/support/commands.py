"""Results, prerequisites and input files of the commands that tests run."""

import importlib.util
import itertools
import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
from nextapp.stream.datasets.simulator import simulate_messages
from nextapp.stream.kafka.client.protocols import CLIENT_MODULES
from nextapp.stream.wire.messages import encode_message

REPOSITORY_ROOT = Path(__file__).parents[2]
parametrize_kafka_clients = pytest.mark.parametrize("client", CLIENT_MODULES)


class CommandResult(NamedTuple):
    """The exit code and the captured output of one command."""

    exit_code: int
    stdout: str
    stderr: str

    @property
    def json_output(self):
        """The parsed stdout. Asserts that the command succeeded."""
        assert self.exit_code == 0, self.stderr
        return json.loads(self.stdout)

    @property
    def error_line(self):
        """The last line of stderr. Asserts that the command failed without a traceback."""
        assert self.exit_code != 0
        assert "Traceback" not in self.stderr
        return self.stderr.splitlines()[-1]


def require_dependencies(*programs, modules=()):
    """Skip the test if any of `programs` or `modules` is not installed. In CI, fail it instead."""
    missing_names = [name for name in programs if not shutil.which(name)]
    missing_names += [name for name in modules if not importlib.util.find_spec(name)]
    if missing_names:
        reason = f"requires {' and '.join(missing_names)}"
        if os.environ.get("CI") == "true":
            pytest.fail(reason)
        pytest.skip(reason, allow_module_level=True)


def generate_events(count, user_count=8, seed=0):
    """Return the first `count` simulated messages of `user_count` users."""
    return list(itertools.islice(simulate_messages(user_count, day_count=3650, seed=seed), count))


def write_messages(path, messages):
    """Write `messages` to `path` as JSON Lines, and return `path`."""
    Path(path).write_bytes(b"".join(encode_message(message) + b"\n" for message in messages))
    return path

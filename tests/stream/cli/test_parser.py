"""Help texts, the precedence of settings, and the errors for invalid arguments."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest
from nextapp.stream.cli.commands import COMMANDS
from nextapp.stream.cli.parser import parse_args
from nextapp.stream.settings import EngineSettings, KafkaSettings
from support.commands import generate_events, write_messages

from deploy.processes import NEXTAPP_COMMAND


@pytest.fixture
def refusing_address():
    """A loopback address that refuses connections, so that a failed validation reaches no real broker."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound_socket.getsockname()[1]}"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, run_cli):
    assert f"usage: nextapp {command}" in run_cli(*command.split(), "--help").stdout


def test_help_does_not_import_numpy():
    command = [sys.executable, "-X", "importtime", *NEXTAPP_COMMAND[1:], "--help"]
    result = subprocess.run(command, capture_output=True, check=True)
    assert b"evaluate" in result.stdout
    assert b"numpy" not in result.stderr


def test_flag_overrides_environment_variable_which_overrides_config_file(monkeypatch):
    Path("s.toml").write_text(
        'session_gap = "2h"\ntop = 3\nwindow = 9\nspeed = 5\n[options.ct]\ndepth = 2\nwidth = 8\n'
    )
    monkeypatch.setenv("NEXTAPP_TOP", "4")
    monkeypatch.setenv("NEXTAPP_WINDOW", "10")
    arguments = ["serve", "--config", "s.toml", "--window", "11", "--set", "ct.depth=1", "--hide", "a,b"]
    settings = parse_args(arguments)[EngineSettings]
    assert (settings.session_gap, settings.top, settings.window, settings.hide) == (7200, 4, 11, ("a,b",))
    assert settings.options == {"ct": {"depth": "1", "width": 8}}


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ("evaluate missing.csv", "no such file"),
        ("evaluate log.jsonl --session-gap soon", "--session-gap soon"),
        ("evaluate log.jsonl --top 21", "--top 21"),
        ("evaluate log.jsonl --timezone Mars", "unknown time zone"),
        ("evaluate log.jsonl --encoding klingon", "klingon"),
        ("evaluate log.jsonl --models ct --set sr.steps=1", "not among the models"),
        ("evaluate log.jsonl --private --neural", "--private"),
        ("evaluate log.jsonl --since 2030-01-01", "filtered out"),
        ("evaluate log.jsonl --ranks nowhere/ranks.csv", "can't write"),
        ("evaluate log.jsonl --config log.jsonl", "can't read"),
        ("evaluate log.jsonl --mode sometimes", "invalid choice"),
        ("serve", "--kafka"),
        ("serve --kafka http://{address}", "HOST:PORT"),
        ("serve --kafka {address} --sasl-username me", "SASL"),
        ("serve --input log.jsonl --listen nowhere", "--listen"),
        ("serve --input log.jsonl --state nope://x", "state store"),
        ("replay log.jsonl --speed 0", "--speed"),
    ],
)
def test_invalid_argument_prints_a_one_line_error(arguments, expected_error, refusing_address, run_cli):
    write_messages("log.jsonl", generate_events(20))
    assert expected_error in run_cli(*arguments.format(address=refusing_address).split()).error_line


def test_repr_of_kafka_settings_omits_the_password():
    settings = KafkaSettings(security_protocol="SASL_SSL", sasl_username="me", sasl_password="hunter2")
    assert "hunter2" not in repr(settings)

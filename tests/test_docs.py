"""The documentation's examples run, its commands parse, and its links and flags exist."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from nextapp.models.registry import PRESETS
from nextapp.stream.cli.commands import COMMANDS
from nextapp.stream.cli.parser import parse_args
from nextapp.stream.engine import Engine
from nextapp.stream.settings import EngineSettings
from nextapp.stream.wire.decoder import MessageDecoder
from nextapp.stream.wire.messages import REJECTION_REASONS
from support.commands import REPOSITORY_ROOT, generate_events

DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
DOCUMENT_PATHS = [REPOSITORY_ROOT / "README.md", *sorted(DOCS_DIRECTORY.glob("*.md"))]
NON_SETTING_FLAGS = {"set", "from", "config", "help", "verbose"}


def find_code_blocks(document_path, language):
    return re.findall(rf"```{language}\n(.*?)```", document_path.read_text(), re.DOTALL)


def parametrize_documents(language=None):
    """Parametrize `document_path` with the documents that have a code block in `language`, or by default with all."""
    paths = [path for path in DOCUMENT_PATHS if language is None or find_code_blocks(path, language)]
    return pytest.mark.parametrize("document_path", paths, ids=lambda path: path.name)


@pytest.fixture
def sasl_password(monkeypatch):
    """Set the password that the SASL examples read from the environment."""
    monkeypatch.setenv("NEXTAPP_SASL_PASSWORD", "any")


@parametrize_documents("python")
def test_python_examples_run(document_path):
    rows = [(event.user, event.ts, event.item) for event in generate_events(400)]
    pl.DataFrame(rows, ["user", "ts", "item"], orient="row").write_csv("log.csv")
    script_blocks = []
    for block in find_code_blocks(document_path, "python"):
        # A block that starts with a file name in a comment is a module for the other blocks to import.
        if file_name_match := re.match(r"# (\w+\.py)\n", block):
            Path(file_name_match[1]).write_text(block)
        else:
            script_blocks.append(block)
    subprocess.run([sys.executable, "-c", "\n".join(script_blocks)], check=True)


@parametrize_documents("toml")
@pytest.mark.usefixtures("sasl_password")
def test_configuration_examples_are_valid(document_path):
    for block in find_code_blocks(document_path, "toml"):
        Path("example.toml").write_text(block)
        Engine(parse_args(["serve", "--config", "example.toml"])[EngineSettings])  # Raises on an invalid setting.


@parametrize_documents("sh")
@pytest.mark.usefixtures("sasl_password")
def test_command_examples_parse(document_path):
    script = "".join(find_code_blocks(document_path, "sh")).replace("\\\n", "")
    for line in script.splitlines():
        if line.startswith("nextapp ") and "--config" not in line:
            assert parse_args(shlex.split(line, comments=True)[1:]).command


@parametrize_documents()
def test_relative_links_exist(document_path):
    link_targets = re.findall(r"\]\(([^)#:]+)[)#]", document_path.read_text())
    assert [target for target in link_targets if not (document_path.parent / target).exists()] == []


@parametrize_documents()
def test_mentioned_flags_exist(document_path):
    setting_flags = {
        name.replace("_", "-")
        for command in COMMANDS.values()
        for group in command.settings_groups
        for name in group.__struct_fields__
    }
    assert set(re.findall(r"`--([a-z-]+)", document_path.read_text())) <= setting_flags | NON_SETTING_FLAGS


def test_example_messages_are_valid():
    lines = find_code_blocks(DOCS_DIRECTORY / "kafka.md", "json")[0].splitlines()
    message_types = [MessageDecoder(EngineSettings()).decode(line.encode()).type for line in lines]
    assert message_types == ["event", "query", "forget", "model"]


def test_every_model_is_documented():
    document = (DOCS_DIRECTORY / "models.md").read_text()
    assert [name for name in PRESETS if f"`{name.removesuffix('_shared')}`" not in document] == []


def test_every_rejection_reason_is_documented():
    document = (DOCS_DIRECTORY / "kafka.md").read_text()
    assert [reason for reason in REJECTION_REASONS if f"`{reason}`" not in document] == []

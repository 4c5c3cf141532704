"""Builds validated settings from flags, environment variables and a TOML file, in that order of precedence."""

import argparse
import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from ..config import (
    SettingDescriptor,
    SettingsByGroup,
    get_setting_descriptors,
    parse_settings_groups,
    read_config_file,
)
from ..settings import SettingsGroup
from .commands import COMMAND_GROUPS, COMMANDS, CommandSpec

_EPILOG = "Each flag is also a variable, such as NEXTAPP_SESSION_GAP, and a key of the --config file, session_gap."


@dataclasses.dataclass
class ParsedArgs:
    """A parsed command line. Index it with a settings group's class to get that group."""

    command: CommandSpec
    positionals: list[str]
    is_verbose: bool
    config_values: dict[str, Any]  # from the --config file
    override_values: dict[str, Any]  # from flags and environment variables

    def __post_init__(self) -> None:
        layers = (self.config_values, self.override_values)
        self.settings_groups = parse_settings_groups(self.command.settings_groups, layers)

    def __getitem__[Group: SettingsGroup](self, group: type[Group]) -> Group:
        return self.settings_groups[group]

    def load_settings_with_file(self, path: str) -> SettingsByGroup:
        """Return the settings with those of the file at `path` applied after --config and before the flags."""
        layers = (self.config_values, read_config_file(path), self.override_values)
        return parse_settings_groups(self.command.settings_groups, layers)


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Exit with `message` on one line, without the usage text."""
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def _format_help(setting: SettingDescriptor, default: Any) -> str | None:
    if not default:
        return setting.meta.description
    if isinstance(default, float):
        unit = "s" if setting.value_format == "duration" else ""
        default = f"{default:g}{unit}"
    return f"{setting.meta.description} ({default})"


def _get_argparse_options(setting: SettingDescriptor) -> dict[str, Any]:
    if setting.value_type is bool:
        return {"action": "store_true"}
    if get_origin(setting.value_type) is Literal:
        return {"choices": [choice for choice in get_args(setting.value_type) if choice]}
    is_repeatable = get_origin(setting.value_type) in (tuple, dict)
    return {"metavar": setting.metavar, "action": "append" if is_repeatable else "store"}


def _add_arguments(parser: argparse.ArgumentParser, command: CommandSpec) -> None:
    if command.positional_spec:
        metavar, nargs = command.positional_spec
        parser.add_argument("positionals", metavar=metavar, nargs=nargs)
    parser.add_argument("--config", metavar="FILE.toml", help="read settings from this file")
    parser.add_argument("--verbose", action="store_true", help="also show the Kafka client's warnings")
    for group in command.settings_groups:
        title, _, description = (group.__doc__ or "").partition("\n")
        section = parser.add_argument_group(title, description.strip() or None)
        defaults = group()
        for setting in get_setting_descriptors(group):
            if setting.value_format != "secret":  # A flag would expose the secret in the process list.
                section.add_argument(
                    setting.flag,
                    dest=setting.name,
                    default=argparse.SUPPRESS,
                    help=_format_help(setting, getattr(defaults, setting.name)),
                    **_get_argparse_options(setting),
                )


def _build_parser(selected_names: Sequence[str]) -> argparse.ArgumentParser:
    """Build a parser of all commands. To start faster, only those in `selected_names` get their arguments."""
    parser = _ArgumentParser(
        prog="nextapp", description="Predict what each user opens next, learning from every event."
    )
    parser.add_argument("--version", action="store_true", help="show the version")
    subparsers_by_parent = {"": parser.add_subparsers(metavar="COMMAND")}
    for full_name, command in COMMANDS.items():
        parent_name, _, name = full_name.rpartition(" ")
        if parent_name not in subparsers_by_parent:
            summary = COMMAND_GROUPS[parent_name]
            parent = subparsers_by_parent[""].add_parser(parent_name, help=summary, description=summary)
            subparsers_by_parent[parent_name] = parent.add_subparsers(metavar="COMMAND", required=True)
        positional_usage = f"{command.positional_spec[0]} " if command.positional_spec else ""
        command_parser = subparsers_by_parent[parent_name].add_parser(
            name,
            help=command.summary,
            description=command.summary,
            epilog=_EPILOG,
            allow_abbrev=False,
            usage=f"nextapp {full_name} {positional_usage}[options]",
        )
        command_parser.set_defaults(command=command)
        command_parser.prog = f"nextapp {full_name}"
        if name in selected_names:
            _add_arguments(command_parser, command)
    return parser


def _collect_overrides(command: CommandSpec, flag_values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of `command` that are in `flag_values` or, failing that, in the environment."""
    overrides = {}
    for group in command.settings_groups:
        for setting in get_setting_descriptors(group):
            value = flag_values.get(setting.name, os.environ.get(f"NEXTAPP_{setting.name.upper()}") or None)
            if isinstance(value, list) and setting.value_format == "commas":
                value = ",".join(value)
            if value is not None:
                overrides[setting.name] = value
    return overrides


def parse_args(arguments: Sequence[str] | None) -> ParsedArgs:
    """Parse `arguments`, by default the process's. Help, `--version` and usage errors exit."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = _build_parser(arguments[:2])
    flag_values = vars(parser.parse_args(arguments))
    if flag_values.pop("version"):
        from importlib.metadata import version

        print(f"nextapp {version('nextapp')}")
        parser.exit()
    if "command" not in flag_values:
        parser.print_help()
        parser.exit()
    command: CommandSpec = flag_values["command"]
    config_path = flag_values["config"] or os.environ.get("NEXTAPP_CONFIG")
    return ParsedArgs(
        command,
        positionals=flag_values.get("positionals", []),
        is_verbose=flag_values["verbose"],
        config_values=read_config_file(config_path) if config_path else {},
        override_values=_collect_overrides(command, flag_values),
    )

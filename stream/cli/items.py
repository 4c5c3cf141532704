"""`nextapp items`: renames, withdraws and restores items."""

from ..errors import NextappError
from ..settings import DeploymentSettings, KafkaSettings
from .control_messages import apply_to_stored_state, parse_control_messages, send_and_wait_for_commit
from .parser import ParsedArgs
from .terminal import print_status


def _deliver_messages(args: ParsedArgs, json_objects: list[dict[str, str]]) -> None:
    try:
        "".join(args.positionals).encode()  # Undecodable bytes in an argument arrive as surrogates.
    except UnicodeError:
        raise NextappError("an item's name must be UTF-8 text") from None
    messages = parse_control_messages(json_objects)
    if args[KafkaSettings].kafka:
        send_and_wait_for_commit(args, messages)
    else:
        apply_to_stored_state(args[DeploymentSettings], messages)


def run_items_rename(args: ParsedArgs) -> None:
    """Rename the first item in `args` to the second."""
    if len(args.positionals) != 2 or args.positionals[0] == args.positionals[1]:
        raise NextappError("give the item's name, and then its new one")
    old_name, new_name = args.positionals
    _deliver_messages(args, [{"type": "rename", "item": old_name, "to": new_name}])
    print_status(f"{old_name} is now {new_name}, in later events too.")


def run_items_withdraw(args: ParsedArgs) -> None:
    """Exclude the items in `args` from all predictions."""
    _deliver_messages(args, [{"type": "withdraw", "item": item} for item in args.positionals])
    print_status(f"Withdrawn: {', '.join(args.positionals)}.")


def run_items_restore(args: ParsedArgs) -> None:
    """Undo the withdrawal of the items in `args`."""
    _deliver_messages(args, [{"type": "restore", "item": item} for item in args.positionals])
    print_status(f"Restored: {', '.join(args.positionals)}.")

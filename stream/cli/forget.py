"""`nextapp forget`: deletes users, and reports when each copy of their data is gone."""

import sys
import time

from ..errors import NextappError
from ..settings import DeploymentSettings, KafkaSettings
from ..state.blob_store import BlobStore
from ..state.deletion_store import DeletionLogStore
from ..wire.messages import Message
from ..wire.times import format_iso_timestamp
from .control_messages import apply_to_stored_state, parse_control_messages, send_and_wait_for_commit
from .parser import ParsedArgs
from .state import open_checkpoint_store
from .terminal import print_status


def run_forget(args: ParsedArgs) -> None:
    """Delete the users in `args`, through the workers if --kafka is set, and otherwise from the stored state."""
    messages = _create_forget_messages(args.positionals)
    deployment = args[DeploymentSettings]
    store = open_checkpoint_store(deployment)
    count_text = "1 user" if len(messages) == 1 else f"{len(messages):,} users"
    if args[KafkaSettings].kafka:
        if deployment.state or store.list_checkpoints():
            _record_deletions(deployment, messages)
        send_and_wait_for_commit(args, messages)
        print_status(f"Gone from the workers, with a tombstone published: {count_text}.")
        _print_erasure_deadlines(deployment, args[KafkaSettings].events_topic)
    else:
        apply_to_stored_state(deployment, messages)
        print_status(f"Gone from {store.url}: {count_text}.")
    _warn_of_other_deployments(deployment)


def _create_forget_messages(positionals: list[str]) -> list[Message]:
    try:
        lines = sys.stdin.buffer.read().decode("utf-8-sig").splitlines() if positionals in ([], ["-"]) else positionals
        "".join(lines).encode()  # Undecodable bytes in an argument arrive as surrogates.
    except UnicodeError:
        raise NextappError("the ids must be UTF-8 text, one to a line") from None
    # Whitespace around an id is probably a typo but may be part of the id, so both spellings are deleted.
    user_ids = dict.fromkeys(user_id for line in lines if line.strip() for user_id in (line, line.strip()))
    if not user_ids:
        raise NextappError("name the users to forget, or give their ids on standard input")
    cutoff = time.time()
    return parse_control_messages({"type": "forget", "user": user_id, "ts": cutoff} for user_id in user_ids)


def _record_deletions(deployment: DeploymentSettings, messages: list[Message]) -> None:
    """Add `messages` to the store's deletion log, so that they hold even if no worker ever consumes them."""
    deletion_store = DeletionLogStore(deployment.store_url)
    deletion_log = deletion_store.read_or_create().create_empty_with_same_key()
    for message in messages:
        deletion_log.add(message.user, message.ts)
    deletion_store.add(deletion_log)


def _print_erasure_deadlines(deployment: DeploymentSettings, events_topic: str) -> None:
    interval_seconds = deployment.checkpoint_interval_seconds
    print_status(f"Their checkpoints and disks follow within --snapshot-every ({interval_seconds:g} s).")
    deadline = format_iso_timestamp(int(time.time() + deployment.erase_within))
    print_status(f"The predictions and rejected topics follow by {deadline}, while the workers run.")
    print_status(f"{events_topic} keeps their events for as long as its own retention says.")


def _warn_of_other_deployments(deployment: DeploymentSettings) -> None:
    paths = BlobStore(deployment.store_url, "").list_file_sizes()
    deployment_names = {path.partition("/")[0] for path in paths if path.endswith(".snapshot")}
    if other_names := sorted(deployment_names - {deployment.effective_name}):
        print_status(
            f"The store also has state for {', '.join(other_names)}. "
            "Any that is not running keeps them until it is reset."
        )

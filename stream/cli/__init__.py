"""The command line. Only the selected command's module is imported, which keeps `--help` fast."""

import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence

from ..errors import NextappError
from .parser import parse_args

# A shell reports 128 plus the number of the signal that ended a process.
_EXIT_SIGINT = 130
_EXIT_SIGPIPE = 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, by default the process's, and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal's encoding may not cover item names.
    try:
        args = parse_args(arguments)
        logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S", level=logging.WARNING)
        logging.getLogger("nextapp").setLevel(logging.INFO)
        logging.getLogger("kafka").propagate = args.is_verbose
        module_name, _, function_name = args.command.entry_point.partition(":")
        module = importlib.import_module(f".{module_name}", __package__)
        getattr(module, function_name)(args)
        sys.stdout.flush()
    except NextappError as error:
        print(f"nextapp: {error}", file=sys.stderr)
        return 1
    except MemoryError:
        print("nextapp: out of memory: give a lower --memory. Stored state is unchanged.", file=sys.stderr)
        return 1
    except BrokenPipeError:
        # The reader has exited, as `head` does. Redirect stdout, or Python's final flush would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_SIGPIPE
    except KeyboardInterrupt:
        return _EXIT_SIGINT
    return 0

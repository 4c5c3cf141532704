"""The base class of the errors that are reported to users without a traceback."""


class NextappError(Exception):
    """An error that the user can fix. The message names the cause."""

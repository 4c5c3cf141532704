"""Migrations of stored state, from each format to the next.

A migration is a function of stored data. It addresses arrays, JSON fields and record fields by their stored names, and
holds its own copy of what it needs to know about its target format. It never imports the engine or a model, so that
it keeps producing the same output when those change.
"""

from collections.abc import Callable

from ..archive import Archive
from . import v1

MIGRATIONS: dict[int, Callable[[Archive], Archive]] = {1: v1.migrate_snapshot}
"""By source format, the function that returns the same state in the next format."""


def migrate_archive(archive: Archive) -> Archive:
    """Return `archive` converted in memory to the current format, or unchanged if it needs no migration."""
    while archive.format in MIGRATIONS:
        archive = MIGRATIONS[archive.format](archive)
    return archive

"""Bit flips in stored files."""

import contextlib
import sqlite3
from pathlib import Path


def flip_bit(path, offset=None, bit=0):
    """Modify the file in place. The default offset is its middle."""
    offset = Path(path).stat().st_size // 2 if offset is None else offset
    with Path(path).open("r+b") as file:
        file.seek(offset)
        value = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([value ^ 1 << bit]))


def find_record_offset(path, user):
    """Return a file offset inside the latest record of `user`. The database may be open in another process."""
    with contextlib.closing(sqlite3.connect(f"file:{path}?immutable=1", uri=True)) as connection:
        (record,) = connection.execute("select record from users where name = ? order by id desc", (user,)).fetchone()
    return Path(path).read_bytes().index(record[:200]) + 100

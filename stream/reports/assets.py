"""Loads the HTML, CSS and JavaScript files of this package. The pages use no external resources."""

import functools
from pathlib import Path


@functools.cache
def read_asset(name: str) -> str:
    """Return the text of the file `name` in this package."""
    return Path(__file__).with_name(name).read_text("utf-8")

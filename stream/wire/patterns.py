"""Glob patterns for item names. `*` matches any text, `?` matches one character, and the rest is literal."""

import fnmatch
import re
from collections.abc import Sequence

_ITEM_PLACEHOLDER = "{item}"
_DEFAULT_SIGNAL_NAME = "signal"


def match_signal_pattern(text: str, patterns: Sequence[str]) -> tuple[str, str | None] | None:
    """Return the signal name and item in `text` by the first of `patterns` that matches, or None if none does.

    The item is the text that `{item}` matches, if the pattern has that placeholder. The name is the remaining text.
    """
    for pattern in patterns:
        if not _compile_globs([pattern.replace(_ITEM_PLACEHOLDER, "*")]).match(text):
            continue
        prefix, placeholder, suffix = pattern.partition(_ITEM_PLACEHOLDER)
        if not placeholder:
            return text, None
        # If the prefix or the suffix contains `*`, it takes its shortest match.
        prefix_regex = _compile_globs([prefix])
        suffix_regex = _compile_globs([suffix])
        item_start = next(index for index in range(len(text) + 1) if prefix_regex.match(text[:index]))
        item_end = next(index for index in range(len(text), -1, -1) if suffix_regex.match(text[index:]))
        name = f"{text[:item_start]}{text[item_end:]}".replace("()", "").strip()
        return name or _DEFAULT_SIGNAL_NAME, text[item_start:item_end] or None
    return None


def compile_glob_patterns(patterns: Sequence[str]) -> re.Pattern[str] | None:
    """Return a regex whose `match` accepts a whole name that matches any of `patterns`, or None if there are none."""
    return _compile_globs(patterns) if patterns else None


def _compile_globs(patterns: Sequence[str]) -> re.Pattern[str]:
    # Brackets are common in event names, so they are literal rather than character classes.
    expression = "|".join(fnmatch.translate(pattern.replace("[", "[[]")) for pattern in patterns)
    return re.compile(expression.replace(r"\ ", r"\s"))  # A space also matches a no-break space.

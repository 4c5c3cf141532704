"""Redaction of the credentials in state store URLs."""

import re

_CONTAINER_SCHEMES = {"abfs", "abfss", "az", "oci", "wasb", "wasbs"}
"""Their authority is `container@account` or `bucket@namespace`."""
# The second alternative matches a password with an unescaped slash, but not a port, a drive or fsspec's `::`.
_USERINFO = re.compile(r"(?P<scheme>[A-Za-z][\w+.-]*)://(?P<userinfo>[^/]*|[^/:@\[]*:(?!:|\d*/)[^@]*[^/]*)@")
_SECRET_PARAMETER = re.compile(
    r"(?P<name>[?&][\w-]*(?:sig|signature|token|secret|password|key|credential)=)[^&\s]+", re.IGNORECASE
)


def redact_credentials(text: str) -> str:
    """Remove the user name, password and secret query values from each URL in `text`. A container name is kept."""

    def redact_userinfo(match: re.Match[str]) -> str:
        is_container = match["scheme"].lower() in _CONTAINER_SCHEMES and not {":", "@"} & set(match["userinfo"])
        return match[0] if is_container else f"{match['scheme']}://"

    return _SECRET_PARAMETER.sub(r"\g<name>REDACTED", _USERINFO.sub(redact_userinfo, text))


def has_slash_in_password(url: str) -> bool:
    """Return whether the password in `url` has an unescaped slash. A parser's error would quote part of it."""
    return any("/" in match["userinfo"] for match in _USERINFO.finditer(url))

"""Bearer tokens for SASL/OAUTHBEARER, from an OAuth client-credentials grant or signed with AWS credentials."""

import functools
import logging
import math
import os
import re
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from kafka import errors
from kafka.net.sasl.oauth import AbstractTokenProvider  # pyright: ignore[reportMissingImports]

from ...errors import NextappError
from ...settings import KafkaSettings

_RENEWAL_BACKOFF_SECONDS = 2.0
_TOKEN_REQUEST_TIMEOUT_SECONDS = 5
_DEFAULT_TOKEN_LIFETIME_SECONDS = 300
logger = logging.getLogger(__name__)


def _fetch_oauth_token(settings: KafkaSettings) -> tuple[str, float]:
    from authlib.integrations.requests_client import OAuth2Session

    with OAuth2Session(settings.sasl_username, settings.sasl_password, scope=settings.oauth_scope or None) as session:
        response = session.fetch_token(
            settings.oauth_url, grant_type="client_credentials", timeout=_TOKEN_REQUEST_TIMEOUT_SECONDS
        )
    return response["access_token"], time.time() + float(response.get("expires_in", _DEFAULT_TOKEN_LIFETIME_SECONDS))


def _sign_aws_token(settings: KafkaSettings) -> tuple[str, float]:
    from aws_msk_iam_sasl_signer import MSKAuthTokenProvider

    region_match = re.search(r"\.([a-z]+(?:-[a-z]+)+-\d)\.amazonaws\.", settings.kafka[0])
    region = region_match[1] if region_match else os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if not region:
        raise ValueError(f"the broker address {settings.kafka[0]} contains no region: set AWS_REGION")
    try:
        token, expiry_ms = MSKAuthTokenProvider.generate_auth_token(region)
    except AttributeError:
        raise ValueError("no AWS credentials were found") from None
    return token, expiry_ms / 1000


class _TokenSource(NamedTuple):
    fetch_token: Callable[[KafkaSettings], tuple[str, float]]
    package_extra: str


_TOKEN_SOURCES = {
    "OAUTHBEARER": _TokenSource(_fetch_oauth_token, "oauth"),
    "AWS_MSK_IAM": _TokenSource(_sign_aws_token, "aws"),
}


class TokenProvider(AbstractTokenProvider):
    """The token for `settings` that all clients in the process share. It is renewed halfway through its lifetime."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._token = ""
        self._expiry_time = 0.0
        self._renewal_time = -math.inf

    def get_token_and_expiry(self) -> tuple[str, float]:
        """Return the token and its expiry in epoch seconds, renewing it first if that is due."""
        with self._lock:
            now = time.time()
            if now >= self._renewal_time:
                self._renew_token(now)
            if self._expiry_time <= now:
                # A broker's rejection of an expired token would be fatal, whereas clients retry a connection error.
                raise errors.KafkaConnectionError("the token has expired")
            return self._token, self._expiry_time

    def _renew_token(self, now: float) -> None:
        mechanism = self._settings.sasl_mechanism
        fetch_token, extra = _TOKEN_SOURCES[mechanism]
        try:
            self._token, self._expiry_time = fetch_token(self._settings)
            self._renewal_time = (now + self._expiry_time) / 2
        except ImportError:
            raise NextappError(
                f"--sasl-mechanism {mechanism} needs the extra `{extra}`: pip install '.[{extra}]'"
            ) from None
        except Exception as error:  # The token libraries have no common exception type.
            if not self._token:
                raise NextappError(f"can't get a token for Kafka: {str(error)[:300]}") from None
            logger.warning("Kafka token renewal failed error=%.300s", error)
            self._renewal_time = time.time() + _RENEWAL_BACKOFF_SECONDS

    def token(self) -> str:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Return the token. kafka-python calls this for each new connection."""
        return self.get_token_and_expiry()[0]

    def extensions(self) -> dict[str, str]:
        """Return the SASL extensions that `--oauth-extension` sets."""
        return dict(assignment.split("=", 1) for assignment in self._settings.oauth_extension)


@functools.cache
def get_token_provider(settings: KafkaSettings) -> TokenProvider | None:
    """Return the shared provider for `settings`, or None if their SASL mechanism uses no token."""
    if settings.security_protocol.startswith("SASL") and settings.sasl_mechanism in _TOKEN_SOURCES:
        return TokenProvider(settings)
    return None

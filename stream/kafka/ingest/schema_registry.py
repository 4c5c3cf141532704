"""Decoding of Schema Registry records (Avro, Protobuf or JSON Schema) to JSON. It needs the extra `registry`."""

import logging
import re
import time
import urllib.parse
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import msgspec
from cachetools import TTLCache
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.error import SchemaRegistryError
from httpx2 import InvalidURL, TransportError

from ...errors import NextappError
from ...wire import registry_formats
from ...wire.messages import InvalidRecordError

_REQUEST_TIMEOUT_SECONDS = 5.0
_RETRY_BACKOFF_SECONDS = 1.0
_SCHEMA_ERROR_TTL_SECONDS = 60.0
_MAX_CACHED_SCHEMA_ERRORS = 4096
_NOT_FOUND_ERROR_CODES = (40401, 40402, 40403)
"""The registry's codes for a missing subject, version and schema. A plain 404 could come from any web server."""
_encode_json = msgspec.json.Encoder(decimal_format="number").encode
logger = logging.getLogger(__name__)


class _RegistryUnavailableError(Exception):
    """A request to the registry failed for a transient reason."""


class SchemaRegistryDecoder:
    """Decodes framed records with the schemas of a registry.

    Parameters
    ----------
    url
        The registry's URL, which may contain credentials.
    credentials
        `USER:PASSWORD` for basic authentication, or an empty string. It takes precedence over those in `url`.
    cafile
        The path of a CA certificate to trust, or an empty string.
    """

    def __init__(self, url: str, credentials: str, cafile: str) -> None:
        url_match = re.fullmatch(r"(https?://)(?:(.*)@)?([^@\s]+)", url)
        if not url_match:
            raise NextappError("--schema-registry takes a URL that starts with http:// or https://")
        scheme, user_info, location = url_match.groups()
        self.url = scheme + location  # The credentials are removed, so that no message can reveal them.
        config = {
            "url": self.url,
            "timeout": _REQUEST_TIMEOUT_SECONDS,
            "max.retries": 0,
            "ssl.ca.location": cafile or None,
        }
        credentials = credentials or urllib.parse.unquote(user_info or "")
        if credentials:
            if ":" not in credentials:
                raise NextappError("the Schema Registry credentials must have the form USER:PASSWORD")
            config["basic.auth.user.info"] = credentials
        try:
            # A client caches a schema in the format of the first request for it, so each format needs a client.
            self._text_client = SchemaRegistryClient(config)
            self._serialized_client = SchemaRegistryClient(config)
        except OSError as error:
            raise NextappError(f"--schema-registry-cafile {cafile}: {error.strerror}") from None
        self._payload_decoders: dict[int, registry_formats.PayloadDecoder] = {}
        self._schema_errors = TTLCache[int, str](_MAX_CACHED_SCHEMA_ERRORS, _SCHEMA_ERROR_TTL_SECONDS)
        self._next_attempt_time = 0.0  # Zero while the registry is available.
        self.has_decoded_record = False
        """Whether any record has been decoded, which confirms that this is the topic's registry."""

    def decode_to_json(self, record: bytes) -> bytes | InvalidRecordError | None:
        """Return the framed `record` as JSON, or the reason to reject it, or None while the registry is unavailable."""
        schema_id = int.from_bytes(record[1 : registry_formats.FRAME_HEADER_BYTES])
        decoder_or_error = (
            self._payload_decoders.get(schema_id) or self._schema_errors.get(schema_id) or self._load_decoder(schema_id)
        )
        if decoder_or_error is None:
            return None
        if isinstance(decoder_or_error, str):
            return InvalidRecordError("invalid", decoder_or_error)
        try:
            value = _encode_json(decoder_or_error(record))
        except Exception as error:  # The decoders have no specific exception type for corrupt input.
            return InvalidRecordError(
                "invalid", f"the record does not match schema {schema_id} ({type(error).__name__})"
            )
        self.has_decoded_record = True
        return value

    def _load_decoder(self, schema_id: int) -> registry_formats.PayloadDecoder | str | None:
        """Cache and return a decoder or an error message. Return None while the registry is unavailable."""
        if time.monotonic() < self._next_attempt_time:
            return None
        try:
            result = self._build_decoder(schema_id)
            self._payload_decoders[schema_id] = result
        except _RegistryUnavailableError as error:
            if not self._next_attempt_time:
                logger.warning("Schema Registry unavailable, retrying url=%s error=%s", self.url, error)
            self._next_attempt_time = time.monotonic() + _RETRY_BACKOFF_SECONDS
            return None
        except NextappError:
            raise
        except Exception as error:  # The parsers have no specific exception type for an invalid schema.
            result = f"schema {schema_id} can't be used: {str(error)[:200]}"
            self._schema_errors[schema_id] = result
            logger.warning("schema unusable schema_id=%d error=%.200s", schema_id, error)
        if self._next_attempt_time:
            logger.info("Schema Registry recovered url=%s", self.url)
        self._next_attempt_time = 0.0
        return result

    def _build_decoder(self, schema_id: int) -> registry_formats.PayloadDecoder:
        if not 0 < schema_id < 2**31:  # A registry would respond with a plain 404, as if the URL were wrong.
            raise LookupError("the schema id is out of range")
        schema = self._send_request(lambda: self._text_client.get_schema(schema_id))
        if not schema.schema_str:
            raise self._build_wrong_url_error("the response contains no schema")
        if schema.schema_type == "JSON":
            return registry_formats.decode_json_payload
        if schema.schema_type == "PROTOBUF":
            schema = self._send_request(lambda: self._serialized_client.get_schema(schema_id, fmt="serialized"))
            references = self._fetch_references(schema, "serialized")
            return registry_formats.build_protobuf_decoder(schema.schema_str or "", references)
        return registry_formats.build_avro_decoder(schema.schema_str, self._fetch_references(schema, None))

    def _fetch_references(self, schema: Schema, schema_format: str | None) -> dict[str, str]:
        """Return the schemas that `schema` refers to transitively, by name, each after its dependencies."""
        client = self._serialized_client if schema_format else self._text_client
        include_soft_deleted = True
        schemas_by_name = {}
        references: list[Any] = schema.references or []
        for reference in references:
            referenced_schema = self._send_request(
                client.get_version, reference.subject, reference.version, include_soft_deleted, schema_format
            ).schema
            schemas_by_name |= self._fetch_references(referenced_schema, schema_format)
            schemas_by_name[reference.name] = referenced_schema.schema_str
        return schemas_by_name

    def _send_request[Result](self, request: Callable[..., Result], *args: Any) -> Result:
        """Call `request(*args)`, and classify its error as transient, fatal, or specific to one schema."""
        try:
            return request(*args)
        except TransportError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise NextappError(f"{self.url}: {error}. For a private CA, pass --schema-registry-cafile") from None
            raise _RegistryUnavailableError(str(error) or type(error).__name__) from None
        except SchemaRegistryError as error:
            status = error.http_status_code
            is_server_error = status >= HTTPStatus.INTERNAL_SERVER_ERROR
            if is_server_error or status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS):
                raise _RegistryUnavailableError(f"HTTP {status}") from None
            if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                raise NextappError(
                    f"the Schema Registry at {self.url} denies access (HTTP {status}): "
                    "set NEXTAPP_SCHEMA_REGISTRY_LOGIN to a USER:PASSWORD that may read schemas"
                ) from None
            if error.error_code in _NOT_FOUND_ERROR_CODES:
                raise LookupError("the schema or one of its references is not registered") from None
            raise self._build_wrong_url_error(f"HTTP {status}") from None
        except (InvalidURL, ValueError, TypeError, AttributeError) as error:
            raise self._build_wrong_url_error(type(error).__name__) from None

    def _build_wrong_url_error(self, symptom: str) -> NextappError:
        return NextappError(f"{self.url} does not answer as a Schema Registry ({symptom}): check --schema-registry")

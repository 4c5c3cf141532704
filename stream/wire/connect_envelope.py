"""Decoding of the `{"schema": ..., "payload": ...}` envelope of Kafka Connect's JsonConverter."""

import base64
import contextlib
from datetime import date, timedelta
from decimal import Decimal
from typing import Any

from .values import try_parse_json

_DATE_TYPE = "org.apache.kafka.connect.data.Date"
_DECIMAL_TYPE = "org.apache.kafka.connect.data.Decimal"


def unwrap_connect_envelope(value: Any) -> Any:
    """Return the payload of `value` if it is an envelope, and otherwise `value` itself."""
    if type(value) is not dict or len(value) != 2 or value.keys() != {"schema", "payload"}:
        return value
    schema = value["schema"]
    payload = value["payload"]
    if schema is not None and not (type(schema) is dict and "type" in schema):
        return value
    return try_parse_json(payload) if type(payload) is str else _convert_logical_types(schema, payload)


def _convert_logical_types(schema: Any, value: Any) -> Any:
    """Convert the dates and decimals in `value`. A value that does not match `schema` is returned unchanged.

    A Connect Timestamp needs no conversion, because it is in epoch milliseconds.
    """
    with contextlib.suppress(LookupError, TypeError, ValueError, ArithmeticError, AttributeError, RecursionError):
        if type(value) is dict:
            field_schemas = {field["field"]: field for field in schema["fields"]}
            return {
                name: _convert_logical_types(field_schemas.get(name, {}), field_value)
                for name, field_value in value.items()
            }
        if schema.get("name") == _DATE_TYPE:
            return str(date(1970, 1, 1) + timedelta(days=value))
        if schema.get("name") == _DECIMAL_TYPE:
            unscaled = int.from_bytes(base64.b64decode(value), signed=True)
            scale = int(schema["parameters"]["scale"])
            decimal = Decimal(str(unscaled))  # `str` raises for an integer that is too long to serialize later.
            return float(decimal.scaleb(-scale)) if scale else unscaled
    return value

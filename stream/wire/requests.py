"""The request and response bodies of `POST /predict`."""

import time
from typing import Annotated

import msgspec
from msgspec import Meta

from .decoder import MessageDecoder
from .messages import MAX_FILTER_ITEMS, InvalidRecordError, Message

_ItemList = Annotated[list[str | int], Meta(max_length=MAX_FILTER_ITEMS)]


class PredictRequest(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """Only `user` is required. `ts` defaults to now. Without a time zone, the user's latest UTC offset applies."""

    user: str | int
    ts: str | float | None = None
    timezone: str | int | None = None
    lat: Annotated[float, Meta(ge=-90, le=90)] | None = None
    lon: Annotated[float, Meta(ge=-180, le=180)] | None = None
    context: dict[str, str | int | float | bool | None] | None = None
    device: str | int | None = None
    session: str | int | None = None
    only: _ItemList | None = None
    exclude: _ItemList | None = None
    k: Annotated[int, Meta(ge=1, le=MAX_FILTER_ITEMS)] | None = None
    explain: bool = False


class PredictResponse(msgspec.Struct, gc=False, omit_defaults=True):
    """A score is the probability that the item is next, regardless of filters. 0 means too low to estimate."""

    user: str
    items: list[str]
    scores: list[float]
    known: bool
    why: list[list[str]] | None = None
    degraded: bool = False


_decode_request = msgspec.json.Decoder(PredictRequest).decode


def parse_predict_request(body: bytes, decoder: MessageDecoder) -> tuple[PredictRequest, Message]:
    """Return the request in `body`, and the query that `decoder` makes of it.

    Any invalid field raises `InvalidRecordError`. An event would only lose an invalid optional field, but an HTTP
    client can be told about it.
    """
    try:
        request = _decode_request(body)
    except (ValueError, RecursionError) as error:
        raise InvalidRecordError("invalid", str(error)) from None
    fields = msgspec.structs.asdict(request)
    fields["type"] = "query"
    if request.ts is None:
        fields["ts"] = time.time()
    decoder.dropped_field_counts.clear()
    try:
        query = decoder.decode_object(fields)
    except InvalidRecordError as error:
        detail = f"ts: {error.detail}" if error.reason == "bad_time" else error.detail
        raise InvalidRecordError(error.reason, detail) from None
    if decoder.dropped_field_counts:
        field = next(iter(decoder.dropped_field_counts))
        detail = "give both lat and lon, or neither" if field == "place" else f"the {field} is unknown"
        raise InvalidRecordError("invalid", detail)
    return request, query

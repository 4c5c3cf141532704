"""The OpenAPI 3.1 description of a service's routes."""

from importlib.metadata import version
from typing import Any

import msgspec

from ..wire.predictions import Prediction
from ..wire.requests import PredictRequest, PredictResponse

type JsonObject = dict[str, Any]

_COMMON_ERROR_DESCRIPTIONS = {
    "400": "The request is invalid. The error names the field.",
    "401": "The token is missing or wrong.",
    "403": "No token is set, and the request is not addressed to localhost.",
    "503": "Temporarily unavailable. Retry after the time in Retry-After.",
}
_TEXT_ROUTE_SUMMARIES = {"/metrics": "Prometheus metrics", "/healthz": "Liveness probe", "/readyz": "Readiness probe"}
_LOOKUP_PARAMETERS = [
    {"name": "user", "in": "path", "required": True, "schema": {"type": "string"}},
    {"name": "k", "in": "query", "schema": {"type": "integer", "minimum": 1, "maximum": 9999}},
]


class Error(msgspec.Struct):
    """The body of an error response."""

    error: str


def build_openapi_document(*, has_predict_route: bool, has_lookup_route: bool) -> JsonObject:
    """Describe the common routes, `/predict` if `has_predict_route`, and `/users/{user}/next` if `has_lookup_route`."""
    references, schemas = msgspec.json.schema_components(
        (PredictRequest, PredictResponse, Prediction, Error), ref_template="#/components/schemas/{name}"
    )
    request_content, response_content, prediction_content, error_content = (
        {"content": {"application/json": {"schema": reference}}} for reference in references
    )
    paths: JsonObject = {
        path: {"get": {"summary": summary, "responses": {"default": {"description": "Plain text."}}}}
        for path, summary in _TEXT_ROUTE_SUMMARIES.items()
    }
    if has_predict_route:
        operation = _describe_authenticated_operation(
            "A prediction for the time and context of the request. It is read-only.",
            response_content,
            error_content,
            extra_errors={"413": "The body is over 1 MB."},
        )
        paths["/predict"] = {"post": {**operation, "requestBody": {"required": True, **request_content}}}
    if has_lookup_route:
        operation = _describe_authenticated_operation(
            "The user's current prediction.",
            prediction_content,
            error_content,
            extra_errors={"404": "There is no such user."},
        )
        paths["/users/{user}/next"] = {"get": {**operation, "parameters": _LOOKUP_PARAMETERS}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "nextapp", "version": version("nextapp")},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _describe_authenticated_operation(
    summary: str, success_content: JsonObject, error_content: JsonObject, *, extra_errors: dict[str, str]
) -> JsonObject:
    responses = {"200": {"description": summary, **success_content}}
    for status, description in (_COMMON_ERROR_DESCRIPTIONS | extra_errors).items():
        responses[status] = {"description": description, **error_content}
    # The empty requirement makes the token optional, as it is for a server on a loopback address.
    return {"summary": summary, "security": [{"token": []}, {}], "responses": responses}

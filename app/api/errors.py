"""From errors to replies."""

from collections.abc import Sequence
from typing import Any

import orjson
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from app import errors
from app.api import schemas
from app.errors import LitesplitError, MalformedRequest

STATUSES: dict[type[LitesplitError], int] = {
    errors.MalformedRequest: 400,
    errors.UnknownModel: 404,
    errors.UnknownSequence: 404,
    errors.SequenceConflict: 409,
    errors.SequenceLost: 409,
    errors.DamagedModel: 409,
    errors.TooLarge: 413,
    errors.InvalidModel: 422,
    errors.NotRunnable: 422,
    errors.UnknownSignature: 422,
    errors.InputMismatch: 422,
    errors.ExecutionFault: 422,
    errors.QueueFull: 429,
    errors.TooManySequences: 429,
    errors.LitesplitError: 500,
    errors.NoWorker: 503,
    errors.WorkerLost: 503,
    errors.StoreUnavailable: 503,
    errors.DeadlineExceeded: 504,
}
ROUTING_CODES = {404: "unknown_route", 405: "method_not_allowed"}
DOCUMENTED: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": schemas.Error, "description": "The request cannot be met."},
    "5XX": {"model": schemas.Error, "description": "The server cannot meet it now."},
}


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    body = content if isinstance(content, bytes) else orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(body, status, headers, "application/json")


def error_response(path: str, status: int, code: str, detail: str, headers: dict[str, str] | None = None) -> Response:
    printable = detail.encode(errors="backslashreplace").decode()
    retry = {"Retry-After": "1"} if status in (429, 503) else {}
    return json_response({"detail": printable, "code": code}, status, retry | (headers or {}))


def response_for(path: str, error: LitesplitError) -> Response:
    return error_response(path, STATUSES[type(error)], error.code, str(error))


def malformed(problems: Sequence[Any], within: str = "") -> MalformedRequest:
    """Pydantic's first complaint, as one sentence."""
    problem = problems[0]
    field = ".".join(
        [*filter(None, [within]), *(str(part) for part in problem["loc"] if part not in ("query", "body"))]
    )
    if problem["type"] == "extra_forbidden":
        return MalformedRequest(f"The field {field[:80]!r} is unknown: check its spelling against /docs.")
    if problem["type"] == "missing":
        return MalformedRequest(f"The field {field!r} is missing: add it.")
    subject = f"The field {field[:80]!r}" if field else "The body"
    wanted = "Input should be a JSON object" if problem["type"] == "model_type" else problem["msg"]
    return MalformedRequest(f"{subject} is {brief(problem['input'])}, but {wanted[0].lower()}{wanted[1:]}.")


def brief(value: Any) -> str:
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    text = repr(value[:200] if isinstance(value, str) else value)
    return text if len(text) <= 60 else text[:57] + "..."


def install(app: FastAPI) -> None:
    @app.exception_handler(LitesplitError)
    async def ours(request: Request, error: LitesplitError) -> Response:
        return response_for(request.scope["path"], error)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        return response_for(request.scope["path"], malformed(error.errors()))

    @app.exception_handler(HTTPException)
    async def routing(request: Request, error: HTTPException) -> Response:
        path, code = request.scope["path"], ROUTING_CODES.get(error.status_code)
        detail = f"There is no route {request.method} {path[:200]}: see /docs." if code else str(error.detail)
        return error_response(path, error.status_code, code or MalformedRequest.code, detail, dict(error.headers or {}))

    @app.exception_handler(ClientDisconnect)
    async def gone(request: Request, _: ClientDisconnect) -> Response:
        return response_for(request.scope["path"], MalformedRequest("The client left before the request was answered."))

    @app.exception_handler(Exception)
    async def unexpected(request: Request, error: Exception) -> Response:
        detail = f"litesplit failed with {type(error).__name__}, which is its own bug: the server's log has the trace."
        return response_for(request.scope["path"], LitesplitError(detail))

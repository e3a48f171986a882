"""The HTTP status and body of each error."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from litesplit import errors
from litesplit.api.codec.parsing import malformed
from litesplit.api.codec.schemas.common import Error, V2Error
from litesplit.api.http.replying import json_response
from litesplit.api.http.requests.state import route_path
from litesplit.errors import LitesplitError, MalformedRequest
from litesplit.logs import log_internal_error

STATUSES: dict[type[LitesplitError], int] = {
    errors.MalformedRequest: 400,
    errors.Unauthorized: 401,
    errors.Forbidden: 403,
    errors.UnknownModel: 404,
    errors.UnknownRoute: 404,
    errors.UnknownSequence: 404,
    errors.SequenceConflict: 409,
    errors.SequenceLost: 409,
    errors.DamagedModel: 409,
    errors.IncompatibleModel: 409,
    errors.ModelInUse: 409,
    errors.NameMoved: 409,
    errors.NoEarlierModel: 409,
    errors.TooLarge: 413,
    errors.OutOfMemory: 413,
    errors.InvalidModel: 422,
    errors.NotRunnable: 422,
    errors.Quarantined: 422,
    errors.UnreadableFile: 422,
    errors.DecoderCrashed: 422,
    errors.UnknownSignature: 422,
    errors.InputMismatch: 422,
    errors.UnknownTask: 422,
    errors.InvalidSettings: 422,
    errors.ExecutionFault: 422,
    errors.TorchFailed: 422,
    errors.QueueFull: 429,
    errors.TooManySequences: 429,
    errors.LitesplitError: 500,
    errors.NoWorker: 503,
    errors.NoVulkan: 503,
    errors.WorkerLost: 503,
    errors.StoreUnavailable: 503,
    errors.DeadlineExceeded: 504,
    errors.DiskFull: 507,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
ROUTING_CODES = {404: errors.UnknownRoute.code, 405: "method_not_allowed"}
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Error, "description": "The request cannot be met."},
    "5XX": {"model": Error, "description": "The server cannot meet it now."},
}
V2_ERROR_RESPONSES = {status: entry | {"model": V2Error} for status, entry in ERROR_RESPONSES.items()}


def error_response(scope: Scope, status: int, code: str, detail: str, headers: Mapping[str, str] = {}) -> Response:
    scope["state"]["error_code"] = code
    detail = detail.encode(errors="backslashreplace").decode()
    headers = {**_HEADERS.get(status, {}), **headers}
    if f"{route_path(scope)}/".startswith("/v2/"):
        return json_response({"error": detail}, 400 if status == 422 else status, headers)
    return json_response({"detail": detail, "code": code}, status, headers)


def known_error(error: Exception) -> LitesplitError:
    """The error itself if it has a status. Any other is our bug, and is logged."""
    return error if isinstance(error, LitesplitError) and type(error) in STATUSES else log_internal_error(error)


def response_for(scope: Scope, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        error = MalformedRequest("The client left before the request was answered.")
    elif isinstance(error, RequestValidationError):
        error = malformed(error.errors())
    known = known_error(error)
    return error_response(scope, STATUSES[type(known)], known.code, str(known))


def install(app: FastAPI) -> None:
    @app.exception_handler(LitesplitError)
    @app.exception_handler(ClientDisconnect)
    @app.exception_handler(RequestValidationError)
    async def expected(request: Request, error: Exception) -> Response:
        return response_for(request.scope, error)

    @app.exception_handler(HTTPException)
    async def routing(request: Request, error: HTTPException) -> Response:
        scope = request.scope
        detail = error.detail
        if code := ROUTING_CODES.get(error.status_code):
            detail = f"There is no route {request.method} {scope['path'][:200]}: see {scope['root_path']}/docs."
        return error_response(scope, error.status_code, code or MalformedRequest.code, detail, error.headers or {})

    @app.exception_handler(Exception)
    async def unexpected(request: Request, error: Exception) -> Response:
        """Pass the error on to `RequestMiddleware`, which logs it and answers in JSON, not in plain text."""
        raise error
